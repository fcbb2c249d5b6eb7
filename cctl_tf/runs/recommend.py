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

_PAIRS = 16384  # (user, item) pairs in one call of the model, which bounds the memory whatever the catalogue's size.


@dataclasses.dataclass
class _Side:
    """The users or the items: how their features are read, and the columns that are copied into the output.

    Attributes:
        copied: For each table, the SQL of each copied column by its name in the output.
        as_json: The copied columns that hold JSON, to be written as it is.
    """

    request: Request
    tables: list[Table]
    copied: list[dict[str, str]]
    as_json: list[str]

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yields the features and the copied columns. Those go under aliases, so that no two names clash."""
        for table, columns in zip(self.tables, self.copied, strict=True):
            aliased = {f"own {index}": cell for index, cell in enumerate(columns.values())}
            yield from requests.batches(table, self.request.cells(table) | aliased)

    def output(self, rows: pa.RecordBatch, row_indexes: np.ndarray) -> dict[str, pa.Array]:
        """Returns the copied columns of some rows of a batch, under their names in the output."""
        return {name: rows[f"own {index}"].take(row_indexes) for index, name in enumerate(self.copied[0])}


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
    loaded = load(model)
    export = loaded.export
    output = os.fspath(output)
    tell = say or silent
    with frames.scratch() as scratch, sql.Database() as db:
        request = loaded.request(reading).with_tables(scratch)
        users = scratch.path(users, "users")
        items = scratch.path(items, "items")
        check_output(output, [users, items], request.logs.reading)
        user_tables = loaded.open(request, db, users, tell)
        item_tables = request.open(db, items, tell)
        user_side, item_side = _sides(export, request, user_tables, item_tables, output)

        catalogue = pa.concat_batches(list(item_side.batches()))
        if not len(catalogue):
            raise UserError(f"{items}: there are no items")
        if item_id := export.inputs.ids.get("item"):
            catalogue = _each_item_once(catalogue, item_id, tell)
        item_tensors = item_side.request.tensors(catalogue)
        users_per_call = max(_PAIRS // len(catalogue), 1)

        def user_batches() -> Iterator[pa.RecordBatch]:
            for rows in user_side.batches():
                for start in range(0, max(len(rows), 1), users_per_call):  # An empty batch still gives the columns.
                    yield rows.slice(start, users_per_call)

        def recommendations(rows: pa.RecordBatch) -> pa.RecordBatch:
            user_tensors = user_side.request.tensors(rows)
            best_items, scores = _best(export, user_tensors, len(rows), item_tensors, len(catalogue), top)
            user_indexes, ranks = np.divmod(np.arange(best_items.size), best_items.shape[1])
            columns = user_side.output(rows, user_indexes) | item_side.output(catalogue, best_items.ravel())
            columns["rank"] = ranks + 1
            columns |= dict(zip(export.score_names, scores.reshape(-1, len(loaded.labels)).T, strict=True))
            progress.update(len(rows))
            return pa.record_batch(columns)

        user_count = sum(db.count(f"SELECT 1 {table.rows}") for table in user_tables) if say else None
        with tqdm.tqdm(total=user_count, unit="user", leave=False, disable=None if say else True) as progress:
            batches = map_ahead(recommendations, user_batches())
            return writers.write(db, batches, output, user_side.as_json + item_side.as_json)


def _sides(
    export: Export, request: Request, user_tables: list[Table], item_tables: list[Table], output: str
) -> tuple[_Side, _Side]:
    """Shares the export's inputs out between the users and the items, and returns the two sides in that order."""

    def is_of_items(feature: Feature) -> bool:
        only_items_have_it = item_tables[0].find(feature.name) and not user_tables[0].find(feature.name)
        return bool(only_items_have_it) or feature.token == "item"

    def side(tables: list[Table], features: list[Feature], taken_names: list[str], histories: list[Feature]) -> _Side:
        columns = Columns(features, export.inputs.id_names)
        side_request = dataclasses.replace(request, columns=columns, histories=histories)
        copied, as_json = writers.kept_columns(tables, output, taken_names, request.logs.separator)
        return _Side(side_request, tables, copied, as_json)

    item_features = [feature for feature in export.inputs if is_of_items(feature)]
    user_features = [feature for feature in export.inputs if feature not in item_features]
    histories = [history for history in request.histories if any(table.find(history.name) for table in user_tables)]
    added_names = ["rank", *export.score_names]
    user_side = side(user_tables, user_features, added_names, histories)
    item_side = side(item_tables, item_features, [*added_names, *user_side.copied[0]], histories=[])
    return user_side, item_side


def _each_item_once(catalogue: pa.RecordBatch, item_id: Feature, say: Say) -> pa.RecordBatch:
    """Keeps the last row of each id, which in a log is the newest. Rows with no id all stay."""
    ids = catalogue[item_id.staged]
    codes = pc.dictionary_encode(ids).indices.to_numpy()
    kept = np.array(pc.equal(ids, ""))
    _, first_from_end = np.unique(codes[::-1], return_index=True)
    kept[len(codes) - 1 - first_from_end] = True
    if repeats := np.count_nonzero(~kept):
        say(Note(f"{repeats:,} rows of the items repeat a value of {item_id.name}; the last row of each is used."))
    return catalogue.filter(kept)


def _best(
    export: Export, users: dict[str, tf.Tensor], user_count: int, items: dict[str, tf.Tensor], item_count: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indexes of each user's best items, [users, top], and their scores, [users, top, labels].

    The items are scored a chunk at a time, and only the best so far are kept. They are ranked by the first label, and
    ties go to the earlier item.
    """
    label_count = len(export.score_names)
    best_items = np.zeros((user_count, 0), int)
    best_scores = np.zeros((user_count, 0, label_count), np.float32)
    for start in range(0, item_count, _PAIRS):
        chunk = np.arange(start, min(start + _PAIRS, item_count))
        pair_users = np.repeat(np.arange(user_count), len(chunk))
        pair_items = np.tile(chunk, user_count)
        pairs = {name: tf.gather(cells, pair_users) for name, cells in users.items()}
        pairs |= {name: tf.gather(cells, pair_items) for name, cells in items.items()}
        chunk_scores = export(pairs).reshape(user_count, len(chunk), label_count)

        candidates = np.concatenate([best_items, pair_items.reshape(user_count, len(chunk))], axis=1)
        scores = np.concatenate([best_scores, chunk_scores], axis=1)
        kept = tf.math.top_k(scores[:, :, 0], min(top, candidates.shape[1])).indices.numpy()
        best_items = np.take_along_axis(candidates, kept, 1)
        best_scores = np.take_along_axis(scores, kept[:, :, None], 1)
    return best_items, best_scores
