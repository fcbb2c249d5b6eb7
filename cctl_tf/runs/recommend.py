"""Each user's best items from a catalogue."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tqdm

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import requests
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.features import Feature, tensors
from cctl_tf.features.columns import Columns
from cctl_tf.io import frames, readers, sql, writers
from cctl_tf.io.parallel import map_ahead
from cctl_tf.io.tables import Table, open_all
from cctl_tf.runs.annotate import check_output
from cctl_tf.runs.loading import load
from cctl_tf.serving import retrieval
from cctl_tf.serving.retrieval import Catalogue
from cctl_tf.serving.scoring import Export
from cctl_tf.settings import Reading
from cctl_tf.statistics.arrays import evenly

_MOST_EXACT_PAIRS = 2_000_000  # Scoring so many takes a few seconds, about as long as preparing to retrieve.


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
    items: Any = None,
    output: files.PathLike | None = None,
    top: int = 10,
    reading: Reading | None = None,
    *,
    exclude: Any = None,
    say: Say | None = None,
) -> Any:
    """Writes each user row's `top` items, best first, with the columns of both, `rank` and `score`.

    Item columns come from `items` and all others from `users`, unless only the other has them. The catalogue is held
    in memory, and the pairs never are. Returns the number of rows written, or with no `output` the rows themselves, as
    the kind of frame that `users` is.

    Args:
        items: By default, the target's items as the export holds them.
        exclude: Rows with a user id and an item id, which are left out. A model of events alone also leaves out what
            a user has had, unless its users repeat.
    """
    if top < 1:
        raise UserError(f"--top must be at least 1, got {top}")
    loaded = load(model)
    export = loaded.export
    output = None if output is None else os.fspath(output)
    given_users = users
    tell = say or silent
    with frames.scratch() as scratch, sql.Database() as db:
        request = loaded.request(reading).with_tables(scratch)
        users = scratch.path(users, "users")
        items = scratch.path(_own_items(export, model) if items is None else items, "items")
        exclude = "" if exclude is None else scratch.path(exclude, "exclude")
        check_output(output, [users, items, exclude], request.logs.reading)
        user_tables = loaded.open(request, db, users, tell)
        item_tables = request.open(db, items, tell)
        user_side, item_side = _sides(export, request, user_tables, item_tables, output)
        has_own_lists = exclude or user_side.request.histories
        if export.scorer.had and export.description.histories is False and not has_own_lists:
            tell(Note("This export has no histories, so it cannot leave out what users have had; give --exclude."))

        catalogue = pa.concat_batches(list(item_side.batches()))
        if not len(catalogue):
            raise UserError(f"{items}: there are no items")
        if item_id := export.inputs.ids.get("item"):
            catalogue = _each_item_once(catalogue, item_id, tell)
        exclusions = _Exclusions.read(db, exclude, request, catalogue) if exclude else None
        user_count = sum(db.count(f"SELECT 1 {table.rows}") for table in user_tables)
        anchors = None
        if user_count * len(catalogue) > _MOST_EXACT_PAIRS:
            first = next(filter(len, user_side.batches()))
            anchors = user_side.request.tensors(first.take(evenly(len(first), retrieval.ANCHORS)))
        offer = Catalogue.of(export.scorer, item_side.request.tensors(catalogue), len(catalogue), anchors)
        users_per_call = offer.users_per_call(top) if user_side.request.columns.features else 1

        def user_batches() -> Iterator[pa.RecordBatch]:
            for rows in user_side.batches():
                for start in range(0, max(len(rows), 1), users_per_call):  # An empty batch still gives the columns.
                    yield rows.slice(start, users_per_call)

        def recommendations(rows: pa.RecordBatch) -> pa.RecordBatch:
            best_items = np.zeros((0, 0), int)
            scores = np.zeros((0, 0, len(loaded.labels)), np.float32)
            if len(rows):
                excluded = exclusions.of(rows) if exclusions else None
                best = retrieval.best(export.scorer, offer, user_side.request.tensors(rows), top, excluded)
                best_items, scores = map(np.asarray, best)
            user_indexes, ranks = np.nonzero(best_items >= 0)
            columns = user_side.output(rows, user_indexes) | item_side.output(
                catalogue, best_items[user_indexes, ranks]
            )
            columns["rank"] = ranks + 1
            columns |= dict(zip(export.score_names, scores[user_indexes, ranks].T, strict=True))
            progress.update(len(rows))
            return pa.record_batch(columns)

        with tqdm.tqdm(total=user_count, unit="user", leave=False, disable=None if say else True) as progress:
            batches = map_ahead(recommendations, user_batches())
            delivered = writers.deliver(db, batches, output, user_side.as_json + item_side.as_json)
    return frames.like(given_users, delivered) if output is None else delivered


def _own_items(export: Export, model: files.PathLike) -> pa.Table:
    if not export.catalogue:
        raise UserError(f"{os.fspath(model)} holds no catalogue of items; give --items")
    columns = {}
    for feature in export.inputs:
        if feature.name in export.catalogue:
            cells = export.catalogue[feature.name].numpy()
            columns[feature.name] = pa.array(cells, pa.string()) if cells.dtype == object else pa.array(list(cells))
    return pa.table(columns)


class _Exclusions(NamedTuple):
    """Pairs of a hash of a user's id and a row of the catalogue, each [pairs], in the order of the hashes."""

    user_id: Feature
    users: np.ndarray
    rows: np.ndarray

    @classmethod
    def read(cls, db: sql.Database, spec: str, request: Request, catalogue: pa.RecordBatch) -> "_Exclusions":
        ids = request.columns.ids
        if len(ids) < 2:
            raise UserError("--exclude needs a model with a user id and an item id")
        db.connection.register(
            "catalogue", pa.table({"id": catalogue[ids["item"].staged], "row": np.arange(len(catalogue))})
        )
        parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for file in open_all(db, readers.expand(spec), request.logs.reading, request.wanted, may_be_empty=True):
            table = Table(db, file)
            with table.selecting(
                {token: feature.parse(table, request.logs) for token, feature in ids.items()}
            ) as query:
                pairs = db.table(f"SELECT user, row FROM ({query}) JOIN catalogue ON item = id WHERE user <> ''")
            parts.append((_hashes(pairs["user"]), pairs["row"].to_numpy()))
        users, rows = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(users)
        return cls(ids["user"], users[order], rows[order])

    def of(self, users: pa.RecordBatch) -> np.ndarray:
        """The pairs of some staged users, with each user's number among those, [pairs, 2]."""
        hashes = _hashes(users[self.user_id.staged])
        starts, stops = (np.searchsorted(self.users, hashes, side) for side in ("left", "right"))
        rows = np.concatenate([self.rows[start:stop] for start, stop in zip(starts, stops, strict=True)])
        return np.stack([np.repeat(np.arange(len(hashes)), stops - starts), rows], axis=1)


def _hashes(ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return tensors.fingerprint(tensors.from_texts(ids)).numpy()


def _sides(
    export: Export, request: Request, user_tables: list[Table], item_tables: list[Table], output: str | None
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
