"""Deleting the staged rows that repeat an event of another log, by the rule of `dataset.events`."""

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import clocks, linkage, outcomes, staging
from cctl_tf.dataset.events import GROUP, Events, Identity
from cctl_tf.dataset.linkage import Fields
from cctl_tf.dataset.staging import Staged
from cctl_tf.errors import UserError
from cctl_tf.features import Feature
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE, TARGET

_CHUNK_ROWS = 2**20


class Repeats:
    """Compares a run's staged logs. Each method takes queries of staged rows, and notes what it has deleted."""

    def __init__(self, db: sql.Database, staged: Staged, logs: Logs) -> None:
        self._db, self._staged, self._logs = db, staged, logs

    def fields(self, domain: str, source: int | None = None) -> Fields:
        """For comparing a domain's rows with each other or, given its number, a `source`'s with the target's."""
        columns, logs = self._staged.columns[domain], self._logs
        common = columns.logged if source is None else self._in_common(source)
        features = [feature.staged for feature in common if feature.served]
        ids = [feature.staged for feature in columns.ids.values() if feature in common]
        others = [feature.staged for feature in common if not feature.served]
        others += [GROUP] if logs.group else []
        others += ["weight"] if logs.weight and not logs.stream else []  # Stored held-out rows may be weighted anew.
        others += [f"details[{number + 1}]" for number in range(len(self._staged.details))]
        precisions = self._staged.precision
        precision = precisions[domain] if source is None else max(precisions.values())
        is_complete = len(features) > 1 or len(features) == len(columns.inputs)
        labels = tuple(outcomes.label_names(len(logs.task().labels)))
        block_ids = ids if len(ids) == 2 else []
        return Fields(block_ids, features, others, precision if logs.time else None, is_complete, labels)

    def _in_common(self, source: int) -> list[Feature]:
        theirs, absent = self._staged.columns[SOURCE], self._staged.absent.get(source, ())
        return [one for one in self._staged.columns[TARGET].logged if theirs.get(one.name) and one.name not in absent]

    def within(self, domain: str, rows: str) -> Identity | None:
        fields = self.fields(domain)
        return linkage.identify(self._db, fields, rows) if fields.features else None

    def drop_held_out(self, training: str, held_out: str) -> Identity | None:
        """Deletes the target's training rows that repeat a held-out row."""
        identity = linkage.identify(self._db, self.fields(TARGET), held_out, training)
        if count := self._delete(TARGET, identity, held_out, training):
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
        if not (fields := self.fields(domain)).features:
            return
        if count := self._delete(domain, linkage.identify(self._db, fields, todays, carried), todays, carried):
            self._staged.notes.append(
                f"{count:,} {domain} rows that the earlier run held out are given again, and count once."
            )

    def drop_from_sources(self, sources: str, training: str, held_out: str) -> list[Identity | None]:
        """Deletes the source rows that repeat a row of the target, and sets right a clock that those show to differ.

        A copy of a training row would count twice, and would show that row its own label.
        """
        target, identities, count = sql.union([training, held_out]), [], 0
        for number, name in enumerate(self._staged.sources.names):
            fields, rows = self.fields(TARGET, number), self._as_logged(sources, number)
            identity = linkage.identify(self._db, fields, target, rows) if fields.features else None
            identities.append(identity)
            # Where a sample has no repeat there are too few to matter in training, and the search can be narrow.
            count += self._delete(SOURCE, identity, target if identity and identity.is_seen else held_out, rows)
            if identity and identity.clock_offset:
                clocks.delay(self._db, f"source = {number}", identity.clock_offset)
                self._staged.clock_offsets[number] += identity.clock_offset
                self._staged.notes.append(
                    f"The source {name} logs the target's events {identity.clock_offset / 3600:.3g} hours earlier, "
                    "so its times were moved on by that."
                )
        if count:
            self._staged.notes.append(f"{count:,} source rows repeat a row of the target, and were left out.")
        return identities

    def _as_logged(self, sources: str, number: int) -> str:
        """One source's rows, less the prefix that keeps its ids apart from those of other sources."""
        rows, separator = f"FROM ({sources}) WHERE source = {number}", self._logs.separator
        prefix = self._staged.sources.prefix(number, self._logs)
        marked, mark = sql.text(separator + prefix), sql.text(separator)
        plain = [
            f"replace({mark} || {one.staged}, {marked}, {mark})[{len(separator) + 1}:] AS {one.staged}"
            for one in self._in_common(number)
            if self._staged.sources.has_prefix(one) and one.vocabulary
        ]
        return f"SELECT * REPLACE ({', '.join(plain)}) {rows}" if plain else rows

    def _delete(self, domain: str, identity: Identity | None, originals: str, others: str) -> int:
        """Deletes those of a domain's rows in `others` that repeat one of the `originals`. Returns their number."""
        if not identity:
            return 0
        db, cells = self._db, f"{identity.key} AS key, coalesce(time, 0) AS time"
        db.run(
            f"CREATE OR REPLACE TABLE candidates AS SELECT place, {cells} FROM ({others})"
            f" WHERE {identity.key} IN (SELECT {identity.key} FROM ({originals}))"
        )
        if not db.count("FROM candidates"):
            return 0
        matched = db.table(f"SELECT {cells} FROM ({originals}) WHERE {identity.key} IN (SELECT key FROM candidates)")
        events = Events(identity, matched["key"].to_numpy(), matched["time"].to_numpy())
        places, numbers = [], []
        for batch in db.batches("FROM candidates", _CHUNK_ROWS):
            found = events.find(batch["key"].to_numpy(), batch["time"].to_numpy())
            places.append(batch["place"].to_numpy()[found >= 0])
            numbers.append(found[found >= 0])
        repeated = np.concatenate(places)[events.drop_crowded(np.concatenate(numbers))]
        db.connection.register("repeated", pa.table({"place": repeated}))
        staging.delete(db, domain, "FROM repeated")
        return len(repeated)
