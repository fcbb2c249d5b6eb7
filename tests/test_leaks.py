"""No held-out event reaches training, however the logs repeat it or spell its time."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, START, coin_flips, in_order, write_logs

from cctl_tf import Reading, UserError, prepare

pytestmark = pytest.mark.slow


def trained_events(data, rows):
    """How many training rows, of either domain, are a held-out row. Each event has a weight of its own."""
    weights = {split: set(in_order(data, split)["weight"]) for split in data.manifest.splits}
    assert len(weights["target"]) > len(rows) / 3 and weights["valid"]
    return len((weights["target"] | weights["source"]) & (weights["valid"] | weights.get("test", set())))


def events(rows, seed, **options):
    return coin_flips(rows, seed, **options).assign(w=seed * 10_000 + 1 + np.arange(rows))


TARGET, OTHER = events(1500, 0), events(1500, 1)
BOTH = pd.concat([TARGET, OTHER])
ANONYMOUS = events(6000, 0, users=1)
SPELLINGS = {
    "dates": lambda time: pd.to_datetime(time, unit="s").dt.date,
    "hours": lambda time: time // 3600 * 3600,
    "serials": lambda time: (25569 + time / DAY).round(6),
    "whole serials": lambda time: 25569 + time // DAY,
    "compact dates": lambda time: pd.to_datetime(time, unit="s").dt.strftime("%Y%m%d").astype(float),
    "compact hours": lambda time: pd.to_datetime(time, unit="s").dt.strftime("%y%m%d%H"),
    "compact long hours": lambda time: pd.to_datetime(time, unit="s").dt.strftime("%Y%m%d%H"),
    "compact seconds": lambda time: pd.to_datetime(time, unit="s").dt.strftime("%Y%m%d%H%M%S"),
}
REPEATS = {
    "the source holds the target": ({"source": BOTH, "target": TARGET}, {"shared": "user"}),
    "and lacks a column": ({"source": BOTH, "target": TARGET.assign(page=TARGET.w % 7)}, {"context": "page"}),
    "one anonymous user": ({"source": pd.concat([ANONYMOUS, events(900, 1, users=1)]), "target": ANONYMOUS}, {}),
    "blank users": ({"source": BOTH.assign(user=""), "target": TARGET.assign(user="")}, {}),
    "logged twice, no item": ({"source": OTHER, "target": pd.concat([TARGET] * 2)}, {"item": "", "context": "item"}),
    "held-out files": ({"source": BOTH, "target": TARGET, "valid": TARGET[:200], "test": TARGET[200:400]}, {}),
    "timed held-out files": (
        {"source": BOTH, "target": TARGET, "valid": TARGET.nlargest(300, "time")},
        {"time": "time"},
    ),
    **{
        f"source in {name}": ({"source": BOTH.assign(time=spell(BOTH.time)), "target": TARGET}, {"time": "time"})
        for name, spell in SPELLINGS.items()
    },
    "target in dates": (
        {"source": BOTH, "target": TARGET.assign(time=SPELLINGS["dates"](TARGET.time))},
        {"time": "time"},
    ),
}


@pytest.mark.parametrize("name", REPEATS)
def test_no_held_out_event_is_trained_on(name, tmp_path):
    frames, flags = REPEATS[name]
    data = prepare(write_logs(tmp_path, frames, weight="w", **flags), tmp_path / "data")
    assert trained_events(data, frames["target"].drop_duplicates()) == 0
    assert data.manifest.splits["source"].rows > 800


@pytest.mark.parametrize("name", SPELLINGS)
def test_times_are_read_as_what_they_are(name, tmp_path):
    rows = TARGET.assign(time=SPELLINGS[name](TARGET.time))
    data = prepare(write_logs(tmp_path, {"target": rows}, time="time"), tmp_path / "data")
    assert in_order(data, "target")["time"].min() == pytest.approx(START, abs=3600)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (TARGET.time // 3600 % 24, "time of day"),
        (TARGET.time // 3600 % 24 * 100, "time of day"),
        (TARGET.time * 30, "no plausible epoch"),
        (TARGET.time - START, "cannot be compared"),
    ],
)
def test_numbers_that_are_no_times_are_refused(times, message, tmp_path):
    logs = write_logs(tmp_path, {"source": OTHER.assign(time=times), "target": TARGET}, time="time")
    with pytest.raises(UserError, match=f"source.csv, column 'time': .*{message}.*--time_format"):
        prepare(logs, tmp_path / "data")


def test_small_numbers_are_taken_as_they_are_on_request(tmp_path):
    logs = write_logs(tmp_path, {"target": TARGET.assign(time=TARGET.w % 10)}, time="time")
    data = prepare(dataclasses.replace(logs, reading=Reading(time_format="%s")), tmp_path / "data")
    assert set(in_order(data, "valid")["time"]) == {8}


def test_a_few_pairs_are_split_by_row(tmp_path):
    rows = coin_flips(8000, 0, users=1).drop(columns="time")
    data = prepare(write_logs(tmp_path, {"target": rows}), tmp_path / "data")
    assert in_order(data, "test")["ids"][:, 1].all() and data.manifest.splits["test"].rows == pytest.approx(
        800, rel=0.1
    )


def test_a_held_out_row_with_a_wrong_clock_does_not_cut_the_source(tmp_path):
    late = events(400, 2, day=10)
    late.loc[0, "time"] = START - 3000 * DAY
    logs = write_logs(tmp_path, {"source": OTHER, "target": TARGET, "valid": late}, time="time")
    assert prepare(logs, tmp_path / "data").manifest.splits["source"].rows == 1500


def test_a_later_outcome_is_named_as_giving_the_label_away(tmp_path):
    rows = TARGET.assign(opened=TARGET.click | (TARGET.w % 5 == 0))
    data = prepare(write_logs(tmp_path, {"target": rows}, context="opened"), tmp_path / "data")
    assert [note.split()[0] for note in data.manifest.summary["notes"] if "gives the label" in note] == ["opened"]
