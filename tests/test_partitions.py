"""Logs in partitions by user give the records, and nearly the model, that they give in one piece."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, coin_flips, in_order, quick, score, snapshot, write_examples

import cctl_tf
from cctl_tf import Logs, UserError
from cctl_tf.dataset import further, splits
from cctl_tf.runs.folder import Run
from cctl_tf.settings import Preparation
from cctl_tf.tasks import pools

pytestmark = pytest.mark.slow

COLUMNS = {"label": "click", "user": "user", "item": "item", "context": "page", "shared": "user,item"}
TIMED = {"time": "time"}


def log(seed, rows=1500, **options):
    found = coin_flips(rows, seed, users=200, signal=1.0, **options).sort_values("time", ignore_index=True)
    found.loc[::50, "user"] = ""
    random = np.random.default_rng(seed + 50)
    return found.assign(page=random.integers(9, size=rows), request=np.arange(rows) // 3, hour=found.time // 3600)


TARGET, OTHER = log(0), log(1)
BOTH = pd.concat([OTHER, TARGET[::2]]).sort_values("time")
SHOWN = TARGET.drop_duplicates(["user", "item"])
CLICKS = SHOWN[SHOWN.click == 1].assign(time=lambda rows: rows.time + 7)
ITEMS = pd.DataFrame({"item": range(95), "tags": [f"a{n % 7}|b{n % 3}" for n in range(95)], "price": range(95)})
CASES = {
    "copies on another clock, and groups": {"source": BOTH.assign(time=BOTH.time - 7200), "group": "request", **TIMED},
    "copies without times": {"source": BOTH, "group": "request"},
    "a source without users": {"source": BOTH.drop(columns="user"), "shared": "item,page", **TIMED},
    "two sources with their own users": {
        "source": [BOTH, log(2).assign(time=log(2).time // DAY * DAY)],
        "shared": "item",
        **TIMED,
    },
    "tables to join": {"item": "item,tags:tags,price:numeric", "reading": cctl_tf.Reading(item_table=ITEMS), **TIMED},
    "users that share buckets": {"user": "user:hashed", **TIMED},
    "click rows": {"target": pd.concat([SHOWN.assign(click=0), CLICKS]), **TIMED},
    "click files": {"target": SHOWN.drop(columns="click"), "target_clicks": CLICKS},
    "counts": {"target": TARGET.assign(shown=3), "impressions": "shown"},
    "one log with ratings": {
        "source": "",
        "target": pd.concat(
            [TARGET.assign(tab=0), OTHER.assign(tab=1), log(2).assign(tab=2, click=log(2).click * 4 + 1)]
        ),
        "domain_column": "tab",
        "target_values": "0",
        "label_threshold": 4,
        **TIMED,
    },
}


def logs_of(**changes):
    return Logs(**{"target": TARGET, "source": OTHER} | COLUMNS | changes)


def prepared_twice(logs, folder, earlier=(None, None), **settings):
    sizes = {"whole": 10**6, "apart": 1400}
    return [
        cctl_tf.prepare(logs, folder / name, Preparation(partition_rows=rows, **settings), before)
        for (name, rows), before in zip(sizes.items(), earlier, strict=True)
    ]


def sorted_records(data, split):
    rows = data.sample(split, 10**9)
    table = np.column_stack([rows[name] for name in ("ids", "numbers", "label", "weight", "source", "time", "user")])
    return table[np.lexsort(table.T)]


def assert_same(whole, apart):
    assert whole.manifest.partitions == 1 < apart.manifest.partitions
    for name in ("vocabularies", "columns", "sources", "links", "thresholds", "clock_offsets", "trained_on"):
        assert getattr(apart.manifest, name) == getattr(whole.manifest, name), name
    for split in whole.manifest.splits:
        np.testing.assert_array_equal(sorted_records(apart, split), sorted_records(whole, split), split)
    assert whole.manifest.origin.refitted or apart.held_out_rows("source") == whole.held_out_rows("source")
    pd.testing.assert_frame_equal(*(pd.read_parquet(data.catalogue_path).iloc[:, :2] for data in (apart, whole)))
    if whole.manifest.timed and len(whole.manifest.columns["target"].ids) == 2:
        np.testing.assert_array_equal(apart.history("target"), whole.history("target"))


def saved(logs, folder):
    """With files for frames, whose names are then the same in both runs' notes."""
    for name in ("target", "source"):
        if isinstance(rows := getattr(logs, name), pd.DataFrame):
            rows.to_parquet(folder / f"{name}.parquet", index=False)
            logs = dataclasses.replace(logs, **{name: folder / f"{name}.parquet"})
    return logs


@pytest.mark.parametrize("case", CASES)
def test_partitions_give_the_same_records(case, tmp_path):
    whole, apart = prepared_twice(saved(logs_of(**CASES[case]), tmp_path), tmp_path, hash_buckets=64)
    assert_same(whole, apart)
    assert apart.manifest.summary["notes"] == whole.manifest.summary["notes"]
    np.testing.assert_array_equal(in_order(apart, "test")["weight"].sum(), in_order(whole, "test")["weight"].sum())
    assert not list(tmp_path.glob("apart/.*.partial"))


def test_files_of_every_format_and_pieces_of_a_large_one_are_read_alike(tmp_path):
    (tmp_path / "source").mkdir()
    parts = np.array_split(np.arange(len(OTHER)), 6)
    OTHER.iloc[parts[0]].to_csv(tmp_path / "source/0.csv.gz", index=False)
    OTHER.iloc[parts[1]].to_json(tmp_path / "source/1.jsonl", orient="records", lines=True)
    OTHER.iloc[parts[2]].drop(columns="page").to_json(tmp_path / "source/2.jsonl", orient="records", lines=True)
    write_examples(tmp_path / "source/3.tfrecord", OTHER.iloc[parts[3]].to_dict("records"))
    OTHER.iloc[parts[4]].to_csv(tmp_path / "source/4.tsv", index=False, sep="\t")
    OTHER.iloc[parts[5]].to_parquet(tmp_path / "source/5.parquet")
    (tmp_path / "source/6.csv").touch()
    target = log(0, 3000, days=40)  # Only some of its pieces show which number of a date is the day.
    target["time"] = pd.to_datetime(target.time, unit="s").dt.strftime("%d/%m/%Y %H:%M:%S")
    target.to_parquet(tmp_path / "target.parquet", row_group_size=100)
    whole, apart = prepared_twice(
        logs_of(source=tmp_path / "source", target=tmp_path / "target.parquet", **TIMED), tmp_path
    )
    assert_same(whole, apart)
    np.testing.assert_array_equal(in_order(apart, "test")["time"], in_order(whole, "test")["time"])


def test_a_bad_cell_is_named_and_nothing_is_left(tmp_path):
    target = log(0, 3000)
    target.loc[[2345, 2999], "click"] = 2
    target.to_parquet(tmp_path / "target.parquet", row_group_size=100)
    with pytest.raises(UserError, match=r"target\.parquet, row 2346, column 'click': '2'"):
        cctl_tf.prepare(
            logs_of(target=tmp_path / "target.parquet"), tmp_path / "data", Preparation(partition_rows=1000)
        )
    assert not (tmp_path / "data").exists()


def test_files_that_the_survey_skips_lose_neither_rows_nor_weights(tmp_path):
    for number in range(7):
        rows = OTHER[:0] if number % 2 == 0 else OTHER[number // 2 :: 3]
        rows.to_json(tmp_path / f"{number}.jsonl.gz", orient="records", lines=True)
    logs, preparation = logs_of(source=f"{tmp_path}/*.gz"), Preparation(partition_rows=1000)
    assert cctl_tf.prepare(logs, tmp_path / "data", preparation).manifest.splits["source"].rows > 1400
    OTHER[:5].assign(w=5).to_json(tmp_path / "0b.jsonl.gz", orient="records", lines=True)
    with pytest.raises(UserError, match=r"0b\.jsonl\.gz has the column 'w', which other files"):
        cctl_tf.prepare(
            dataclasses.replace(logs, target=TARGET.assign(w=1), weight="w"), tmp_path / "other", preparation
        )


@pytest.mark.parametrize("kept_rows", [0, pytest.param(10**6, marks=pytest.mark.exhaustive)])
def test_refits_and_warm_starts_give_the_same_records(kept_rows, tmp_path):
    first = prepared_twice(logs_of(**TIMED), tmp_path / "first", kept_rows=kept_rows)
    refits = [
        further.prepare_refit(data, ["valid", "test"], f"{data.folder}-refit", Preparation(partition_rows=rows))
        for data, rows in zip(first, (10**6, 200), strict=True)
    ]
    assert_same(*refits)
    today = logs_of(target=pd.concat([TARGET[-50:], log(2, day=10)]), source=log(3, day=10), **TIMED)
    assert_same(*prepared_twice(today, tmp_path / "second", first, kept_rows=kept_rows))


def test_events_in_partitions_are_all_kept_and_their_non_events_cover_the_catalogue(tmp_path):
    events = {"target": TARGET[TARGET.user != ""], "source": OTHER[OTHER.user != ""]}
    whole, apart = prepared_twice(logs_of(**events, label="", events=True, **TIMED), tmp_path)
    found = {name: split.clicks for name, split in apart.manifest.splits.items()}
    assert found["target-events"] + found["valid"] + found["test"] == len(events["target"])
    assert found["valid"] == pytest.approx(whole.manifest.splits["valid"].clicks, abs=3)
    had = {tuple(pair) for pair in apart.sample("target-events", 10**9)["ids"][:, :2]}
    rows = apart.sample("target", 10**9)
    drawn = rows["ids"][rows["label"][:, 0] == 0, :2]
    assert not had & set(map(tuple, drawn)) and len(set(drawn[:, 1])) == 100
    assert apart.manifest.splits["target"].rate == pytest.approx(whole.manifest.splits["target"].rate, rel=0.1)


@pytest.mark.parametrize("time", ["time", ""])
def test_a_very_large_target_holds_out_only_so_many_rows(time, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "_MOST_HELD_OUT_ROWS", 400)
    found = cctl_tf.prepare(logs_of(target=log(0, 8000), time=time), tmp_path / "data").manifest.splits
    assert [found[name].rows for name in ("valid", "test")] == pytest.approx([200, 200], rel=0.25)


class Dying(pools.Pool):
    """Counts the tasks of each step, and stops the driver as the one with a given number ends."""

    def __init__(self, last=0):
        super().__init__()
        self.last, self.titles = last, []

    def map(self, title, function, items, *shared):
        for item in items:
            result = function(item, *shared)
            self.titles.append(title)
            if len(self.titles) == self.last:
                raise KeyboardInterrupt
            yield result


def test_a_driver_that_dies_goes_on_from_its_finished_tasks(tmp_path, monkeypatch):
    logs = saved(logs_of(source=BOTH, **TIMED), tmp_path)
    settings = quick("cctl", "Preparation.partition_rows=1300", "Transfer.control=False")

    def train(name, pool):
        monkeypatch.setattr(pools, "current", lambda: pool)
        cctl_tf.train(logs, tmp_path / name, settings, refit=False)
        return pool.titles

    titles = train("unbroken", Dying())
    stops = [titles.index("receive rows") + 2, titles.index("encode training rows") + 2]
    stops.append(titles.index("write out-of-fold values") + 1)
    for before, stop in itertools.pairwise([1, *stops]):
        with pytest.raises(KeyboardInterrupt):  # Each start identifies the two files, and repeats one task.
            train("resumed", Dying(stop - before + 1 + 2 * (before > 1)))
    assert set(train("resumed", Dying())) == {"identify files", "find the trained rows", "write out-of-fold values"}
    unbroken, resumed = (
        {p.name: b for p, b in snapshot(tmp_path / n / "data").items()} for n in ("unbroken", "resumed")
    )
    assert unbroken == resumed and not list(tmp_path.rglob("*.partial"))
    np.testing.assert_array_equal(score(tmp_path / "resumed", TARGET), score(tmp_path / "unbroken", TARGET))


def test_unfinished_data_that_was_moved_or_gets_other_settings_starts_anew(tmp_path, monkeypatch):
    logs = saved(logs_of(), tmp_path)

    def interrupted(folder, rows):
        pool = Dying(last=20)
        monkeypatch.setattr(pools, "current", lambda: pool)
        with pytest.raises(KeyboardInterrupt):
            cctl_tf.train(logs, tmp_path / folder, quick("cctl", f"Preparation.partition_rows={rows}"))
        return pool.titles

    first = interrupted("one", 1000)
    (tmp_path / "one").rename(tmp_path / "two")
    assert interrupted("two", 1000) == first and "read the target" in interrupted("two", 1400)


@pytest.mark.exhaustive
def test_updates_and_a_warm_start_go_on_from_a_run_in_partitions(tmp_path):
    settings = quick("cctl", "Preparation.partition_rows=300", "Preparation.kept_rows=500", "Transfer.control=False")
    settings = dataclasses.replace(settings, schedule=dataclasses.replace(settings.schedule, window_rows=900))
    flags = {"update_every": "2d", **TIMED}
    found = cctl_tf.train(logs_of(target=log(0, 1000), source=log(1, 500), **flags), tmp_path / "run", settings)
    assert found["test_auc"] > 0.6 and Run(tmp_path / "run").data().manifest.partitions == 5
    assert cctl_tf.update(tmp_path / "run", target=log(2, 200, day=10, days=1))["rows"] == {"target": 200}
    today = logs_of(target=log(3, 500, day=11), source=log(4, 300, day=11), **flags)
    assert cctl_tf.train(today, tmp_path / "next", settings, warm_start=tmp_path / "run")["test_auc"] > 0.6
