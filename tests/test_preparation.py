"""Splits, vocabularies, histories, statistics, encoding and records."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import coin_flips, ids_only, in_order, read_csv, snapshot, write_csv
from hypothesis import given, settings
from hypothesis import strategies as st

from cctl_tf import Logs, UserError, prepare
from cctl_tf.dataset import prefixes, records, shuffling
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features.base import staged_name
from cctl_tf.features.clicks import Clicks
from cctl_tf.features.kinds.history import HISTORY
from cctl_tf.features.kinds.ids import Id
from cctl_tf.features.kinds.lists import Sequence
from cctl_tf.features.kinds.numeric import Numeric
from cctl_tf.features.kinds.text import Text
from cctl_tf.io import sql


@pytest.fixture(scope="module")
def data(small_logs, tmp_path_factory):
    return prepare(small_logs, tmp_path_factory.mktemp("data"))


def test_one_cut_in_time_serves_both_domains(data):
    times = {split: in_order(data, split)["time"] for split in data.manifest.splits}
    assert [len(times[split]) for split in ("target", "valid", "test")] == [2000, 250, 250]
    assert max(times["target"].max(), times["source"].max()) < times["valid"].min()
    assert times["valid"].max() < times["test"].min()
    assert f"{6000 - len(times['source']):,} source rows" in data.manifest.summary["notes"][0]


def test_given_validation_rows_cut_the_source_too(small_logs, tmp_path):
    rows = read_csv(small_logs.target)
    parts = {"target": write_csv(tmp_path / "t.csv", rows[:1000]), "valid": write_csv(tmp_path / "v.csv", rows[1000:])}
    data = prepare(dataclasses.replace(small_logs, **parts), tmp_path / "data")
    assert in_order(data, "source")["time"].max() < int(rows[1000]["time"])
    assert "test" not in data.manifest.splits


def test_a_random_split_keeps_a_pair_together_even_in_the_source(small_logs, tmp_path):
    logs = ids_only(small_logs, source=small_logs.target, context="", shared="user_id,item_id")
    data = prepare(logs, tmp_path / "data")
    pairs = {}
    for split in data.manifest.splits:
        rows = in_order(data, split)
        pairs[split] = {(user, item) for user, item in zip(rows["user"], rows["ids"][:, 1], strict=True)}
    assert 0.75 < data.manifest.splits["target"].rows / 2500 < 0.85
    assert not (pairs["target"] | pairs["source"]) & (pairs["valid"] | pairs["test"])
    assert not pairs["valid"] & pairs["test"]


def test_vocabularies_come_from_training_rows_and_the_summary_points_things_out(tmp_path):
    def rows(prefix):
        return [
            {"u": f"{prefix}{n % 5}", "i": n % 7 if n < 160 else "new", "tell": n % 2, "t": n, "y": n % 2}
            for n in range(200)
        ]

    source, target = write_csv(tmp_path / "s.csv", rows("s")), write_csv(tmp_path / "t.csv", rows("t"))
    logs = Logs(source, target, label="y", user="u", item="i", context="tell:numeric", shared="u", time="t")
    data = prepare(logs, tmp_path / "data")
    assert sorted(data.vocabulary("target-1")["id"].to_pylist()) == list("0123456")
    assert not in_order(data, "valid")["ids"][:, 1].any()
    assert data.manifest.summary["columns"][1]["unknown"] == 1
    notes = " ".join(data.manifest.summary["notes"])
    assert "u is --shared, but" in notes and "target's ids: i." in notes and "tell all but gives the label" in notes


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 3), st.integers(1, 9)), min_size=1, max_size=20))
def test_histories_hold_strictly_earlier_clicks_of_the_same_user(clicks):
    user, time, item = np.array(clicks).T
    with sql.Database() as db:
        found = Clicks(db, [(user, time.astype(float), item)], length=3).before(user, time)
    for (who, when, _), history in zip(clicks, found, strict=True):
        earlier = [i for u, t, i in sorted(clicks) if u == who and t < when and who]
        assert history.tolist() == ([-1] * 3 + earlier)[-3:]


def test_held_out_rows_get_the_history_that_the_export_holds(data):
    rows = in_order(data, "test")
    histories = data.manifest.columns["target"].read(rows, HISTORY)
    assert (histories > 0).any()
    np.testing.assert_array_equal(histories, data.history("target")[rows["ids"][:, 0]])


def test_numbers_on_paper():
    found = Numeric("n", quantiles=[[0, 10], [0.25, 0.75]]).encode(tf.constant([0.0, 5.0, 1e30, -np.inf, np.nan]), None)
    assert found.numpy().tolist() == [[-1, 0], [0, 0], [1, 0], [-1, 0], [0, 1]]


def test_tags_keep_their_first_parts_and_sequences_their_last(data):
    field, encoder = data.manifest.columns["source"]["topics"], data.encoder("source")
    a, b, c = data.vocabulary(field.vocabulary)["id"].to_pylist()[:3]
    cells = tf.constant([f"{a}|{b}|{c}", "", f"|{c}|", "unknown"])
    assert encoder.encode(field, cells).numpy().tolist() == [[1, 2], [-1, -1], [3, -1], [0, -1]]
    sequence = Sequence(**dataclasses.asdict(field))
    assert encoder.encode(sequence, cells).numpy().tolist() == [[2, 3], [-1, -1], [-1, 3], [-1, 0]]


IDS = st.sampled_from(["7", "7.0", "7.000", " 7", "7\t", "True", "07", "", "é", "a b", "1.50"])
CELLS = st.fixed_dictionaries(
    {
        "id": IDS,
        "hashed": IDS,
        "numeric": st.floats(width=32),
        "tags": st.lists(IDS, max_size=4).map("|".join),
        "sequence": st.lists(IDS, max_size=40).map("|".join),
    }
)


@settings(max_examples=6)
@given(st.lists(CELLS, min_size=6, max_size=12))
def test_a_request_is_encoded_just_as_its_row_in_a_log_was(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("encoded")
    paths = [write_csv(folder / f"{name}.csv", [r | {"y": n % 2} for n, r in enumerate(rows)]) for name in "st"]
    valid = write_csv(folder / "v.csv", [rows[0] | {"id": "other", "y": 0}])
    data = prepare(Logs(*paths, valid, label="y", context=",".join(f"{k}:{k}" for k in rows[0])), folder / "data")
    served = data.encoder("target")({name: tf.constant([row[name] for row in rows]) for name in rows[0]})
    for name, values in served.items():
        assert np.isfinite(values).all()
        np.testing.assert_array_equal(values, in_order(data, "target")[name])


def test_shuffled_passes_cover_every_row_and_can_start_anywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_SHARD_ROWS", 16)
    batch = {name: np.arange(50) for name in records.COLUMNS} | {
        "ids": np.arange(50)[:, None],
        "numbers": np.ones((50, 0)),
        "label": np.ones((50, 1)),
    }
    split = records.split_of([records.write(str(tmp_path / "r"), [batch], records.deal_shards([50])[0], labels=1)])
    stored = records.Records(
        str(tmp_path / "r"), range(len(split.shards)), split.shards, {"ids": 1, "numbers": 0, "label": 1}
    )

    def read(start, seed=0):
        chunks = shuffling.shuffled(shuffling.parts_of(stored), stored.widths, seed, start, 100 - start)
        return np.concatenate([chunk["ids"][:, 0] for chunk in chunks]).tolist()

    whole = read(0)
    assert len(split.shards) == 4 and sorted(whole[:50]) == sorted(whole[50:]) == list(range(50))
    assert whole[:50] != whole[50:] and whole != read(0, seed=1)
    assert read(37) == whole[37:] and read(63) == whole[63:]


@given(st.lists(st.integers(1, 50), min_size=4, max_size=12), st.integers(1, 4))
def test_workers_shares_are_equal_and_apart_and_have_few_files_in_common(shards, workers):
    parts = shuffling.parts_of(records.Records("r", range(len(shards)), shards, {}))
    shares = [shuffling.share(parts, worker, workers) for worker in range(workers)]
    rows = [[(part.paths[0], row) for part in own for row in range(part.start, part.stop)] for own in shares]
    assert [row for own in rows for row in own] == [(part.paths[0], row) for part in parts for row in range(part.rows)]
    assert np.ptp(list(map(len, rows))) <= 1 and sum(map(len, shares)) < len(shards) + workers


def test_a_hashed_column_keeps_its_buckets_though_the_log_starts_with_few_values(tmp_path):
    rows = [{"user": 1, "shop": max(n - 150_000, 0), "y": n % 2} for n in range(160_000)]
    source, target = write_csv(tmp_path / "s.csv", rows), write_csv(tmp_path / "t.csv", rows[:400])
    data = prepare(Logs(source, target, label="y", user="user:hashed", context="shop:hashed"), tmp_path / "data")
    assert {data.manifest.vocabularies[field.vocabulary].size for field in data.manifest.columns["source"]} == {2**18}


def test_raw_rows_match_their_records(data):
    rows = data.sample("valid", 40)
    users = np.array(["", *data.vocabulary("shared-0")["id"].to_pylist()])[rows["ids"][:, 0]]
    assert data.raw_rows("valid", rows["row"])[staged_name("user_id")].to_pylist() == users.tolist()


def test_a_folder_is_never_mixed_or_misread(data, small_logs, tmp_path):
    assert prepare(small_logs, data.folder).manifest == data.manifest
    with pytest.raises(UserError, match=r"holds other data: Logs.time was 'time' and is now ''"):
        prepare(dataclasses.replace(small_logs, time=""), data.folder)
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        prepare(small_logs, tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        Prepared(tmp_path)


@pytest.mark.slow
def test_preparing_twice_gives_the_same_bytes_where_keys_need_a_join(tmp_path):
    """Enough rows for several threads, with repeats of held-out rows, and one user and item that crowd the log."""
    frames = {"source": coin_flips(400_000, 0), "target": coin_flips(300_000, 1)}
    for name, rows in frames.items():
        rows.loc[::50, ["user", "item"]] = "u0", 0
        rows.to_parquet(tmp_path / f"{name}.parquet", row_group_size=50_000)
    paths = {name: tmp_path / f"{name}.parquet" for name in frames}
    logs = Logs(**paths, label="click", user="user", item="item", shared="user,item")
    folders = [Path(prepare(logs, tmp_path / name).folder) for name in "ab"]
    first, second = ({path.name: content for path, content in snapshot(folder).items()} for folder in folders)
    assert [name for name in first if first[name] != second[name]] == []


@pytest.mark.parametrize("separator", ["|", " ", "\t", "::", "\\"])
@pytest.mark.parametrize("prefix", ["shop/", r"a\1.(é'/"])
def test_a_prefix_goes_before_each_id_and_can_be_removed(prefix, separator):
    cells = [cell.replace("|", separator) for cell in ("", "7", "a|b", "|é||shop/c")]
    listed = [cell and separator.join(prefix + part for part in cell.split(separator)) for cell in cells]
    expected = {Id: [cell and prefix + cell for cell in cells], Sequence: listed, Text: cells}
    with sql.Database() as db:
        for kind, prefixed in expected.items():
            feature = kind("column")
            added = prefixes.add_in_sql("cell", feature, ["other/", prefix], "source", separator)
            removed = prefixes.remove_in_sql(added, feature, prefix, separator)
            rows = ", ".join(f"({sql.text(cell)}, 1)" for cell in cells)
            staged = db.run(f"SELECT {added}, {removed} FROM (VALUES {rows}) log(cell, source)")
            assert staged == list(zip(prefixed, cells, strict=True))


def test_positions_stay_below_one_as_float32():
    positions = records.positions(np.array([0, 2**63, 2**64 - 1], np.uint64)).astype(np.float32)
    assert positions.tolist() == [0, 0.5, 1 - 2**-24]
