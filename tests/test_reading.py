"""The same rows give the same data however they were saved, and bad files get a message."""

import bz2
import dataclasses
import gzip
import json
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from awkward import EXPECTED, ROWS, dates, lines, logs_of, save, staged, text
from helpers import example, in_order, write_csv, write_examples

from cctl_tf import Logs, Reading, UserError, load_settings, prepare
from cctl_tf.cli import config
from cctl_tf.dataset import staging
from cctl_tf.features.columns import from_examples
from cctl_tf.features.kinds.ids import Id
from cctl_tf.io import sql

FILES = {
    "plain.csv": (text(), {}),
    "it's a [b] *.csv": (text(), {}),
    "tabs.tsv": (text("\t"), {}),
    "excel.csv": ("\ufeff" + text(";", price=lambda p: str(p or "NA").replace(".", ",")).replace("\n", "\r\n"), {}),
    "title.csv": ("Clicks, by day\n\n" + text(), {}),
    "padded-title.csv": ("Clicks,,,,,\n,,,,,\n" + text(), {}),
    "empty-rows.csv": (text().replace("\n7,", "\n\n,,,,,\n7,") + "\n\n", {}),
    "case.csv": (" USER ,Item,PRICE, tags,When,Click \n" + text(header=False), {}),
    "spaces.csv": (text(", "), {}),
    "quoted.csv": ("".join('"' + line.replace(",", '","') + '"\n' for line in text().splitlines()), {}),
    "decimals.csv": (text(item=lambda item: f"{item:.6f}", user=lambda user: f"{user}\t"), {}),
    "named.csv": (text(), {"format": "parquet"}),
    "lists.tsv": (text("\t", tags=repr), {}),
    "json-lists.csv": (text(tags=lambda tags: '"' + json.dumps(tags).replace('"', '""') + '"'), {}),
    "other-delimiter.csv": (text(), {"delimiter": "::"}),
    "floats.csv": (text(item=float, click=float), {}),
    "words.csv": (text(click=lambda y: "TRUE" if y else "false"), {}),
    "rating.csv": (text(click=lambda y: 4.5 if y else 3), {"label_threshold": 4}),
    "millis.csv": (text(when=lambda t: t * 1000), {}),
    "iso.csv": (text(when=dates("%Y-%m-%dT%H:%M:%SZ")), {}),
    "zone.csv": (text(when=lambda t: dates("%Y-%m-%d %H:%M:%S+01:00")(t + 3600)), {}),
    "day-first.csv": (text(when=dates("%d/%m/%Y %H:%M:%S")), {}),
    "month-first.csv": (text(when=dates("%m/%d/%Y %I:%M:%S %p")), {}),
    "stated.csv": (text(when=dates("%Y %j %H%M%S")), {"time_format": "%Y %j %H%M%S"}),
    "bare.dat": (text("::", header=False), {"delimiter": "::", "column_names": ",".join(ROWS[0])}),
    "latin.csv": (text().encode("latin-1"), {"encoding": "latin-1"}),
    "wide.csv": (text("\t").encode("utf-16"), {"encoding": "utf-16"}),
    "packed.csv.gz": (gzip.compress(text().encode()), {}),
    "packed.csv.bz2": (bz2.compress(text().encode()), {}),
    "lines.jsonl": (lines(), {}),
    "lines.json.gz": (gzip.compress(lines().encode()), {}),
    "part-00000": (lines(), {"format": "json"}),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files(name, tmp_path):
    content, options = FILES[name]
    assert staged(logs_of(save(tmp_path / name, content), **options)) == EXPECTED


def test_parquet_and_examples(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table, tmp_path / "a.parquet")
    types = {"item": pa.float64(), "when": pa.timestamp("s", "Asia/Tokyo"), "click": pa.bool_()}
    pq.write_table(
        table.cast(pa.schema({f.name: types.get(f.name, f.type) for f in table.schema})), tmp_path / "b.parquet"
    )
    for name in ("c.tfrecord", "d.tfrecord.gz"):
        write_examples(tmp_path / name, ROWS)
    for path in sorted(tmp_path.iterdir()):
        assert staged(logs_of(path)) == EXPECTED, path


def test_folders_globs_and_lists_of_mixed_formats(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:10]), tmp_path / "part-0.parquet")
    save(tmp_path / "part-1.jsonl", lines(ROWS[10:]))
    save(tmp_path / "_SUCCESS", "")
    for spec in (tmp_path, tmp_path / "*", f"{tmp_path}/part-*,{tmp_path}/./part-1.jsonl"):
        assert staged(logs_of(spec)) == EXPECTED


def test_json_keeps_long_numbers_and_reaches_nested_keys(tmp_path):
    rows = [row | {"user": 10**20 + n, "style": {"Size:": "XL"} if n else {}} for n, row in enumerate(ROWS)]
    logs = logs_of(save(tmp_path / "a.jsonl", lines(rows)), item='"style.Size:"')
    assert [row[:2] for row in staged(logs, names=("user", "style.Size:"))[:2]] == [
        ("100000000000000000000", ""),
        ("100000000000000000001", "XL"),
    ]


def test_a_boolean_is_one_id_in_every_format(tmp_path):
    rows = [row | {"user": n % 2 == 0, "tags": ""} for n, row in enumerate(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert staged(logs_of(write_csv(tmp_path / "a.csv", rows))) == staged(logs_of(tmp_path / "a.parquet"))


def test_a_file_cannot_be_both_trained_on_and_held_out(tmp_path):
    save(tmp_path / "a.csv", text())
    with pytest.raises(UserError, match=r"b.csv is in both --target and --valid"):
        prepare(logs_of(tmp_path / "*.csv", valid=save(tmp_path / "b.csv", text())), tmp_path / "data")


def test_the_summary_points_out_a_forgotten_kind(tmp_path):
    logs = logs_of(save(tmp_path / "a.csv", text(tags=lambda tags: "|".join(["w", *tags]))), item="item,price,tags")
    notes = " ".join(prepare(logs, tmp_path / "data").manifest.summary["notes"])
    assert "price:numeric" in notes and "tags:tags" in notes and "item:" not in notes


def test_names_with_quotes_stay_text(tmp_path):
    name = """x"); DROP TABLE y; --'"""
    path = write_csv(tmp_path / "a.csv", [{name: n, "click": n % 2} for n in range(3)])
    logs = logs_of(path, user='"{}"'.format(name.replace('"', '""')), item="", time="")
    assert [row[0] for row in staged(logs, names=[name])] == ["0", "1", "2"]


def test_one_log_for_both_domains_with_a_table_to_join(tmp_path):
    log = write_csv(tmp_path / "log.csv", [{k: r[k] for k in ("user", "item", "when", "click")} for r in ROWS])
    items = write_csv(tmp_path / "items.csv", [{"Item": n, "price": 10 * n, "tags": f"t{n}"} for n in (3, 1, 0, 2, 2)])
    logs = logs_of(log, source="", domain_column="item", target_values="1,4", item_table=items)
    assert [row[1:4] for row in staged(logs)] == [("1", 10, "t1"), ("4", None, "")] * 8
    assert [row[1] for row in staged(logs, "source")] == ["0", "2", "3"] * 8
    with sql.Database() as db:
        notes = staging.stage(db, dataclasses.replace(logs, source_values="0,2")).notes
    assert any(note.startswith("8 target rows") and "its table lacks" in note for note in notes)
    assert any(note.startswith("8 rows") and "neither domain" in note for note in notes)

    write_csv(items, [{"item": 1, "price": price, "tags": ""} for price in (1, 2)])
    with pytest.raises(UserError, match=r"items.csv, column 'item': '1' has 2 different rows"):
        staged(logs)


def test_a_table_describes_the_target_alone_where_unshared_ids_collide(tmp_path):
    paths = [write_csv(tmp_path / name, [{"item": r["item"], "click": r["click"]} for r in ROWS]) for name in "st"]
    items = write_csv(tmp_path / "items.csv", [{"item": n, "kind": n % 2} for n in range(5)])
    for shared, expected in (("", ["item"]), ("item", ["item", "kind"])):
        logs = Logs(*paths, label="click", item="item,kind", shared=shared, reading=Reading(item_table=items))
        with sql.Database() as db:
            found = staging.stage(db, logs)
        assert [column.name for column in found.columns["source"]] == expected and bool(found.notes) != bool(shared)


def test_every_file_of_a_domain_needs_the_weight_column_if_one_has_it(tmp_path):
    write_csv(tmp_path / "a.csv", [row | {"tags": "", "w": 100} for row in ROWS])
    save(tmp_path / "b.csv", text())
    with pytest.raises(UserError, match=r"b.csv: no column 'w'"):
        staged(logs_of(tmp_path, weight="w"))


def test_columns_that_the_source_names_differently(tmp_path):
    source = save(tmp_path / "s.csv", text().replace("user,", "uid,").replace("click", "clk"))
    logs = logs_of(save(tmp_path / "t.csv", text()), source=str(source), source_names="user=UID,click=clk")
    assert staged(logs, "source") == EXPECTED


def test_vectors_and_weights_from_text_and_lists(tmp_path):
    rows = [row | {"v": [3.0, 4.0] if n else None, "w": 1 + n} for n, row in enumerate(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    save(tmp_path / "b.jsonl", lines(rows))
    write_csv(tmp_path / "c.csv", [row | {"v": row["v"] and "3|4"} for row in rows])
    for path in sorted(tmp_path.iterdir()):
        found = in_order(prepare(logs_of(path, item="v:vector", weight="w"), f"{path}.data"), "target")
        np.testing.assert_allclose(found["numbers"][:2], [[0, 0], [0.6, 0.8]])
        assert found["weight"][:3].tolist() == [1, 2, 3]


def swap(old, new):
    assert old in text()
    return text().replace(old, new, 1)


BAD = {
    "column.csv": (swap("click", "clicks"), "no column 'click'; did you mean 'clicks'"),
    "third.csv": (swap("1700172800,0", "1700172800,2"), "row 3, column 'click': '2' is not 0, 1"),
    "unlabelled.csv": (swap("1700172800,0", "1700172800,"), "row 3, column 'click': an empty cell"),
    "one-class.csv": (text(click=lambda _: 1), "column 'click': every target label is 1"),
    "number.csv": (swap("0.25", '"1,234"'), "row 2, column 'price': '1,234' is not a plain number"),
    "time.csv": (swap("1700172800", "soon"), "row 3, column 'when': 'soon' is not a time"),
    "doubtful.csv": (text(when=dates("01/%m/%Y")), "column 'when': '01/11/2023' may have the day or the month first"),
    "one-time.csv": (text(when=lambda _: 1_700_000_000), "every row has the same time"),
    "ragged.csv": (swap("1700172800,0", "1700172800"), "Line: 4 Expected Number of Columns: 6 Found: 5"),
    "cut.csv": (text()[:-14], "Expected Number of Columns"),
    "twice.csv": (swap("price", "User"), "two columns named 'User'"),
    "long.csv": (swap("Zoë", "z" * 1_000_001), "row 4, column 'user': .* longer than the limit"),
    "empty.csv": ("", "the file is empty"),
    "header.csv": (text().splitlines()[0], "there are no rows"),
    "few.csv": ("\n".join(text().splitlines()[:8]), "7 target rows are too few to split"),
    "colons.dat": (text("::"), "give --delimiter"),
    "latin.csv": (text().encode("latin-1"), "give --encoding"),
    "cut.csv.gz": (gzip.compress(text().encode())[:-30], "ended before"),
    "cut.jsonl": (lines()[:-20], "Malformed JSON"),
    "listed.jsonl": (lines([r | {"user": ["a"]} for r in ROWS]), "row 1, column 'user': .* is a list"),
    "corrupt.parquet": ("PAR1" + text(), "magic bytes"),
    "corrupt.tfrecord": (text(), "cannot be read as tf.Example"),
    "book.xlsx": ("PK", "save it as CSV"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files(name, tmp_path, monkeypatch):
    content, message = BAD[name]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(UserError, match=message) as caught:
        prepare(logs_of(save(tmp_path / name, content)), tmp_path / "data")
    assert str(caught.value).startswith(str(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_id_that_a_float_cannot_hold_is_refused(tmp_path):
    pq.write_table(pa.Table.from_pylist([row | {"item": 1e17} for row in ROWS]), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="too large to hold an id exactly"):
        staged(logs_of(tmp_path / "a.parquet"))


def test_the_movielens_gin_file_on_a_local_data_set_of_its_shape(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def rating(n):
        return {
            "user_id": str(n % 9),
            "movie_id": str(n % 7),
            "movie_genres": [4, 7] if n % 2 else [1],
            "user_gender": n % 3 == 0,
            "bucketized_user_age": 18.0,
            "user_occupation_label": n % 4,
            "user_rating": 1.0 + n % 5,
            "timestamp": 10**9 + n,
        }

    kinds = dict.fromkeys(["user_id", "movie_id"], np.str_) | {"user_gender": np.bool_, "timestamp": np.int64}
    kinds |= dict.fromkeys(["bucketized_user_age", "user_rating"], np.float32)
    kinds |= {"user_occupation_label": np.int64, "movie_genres": tfds.features.Sequence(np.int64)}
    tfds.dataset_builders.store_as_tfds_dataset(
        name="made_up_ratings",
        version="1.0.0",
        features=tfds.features.FeaturesDict(kinds),
        split_datasets={"train": [(n, rating(n)) for n in range(100)]},
        data_dir=str(tmp_path),
        disable_shuffling=True,
    )
    logs, _ = config.load(None, ["movielens"], [], {"target": "tfds:made_up_ratings"})
    splits = prepare(logs, tmp_path / "data", load_settings().preparation).manifest.splits
    assert {name: split.rows for name, split in splits.items()} == {"target": 40, "source": 41, "valid": 5, "test": 5}
    assert len(staged(dataclasses.replace(logs, target="tfds:made_up_ratings@train[10%:50%]"), names=["user_id"])) == 20
    with pytest.raises(UserError, match="tfds:no_such_set"):
        prepare(dataclasses.replace(logs, target="tfds:no_such_set"), tmp_path / "other")


@pytest.mark.parametrize(("mark", "expected"), [(".", [1341, 1.341, 0.125]), (",", [1.341, 1341, 0.125])])
def test_a_stated_decimal_mark_settles_separators_of_thousands(mark, expected, tmp_path):
    rows = [ROWS[1] | {"tags": "x", "price": price} for price in ("1,341", "1.341", "0.125")]
    logs = logs_of(write_csv(tmp_path / "prices.csv", rows), decimal_mark=mark)
    assert [row[0] for row in staged(logs, names=["price"])] == expected


def test_a_part_that_holds_the_separator_is_one_tag_in_every_format(tmp_path):
    rows = [row | {"tags": ["a|b", "c"]} for row in ROWS]
    save(tmp_path / "a.jsonl", lines(rows))
    write_csv(tmp_path / "b.csv", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "c.parquet")
    assert {tuple(row[0].split("|")) for row in staged(logs_of(tmp_path), names=["tags"])} == {("a\u241fb", "c")}


def test_a_folder_adds_a_column_unless_the_file_has_it(tmp_path):
    (folder := tmp_path / "item=9" / "shop=a%20b").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet")
    save(folder / "b.jsonl", lines())
    save(folder / "c.csv", text())
    found = staged(logs_of(tmp_path, context="shop"), names=["item", "shop"])
    assert [row[:2] for row in found] == [(str(row["item"]), "a b") for row in ROWS] * 3


def test_a_float_id_is_spelt_alike_in_files_and_in_requests(tmp_path):
    rows = [row | {"item": value} for row, value in zip(ROWS, [1234.5678, 0.1, 1e-5, 7.0, 1234567.5], strict=False)]
    field = Id("item", example_type="float32")
    served = (
        from_examples(tf.constant([example(row) for row in rows]), [field], "|")["item"].numpy().astype(str).tolist()
    )
    assert served == [row[0] for row in staged(logs_of(write_examples(tmp_path / "a.tfrecord", rows)), names=["item"])]
