"""From raw logs to a folder of prepared data."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.data import continuing, origin, records, sketch, splits, sql, staging, streaming, summary, vocabularies
from cctl_tf.data.encoding import PADDING, Encoder, fingerprint, history_domain, raw_tensors
from cctl_tf.data.histories import Clicks
from cctl_tf.data.manifest import HISTORY, Manifest, domain_of
from cctl_tf.data.parallel import map_ahead
from cctl_tf.data.prepared import MANIFEST, OWN_FILE, Prepared
from cctl_tf.errors import UserError
from cctl_tf.schema import DOMAINS, SOURCE, TARGET
from cctl_tf.settings import Logs, Preparation

_CHUNK_CELLS = 2**21
_POSITIONS = 100
_HASHED_SAMPLE = 100_000


def prepare(
    logs: Logs, output_dir: files.PathLike, preparation: Preparation | None = None, earlier: Prepared | None = None
) -> Prepared:
    """Prepares logs for training, unless the folder already holds just that.

    Args:
        earlier: The data of a run to go on from. Its ids and histories carry on, and its held-out rows now train.

    Raises:
        UserError: The logs cannot be read, or the folder holds something else.
    """
    folder, preparation = os.fspath(output_dir), preparation or Preparation()
    logs.schema()
    described = origin.describe(logs, preparation, earlier.manifest.origin if earlier else None)
    if files.gfile.exists(os.path.join(folder, MANIFEST)):
        data = Prepared(folder)
        if changed := origin.difference(data.manifest.origin["identity"], described["identity"]):
            raise UserError(f"{folder} holds other data: {changed}. Choose another --output_dir")
        return data
    # An upload to an object store may have been cut short, and can simply be made again.
    found = [name for name in files.entries(folder) if not (files.is_remote(folder) and OWN_FILE.fullmatch(name))]
    if found or (files.gfile.exists(folder) and not files.gfile.isdir(folder)):
        raise UserError(f"{folder} is not an empty folder. Choose another --output_dir")

    with sql.Database() as db, files.replacing(folder) as partial:
        earlier_source = [field.name for field in earlier.manifest.logged(SOURCE)] if earlier else None
        new_files = origin.new_files(described)
        staged = staging.stage(db, logs, new_files, earlier_source)
        if skipped := sum(map(len, described["files"].values())) - sum(map(len, new_files.values())):
            staged.notes.append(f"{skipped:,} of the files were learnt by an earlier run, and were skipped.")
        if earlier:
            continuing.check_same_columns(staged, logs, described, earlier.manifest)
            continuing.check_new_rows(db, staged, logs, earlier)
        split = splits.split(db, staged, logs, continuing.carried_rows(db, staged, earlier) if earlier else None)
        fields = (
            earlier.manifest.fields if earlier else vocabularies.build_fields(db, staged, split.rows, logs, preparation)
        )
        tidy = any(db.run(f"SELECT 1 FROM ({query}) WHERE untidy LIMIT 1") for query in staged.rows.values())
        ids = vocabularies.id_names(staged)
        manifest = Manifest(described, fields, ids, {}, logs.list_separator, tidy, source_cut=split.source_cut)
        if logs.stream:
            manifest.streams.update(
                {d: streaming.describe(new_files[d], logs, d, fields[d]) for d in DOMAINS if new_files.get(d)}
            )
        if earlier:
            manifest = dataclasses.replace(
                manifest, tidy_ids=tidy or earlier.manifest.tidy_ids, format=earlier.manifest.format
            )
        held_out = {name: query for name, query in split.rows.items() if name not in DOMAINS} | {SOURCE: split.withheld}
        _Writer(db, Prepared(partial, manifest), preparation, earlier).write(split.rows, held_out, staged.notes)
    return Prepared(folder)


def prepare_refit(data: Prepared, folder: str, preparation: Preparation) -> Prepared:
    """Data that goes on from `data` and trains on its held-out rows. Its validation rows are thus in-sample."""
    if not files.gfile.exists(os.path.join(folder, MANIFEST)):
        with sql.Database() as db, files.replacing(folder) as partial:
            manifest = dataclasses.replace(
                data.manifest, origin=data.manifest.origin | {"refitted": True}, vocabularies={}, splits={}, streams={}
            )
            rows = continuing.held_out(db, data) | {"valid": continuing.copy_held_out(db, data, "valid")}
            writer = _Writer(db, Prepared(partial, manifest), dataclasses.replace(preparation, expire_after=0), data)
            writer.write(rows, {"valid": rows["valid"]}, [])
    return Prepared(folder)


@dataclasses.dataclass
class _Writer:
    """Fills a folder, and the `vocabularies` and `splits` of its manifest."""

    db: sql.Database
    data: Prepared
    preparation: Preparation
    earlier: Prepared | None

    def write(self, rows: Mapping[str, str], held_out: Mapping[str, str], notes: list[str]) -> None:
        data, manifest = self.data, self.data.manifest
        files.gfile.makedirs(data.folder)
        self._write_vocabularies(rows)
        encoders = {domain: data.encoder(domain, histories=False) for domain in DOMAINS}
        clicks = {d: self._clicks(d, rows[d], encoders[d]) for d in DOMAINS if manifest.field(d, HISTORY)}
        knots = self._time_knots(rows[TARGET])
        for name, query in rows.items():
            count = self.db.row(f"SELECT count(*) FROM ({query})")[0]
            batches = self._encode(name, query, encoders[domain_of(name)], clicks, knots)
            manifest.splits[name] = records.write(data.path(name), batches, count)
        for name, query in held_out.items():
            self.db.save(query, os.path.abspath(data.held_out_path(name)))
        described = manifest.summary or summary.summarise(self.db, data, rows, notes)
        trained_on = sketch.Sketch(**self.earlier.manifest.trained_on) if self.earlier else sketch.Sketch()
        for batch in self.db.batches(rows[TARGET], 2**18):
            trained_on = trained_on.add(sketch.fingerprints(batch, manifest.inputs(TARGET), manifest.timed))
        added = {"summary": described, "trained_on": dataclasses.asdict(trained_on), "time_folds": knots is not None}
        files.write_json(data.path(MANIFEST), dataclasses.asdict(manifest) | added)

    def _write_vocabularies(self, rows: Mapping[str, str]) -> None:
        manifest, earlier = self.data.manifest, self.earlier
        fields = [field for domain in DOMAINS for field in manifest.fields[domain]]
        for key in dict.fromkeys(field.vocabulary for field in fields if field.vocabulary):
            hashed = manifest.streamed or any(f.kind == "hashed" for f in fields if f.vocabulary == key)
            before = earlier.manifest.vocabularies[key] if earlier else None
            hashed = before.hashed if before else hashed
            # Only the commonest ids of a hashed column are kept, for the report.
            counted = {d: staging.even_sample(self.db, rows[d], _HASHED_SAMPLE) for d in DOMAINS} if hashed else rows
            ids = vocabularies.count_ids(
                self.db,
                key,
                manifest.fields,
                counted,
                manifest.list_separator,
                earlier.vocabulary(key) if earlier else None,
                self.preparation.expire_after,
            )
            # The selector would fit single users and items to noise, and the report would name them.
            is_id = any(field.vocabulary == key and field.name in manifest.ids[SOURCE].values() for field in fields)
            vocabulary = vocabularies.describe(key, ids, hashed, self.preparation.hash_buckets, may_be_few=not is_id)
            if before:
                vocabulary = before if hashed else dataclasses.replace(vocabulary, few=before.few)
            manifest.vocabularies[key] = vocabulary
            ids = ids[: 16 * vocabularies.FEW_VALUES] if hashed else ids
            pq.write_table(ids, self.data.vocabulary_path(key), use_dictionary=False)

    def _clicks(self, domain: str, query: str, encoder: Encoder) -> Clicks:
        manifest = self.data.manifest
        user, item, history = (manifest.field(domain, name) for name in (*manifest.ids[domain].values(), HISTORY))
        assert user and item and history

        def encode(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            raw = raw_tensors(batch, [user, item])
            users, items = (encoder.encode(field, raw[field.name]).numpy()[:, 0] for field in (user, item))
            return users, batch["time"].to_numpy(), items

        carried = None
        if self.earlier:
            was_user, was_item = (self.data.earlier_indexes(field.vocabulary) for field in (user, item))
            now = np.full(self.earlier.manifest.vocabularies[item.vocabulary].size + 1, PADDING, np.int32)
            now[was_item[was_item >= 0]] = np.flatnonzero(was_item >= 0)
            carried = np.where(was_user[:, None] > 0, now[self.earlier.history(domain)[was_user]], PADDING)
        names = ", ".join(staging.staged_name(field.name) for field in (user, item))
        batches = self.db.batches(f"SELECT {names}, time FROM ({query}) WHERE label", 2**18)
        clicks = Clicks(self.db, map(encode, batches), history.width, carried)
        np.save(self.data.history_path(domain), clicks.latest(manifest.vocabularies[user.vocabulary].size))
        return clicks

    def _time_knots(self, target: str) -> np.ndarray | None:
        """Folds are spans of time, where the target's times are varied enough for that."""
        if not self.data.manifest.timed:
            return None
        knots = np.quantile(splits.sample_times(self.db, target), np.linspace(0, 1, _POSITIONS + 1))
        return knots if len(np.unique(knots)) > _POSITIONS // 2 else None

    def _encode(
        self, split: str, query: str, encoder: Encoder, clicks: Mapping[str, Clicks], knots: np.ndarray | None
    ) -> Iterator[records.Batch]:
        manifest, domain, training = self.data.manifest, domain_of(split), split in DOMAINS
        fields = [f for f in manifest.fields[domain] if not f.derived and (f.served or training)]
        user = manifest.id_field(domain, "user")
        size = max(_CHUNK_CELLS // (1 + sum(manifest.widths(domain).values())), 1024)

        def encode(rows: pa.RecordBatch) -> records.Batch:
            raw, key, time = raw_tensors(rows, fields), rows["key"].to_numpy(), rows["time"].to_numpy(False)
            batch: dict[str, Any] = {name: column.numpy() for name, column in encoder(raw).items()}
            for field in manifest.fields[domain]:
                if field.derived and user:
                    users = batch["ids"][:, manifest.cells(domain, user.name)[0]]
                    history = clicks[history_domain(domain, field)].before(users, time if training else 1e11)
                    batch["ids"][:, manifest.cells(domain, field.name)] = history
            position = (key >> 40) / 2**24 if knots is None else np.interp(time, knots, np.linspace(0, 1, len(knots)))
            return batch | {
                "label": rows["label"].to_numpy(False),
                "weight": rows["weight"].to_numpy(),
                "position": np.minimum(position, 1 - 1e-6),
                "user": (fingerprint(raw[user.name]).numpy() if user else key) % 2**31,
                "time": time,
            }

        return map_ahead(encode, self.db.batches(query, min(size, 2**17)))
