"""What Spark, Hive, Athena, BigQuery, PostgreSQL and pandas write gives the same rows as a clean file."""

import csv
import gzip
import io
import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from awkward import EXPECTED, ROWS, dates, lines, logs_of, save, staged, text
from helpers import in_order, write_examples
from hypothesis import given, settings
from hypothesis import strategies as st

from cctl_tf import Logs, UserError, prepare
from cctl_tf.dataset.simulator import Simulation
from cctl_tf.io import sql, writers

NAMES = ",".join(ROWS[0])


def with_query(first, last):
    """A column that is not declared, with these cells in the second row and in the thirtieth."""
    cells = ["query", "a", first, *"b" * 27, last, *"c" * 10]
    return "".join(f"{line}\t{cell}\n" for line, cell in zip(text("\t").splitlines(), cells, strict=True))


FILES = {
    "numpy.tsv": (text("\t", tags=lambda tags: str(np.array(tags, str))), {}),
    "numpy-scalars.tsv": (text("\t", tags=lambda tags: str(list(np.array(tags, str)))), {}),
    "tuples.tsv": (text("\t", tags=lambda tags: str(tuple(tags))), {}),
    "athena.tsv": (text("\t", tags=lambda tags: f"[{', '.join(tags)}]"), {}),
    "spark.tsv": (text("\t", tags=lambda tags: f"WrappedArray({', '.join(tags)})"), {}),
    "postgres.tsv": (
        text("\t", tags=lambda tags: "{" + ",".join(tags).replace("y z", '"y z"') + "}", click="ft".__getitem__),
        {},
    ),
    "yes-no.csv": (text(click="NY".__getitem__), {}),
    "nulls.csv": (text(tags=lambda tags: "|".join(tags) or "\\N", price=lambda p: p or "\\N"), {}),
    "string-list.jsonl": (lines([row | {"tags": json.dumps(row["tags"])} for row in ROWS]), {}),
    "struct.jsonl": (lines([row | {"tags": {"list": [{"element": t} for t in row["tags"]]}} for row in ROWS]), {}),
    "hive": (text("\x01", False, tags="\x02".join), {"column_names": NAMES}),
    "header-and-names.csv": (text(), {"column_names": NAMES}),
    "header-twice.csv": (text().replace("\nZoë", f"\n{NAMES}\nZoë", 1), {}),
    "line-ends.csv": (text().replace("\nZoë", "\r\nZoë", 1).replace("\n#1", "\r#1", 1), {}),
    "spaces-line.csv": (text().replace("\nZoë", "\n  \nZoë", 1) + " ", {}),
    "offset.csv": (text(when=lambda t: dates("%Y-%m-%d %H:%M:%S.000 -0800")(t - 8 * 3600)), {}),
    "zulu.csv": (text(when=dates("%Y-%m-%d %H:%M:%S Z")), {}),
    "stray-quote.tsv": (with_query('"a', "b"), {}),
    "two-stray-quotes.tsv": (with_query('"a', 'b"'), {}),
    "backslash.tsv": (with_query(r'"a \"b\"' + '\tc"', "b"), {}),
    "line-in-cell.tsv": (with_query('"a\nb"', "b"), {}),
    "chinese.csv": (text().encode("gb18030"), {"encoding": "gb18030"}),
    "gzip-unnamed": (gzip.compress(text().encode()), {}),
    "json-unnamed": (lines(), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files(name, tmp_path):
    content, options = FILES[name]
    separator = {"list_separator": "\\002"} if name == "hive" else {}
    found = staged(logs_of(save(tmp_path / name, content), **options, **separator))
    assert [(*row[:3], row[3].replace("\x02", "|"), *row[4:]) for row in found] == EXPECTED


REFUSED = {
    "commas.tsv": (text("\t", tags=",".join), {}, "column 'tags': .* give --list_separator=','"),
    "rounded.csv": (text(user=lambda _: 1.2345678901234568e18), {}, "column 'user': .* too large to hold an id"),
    "excel.csv": (text(user=lambda _: "1.23457E+11"), {}, "too large to hold an id"),
    "elided.csv": (text(tags=lambda _: "[1 2 ... 8 9]"), {}, "cut short"),
    "hour.csv": (text(when=lambda t: t // 86_400 % 24), {}, "time of day"),
    "columns.json": (pd.DataFrame(ROWS).to_json(), {}, "orient='records'"),
    "split.json": (pd.DataFrame(ROWS).to_json(orient="split"), {}, "orient='records'"),
    "other-header.csv": (text().replace("click", "y"), {"column_names": NAMES}, "If this line is a header"),
    "unit-separated": (text("\x1d", False), {"column_names": NAMES}, "give --delimiter"),
    "rows.pkl": (pickle.dumps(ROWS), {}, "this format is not read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_cause(name, tmp_path):
    content, options, message = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        staged(logs_of(save(tmp_path / name, content), **options))


def test_a_stated_separator_makes_a_cell_with_commas_one_tag(tmp_path):
    path = save(tmp_path / "a.tsv", text("\t", tags=lambda _: "Washington, DC"))
    assert {row[3] for row in staged(logs_of(path, list_separator="|"))} == {"Washington, DC"}


def test_parquet_with_no_suffix_and_with_bigquery_structs(tmp_path):
    rows = [row | {"tags": {"list": [{"element": t} for t in row["tags"]]}, "who": {"Id": row["user"]}} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "part")
    assert staged(logs_of(tmp_path / "part", user="WHO.id"), names=("WHO.id", "item", "price", "tags")) == EXPECTED


def test_binary_ids_are_hexadecimal(tmp_path):
    pq.write_table(pa.Table.from_pylist([row | {"user": b"\xff\x00"} for row in ROWS]), tmp_path / "a.parquet")
    assert {row[0] for row in staged(logs_of(tmp_path / "a.parquet"))} == {"ff00"}


def test_a_warehouse_null_is_a_missing_id_and_na_is_not(tmp_path):
    path = save(tmp_path / "a.csv", text(user=lambda user: "NA" if user == "7" else "\\N"))
    assert {row[0] for row in staged(logs_of(path))} == {"", "NA"}


@pytest.mark.parametrize("missing", ["\\N", "NULL", "nan"])
def test_missing_vectors(missing, tmp_path):
    path = save(tmp_path / "a.csv", text(tags=lambda tags: "[1 2]" if tags else missing))
    assert [row[3] for row in staged(logs_of(path, item="item,price:numeric,tags:vector"))][:2] == [None, [1, 2]]


def test_parts_may_be_empty_or_lack_a_json_key(tmp_path):
    for name, rows in {"0.json": ROWS[:1], "1.json": [], "2.json": ROWS[1:]}.items():
        save(tmp_path / name, lines(rows))
    assert staged(logs_of(tmp_path)) == EXPECTED


def test_gzipped_examples_need_no_suffix(tmp_path):
    write_examples(tmp_path / "plain", ROWS)
    path = save(tmp_path / "a.tfrecord", gzip.compress((tmp_path / "plain").read_bytes()))
    assert staged(logs_of(path)) == EXPECTED


@pytest.mark.parametrize("spec", ["", "/day=*/*.csv"])
def test_a_delta_table_is_refused(spec, tmp_path):
    for folder in ("_delta_log", "day=1"):
        (tmp_path / folder).mkdir()
    save(tmp_path / "day=1" / "a.csv", text())
    with pytest.raises(UserError, match="Delta table"):
        staged(logs_of(f"{tmp_path}{spec}"))


@pytest.mark.parametrize("pad", [lambda ids: ids + ["0"] * (50 - len(ids)), lambda ids: ["-1"] * (50 - len(ids)) + ids])
def test_padding_is_no_id(pad, tmp_path):
    def prepared(name, spell):
        rows = [row | {"seen": "|".join(spell(["3", "1", "2"][: n % 4]))} for n, row in enumerate(ROWS)]
        logs = logs_of(save(tmp_path / f"{name}.jsonl", lines(rows)), user="user,seen:sequence", source="")
        data = prepare(logs, tmp_path / name)
        return data.manifest.columns["target"].read(in_order(data, "target"), "seen")[:, -3:]

    np.testing.assert_array_equal(prepared("padded", pad), prepared("plain", list))


def test_csv_and_parquet_give_the_same_records(tmp_path):
    def records(suffix):
        logs = Simulation(300_000, 500).write(tmp_path, suffix)
        logs = Logs(logs.source, logs.target, label="click", user="user_id", item="item_id", context="channel")
        prepare(logs, tmp_path / suffix)
        return [path.read_bytes() for path in sorted((tmp_path / suffix).glob("source-*.tfrecord"))]

    found = records("csv")
    assert found and found == records("parquet")


def written(cells, folder):
    with sql.Database() as db:
        writers.write(db, iter([pa.record_batch({"=id": cells})]), str(folder / "out.csv"), [])
    return [cell for (cell,) in csv.reader(io.StringIO((folder / "out.csv").read_text()))]


def test_formulas_stay_text_and_ids_stay_as_they_are(tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "+HYPERLINK(B2)", "-2+3", "-cmd|' /C calc'!A0", "\t=1"]
    ids = ["-7", "+1.5e-3", "+q83vEjRWeJ/aA==", "-Lx_9-aBcD", "a=b", "-"]
    assert written(formulas + ids, tmp_path) == ["'=id", *(f"'{cell}" for cell in formulas), *ids]


@settings(max_examples=25)
@given(st.lists(st.text("ab1,'\"\\é]", min_size=1, max_size=4), max_size=3), st.sampled_from([repr, json.dumps]))
def test_any_printed_list_reads_back(tmp_path_factory, tags, spell):
    path = tmp_path_factory.mktemp("lists") / "a.parquet"
    pq.write_table(pa.Table.from_pylist([ROWS[1] | {"tags": spell(tags)}]), path)
    assert staged(logs_of(path))[0][3] == "|".join(tags)


def test_a_feature_that_examples_mostly_leave_out_is_found(tmp_path):
    rows = [{"user": n % 50, "page": 1, "Größe": 30 if n == 2500 else None, "click": n % 2} for n in range(3000)]
    for number, part in enumerate((rows[:100], rows[100:])):
        write_examples(tmp_path / f"log-{number}.tfrecord", part)
    valid = write_examples(tmp_path / "valid.tfrecord", [row | {"user": 99} for row in rows[1000:]])
    logs = Logs(target=f"{tmp_path}/log-*", valid=valid, label="click", user="user,größe")
    data = prepare(logs, tmp_path / "data")
    assert data.vocabulary(data.manifest.columns["target"]["größe"].vocabulary)["id"].to_pylist() == ["30"]
    assert data.manifest.columns["target"]["größe"].example_type == "int64"
