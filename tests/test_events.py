"""Copies of an event never cross into training, and separate visits are never lost, however the logs are given.

Each event's number is spelt in binary by further labels, which nothing compares, so it can be read from the records.
"""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, coin_flips, in_order, write_examples
from hypothesis import given
from hypothesis import strategies as st

import cctl_tf
from cctl_tf.dataset.events import MOST_REPEATS, Events, Identity

pytestmark = pytest.mark.slow

BITS = [f"bit{n}" for n in range(15)]
ROWS = 2000


def log(part, day=0, **options):
    rows, random = coin_flips(ROWS, part, day=day, days=2, **options), np.random.default_rng(part + 50)
    rows["page"], rows["request"] = random.integers(50, size=ROWS), part * ROWS + np.arange(ROWS) // 4
    number = part * ROWS + np.arange(ROWS)
    return rows.assign(**{name: number >> n & 1 for n, name in enumerate(BITS)}).sort_values("time")


def visits(part):
    """Users come back to the same few items, and have habits."""
    rows, random = log(part), np.random.default_rng(part + 70)
    user, item = random.integers(40, size=ROWS), random.integers(10, size=ROWS)
    odds = np.exp(np.random.default_rng(1).normal(-1, 1.5, (40, 10)))[user, item]
    return rows.assign(user=user.astype(str), item=item, click=(random.random(ROWS) < odds / (1 + odds)).astype(int))


def holding(copies):
    return pd.concat([OTHER, copies]).sort_values("time")


@dataclasses.dataclass
class SetUp:
    target: pd.DataFrame
    source: pd.DataFrame
    flags: dict = dataclasses.field(default_factory=dict)


TARGET, OTHER = log(0), log(1)
TIMED = {"time": "time"}
SET_UPS = {
    "no repeats": SetUp(TARGET, OTHER),
    "the source holds the target": SetUp(TARGET, holding(TARGET)),
    "it holds a third": SetUp(TARGET, holding(TARGET[::3])),
    "with its own items": SetUp(TARGET, holding(TARGET), {"shared": "user"}),
    "with another context": SetUp(TARGET, holding(TARGET.assign(page=99))),
    "with times": SetUp(TARGET, holding(TARGET), TIMED),
    "on a clock that is behind": SetUp(TARGET, holding(TARGET).assign(time=lambda rows: rows.time - 5 * 3600), TIMED),
    "on one that is ahead": SetUp(TARGET, holding(TARGET).assign(time=lambda rows: rows.time + 19_800), TIMED),
    "seconds apart": SetUp(TARGET, holding(TARGET.assign(time=TARGET.time - TARGET.page % 9)), TIMED),
    "hours apart": SetUp(TARGET, holding(TARGET.assign(time=TARGET.time - TARGET.page * 300)), TIMED),
    "with dates": SetUp(TARGET, holding(TARGET).assign(time=lambda rows: rows.time // DAY * DAY), TIMED),
    "logged twice": SetUp(pd.concat([TARGET, TARGET]).sample(frac=1, random_state=0), OTHER),
    "in other requests": SetUp(pd.concat([TARGET, TARGET.assign(request=-TARGET.request)]), OTHER),
    "visits in other contexts": SetUp(visits(0), visits(1)),
    "visits with no context": SetUp(visits(0), visits(1), {"context": ""}),
    "visits with times": SetUp(visits(0), visits(1), TIMED),
    "one anonymous user": SetUp(TARGET.assign(user="guest"), OTHER.assign(user="guest"), {"context": ""}),
}
MODES = ["own split", "given files", "streamed", "several sources", "groups", "warm start"]


def numbers(labels):
    return set((np.asarray(labels) @ 2 ** np.arange(len(BITS))).astype(int).tolist())


def prepare(folder, frames, flags, earlier=None):
    folder.mkdir()

    def save(name, rows):
        if flags.get("stream"):
            return write_examples(folder / f"{name}.tfrecord", rows.to_dict("records"))
        rows.to_parquet(folder / f"{name}.parquet", index=False)
        return folder / f"{name}.parquet"

    paths = {name: save(name, rows) for name, rows in frames.items()}
    paths["source"] = [paths.pop(name) for name in ("other", "source") if name in paths]
    columns = {"label": ",".join(["click", *BITS]), "user": "user", "item": "item", "context": "page"}
    return cctl_tf.prepare(
        cctl_tf.Logs(**paths, **columns | {"shared": "user,item"} | flags), folder / "data", None, earlier
    )


def trained_on(data, domain):
    return numbers(in_order(data, domain)["label"][:, 1:])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", SET_UPS)
def test_no_event_leaks_and_none_is_lost(name, mode, tmp_path):
    set_up, earlier = SET_UPS[name], None
    frames, flags = {"target": set_up.target, "source": set_up.source}, dict(set_up.flags)
    if mode in ("given files", "streamed"):
        rows = set_up.target if "time" in flags else set_up.target.sample(frac=1, random_state=1)
        frames |= {"target": rows[:-400], "valid": rows[-400:]}
    flags |= {"streamed": {"stream": True}, "groups": {"group": "request"}}.get(mode, {})
    if mode == "several sources":
        frames["other"] = log(2).drop(columns="page")
    if mode == "warm start":
        earlier = prepare(tmp_path / "before", {"target": log(3, day=-3), "source": log(4, day=-3)}, flags)
    data = prepare(tmp_path / "today", frames, flags, earlier)

    target, source = trained_on(data, "target"), trained_on(data, "source")
    splits = [split for split in ("valid", "test") if split in data.manifest.splits]
    held_out = set().union(*(numbers(in_order(data, split)["label"][:, 1:]) for split in splits))
    assert len(held_out) > 200 and not held_out & (target | source) and not target & source
    waiting = numbers(pd.read_parquet(data.held_out_path("source"))[[f"label{n + 1}" for n in range(len(BITS))]])
    expected = set().union(*(numbers(rows[BITS]) for rows in frames.values()))
    if earlier:
        expected |= numbers(log(3)[BITS]) - trained_on(earlier, "target") | numbers(log(4)[BITS]) - trained_on(
            earlier, "source"
        )
    # A visit that looks just like a copy goes with it, and with few look-alikes the labels cannot clear them.
    assert len(expected - target - source - held_out - waiting) <= 0.01 * len(expected)


def test_a_source_on_another_clock_is_set_right_for_good(tmp_path):
    set_up = SET_UPS["on a clock that is behind"]
    first = prepare(tmp_path / "first", {"target": set_up.target, "source": set_up.source}, TIMED)
    assert in_order(first, "source")["time"].min() == OTHER.time.min()
    assert "5 hours earlier" in " ".join(first.manifest.summary["notes"])
    later = log(4, day=2)
    frames = {"target": log(3, day=2), "source": later.assign(time=later.time - 5 * 3600)}
    assert later.time.min() in in_order(prepare(tmp_path / "second", frames, TIMED, first), "source")["time"]


def test_copies_are_found_in_a_source_that_has_only_a_further_label(tmp_path):
    source = holding(TARGET.assign(page=99)).rename(columns={"click": "like"})
    frames = {"target": TARGET.assign(like=TARGET.click), "source": source}
    rows = prepare(tmp_path / "logs", frames, {"label": "click,like"}).manifest.splits["source"].rows
    assert 0.99 * ROWS < rows <= ROWS


def test_labels_that_never_change_do_not_move_a_clock(tmp_path):
    frames = {name: visits(n).assign(click=lambda rows: rows.item % 2) for n, name in enumerate(("target", "source"))}
    data = prepare(tmp_path / "logs", frames, TIMED)
    assert data.manifest.clock_offsets == [0] and data.manifest.splits["source"].rows > 0.75 * ROWS


def test_copies_among_many_visits_are_found_by_a_column_that_is_not_declared(tmp_path):
    target = visits(0)
    frames = {"target": target, "valid": target[::5], "source": visits(1)}
    assert prepare(tmp_path / "logs", frames, {"context": ""}).manifest.splits["target"].rows == 0.8 * ROWS


@pytest.mark.parametrize("time", ["time", ""])
def test_groups_that_span_the_log_do_not_starve_the_held_out_rows(time, tmp_path):
    frames = {"target": TARGET.assign(request=TARGET.page % 3), "source": OTHER}
    data = prepare(tmp_path / "logs", frames, {"time": time, "group": "request"})
    assert [data.manifest.splits[split].rows for split in ("valid", "test")] == pytest.approx([200, 200], abs=35)
    assert "--group=request" in " ".join(data.manifest.summary["notes"])


rows_of = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), max_size=3 * MOST_REPEATS)


@given(rows_of, rows_of, st.sampled_from([[], [[-1, 1]], [[-0.5, 0.5], [-8.5, -4.5]]]))
def test_the_index_finds_what_comparing_every_pair_finds(ours, theirs, lags):
    def columns(rows):
        return np.array([key for key, _ in rows], np.uint64), np.array([time for _, time in rows], float)

    found = Events(Identity([], lags), *columns(ours)).find(*columns(theirs))
    for (key, time), original in zip(theirs, found, strict=True):
        within = [
            [n for n, (own, at) in enumerate(ours) if own == key and low <= time - at <= high]
            for low, high in lags or [(-99, 99)]
        ]
        possible = [n for near in within if len(near) <= MOST_REPEATS for n in near]
        assert original in (possible or [-1])
