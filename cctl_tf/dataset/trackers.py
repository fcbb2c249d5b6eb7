"""Logs as trackers write them: clicks as rows of their own, in files of their own, or as counts.

These work on DuckDB tables of staged rows, in place. A click belongs to the latest impression of its user and item, and
of its group if there is one, that is not later than it. Without times, a pair's clicks take its impressions in turn.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cctl_tf.dataset import outcomes
from cctl_tf.dataset.events import GROUP
from cctl_tf.errors import UserError
from cctl_tf.features import Feature
from cctl_tf.io import sql, times
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE, Task

PLACE = "hash(number)"  # SQL for what names a row of such a table
CLICKS = "logged_clicks"  # The table of the clicks that are being joined

_LONGEST_LAG = 7 * times.DAY  # The usual attribution window
_USUAL_LAG = 3600  # Seconds. Nearly every click comes sooner after its impression.
_SAMPLE_ROWS = 200_000  # Enough to tell how a log is written
_LEAST_CLICKS = 10  # Fewer may follow an impression by chance.
# A log of 0 and 1 has click rows if most of its clicks follow a non-click of their pair, and far fewer non-clicks do.
_MOST_FOLLOW = 0.8
_FAR_FEWER = 0.5
_MOST_NAMED_FOLLOW = (
    0.5  # Under --positive that alone is enough. With fewer, each row is an impression and its outcome.
)


class Joined(NamedTuple):
    clicks: int
    unmatched: int

    def note(self, log: str) -> str:
        joined = f"{self.clicks - self.unmatched:,} clicks of {log} were joined to their impressions."
        return f"{joined} {self.unmatched:,} found none, and were left out." if self.unmatched else joined


@dataclasses.dataclass(frozen=True)
class Joiner:
    """Joins clicks to the impressions of one log.

    Attributes:
        labels: Their names. An impression also gets each further label that one of its clicks has.
        ids: The features of the user and the item id.
        tables, condition: Where the log's rows are, and SQL that picks them out there.
    """

    db: sql.Database
    logs: Logs
    labels: tuple[str, ...]
    ids: Mapping[str, Feature]
    tables: Sequence[str]
    condition: str = "true"

    def has_click_rows(self, had_them: bool = False) -> bool:
        """Whether the log has a row for each impression, and then another for each click.

        Args:
            had_them: Whether the logs before it had. Less evidence will then do, as under --positive.
        """
        is_named = had_them or bool(self.logs.positive)
        if not self._can_join or (len(self.ids) < 2 and not is_named):
            return False
        stride = 1 + self.db.count(self._rows()) // _SAMPLE_ROWS
        sampled = self.db.gather(f"FROM ({self._rows()}) WHERE key % {stride} = 0")
        order = "PARTITION BY key ORDER BY time, label, place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
        if not self.logs.time:
            order = "PARTITION BY key ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE CURRENT ROW"
        lag = f"time - max(CASE WHEN NOT label THEN time END) OVER ({order})"
        follows = f"SELECT label, coalesce({lag} <= {_LONGEST_LAG if is_named else _USUAL_LAG}, false) AS follows"
        clicks, of_clicks, of_others = self.db.row(
            "SELECT count_if(label), avg(follows::INT) FILTER (label), avg(follows::INT) FILTER (NOT label)"
            f" FROM ({follows} FROM ({sampled}))"
        )
        if of_clicks is None or of_others is None:
            return False
        if is_named:
            return bool(of_clicks >= _MOST_NAMED_FOLLOW)
        return bool(clicks >= _LEAST_CLICKS and of_clicks >= _MOST_FOLLOW and of_others < _FAR_FEWER * of_clicks)

    def join_click_rows(self) -> Joined:
        """Takes the click rows out, and marks their impressions as clicked."""
        self.db.create(CLICKS, f"FROM ({self._rows()}) WHERE label")
        for table in self.tables:
            self.db.change(table, f"DELETE FROM {table} WHERE label AND {self.condition}")
        return self.mark()

    def click_reader(self) -> Callable[[Table], None]:
        """Empties the table CLICKS. Returns a function that adds a file's, which need only ids, time and group."""
        if not self._can_join:
            raise UserError("clicks that are logged apart need an id as the first column of --item, or --group")
        self.db.create(CLICKS, f"FROM ({self._rows()}) LIMIT 0")
        selected = self._selected([feature.staged for feature in self.ids.values()])
        return functools.partial(_read_clicks, logs=self.logs, labels=self.labels, ids=self.ids, selected=selected)

    @property
    def _can_join(self) -> bool:
        return "item" in self.ids or bool(self.logs.group)

    def _selected(self, ids: Sequence[str]) -> str:
        """SQL for a row's `key`, which a click shares with its impression, and for its time and labels."""
        key = f"hash({', '.join([*ids, GROUP])})"
        time = "time" if self.logs.time else "0::DOUBLE"
        return f"{key} AS key, {time} AS time, {', '.join(outcomes.label_names(len(self.labels)))}"

    def _rows(self, prefixes: Sequence[str] = ()) -> str:
        def as_logged(feature: Feature, table: str) -> str:
            if feature.shared or not any(prefixes) or not table.endswith(SOURCE):
                return feature.staged
            return f"substr({feature.staged}, 1 + {list(map(len, prefixes))}[source + 1])"

        return " UNION ALL ".join(
            f"SELECT {self._selected([as_logged(feature, table) for feature in self.ids.values()])}, {PLACE} AS place"
            f" FROM {table} WHERE {self.condition}"
            for table in self.tables
        )

    def mark(self, prefixes: Sequence[str] = ()) -> Joined:
        """Gives the impressions the labels of their rows in the table CLICKS.

        Args:
            prefixes: What the staged ids of each source start with, where they are not shared and the clicks lack it.
        """
        db = self.db
        names = outcomes.label_names(len(self.labels))
        labels = ", ".join(f"bool_or(click.{name}) AS {name}" for name in names)
        clicks = db.together(f"FROM {CLICKS}", "key")
        shown = f"SELECT key, time, place, {sql.THIS_PARTITION} AS home FROM ({self._rows(prefixes)})"
        impressions = f"FROM ({db.together(shown, 'key')}) WHERE key IN (SELECT key FROM ({clicks}))"
        if not self.logs.time:
            in_turn = "SELECT * REPLACE (row_number() OVER (PARTITION BY key ORDER BY {}) AS time) FROM ({})"
            clicks = in_turn.format(", ".join(names), clicks)
            impressions = in_turn.format("place", impressions)
        firsts = (
            f"SELECT key, time, min(place) AS place, arg_min(home, place) AS home FROM ({impressions}) GROUP BY ALL"
        )
        db.create(
            "matched_clicks",
            f"SELECT shown.place, shown.home, count(*) AS clicks, {labels} FROM ({clicks}) click"
            f" ASOF JOIN ({firsts}) shown ON click.key = shown.key AND click.time >= shown.time"
            f" WHERE click.time - shown.time <= {_LONGEST_LAG} GROUP BY shown.place, shown.home",
        )
        matched = db.together("FROM matched_clicks", "home")
        for table in self.tables:
            updates = ", ".join(f"{name} = greatest({table}.{name}, matched.{name})" for name in names)
            db.change(table, f"UPDATE {table} SET {updates} FROM ({matched}) matched WHERE {PLACE} = matched.place")
        total = db.count(f"FROM {CLICKS}")
        sums = db.gather("SELECT sum(clicks)::BIGINT AS clicks FROM matched_clicks")
        return Joined(total, total - int(db.row(f"SELECT coalesce(sum(clicks), 0) FROM ({sums})")[0]))


def _read_clicks(file: Table, logs: Logs, labels: tuple[str, ...], ids: Mapping[str, Feature], selected: str) -> None:
    task = Task((), labels, group=logs.group)
    cells: dict[str, Parsed | str] = {feature.staged: feature.parse(file, logs) for feature in ids.values()}
    cells |= outcomes.parse(file, task, logs, False, [task.group], [None] * len(labels), unlabelled=True)
    cells["time"] = file.time(logs.time, logs.reading.time_format) if logs.time else "0"
    with file.selecting(cells) as query:
        file.db.insert(CLICKS, f"SELECT {selected} FROM ({query}) WHERE label")


def split_counts(db: sql.Database, table: str) -> None:
    """Makes each row of counts a click and a non-click, weighted by their numbers. Both keep the row's `PLACE`."""
    is_mixed = "rating > 0 AND rating < 1"
    changed = "false AS label, weight * (1 - rating) AS weight"
    db.insert(table, f"SELECT * REPLACE ({changed}) FROM {table} WHERE {is_mixed}")
    db.change(table, f"UPDATE {table} SET weight = weight * rating WHERE label AND {is_mixed}")


def refuse_counts_as_ratings(db: sql.Database, table: str, logs: Logs) -> None:
    """Counts of clicks that are read as ratings, with their impressions as the weight, give far too high a rate."""
    parts = db.gather(
        "SELECT bool_and(rating = floor(rating) AND rating BETWEEN 0 AND weight AND label = (rating > 0)) AS fit,"
        f" bool_or(rating = 0) AS has_none, bool_or(rating > 0 AND rating < weight) AS has_some FROM {table}"
    )
    (are_counts,) = db.row(f"SELECT bool_and(fit) AND bool_or(has_none) AND bool_or(has_some) FROM ({parts})")
    if are_counts:
        raise UserError(
            f"{logs.target}, column {logs.task().labels[0]!r}: it looks like a number of clicks out of "
            f"{logs.weight!r}; give --impressions={logs.weight} in place of --weight and --label_threshold"
        )
