"""From staged events to splits with non-events in them."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from cctl_tf.dataset import event_logs, splits, staging
from cctl_tf.dataset.event_logs import EventLog
from cctl_tf.dataset.events import Links
from cctl_tf.dataset.non_events import Drawer
from cctl_tf.dataset.repeats import Repeats
from cctl_tf.dataset.splits import Splits
from cctl_tf.dataset.staging import Staged
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, domain_of, events_of

# Together these give about the rows that training reads. The sources' only teach the selector and the mixed tower.
_NON_EVENTS = {TARGET: 32, SOURCE: 4}
_MOST_QUERIES = {TARGET: 20_000, SOURCE: 12_000}
_STRAY_SHARE = 0.01  # Of the training events, which may be late or have a wrong clock
_ROWS_PER_ITEM = 4  # With partitions, the events of each item whose item columns its non-events may bring
_BESIDE_LABELS = 2  # The non-events of each source event under --source_events, where every event gets some


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Chooses queries, and draws their non-events.

    Attributes:
        repeats: Whether users repeat. If not, no item that a user has had is drawn for them.
        known_items: A query of the target's earlier catalogue, as `Drawer.items`; or empty.
    """

    db: sql.Database
    columns: Mapping[str, Columns]
    repeats: bool
    known_items: str = ""

    def rows(self, events: Mapping[str, str], folds: int = event_logs.QUERY_FOLDS) -> dict[str, str]:
        """From the events of each split to its rows, and to the `events_of` each domain. All have a fold `key`."""
        rows: dict[str, str] = {}
        for domain in DOMAINS:
            columns = self.columns[domain]
            own = {
                split: events[split] for split in (domain, *HELD_OUT) if split in events and domain_of(split) == domain
            }
            names = {split: f"sampled_{index}_{domain}" for index, split in enumerate([events_of(domain), *own])}
            items = self._items(domain, events[domain]) if self.db.partitions > 1 else ""
            known_items = self.known_items if domain == TARGET else ""
            most = math.ceil(_MOST_QUERIES[domain] / self.db.partitions)
            sampling = _Sampling(domain, columns, self.repeats, most, folds, items, known_items)
            self.db.apply(_draw_non_events, sampling, own, names, changes=list(names.values()))
            rows |= {split: f"FROM {table}" for split, table in names.items()}
        return rows

    def _items(self, domain: str, events: str) -> str:
        """Gives every partition a few events of each item, as the `items` of a `Drawer`."""
        db = self.db
        item = self.columns[domain].ids.get("item")
        if not item:
            return ""

        def few(rows: str) -> str:
            of_item = f"PARTITION BY source, {item.staged}"
            n = f"sum(n) OVER ({of_item}) / least(count(*) OVER ({of_item}), {_ROWS_PER_ITEM}) AS n"
            is_kept = f"row_number() OVER ({of_item} ORDER BY place) <= {_ROWS_PER_ITEM}"
            return f"SELECT * REPLACE ({n}) FROM ({rows}) QUALIFY {is_kept}"

        cells = [feature.staged for feature in self.columns[domain].logged if feature.token == "item"]
        rows = f"SELECT {', '.join(cells)}, place, source, 1::DOUBLE AS n FROM ({events})"
        db.broadcast(f"items_of_{domain}", db.gather(few(db.together(rows, f"hash({item.staged})", few))))
        return f"FROM items_of_{domain}"


@dataclasses.dataclass(frozen=True)
class _Sampling:
    """What a partition needs to sample one domain.

    Attributes:
        most, folds: As for `choose_queries`.
        items: The `Drawer.items` of all partitions; empty if there is only one.
    """

    domain: str
    columns: Columns
    repeats: bool
    most: int
    folds: int
    items: str
    known_items: str


def _draw_non_events(
    db: sql.Database, sampling: _Sampling, events: Mapping[str, str], tables: Mapping[str, str]
) -> None:
    """Creates the table of each of a domain's splits, from the `events` of each."""
    domain = sampling.domain
    columns = sampling.columns
    held_out = [split for split in events if split != domain]
    log = EventLog.read(db, events[domain], columns)
    elsewhere = None
    if sampling.items:
        item = columns.ids["item"].staged
        elsewhere = db.table(
            f"SELECT hash({item}) FROM (SELECT {item}, n FROM ({sampling.items})"
            f" UNION ALL SELECT {item}, -1 FROM ({events[domain]})) GROUP BY {item} HAVING round(sum(n)) > 0"
        )[0].to_numpy()
    chosen = event_logs.choose_queries(log, sampling.repeats, sampling.most, sampling.folds, elsewhere)
    folds = event_logs.register(db, f"{domain}_folds", place=log.place, **chosen._asdict())
    joined = f"FROM ({events[domain]}) event JOIN {folds} USING (place)"
    db.create(tables[events_of(domain)], f"SELECT event.*, key {joined} ORDER BY place")

    items = sampling.items or f"SELECT *, 1 AS n FROM {tables[events_of(domain)]}"
    if sampling.known_items:
        items = sql.union([items, sampling.known_items])
    pairs = [log.pairs, *(EventLog.read(db, events[split], columns).pairs for split in held_out)]
    drawer = Drawer(db, columns, items, pairs[0][:0] if sampling.repeats else np.sort(np.concatenate(pairs)))
    drawn = drawer.beside(f"SELECT event.*, key {joined} WHERE is_query", _NON_EVENTS[domain], f"{domain}_drawn")
    discounted = "CASE WHEN label THEN weight * discount ELSE weight END AS weight"
    db.create(
        tables[domain],
        f"SELECT drawn.* REPLACE ({discounted}) FROM ({drawn}) drawn"
        f" LEFT JOIN (SELECT place, discount FROM {folds} WHERE is_query) USING (place) ORDER BY place",
    )
    for split in held_out:
        keyed = f"SELECT *, place AS key FROM ({events[split]})"
        db.create(tables[split], drawer.beside(keyed, _NON_EVENTS[domain], f"{split}_drawn"))


def _count_repeats(db: sql.Database, events: str, columns: Columns) -> event_logs.Repetition:
    return event_logs.Repetition.of(EventLog.read(db, events, columns))


def split(
    db: sql.Database,
    staged: Staged,
    logs: Logs,
    carried: dict[str, str] | None,
    known_repeats: bool | None,
    known_items: str,
) -> Splits:
    """What `splits.split` does for labelled logs. A warm start gives what the earlier run knew."""
    splits.check_disjoint_files(logs)
    events = dict(staged.rows)
    drop_blank_items(db, staged, logs)
    columns = staged.columns[TARGET]
    repeats = known_repeats
    if repeats is None:
        repeats = event_logs.users_repeat(db.apply(_count_repeats, events[TARGET], columns))
    if repeats:
        staged.notes.append("Users come back to items, so what a user has had may be recommended again.")
    copies = Repeats(db, staged, logs)
    given = [events[role] for role in HELD_OUT if role in events]
    if given:
        copies.drop_held_out(events[TARGET], sql.union(given))
    if not logs.valid:
        events |= _hold_out(db, events[TARGET], columns, repeats, logs)
    held_out = sql.union(events[role] for role in HELD_OUT if role in events)
    for domain, query in (carried or {}).items():
        earlier = staging.add_carried(db, staged, domain, query)
        if logs.time or not repeats:
            copies.drop_given_again(domain, earlier, staged.rows[domain])
        events[domain] = sql.union([earlier, events[domain]])
    with_sources = copies.drop_from_sources(events[SOURCE], events[TARGET], held_out)

    is_late = "false"
    if logs.time and columns.ids["user"].shared and staged.sources.names:
        # What a user did in a source after their held-out event would show the model that user's future.
        user = columns.ids["user"].staged
        db.create("held_times", f"SELECT {user} AS id, min(time) AS cut FROM ({held_out}) GROUP BY id")
        late = f"SELECT place FROM ({events[SOURCE]}) JOIN held_times ON id = {user} AND id <> '' WHERE time >= cut"
        db.create("late_events", late)
        is_late = "place IN (FROM late_events)"
    if logs.time and logs.valid:  # Held-out files that follow the training events are of the future for every user.
        start = splits.start_of(splits.sample_times(db, held_out))
        later = db.count(f"FROM ({events[TARGET]}) WHERE time > {start!r}::DOUBLE")
        if later <= _STRAY_SHARE * db.count(events[TARGET]):
            is_late += f" OR time >= {start!r}::DOUBLE"
    withheld = f"SELECT *, place AS key FROM ({events[SOURCE]}) WHERE {is_late}"
    events[SOURCE] = f"FROM ({events[SOURCE]}) WHERE NOT ({is_late})"
    rows = Sampler(db, staged.columns, repeats, known_items).rows(events)
    return Splits(rows, withheld, None, {}, Links(None, with_sources), repeats)


def drop_blank_items(db: sql.Database, staged: Staged, logs: Logs) -> None:
    for role in staged.rows:
        _drop_blank_items(db, staged, logs, role)


def _drop_blank_items(db: sql.Database, staged: Staged, logs: Logs, role: str) -> None:
    if not db.count(staged.rows[role]):
        return
    columns = staged.columns[SOURCE if role == SOURCE else TARGET]
    _need_both_ids(columns, staging.spec_of(logs, role))
    blank = f"FROM staged_{role} WHERE {columns.ids['item'].staged} = ''"
    if db.has_rows(blank):
        count = db.change(f"staged_{role}", f"DELETE {blank}")
        staged.notes.append(f"{count:,} {role} events have no {columns.id_names['item']}, and were left out.")


def _need_both_ids(columns: Columns, spec: str) -> None:
    if len(columns.ids) < 2:
        raise UserError(f"{spec}: a log of events needs a user and an item id, as the first of --user and of --item")


def _hold_out(db: sql.Database, target: str, columns: Columns, repeats: bool, logs: Logs) -> dict[str, str]:
    roles = (TARGET, "valid") if logs.test else (TARGET, *HELD_OUT)
    has_other_history = columns.ids["user"].shared and bool(logs.target and logs.source_specs)
    arguments = target, columns, repeats, len(roles) - 1, has_other_history, db.partitions
    sizes = np.sum(db.apply(_choose_held_out_events, *arguments, changes=["event_splits"]), axis=0)
    if sizes.sum() < splits.MIN_ROWS or not sizes[:2].all():
        raise UserError(
            f"{staging.spec_of(logs, TARGET)}: {sizes.sum():,} events are too few to split; add some or give --valid"
        )
    return {
        role: f"FROM ({target}) WHERE place IN (SELECT place FROM event_splits WHERE split = {index})"
        for index, role in enumerate(roles)
        if sizes[index]
    }


def _choose_held_out_events(
    db: sql.Database,
    target: str,
    columns: Columns,
    repeats: bool,
    splits: int,
    has_other_history: bool,
    partitions: int,
) -> np.ndarray:
    """Creates the table of each event's split, and returns the events in each, [1 + splits]."""
    log = EventLog.read(db, target, columns)
    split = event_logs.hold_out(log, repeats, splits, has_other_history, partitions)
    event_logs.register(db, "event_splits", place=log.place, split=split)
    return np.bincount(split, minlength=1 + splits)


def draw_for_sources(db: sql.Database, staged: Staged, logs: Logs) -> None:
    """Under --source_events, stages non-events for each source that has none. They are then rows like any other."""
    columns = staged.columns[SOURCE]
    labels = db.gather(f"SELECT DISTINCT source, label FROM staged_{SOURCE}")
    numbers = [number for (number,) in db.run(f"SELECT source FROM ({labels}) GROUP BY source HAVING bool_and(label)")]
    if not numbers:
        return
    _need_both_ids(columns, staging.spec_of(logs, SOURCE))
    events = f"FROM ({staged.rows[SOURCE]}) WHERE source IN {sorted(numbers)}"
    db.apply(_draw_beside_labels, events, columns, changes=["source_non_events"])
    count = staging.add_made(db, staged, SOURCE, "FROM source_non_events")
    staged.notes.append(f"{count:,} non-events were drawn for the sources' events, and count among their rows.")


def _draw_beside_labels(db: sql.Database, events: str, columns: Columns) -> None:
    """Each partition draws from its own events, which are those of a random sample of the users."""
    drawer = Drawer(db, columns, f"SELECT *, 1 AS n {events}", np.sort(EventLog.read(db, events, columns).pairs))
    db.create("source_non_events", f"FROM ({drawer.beside(events, _BESIDE_LABELS, 'source_drawn')}) WHERE NOT label")
