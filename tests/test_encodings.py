"""Target encodings: their values, their priors, their crosses, and that no label reaches its own row."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from cctl_tf.features.folds import Folds
from cctl_tf.features.target_encoding import SUMS, Counter, Estimates
from helpers import coin_flips, in_order, quick, start_trainer, write_logs
from hypothesis import given
from hypothesis import strategies as st

from cctl_tf import prepare
from cctl_tf.dataset import categories
from cctl_tf.features import effects
from cctl_tf.models import design, fitting
from cctl_tf.models.layout import Layout


def observations(label, offset=0.0):
    return effects.Observations(
        np.float32(label), np.ones(len(label), np.float32), np.full(len(label), offset, np.float32)
    )


def test_features_on_paper():
    counter = Counter({0: np.zeros((len(SUMS), 3), np.float32)}, {0: Estimates(variance=1, spread=0.5)}, 0.5, {})
    counter.add({0: np.array([1, 1, 1, 1, 2, 0])}, observations([1, 1, 1, 0, 0, 1]), {})
    found = {name: counter.feature(0, name, slice(None)) for name in ("lift", "count", "effect")}
    assert found["lift"] == pytest.approx([0, np.arcsinh((3 - 2) / (1 + 2)), np.arcsinh(-0.5 / (0.25 + 2))])
    assert found["count"] == pytest.approx([0, np.log(5) / 4, np.log(2) / 4])
    assert found["effect"] == pytest.approx([0, 1 / (1 + 1), -0.5 / (0.25 + 1)])


@pytest.mark.parametrize("spread", [0.0, 0.2, 0.6])
def test_a_columns_prior_is_estimated_from_its_rows(spread):
    random = np.random.default_rng(0)
    ids = random.integers(1, 2000, 100_000)
    label = random.random(100_000) < effects.sigmoid(random.normal(0, spread, 2000)[ids])
    variance = effects.fit({"id": effects.compact(ids, 2000)}, observations(label))[1]["id"]
    assert variance == pytest.approx(spread**2, rel=0.2, abs=0.006)


@dataclasses.dataclass
class Seen:
    folds: list

    def empty(self):
        return Seen([])

    def __add__(self, other):
        return Seen(self.folds + other.folds)


@given(st.integers(2, 9), st.booleans())
def test_a_view_has_the_earlier_folds_or_all_the_others(count, timed):
    folds, state = Folds(count, np.arange(count - 1) if timed else None), Seen([])
    for view, seen in enumerate(folds.views(state, lambda seen, fold: seen.folds.append(fold))):
        assert sorted(seen.folds) == [fold for fold in range(view if timed else count) if fold != view]
    assert state.folds == list(range(count))


@pytest.mark.parametrize("time", ["time", ""])
def test_no_label_reaches_the_encodings_of_its_own_fold(small_logs, time, tmp_path):
    data = prepare(dataclasses.replace(small_logs, time=time), tmp_path / "data")
    rows = categories.load(data, with_sources=True)
    folds = Folds.by_time(4, [own.time for own in rows], 0) if time else Folds(4)
    architecture, pairs = fitting.with_pairs(
        Layout(data.manifest, design.design(data.manifest, quick(), rows)), rows, {}
    )

    def read(rows):
        layout = Layout(Layout(data.manifest, architecture))
        fitter = fitting.Fitter(layout, rows, folds, pairs, {}, {"target": 10**6, "source": 10**6})
        fitter.fit()
        return [[readers.part(view).astype(float) for readers in fitter.readers] for view in (2, 3)]

    def shuffled(own):
        label, inside = own.label.copy(), folds.fold(own.position, own.time) == 2
        label[inside] = np.random.default_rng(0).permutation(label[inside])
        return dataclasses.replace(own, label=label)

    # A label may reach another domain's rows of its fold only where there are no times: those are other events.
    own_before, other_before = read(rows)
    for domain in (0, 1):
        own_after, other_after = read([shuffled(own) if time or n == domain else own for n, own in enumerate(rows)])
        assert own_before[domain].any() and np.abs(other_before[domain] - other_after[domain]).max() > 0.3
        assert np.abs(own_before[domain] - own_after[domain]).max() < 0.01  # The mean of all rows aside


def with_interaction(rows, seed, kind):
    log, random = coin_flips(rows, seed, users=600).drop(columns="time"), np.random.default_rng(seed + 9)
    log["hour"], log["page"] = random.integers(4, size=rows), random.integers(3, size=rows)
    tastes, flavours = np.random.default_rng(5).normal(size=(2, 600, 2))
    user = log.user.str[1:].astype(int)
    logit = {
        "none": 0,
        "cross": 0.8 * (-1) ** (log.hour + log.item),
        "latent": (tastes[user] * flavours[log.item]).sum(1),
    }
    return log.assign(click=(random.random(rows) < effects.sigmoid(logit[kind] + 0.3 * log.page)).astype(int))


@pytest.mark.parametrize(
    ("kind", "crosses", "embedded"),
    [
        ("none", [], []),
        ("cross", [["item", "hour"]], ["item", "hour"]),
        ("latent", [["user", "item"]], ["user", "item"]),
    ],
)
def test_crosses_and_embeddings_are_for_columns_that_interact(kind, crosses, embedded, tmp_path):
    data = prepare(
        write_logs(tmp_path, {"target": with_interaction(30_000, 0, kind)}, context="hour,page"), tmp_path / "data"
    )
    found = design.design(data.manifest, quick("target_only"), categories.load(data, with_sources=False))
    assert ([one.columns for one in found.encodings if one.is_cross], found.slots) == (crosses, embedded)


def test_a_rare_item_takes_after_the_items_that_share_its_audience(tmp_path):
    """Two crowds of users, which only the source shows well. Each has its own items, and those of one do better."""
    random = np.random.default_rng(0)

    def log(rows, items, gap):
        crowd = random.integers(0, 2, rows)
        user, item = (2 * random.integers(0, count, rows) + crowd for count in (3000, items))
        return pd.DataFrame(
            {"user": user, "item": item, "click": (random.random(rows) < 0.3 + gap * crowd).astype(int)}
        )

    data = prepare(
        write_logs(tmp_path, {"source": log(40_000, 100, 0), "target": log(3000, 500, 0.4)}, shared="user"),
        tmp_path / "data",
    )
    encodings, rows = start_trainer(data, quick("pooled")).encodings, in_order(data, "target")
    column = encodings.layout.inputs.index((1, 0, "graph_prior"))
    crowd = np.array([0, *data.vocabulary("target-1")["id"].to_pylist()], int)[rows["ids"][:, 1]] % 2
    assert np.corrcoef(encodings(rows, "target")[:, column], crowd)[0, 1] > 0.8
