"""Each user's best items from a catalogue."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
import tqdm

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import requests
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns
from cctl_tf.io import frames, sql, writers
from cctl_tf.io.parallel import map_ahead
from cctl_tf.io.tables import Table
from cctl_tf.runs.annotate import check_output
from cctl_tf.runs.loading import load
from cctl_tf.serving.scoring import Export
from cctl_tf.settings import Reading

_PAIRS = 16384  # in one call of the model


@dataclasses.dataclass
class _Side:
    """The users or the items: how their features are read, and the columns that go into the output."""

    request: Request
    tables: list[Table]
    kept: list[dict[str, str]]
    as_json: list[str]

    def batches(self) -> Iterator[pa.RecordBatch]:
        for table, columns in zip(self.tables, self.kept, strict=True):
            own = {f"own {place}": cell for place, cell in enumerate(columns.values())}
            yield from requests.batches(table, self.request.cells(table) | own)

    def output(self, rows: pa.RecordBatch, places: np.ndarray) -> dict[str, pa.Array]:
        return {name: rows[f"own {place}"].take(places) for place, name in enumerate(self.kept[0])}


@checked
def recommend(
    model: files.PathLike,
    users: Any,
    items: Any,
    output: files.PathLike,
    top: int = 10,
    reading: Reading | None = None,
    *,
    say: Say | None = None,
) -> int:
    """Writes each user row's `top` items, best first, with the columns of both, `rank` and `score`.

    Item columns come from `items` and all others from `users`, unless only the other has them. The catalogue is held
    in memory, and the pairs never are. Returns the number of rows written.
    """
    if top < 1:
        raise UserError(f"--top must be at least 1, got {top}")
    loaded, output = load(model), os.fspath(output)
    with frames.scratch() as scratch, sql.Database() as db:
        request, export, tell = loaded.request(reading).with_tables(scratch), loaded.export, say or silent
        users, items = scratch.path(users, "users"), scratch.path(items, "items")
        check_output(output, [users, items], request.logs.reading)
        user_tables, item_tables = loaded.open(request, db, users, tell), request.open(db, items, tell)
        of_items = [
            f
            for f in export.inputs
            if (item_tables[0].find(f.name) and not user_tables[0].find(f.name)) or f.token == "item"
        ]

        def side(tables: list[Table], features: list[Any], taken: list[str]) -> _Side:
            history = request.history if any(table.find(export.history_input) for table in user_tables) else None
            columns = Columns(features, export.inputs.id_names)
            own = dataclasses.replace(request, columns=columns, history=history if tables is user_tables else None)
            return _Side(own, tables, *writers.kept_columns(tables, output, taken, request.logs.separator))

        added = ["rank", *export.score_names]
        user_side = side(user_tables, [feature for feature in export.inputs if feature not in of_items], added)
        item_side = side(item_tables, of_items, [*added, *user_side.kept[0]])
        if not len(catalogue := pa.concat_batches(list(item_side.batches()))):
            raise UserError(f"{items}: there are no items")
        if item_id := export.inputs.ids.get("item"):
            catalogue = _each_item_once(catalogue, item_id, tell)
        offered, group = item_side.request.tensors(catalogue), max(_PAIRS // len(catalogue), 1)

        def best(rows: pa.RecordBatch) -> pa.RecordBatch:
            places, scores = _best(export, user_side.request.tensors(rows), len(rows), offered, len(catalogue), top)
            user, rank = np.divmod(np.arange(places.size), places.shape[1])
            found = user_side.output(rows, user) | item_side.output(catalogue, places.ravel()) | {"rank": rank + 1}
            bar.update(len(rows))
            return pa.record_batch(
                found | dict(zip(export.score_names, scores.reshape(-1, len(loaded.labels)).T, strict=True))
            )

        total = sum(db.count(f"SELECT 1 {table.rows}") for table in user_tables) if say else None
        with tqdm.tqdm(total=total, unit="user", leave=False, disable=None if say else True) as bar:
            groups = (
                rows.slice(start, group) for rows in user_side.batches() for start in range(0, max(len(rows), 1), group)
            )
            return writers.write(db, map_ahead(best, groups), output, user_side.as_json + item_side.as_json)


def _each_item_once(catalogue: pa.RecordBatch, item_id: Feature, say: Say) -> pa.RecordBatch:
    """Keeps the last row of each id, which in a log is the newest. Rows with no id all stay."""
    ids = catalogue[item_id.staged]
    codes = pc.dictionary_encode(ids).indices.to_numpy()
    kept = np.array(pc.equal(ids, ""))
    kept[len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]] = True
    if repeats := np.count_nonzero(~kept):
        say(Note(f"{repeats:,} rows of the items repeat a value of {item_id.name}; the last row of each is used."))
    return catalogue.filter(kept)


def _best(
    export: Export, users: dict[str, tf.Tensor], user_count: int, items: dict[str, tf.Tensor], item_count: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each user's best items, [users, top], and their scores, [users, top, labels]. Ties go to the earlier item."""
    labels = len(export.score_names)
    places, scores = np.zeros((user_count, 0), int), np.zeros((user_count, 0, labels), np.float32)
    for start in range(0, item_count, _PAIRS):
        offered = np.arange(start, min(start + _PAIRS, item_count))
        user, item = np.repeat(np.arange(user_count), len(offered)), np.tile(offered, user_count)
        pairs = {
            name: tf.gather(cells, rows)
            for side, rows in ((users, user), (items, item))
            for name, cells in side.items()
        }
        scores = np.concatenate([scores, export(pairs).reshape(user_count, len(offered), labels)], axis=1)
        places = np.concatenate([places, item.reshape(user_count, len(offered))], axis=1)
        kept = tf.math.top_k(scores[:, :, 0], min(top, places.shape[1])).indices.numpy()
        places, scores = np.take_along_axis(places, kept, 1), np.take_along_axis(scores, kept[:, :, None], 1)
    return places, scores
