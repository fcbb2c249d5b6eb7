"""What the training rows say about each column: its ids, its longest list, the spread of its numbers."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from cctl_tf.data import sql
from cctl_tf.data.manifest import HISTORY, SOURCE_HISTORY, Field, Vocabulary
from cctl_tf.data.staging import Staged, even_sample, staged_name
from cctl_tf.schema import DOMAINS, LIST_KINDS, NUMBER_KINDS, SOURCE, TARGET, Column, Schema
from cctl_tf.settings import Logs, Preparation

FEW_VALUES = 256
_QUANTILES = 33
_SAMPLE_ROWS = 200_000


def id_names(staged: Staged) -> dict[str, dict[str, str]]:
    return {domain: Schema(tuple(staged.columns[domain])).ids for domain in DOMAINS}


def vocabulary_key(logs: Logs, domain: str, column: Column) -> str:
    """The name of the vocabulary that holds a column's ids; empty for numbers."""
    declared = logs.schema().columns
    place = [other.name for other in declared].index(column.lists or column.name)
    return "" if column.kind in NUMBER_KINDS else f"{'shared' if declared[place].shared else domain}-{place}"


def build_fields(
    db: sql.Database, staged: Staged, rows: Mapping[str, str], logs: Logs, preparation: Preparation
) -> dict[str, list[Field]]:
    declared = logs.schema().columns

    def longest(column: Column) -> int:
        parts = f"max(len(string_split({staged_name(column.name)}, {sql.text(logs.list_separator)})))"
        found = (db.row(f"SELECT {parts} FROM ({rows[d]})")[0] or 1 for d in DOMAINS if column in staged.columns[d])
        return min(max(found), preparation.list_length)

    widths = {column.name: longest(column) for column in declared if column.kind in LIST_KINDS}
    fields: dict[str, list[Field]] = {domain: [] for domain in DOMAINS}
    for domain in DOMAINS:
        for column in staged.columns[domain]:
            number = column.kind in NUMBER_KINDS
            field = Field(
                column.name,
                column.kind,
                column.token,
                width=staged.lengths.get((domain, column.name)) or widths.get(column.name, 2 if number else 1),
                vocabulary=vocabulary_key(logs, domain, column),
                served=column.served,
                quantiles=_quantiles(db, rows[domain], column) if column.kind == "numeric" else [],
                example_type=staged.example_types[domain].get(column.name, "float32" if number else "string"),
            )
            fields[domain].append(field)
    if logs.time and preparation.history_length and not logs.stream:
        _add_histories(fields, id_names(staged), preparation.history_length)
    return fields


def _add_histories(fields: dict[str, list[Field]], ids: dict[str, dict[str, str]], length: int) -> None:
    """Each domain gets its own history. Target rows also get the same user's source history, which only REN reads."""
    users = {}
    for domain in DOMAINS:
        if len(ids[domain]) == 2:
            keys = {field.name: field.vocabulary for field in fields[domain]}
            users[domain] = keys[ids[domain]["user"]]
            fields[domain].append(Field(HISTORY, "sequence", "user", length, keys[ids[domain]["item"]]))
    if len(users) == 2 and users[TARGET] == users[SOURCE]:
        fields[TARGET].append(dataclasses.replace(fields[SOURCE][-1], name=SOURCE_HISTORY, served=False))


def _quantiles(db: sql.Database, rows: str, column: Column) -> list[list[float]]:
    """Knots and their ranks: the mean of the rank among rows and among distinct values.

    By rows alone, all other values of a column that is mostly one value would get nearly the same rank.
    """
    name = staged_name(column.name)
    given = even_sample(db, f"FROM ({rows}) WHERE {name} NOT NULL", _SAMPLE_ROWS)
    values = db.table(f"SELECT {name} FROM ({given}) WHERE abs({name}) < 3e38")[name]
    values = values.to_numpy().astype(np.float32) if len(values) else np.zeros(1, np.float32)
    distinct, counts = np.unique(values, return_counts=True)
    shares = (counts / counts.sum() + 1 / len(counts)) / 2
    ends = np.cumsum(shares)
    chosen = np.minimum(np.searchsorted(ends, np.linspace(0, 1, _QUANTILES)), len(ends) - 1)
    heavy = np.flatnonzero(shares > 1 / _QUANTILES)  # Their neighbours are knots too, to keep the step beside them.
    chosen = np.unique(np.clip(np.concatenate([chosen, heavy - 1, heavy + 1]), 0, len(ends) - 1))
    return [distinct[chosen].tolist(), (ends - shares / 2)[chosen].tolist()]


def count_ids(
    db: sql.Database,
    key: str,
    fields: Mapping[str, list[Field]],
    rows: Mapping[str, str],
    separator: str,
    earlier: pa.Table | None,
    expire_after: int,
) -> pa.Table:
    """A vocabulary's ids in order of their indexes, from 1.

    Columns: `id`; `target` and `source`, its occurrences; `idle`, the runs since the last one; and `was`, its
    index in the `earlier` vocabulary, or 0.
    """
    parts = []
    for domain in DOMAINS:
        for field in fields[domain]:
            if field.vocabulary == key and not field.derived:
                name = staged_name(field.name)
                cell = f"unnest(string_split({name}, {sql.text(separator)}))" if field.is_list else name
                ids = f"SELECT {cell} AS id FROM ({rows[domain]})"
                parts.append(f"SELECT id, count(*) AS {domain}, 0 AS idle FROM ({ids}) GROUP BY id")
    if earlier is not None:
        db.connection.register("earlier", earlier.append_column("index", pa.array(np.arange(1, len(earlier) + 1))))
        parts.append("SELECT id, target, source, idle + 1 AS idle, index AS was FROM earlier")
    parts.append("SELECT '' AS id, 0 AS target, 0 AS source, 0 AS idle, 0 AS was")
    return db.table(
        "FROM (SELECT id, coalesce(sum(target), 0)::BIGINT AS target, coalesce(sum(source), 0)::BIGINT AS source,"
        " min(idle)::INTEGER AS idle, coalesce(max(was), 0)::INTEGER AS was"
        f" FROM ({' UNION ALL BY NAME '.join(parts)}) GROUP BY id)"
        f" WHERE id <> '' AND idle < {expire_after or 2**31} "
        " ORDER BY target DESC, CASE WHEN target = 0 THEN source END DESC, id"
    )


def describe(key: str, ids: pa.Table, hashed: bool, buckets: int, may_be_few: bool) -> Vocabulary:
    """A hashed column with few values gets few buckets, so that the selector can still embed it."""
    in_target, in_source = (int(np.count_nonzero(ids[domain].to_numpy())) for domain in DOMAINS)
    few = may_be_few and 0 < in_source <= FEW_VALUES and len(ids) <= 16 * FEW_VALUES
    sizes = (len(ids) + 1, in_target + 1)
    if hashed:
        sizes = (min(buckets, 16 * FEW_VALUES) if few else buckets,) * 2
    return Vocabulary(*sizes, shared=key.startswith("shared"), hashed=hashed, few=few)
