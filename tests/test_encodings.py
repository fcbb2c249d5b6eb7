"""Statistics on prepared logs: what is chosen, that no label reaches its own row, and that the layers agree."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import coin_flips, in_order, quick, start_trainer, write_logs

from cctl_tf import Logs, prepare
from cctl_tf.dataset import training_rows
from cctl_tf.models import design
from cctl_tf.models.layout import Layout
from cctl_tf.statistics import Folds, logistic
from cctl_tf.storage.checkpoints import Checkpoints

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["cctl", "target_only"])
def test_each_layer_computes_what_its_statistic_does(method, tmp_path):
    def log(seed):
        rows = with_interaction(6000, seed, "cross").assign(price=np.arange(6000) % 97)
        rows["like"] = rows.price // 3 % 2  # Only fine bins show it.
        return rows.assign(title=[f"w{n % 7} w{n % 11}" for n in rows.item], vector=[[n % 3, n % 5] for n in rows.item])

    columns = {"user": "user", "item": "item,title:text,vector:vector", "context": "hour,page,price:numeric"}
    logs = Logs([log(1), log(2)], log(0), label="click,like", shared="user,item,title,hour", **columns)
    data = prepare(logs, tmp_path / "data")
    trainer = start_trainer(data, quick(method, "Network.extra_statistics='outside:UserRateLayer'"))
    loaded = training_rows.load(data, with_sources=method == "cctl")
    kinds = [key.split("/")[0] for key in trainer.statistics.parts if not key.startswith("tastes")]
    assert trainer.rows.layout.encodings.crosses
    assert kinds == ["", "matches", "matches", "pieces", "pieces", "indicators", "extra"]
    [folder] = tmp_path.glob("tmp*")
    stored = Checkpoints(str(folder)).load_statistics(trainer.rows.layout)
    for key, statistic in trainer.rows.layout.statistics.items():
        layer = trainer.statistics.parts[key]
        fitted = stored[key]
        for domain, rows in enumerate(loaded.with_cells(statistic.whole_columns)):
            side = "source" if domain else "target"
            served = layer(data.records(side).read(0), side).numpy()[loaded.record_numbers[domain]]
            np.testing.assert_allclose(served, fitted.transform(rows, domain), atol=1e-4)
            assert domain or served.any()


@pytest.mark.parametrize("time", ["time", ""])
def test_no_label_reaches_the_encodings_of_its_own_fold(small_logs, time, tmp_path):
    data = prepare(dataclasses.replace(small_logs, time=time), tmp_path / "data")
    rows = training_rows.load(data, with_sources=True).logs
    folds = Folds.by_time(4, [own.time for own in rows], 0) if time else Folds(4)
    encodings = Layout(data.manifest, design.design(data, quick(), rows)).encodings
    encodings = encodings.partial_fit(rows, folds).empty()  # With the priors of the unshuffled rows

    def read(rows):
        _, outputs = encodings.fit_transform(rows, folds)
        return [[output.view(view).astype(float) for output in outputs] for view in (2, 3)]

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
    return log.assign(click=(random.random(rows) < logistic.sigmoid(logit[kind] + 0.3 * log.page)).astype(int))


@pytest.mark.parametrize(
    ("kind", "crosses", "embedded"),
    [
        ("none", [], []),
        ("cross", [["item", "hour"]], ["item", "hour"]),
        ("latent", [["user", "item"]], []),
    ],
)
def test_crosses_and_embeddings_are_for_columns_that_interact(kind, crosses, embedded, tmp_path):
    data = prepare(
        write_logs(tmp_path, {"target": with_interaction(30_000, 0, kind)}, context="hour,page"), tmp_path / "data"
    )
    found = design.design(data, quick("target_only"), training_rows.load(data, with_sources=False).logs)
    assert any(taste.rank for taste in found.tastes) == (kind == "latent")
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
    trainer, rows = start_trainer(data, quick("pooled")), in_order(data, "target")
    column = trainer.rows.layout.encodings.layout.inputs.index((1, 0, "graph_prior"))
    crowd = np.array([0, *data.vocabulary("target-1")["id"].to_pylist()], int)[rows["ids"][:, 1]] % 2
    assert np.corrcoef(trainer.statistics(rows, "target")[:, column], crowd)[0, 1] > 0.8
