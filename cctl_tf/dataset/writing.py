"""Filling a folder of prepared data: vocabularies, histories and records."""

import dataclasses
import functools
import os
from collections.abc import Mapping

import numpy as np

from cctl_tf.dataset import catalogue, encoding, kept, outcomes, records, summary, vocabularies
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.sketch import Sketch
from cctl_tf.features import tensors
from cctl_tf.features.kinds.history import HISTORY
from cctl_tf.io import sql
from cctl_tf.settings import Preparation
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Source, events_of


@dataclasses.dataclass
class Writer:
    """Writes the folder of `data`, and completes its manifest, which it leaves to the caller to store.

    Attributes:
        earlier: The data that it goes on from, if any.
        is_update: Whether vocabularies get room to spare. Such data keeps no rows, and counts none of its own.
    """

    db: sql.Database
    data: Prepared
    preparation: Preparation
    earlier: Prepared | None
    is_update: bool = False

    def write(self, rows: Mapping[str, str], withheld: str, notes: list[str], unkeyed: Mapping[str, str]) -> None:
        """Writes the vocabularies, the catalogue, the kept rows, the histories, the records and the held-out rows.

        Args:
            rows: A query of the staged rows of each split, with their fold keys.
            withheld, unkeyed: As in `Splits`. The first is empty for data that holds no source rows back.
            notes: What the summary should tell the user.
        """
        db = self.db
        data = self.data
        manifest = data.manifest
        manifest.partitions = db.partitions
        plain = {**rows, **unkeyed}
        logged = plain | {domain: plain[events_of(domain)] for domain in DOMAINS if manifest.has_events}
        held_out = {split: rows[split] for split in HELD_OUT if split in rows}
        if withheld:
            db.apply(_save_withheld_rows, data, withheld)
        training = {domain: logged[domain] for domain in DOMAINS}
        vocabularies.write(db, data, training, self.preparation, self.earlier, self.is_update)
        catalogue.write(db, data, logged[TARGET], [] if manifest.origin.refitted else held_out.values(), self.earlier)
        if not self.is_update:
            kept.write(db, data, logged, self.earlier, self.preparation.kept_rows)

        self._write_training_rows({split: query for split, query in rows.items() if split not in held_out}, plain)
        if held_out:
            gathered = {split: db.gather(query) for split, query in held_out.items()}
            for split, totals in db.apply_once(encoding.encode_held_out_rows, data, gathered).items():
                manifest.splits[split] = records.split_of([totals])
        self._describe_sources(plain[SOURCE], logged[SOURCE])
        manifest.summary = manifest.summary or summary.summarise(db, data, logged, notes)

    def _write_training_rows(self, rows: Mapping[str, str], plain: Mapping[str, str]) -> None:
        """Writes each partition's records, and then the table of each user's latest clicks."""
        data = self.data
        manifest = data.manifest
        shards = {split: records.deal_shards(self.db.counts(plain[split])) for split in rows}
        earlier = {domain: self._earlier_history(domain) for domain in DOMAINS if manifest.columns[domain].get(HISTORY)}
        parts = self.db.apply(encoding.encode_training_rows, data, rows, shards, earlier)

        before = self.earlier.manifest.trained_on if self.earlier else Sketch()
        manifest.trained_on = functools.reduce(Sketch.merge, (part.trained_on for part in parts), before)
        for split in rows:
            manifest.splits[split] = records.split_of([part.totals[split] for part in parts])
            if manifest.origin.refitted and self.earlier and split in DOMAINS:
                # A few further rows must weigh as they would have among the earlier ones.
                mean_weight = self.earlier.manifest.splits[split].mean_weight
                manifest.splits[split] = dataclasses.replace(manifest.splits[split], mean_weight=mean_weight)
        for domain, table in earlier.items():
            columns = manifest.columns[domain]
            if table is None:
                shape = manifest.vocabularies[columns.ids["user"].vocabulary].size, columns[HISTORY].width
                table = np.full(shape, tensors.PADDING, np.int32)
            for part in parts:
                users, latest = part.histories[domain]
                table[users] = latest
            np.save(data.history_path(domain), table)

    def _earlier_history(self, domain: str) -> np.ndarray | None:
        """The earlier data's histories in today's indexes of users and items, [users, length]."""
        if not self.earlier:
            return None
        manifest = self.data.manifest
        user, item = manifest.columns[domain].ids.values()
        old_user = self.data.earlier_indexes(user.vocabulary)
        old_item = self.data.earlier_indexes(item.vocabulary)
        old_size = self.earlier.manifest.vocabularies[item.vocabulary].size
        # The extra entry at the end is where PADDING, which is −1, finds itself again.
        new_item = np.full(old_size + 1, tensors.PADDING, np.int32)
        new_item[old_item[old_item > 0]] = np.flatnonzero(old_item > 0)
        old = self.earlier.history(domain)
        histories = np.full((manifest.vocabularies[user.vocabulary].size, old.shape[1]), tensors.PADDING, np.int32)
        # Histories are padded on the left, so a user with any click has one in the last place.
        known = np.flatnonzero((old_user > 0) & (old[:, -1] != tensors.PADDING)[old_user])
        moved = new_item[old[old_user[known]]]
        # A forgotten item leaves a gap, which the older clicks move up into.
        with_gaps = np.flatnonzero(((moved[:, :-1] > 0) & (moved[:, 1:] <= 0)).any(axis=1))
        order = np.argsort(moved[with_gaps] > 0, axis=1, kind="stable")
        moved[with_gaps] = np.take_along_axis(moved[with_gaps], order, axis=1)
        histories[known] = moved
        return histories

    def _describe_sources(self, rows: str, logged: str) -> None:
        """Sets each source's rows and click rates. In logs of events, its rows are those that were `logged`."""
        manifest = self.data.manifest
        label_count = len(manifest.task.labels)
        totals = outcomes.rates(self.db, rows, label_count)
        if manifest.has_events:
            counts = outcomes.rates(self.db, logged, label_count)
            totals = {number: (count, totals.get(number, (0, [None]))[1]) for number, (count, _) in counts.items()}
        manifest.sources = [
            Source(source.name, *totals.get(number, (0, [None] * label_count)))
            for number, source in enumerate(manifest.sources)
        ]


def _save_withheld_rows(db: sql.Database, data: Prepared, query: str) -> None:
    path = os.path.abspath(data.held_out_path(SOURCE, db.partition))
    db.save_in_order(f"SELECT * EXCLUDE (number) FROM ({query})", path)
