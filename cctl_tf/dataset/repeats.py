"""Deleting the staged rows that repeat an event of another log, by the rule of `dataset.events`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import clocks, linkage, outcomes, prefixes, staging
from cctl_tf.dataset.events import GROUP, Events, Identity
from cctl_tf.dataset.linkage import Fields
from cctl_tf.dataset.staging import Staged
from cctl_tf.errors import UserError
from cctl_tf.features import Feature
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE, TARGET

_CHUNK_ROWS = 2**20  # Candidates are four numbers each, so this many take 32 MB.
_REPEATED = "repeated_rows"
_SECONDS_PER_HOUR = 3600
_NEARLY_ALL = 0.98  # Of a log of counts without times. Fewer of its rows may equal those of another by chance.


class Repeats:
    """Compares a run's staged logs. Each method takes queries of staged rows, and notes what it has deleted."""

    def __init__(self, db: sql.Database, staged: Staged, logs: Logs) -> None:
        self._db = db
        self._staged = staged
        self._logs = logs

    def fields(self, domain: str, source: int | None = None) -> Fields:
        """The cells by which a domain's rows are compared with each other or, given its number, with a `source`'s."""
        logs = self._logs
        columns = self._staged.columns[domain]
        common = columns.logged if source is None else self._in_common(source)
        features = [feature.staged for feature in common if feature.served]
        ids = [feature.staged for feature in columns.ids.values() if feature in common]
        others = [feature.staged for feature in common if not feature.served]
        if logs.group:
            others.append(GROUP)
        if logs.weight:
            others.append("weight")
        others += [f"details[{index + 1}]" for index in range(len(self._staged.details))]
        precision = self._staged.precision[domain] if source is None else max(self._staged.precision.values())
        return Fields(
            ids=ids if len(ids) == 2 else [],
            features=features,
            others=others,
            precision=precision if logs.time else None,
            is_complete=len(features) > 1 or len(features) == len(columns.inputs),
            labels=tuple(outcomes.label_names(len(logs.task().labels))),
        )

    def _in_common(self, source: int) -> list[Feature]:
        """The target's features that the source with this number has too."""
        in_sources = {feature.name for feature in self._staged.columns[SOURCE]}
        in_source = in_sources - self._staged.absent.get(source, set())
        return [feature for feature in self._staged.columns[TARGET].logged if feature.name in in_source]

    def within(self, domain: str, rows: str) -> Identity | None:
        """Finds how the rows of one log repeat each other. It deletes nothing."""
        fields = self.fields(domain)
        return linkage.identify(self._db, fields, rows) if fields.features else None

    def drop_held_out(self, training: str, held_out: str) -> Identity | None:
        """Deletes the target's training rows that repeat a held-out row."""
        fields = self.fields(TARGET)
        identity = linkage.identify(self._db, fields, held_out, training)
        count = self._delete(TARGET, fields, identity, held_out, training)
        if count:
            logs = self._logs
            given = " or ".join(filter(None, [logs.valid, logs.test])) or "the held-out rows"
            if not self._db.count(training):
                raise UserError(
                    f"{logs.target}: no training row is left, because all {count:,} repeat a row of {given}"
                )
            self._staged.notes.append(f"{count:,} target rows repeat a row of {given}, and were kept out of training.")
        return identity

    def drop_given_again(self, domain: str, carried: str, todays: str) -> None:
        """Deletes the rows that an earlier run held out and that today's logs have too."""
        fields = self.fields(domain)
        if self._logs.impressions:  # The two rows of a count differ in their label, and would pass for two visits.
            count = self.drop_same(domain, todays, carried)
        elif fields.features and self._db.count(carried):
            count = self._delete(domain, fields, linkage.identify(self._db, fields, todays, carried), todays, carried)
        else:
            count = 0
        if count:
            self._staged.notes.append(
                f"{count:,} {domain} rows that the earlier run held out are given again, and count once."
            )

    def drop_same(self, domain: str, originals: str, rows: str) -> int:
        """Deletes those `rows` that are the very `originals` read again, one for each. Returns their number.

        With exact times, labels do not count, as a click may arrive late. Without, rows may be equal by chance, so the
        labels must be equal too, and must not show the rows to be separate visits.
        """
        db = self._db
        fields = self.fields(domain)
        if not fields.features:
            return 0
        has_exact_times = fields.precision is not None and fields.precision < _SECONDS_PER_HOUR
        cells = [*fields.features, *fields.others, "source"]
        if fields.precision is not None:
            cells.append(f"floor(time / {max(fields.precision, 1)})")
        if self._logs.impressions or not has_exact_times:
            cells += ["label", "weight"] if self._logs.impressions else ["label"]
        key = f"hash({', '.join(cells)})"
        keyed = fields.together(db, f"SELECT place, {key} AS key, {sql.THIS_PARTITION} AS home FROM ({rows})")
        original_keys = fields.together(db, f"SELECT {key} AS key FROM ({originals})")
        db.create(
            "given_before",
            f"SELECT key, count(*) AS n FROM ({original_keys}) WHERE key IN (SELECT key FROM ({keyed})) GROUP BY 1",
        )
        if not db.has_rows("FROM given_before"):
            return 0
        db.create(
            "same_rows",
            f"SELECT place, home FROM ({keyed}) JOIN given_before USING (key)"
            " QUALIFY row_number() OVER (PARTITION BY key ORDER BY place) <= n",
        )
        count = db.count("FROM same_rows")
        if self._logs.impressions:  # The labels of a count's two rows say nothing about visits.
            are_same = fields.precision is not None or count >= _NEARLY_ALL * min(db.count(rows), db.count(originals))
        else:
            are_same = has_exact_times or bool(linkage.identify(db, fields, originals, rows))
        if not are_same:
            return 0
        staging.delete(db, domain, f"SELECT place FROM ({fields.returned(db, 'FROM same_rows')})")
        return count

    def drop_known_from_sources(self, identities: Sequence[Identity | None], target: str) -> None:
        """As `drop_from_sources`, by the identities that it found. A few new rows could not show them."""
        count = 0
        for number, identity in enumerate(identities):
            if identity and identity.is_seen:
                rows = self._as_logged(self._staged.rows[SOURCE], number)
                count += self._delete(SOURCE, self.fields(TARGET, number), identity, target, rows)
        self._note_source_repeats(count)

    def _note_source_repeats(self, count: int) -> None:
        if count:
            self._staged.notes.append(f"{count:,} source rows repeat a row of the target, and were left out.")

    def drop_from_sources(self, sources: str, training: str, held_out: str) -> list[Identity | None]:
        """Deletes the source rows that repeat a row of the target, and sets right a clock that those show to differ.

        A copy of a training row would count twice, and would show that row its own label.
        """
        target = sql.union([training, held_out])
        identities = []
        count = 0
        for number, name in enumerate(self._staged.sources.names):
            fields = self.fields(TARGET, number)
            rows = self._as_logged(sources, number)
            identity = linkage.identify(self._db, fields, target, rows) if fields.features else None
            identities.append(identity)
            # Where a sample has no repeat there are too few to matter in training, and the search can be narrow.
            originals = target if identity and identity.is_seen else held_out
            count += self._delete(SOURCE, fields, identity, originals, rows)
            if identity and identity.clock_offset:
                clocks.delay(self._db, {f"source = {number}": identity.clock_offset})
                self._staged.clock_offsets[number] += identity.clock_offset
                self._staged.notes.append(
                    f"The source {name} logs the target's events {identity.clock_offset / _SECONDS_PER_HOUR:.3g} "
                    "hours earlier, so its times were moved on by that."
                )
        self._note_source_repeats(count)
        return identities

    def _as_logged(self, sources: str, number: int) -> str:
        """A query of one source's rows, without the prefix that keeps its ids apart from those of other sources."""
        rows = f"FROM ({sources}) WHERE source = {number}"
        prefix = self._staged.sources.prefix(number, self._logs)
        replacements = [
            f"{prefixes.remove_in_sql(feature.staged, feature, prefix, self._logs.separator)} AS {feature.staged}"
            for feature in self._in_common(number)
            if self._staged.sources.has_prefix(feature)
        ]
        return f"SELECT * REPLACE ({', '.join(replacements)}) {rows}" if replacements else rows

    def _delete(self, domain: str, fields: Fields, identity: Identity | None, originals: str, others: str) -> int:
        """Deletes those of a domain's rows in `others` that repeat one of the `originals`. Returns their number."""
        if not identity:
            return 0
        db = self._db
        cells = f"{identity.key} AS key, coalesce(time, 0) AS time"
        originals = fields.together(db, f"SELECT {cells} FROM ({originals})")
        others = fields.together(db, f"SELECT place, {sql.THIS_PARTITION} AS home, {cells} FROM ({others})")
        count = sum(db.apply(_find_repeats, identity, originals, others, changes=[_REPEATED]))
        if count:
            staging.delete(db, domain, f"SELECT place FROM ({fields.returned(db, f'FROM {_REPEATED}')})")
        return count


def _find_repeats(db: sql.Database, identity: Identity, originals: str, others: str) -> int:
    """Fills the table _REPEATED with the `place` and `home` of those `others` that repeat an original; counts them."""
    # DuckDB narrows both logs to the rows with a key in common, so that only those are held in memory.
    db.create("candidates", f"FROM ({others}) WHERE key IN (SELECT key FROM ({originals}))")
    if not db.has_rows("FROM candidates"):
        db.create(_REPEATED, "SELECT place, home FROM candidates")
        return 0
    matched = db.table(f"FROM ({originals}) WHERE key IN (SELECT key FROM candidates)")
    events = Events(identity, matched["key"].to_numpy(), matched["time"].to_numpy())
    repeats = []
    original_indexes = []
    for batch in db.batches("FROM candidates", _CHUNK_ROWS):
        original = events.find(batch["key"].to_numpy(), batch["time"].to_numpy())
        repeats.append(batch.select(["place", "home"]).filter(original >= 0))
        original_indexes.append(original[original >= 0])
    repeated = pa.Table.from_batches(repeats).filter(events.drop_crowded(np.concatenate(original_indexes)))
    db.connection.register("found_repeats", repeated)
    db.create(_REPEATED, "FROM found_repeats")
    return len(repeated)
