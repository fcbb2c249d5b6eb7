"""What a TPU would compile, compiled by XLA on a CPU."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import quick, readers, write_logs

import cctl_tf
from cctl_tf.runs.folder import Run
from cctl_tf.training import strategies

pytestmark = pytest.mark.slow


def act_as_a_tpu(monkeypatch):
    """All that goes through `strategy.run` is compiled with static shapes. Returns each function's traced graph."""
    graphs = {}

    def run(self, function, *arguments):
        compiled = tf.function(lambda *given: function(*given), jit_compile=True, autograph=False)
        graphs[getattr(function, "__name__", type(function).__name__)] = compiled.get_concrete_function(
            *arguments
        ).graph
        return compiled(*arguments)

    monkeypatch.setattr(strategies, "_strategy", lambda name: tf.distribute.get_strategy())
    monkeypatch.setattr(strategies.Devices, "run", run)
    return graphs


def with_every_kind(rows):
    topic = pd.factorize(rows.title.str[:3], sort=True)[0]
    look = [f"{one % 2}|{one // 2}" for one in topic]
    return rows.assign(
        look=look, tags=rows.title.str.replace(" ", "|"), price=rows.item % 9, buy=rows.click * (topic < 2)
    )


@pytest.mark.exhaustive
def test_a_whole_run_compiles_and_learns_what_it_does_uncompiled(tmp_path, monkeypatch):
    sizes = {"source": (3000, 0), "target": (1500, 0), "valid": (500, 5)}
    frames = {name: readers(rows, n + 1, day, "en") for n, (name, (rows, day)) in enumerate(sizes.items())}
    frames = {name: with_every_kind(rows) for name, rows in frames.items()}
    columns = {"item": "item,title:text,look:vector,tags:tags,price:numeric", "shared": "user,item,title,look,tags"}
    logs = dataclasses.replace(write_logs(tmp_path, frames, time="time", **columns), label="click,buy")
    settings = quick("cctl", "Transfer.control=False", "Transfer.adaptive=False", "Schedule.evaluations=2")
    data = cctl_tf.prepare(logs, tmp_path / "data").folder
    cctl_tf.train(data, tmp_path / "plain", settings)
    graphs = act_as_a_tpu(monkeypatch)
    cctl_tf.train(data, tmp_path / "tpu", settings, strategy="tpu")

    plain, compiled = (Run(tmp_path / name).checkpoints("model") for name in ("plain", "tpu"))
    architecture = compiled.layout(Run(tmp_path / "tpu").data().manifest, settings).architecture
    assert architecture.matches and architecture.aligns
    assert graphs.keys() == {"Step", "Ranker", "forward", "update", "logits", "blend_dense", "blend_rows"}
    ops = [(name, op) for name, graph in graphs.items() for op in graph.get_operations()]
    lacked = {tf.string, tf.float64}  # A TPU has neither.
    assert not [(name, op.name) for name, op in ops if any(output.dtype in lacked for output in op.outputs)]
    assert compiled.progress().history == [pytest.approx(figures, abs=2e-3) for figures in plain.progress().history]
    np.testing.assert_allclose(compiled.progress().reference_logits, plain.progress().reference_logits, atol=1e-2)
