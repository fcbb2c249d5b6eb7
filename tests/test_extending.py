"""The package as a library: classes of one's own, gin, frames, and weights by name."""

import dataclasses

import gin
import numpy as np
import outside
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from helpers import coin_flips, quick

import cctl_tf
from cctl_tf import UserError
from cctl_tf.layers import tables
from cctl_tf.runs.folder import Run
from cctl_tf.serving.trained import Trained
from cctl_tf.storage import bundles

pytestmark = pytest.mark.slow

BINDINGS = ["import outside", "Network.backbone = @Deep", "Deep.depth = 3", "Deep.l2 = 10.0"]
BINDINGS += ["Transfer.rows = @Discounted", "Discounted.fraction = 0.25", "Optimizer.dense_rate = 0.03"]
BINDINGS += ["Network.statistics = False"]  # Or the untrained model would be the best, and its weights the ones kept.
TARGET, SOURCE = coin_flips(3000, 0, signal=1), coin_flips(3000, 1, signal=1)
LOGS = cctl_tf.Logs(
    pl.from_pandas(SOURCE), TARGET, label="click", user="user", item="item", context="time:hour", shared="item"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("run"))
    cctl_tf.train(LOGS, run.folder, quick("pooled", *BINDINGS), refit=True)
    return run


def test_a_kind_a_method_and_a_backbone_from_outside(run):
    assert isinstance(run.data().manifest.columns["target"]["time"], outside.Hour)
    assert run.metrics()["history"][0]["weight"] == 0.25 and run.metrics()["test_auc"] > 0.65
    weights = Trained(run.data(refit=True), run.settings(), run.checkpoints("model", refit=True)).variables
    assert np.abs(weights["heads/0/backbone/stack/2/kernel"]).max() < 0.1  # Its regulariser counts.
    assert np.abs(weights["heads/0/backbone/norm/moving_variance"] - 1).max() > 0.01  # It was told that it trains.


def test_a_statistic_from_outside_is_counted_served_refitted_and_carried_on(tmp_path):
    def night(day):
        rows = coin_flips(3000, day, day=day, days=1, users=100)
        return rows.assign(click=rows.click | (rows.user.str[-1] < "5"))

    bindings = [
        "Network.statistics=False",
        "Optimizer.embedding_rate=0",
        "Optimizer.dense_rate=0.03",
    ]  # It is all there is.
    settings = quick("target_only", *bindings, "Network.extra_statistics='outside:UserRateLayer'")
    for day in range(2):
        logs = cctl_tf.Logs(target=night(day), label="click", user="user", time="time")
        cctl_tf.train(logs, tmp_path / str(day), settings, refit=True, warm_start=tmp_path / "0" if day else None)
    sums = tf.train.load_variable(str(tmp_path / "1/checkpoints/model-refit/statistics"), "extra/0/sums")
    assert sums[:, 1].sum() == 6000 and cctl_tf.evaluate(tmp_path / "1", night(2))["auc"] > 0.85


class Unsmoothed(outside.UserRate):
    def transform(self, rows, domain=0):
        sums = self.array("sums")[rows.columns[self.user]]
        with np.errstate(invalid="ignore"):
            return sums[:, :1] / sums[:, 1:]


class UnsmoothedLayer(outside.UserRateLayer):
    statistic_class = Unsmoothed


class DoubledLayer(outside.UserRateLayer):
    def call(self, batch, side):
        return 2 * super().call(batch, side)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Unsmoothed", "must be a StatisticLayer"),
        ("UnsmoothedLayer", "gave NaN"),
        ("DoubledLayer", "must compute what"),
    ],
)
def test_a_mistake_in_a_statistic_is_named(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cctl_tf.train(LOGS, tmp_path, quick("target_only", f"Network.extra_statistics='{__name__}:{name}'"))


def test_config_gin_records_references_and_their_bindings(run):
    assert "Deep.depth = 3\n" in (text := open(run.path("config.gin")).read()) and "Network.backbone = @Deep\n" in text  # noqa: SIM115
    assert cctl_tf.load_settings(gin_files=[run.path("config.gin")]) == run.settings()
    with pytest.raises(UserError, match="Deep has no parameter 'dept'; did you mean 'depth'"):
        cctl_tf.load_settings(gin_params=["Deep.dept = 2"])


def test_a_host_programs_bindings_are_left_alone():
    gin.parse_config("Deep.depth = 7")
    try:
        assert cctl_tf.load_settings(
            gin_params=["Network.backbone = @Deep", "Deep.l2 = 1.0"]
        ).network.backbone.arguments == {"depth": 7, "l2": 1.0}
        assert gin.get_bindings("Deep") == {"depth": 7}
    finally:
        gin.clear_config()


def test_frames_go_wherever_files_do(run, tmp_path):
    model, rows = cctl_tf.load(run.folder), TARGET[100:150].assign(user=None)
    assert cctl_tf.predict(run.folder, rows, tmp_path / "out.parquet") == 50
    for given in (rows, pa.table(rows), pl.from_pandas(rows)):
        np.testing.assert_array_equal(model.predict(given), pd.read_parquet(tmp_path / "out.parquet").score)
    assert model.predict(rows[:0]).shape == (0,) and cctl_tf.evaluate(run.folder, SOURCE)["rows"] == 3000
    with pytest.raises(UserError, match=r"^the frame target: no column 'clik'"):
        cctl_tf.prepare(dataclasses.replace(LOGS, label="clik"), tmp_path / "data")


def test_weights_are_stored_by_name_in_chunks_and_never_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 4)
    values = np.arange(20, dtype=np.float32).reshape(10, 2)
    bundles.write(prefix := str(tmp_path / "a"), {"table": tf.Variable(values), "b/kernel": np.ones(3, np.float32)})
    stored, first = bundles.Stored(prefix, {}), tf.Variable(tf.zeros([6, 2]), trainable=False)
    stored.load_first_rows({"table": first})
    assert (first.numpy() == values[:6]).all() and [len(chunk) for _, chunk in stored.chunks("table")] == [4, 4, 2]
    with pytest.raises(UserError, match=r"'b/kernel' has the shape \[3\], and the model needs \[2\]"):
        stored.load({"b/kernel": tf.Variable(tf.zeros(2))})
    with pytest.raises(UserError, match=r"'table' has the shape \[10, 2\]"):
        stored.load_first_rows({"table": tf.Variable(tf.zeros([11, 2]), trainable=False)})
    with pytest.raises(UserError, match="has no weight 'c'"):
        stored.load({"c": first})
