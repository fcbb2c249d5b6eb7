"""From staged events to splits with non-events in them."""

import dataclasses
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
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, events_of

# Together these give about the rows that training reads. The sources' only teach the selector and the mixed tower.
_NON_EVENTS = {TARGET: 32, SOURCE: 4}
_MOST_QUERIES = {TARGET: 20_000, SOURCE: 12_000}
_STRAY_SHARE = 0.01  # Of the training events, which may be late or have a wrong clock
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
        db = self.db
        rows = {}
        for domain in DOMAINS:
            columns = self.columns[domain]
            held_out = [split for split in HELD_OUT if split in events and domain == TARGET]
            log = EventLog.read(db, events[domain], columns)
            chosen = event_logs.choose_queries(log, self.repeats, _MOST_QUERIES[domain], folds)
            table = event_logs.register(db, f"{domain}_folds", place=log.place, **chosen._asdict())
            joined = f"FROM ({events[domain]}) event JOIN {table} USING (place)"
            db.run(f"CREATE TABLE {domain}_events AS SELECT event.*, key {joined} ORDER BY place")
            rows[events_of(domain)] = f"FROM {domain}_events"

            items = f"SELECT *, 1 AS n FROM {domain}_events"
            if domain == TARGET and self.known_items:
                items = sql.union([items, self.known_items])
            pairs = [log.pairs, *(EventLog.read(db, events[split], columns).pairs for split in held_out)]
            drawer = Drawer(db, columns, items, np.sort(np.concatenate(pairs)) if not self.repeats else pairs[0][:0])
            queries = f"SELECT event.*, key {joined} WHERE is_query"
            drawn = drawer.beside(queries, _NON_EVENTS[domain], f"{domain}_drawn")
            discounted = "CASE WHEN label THEN weight * discount ELSE weight END AS weight"
            rows[domain] = (
                f"SELECT drawn.* REPLACE ({discounted}) FROM ({drawn}) drawn"
                f" LEFT JOIN (SELECT place, discount FROM {table} WHERE is_query) USING (place)"
            )
            for split in held_out:
                keyed = f"SELECT *, place AS key FROM ({events[split]})"
                rows[split] = drawer.beside(keyed, _NON_EVENTS[domain], f"{split}_drawn")
        return rows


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
    log = EventLog.read(db, events[TARGET], columns)
    repeats = event_logs.users_repeat(log) if known_repeats is None else known_repeats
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
        earlier = staging.add_carried(db, domain, query)
        if logs.time or not repeats:
            copies.drop_given_again(domain, earlier, staged.rows[domain])
        events[domain] = sql.union([earlier, events[domain]])
    with_sources = copies.drop_from_sources(events[SOURCE], events[TARGET], held_out)

    is_late = "false"
    if logs.time and columns.ids["user"].shared and staged.sources.names:
        # What a user did in a source after their held-out event would show the model that user's future.
        user = columns.ids["user"].staged
        db.run(f"CREATE TABLE held_times AS SELECT {user} AS id, min(time) AS cut FROM ({held_out}) GROUP BY id")
        late = f"SELECT place FROM ({events[SOURCE]}) JOIN held_times ON id = {user} AND id <> '' WHERE time >= cut"
        db.run(f"CREATE TABLE late AS {late}")
        is_late = "place IN (FROM late)"
    if logs.time and logs.valid:  # Held-out files that follow the training events are of the future for every user.
        start = splits.start_of(splits.sample_times(db, held_out))
        if db.row(f"SELECT avg((time > {start!r}::DOUBLE)::INT) FROM ({events[TARGET]})")[0] <= _STRAY_SHARE:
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
    (count,) = db.row(f"DELETE FROM staged_{role} WHERE {columns.ids['item'].staged} = ''")
    if count:
        staged.notes.append(f"{count:,} {role} events have no {columns.id_names['item']}, and were left out.")


def _need_both_ids(columns: Columns, spec: str) -> None:
    if len(columns.ids) < 2:
        raise UserError(f"{spec}: a log of events needs a user and an item id, as the first of --user and of --item")


def _hold_out(db: sql.Database, target: str, columns: Columns, repeats: bool, logs: Logs) -> dict[str, str]:
    roles = (TARGET, "valid") if logs.test else (TARGET, *HELD_OUT)
    log = EventLog.read(db, target, columns)
    too_few = (
        f"{staging.spec_of(logs, TARGET)}: {len(log.place):,} events are too few to split; add some or give --valid"
    )
    if len(log.place) < splits.MIN_ROWS:
        raise UserError(too_few)
    has_other_history = columns.ids["user"].shared and bool(logs.target and logs.source_specs)
    number = event_logs.hold_out(log, repeats, len(roles) - 1, has_other_history)
    if not ((number == 0).any() and (number == 1).any()):
        raise UserError(too_few)
    table = event_logs.register(db, "event_splits", place=log.place, number=number)
    return {
        role: f"FROM ({target}) WHERE place IN (SELECT place FROM {table} WHERE number = {index})"
        for index, role in enumerate(roles)
        if (number == index).any()
    }


def draw_for_sources(db: sql.Database, staged: Staged, logs: Logs) -> None:
    """Under --source_events, stages non-events for each source that has none. They are then rows like any other."""
    columns = staged.columns[SOURCE]
    all_events = f"SELECT source FROM staged_{SOURCE} GROUP BY source HAVING bool_and(label)"
    events = f"FROM ({staged.rows[SOURCE]}) WHERE source IN ({all_events})"
    if not db.count(events):
        return
    _need_both_ids(columns, staging.spec_of(logs, SOURCE))
    drawer = Drawer(db, columns, f"SELECT *, 1 AS n {events}", np.sort(EventLog.read(db, events, columns).pairs))
    drawn = drawer.beside(events, _BESIDE_LABELS, "source_drawn")
    count = staging.add_made(db, SOURCE, f"{drawn} WHERE NOT label")
    staged.notes.append(f"{count:,} non-events were drawn for the sources' events, and count among their rows.")
