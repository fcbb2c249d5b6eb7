"""A small run's threads change none of its results."""

import signal
import threading

import numpy as np
import pandas as pd
import pytest
from helpers import START, quick

import cctl_tf
from cctl_tf.errors import Preempted
from cctl_tf.io.parallel import meanwhile
from cctl_tf.runs.folder import CONTROL, MODEL, Run, models
from cctl_tf.training import actions, handover, side_by_side


def log(count, users, items, seed):
    """Simulated. Odd users like odd items."""
    random = np.random.default_rng(seed)
    user, item = random.integers(users, size=count), random.integers(items, size=count)
    click = (random.logistic(1.5 * (-1.0) ** (user + item)) > 0).astype(int)
    time = START + random.integers(-(10**5) * seed, 10**6, count)
    return pd.DataFrame({"user": user, "item": item, "time": time, "click": click}).drop_duplicates(["user", "item"])


def stored(run, name):
    run = Run(run)
    checkpoints = run.checkpoints(name)
    layout = checkpoints.layout(run.data().manifest, models(run.settings())[name])
    weights = checkpoints.best_arrays(layout, run.settings(), served=False)
    return weights | checkpoints.statistics(layout).arrays(lambda _: True)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"label": "click", "time": "time"}, {"events": True}], ids=["tastes", "affinities"])
def test_the_control_takes_over_just_what_it_would_have_counted(flags, tmp_path, monkeypatch):
    source, target = log(4000, 150, 60, seed=1), log(4000, 100, 40, seed=0)
    if "events" in flags:
        source, target = (rows.query("click == 1") for rows in (source, target))
    logs = cctl_tf.Logs(source, target, user="user", item="item", shared="user,item", **flags)
    settings = quick("cctl", "Network.factors=8", "Schedule.passes=1")
    taken = []
    take = handover.Handover.take
    monkeypatch.setattr(handover.Handover, "take", lambda *given: taken.append(take(*given)) or taken[-1])
    monkeypatch.setattr("cctl_tf.runs.publish.export_run", lambda *_: None)
    monkeypatch.setattr("cctl_tf.runs.scored_rows.write", lambda *_: None)
    together = cctl_tf.train(logs, tmp_path / "together", settings, refit=False)
    assert any(taken)

    monkeypatch.setattr(side_by_side, "is_small", lambda _: False)
    in_turn = cctl_tf.train(logs, tmp_path / "in turn", settings, refit=False)
    for name in (MODEL, CONTROL):
        np.testing.assert_equal(stored(together, name), stored(in_turn, name))
    assert [together[key] for key in ("models", "importance", "trust")] == [
        in_turn[key] for key in ("models", "importance", "trust")
    ]


@pytest.mark.slow
def test_sigterm_saves_a_control_that_outlasts_the_model(tmp_path, monkeypatch):
    save = actions.Save.__call__
    model_is_done = threading.Event()

    def hold_the_control(self, progress):
        is_control = self.checkpoints.folder.endswith(CONTROL)
        if is_control and progress.round == 2:
            assert model_is_done.wait(120)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            assert self.terminated.wait(30)
        save(self, progress)
        if progress.finished and not is_control:
            model_is_done.set()

    monkeypatch.setattr(actions.Save, "__call__", hold_the_control)
    logs = cctl_tf.Logs(log(900, 50, 60, 1), log(900, 50, 40, 0), label="click", user="user", shared="user")
    with pytest.raises(Preempted):
        cctl_tf.train(logs, tmp_path, quick())
    assert Run(tmp_path).checkpoints(CONTROL).finished().round == 2


@pytest.mark.parametrize("in_thread", [True, False])
def test_an_error_beside_a_block_is_raised(in_thread):
    with pytest.raises(ZeroDivisionError), meanwhile(lambda: 1 / 0, in_thread):
        pass
    with meanwhile(threading.current_thread, in_thread) as done:
        pass
    assert (done.result() is threading.current_thread()) != in_thread


def test_a_blocks_own_error_comes_first():
    with pytest.raises(KeyError), meanwhile(lambda: 1 / 0):
        raise KeyError
