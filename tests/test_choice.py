"""Which model is exported, and what it does for ids that only the source knows."""

import types

import numpy as np
import pandas as pd
import pytest
from helpers import coin_flips, quick, results, write_logs
from sklearn.metrics import roc_auc_score

import cctl_tf
from cctl_tf.evaluation.metrics import Outcomes
from cctl_tf.runs import choice

pytestmark = pytest.mark.slow


def choose(model_noise, control_noise, rows=500, seed=0, earlier=None, group=""):
    """Between two models that see the true logits through noise: one figure for each row, and one for each group."""
    random = np.random.default_rng(seed)
    groups = np.arange(rows) // 10
    logits = random.normal(size=rows) + 2 * random.normal(size=rows)[groups]
    label = (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(float)
    outcomes = Outcomes(label, np.ones(rows), groups, groups if group else None)
    manifest = types.SimpleNamespace(task=types.SimpleNamespace(group=group))
    held_out = types.SimpleNamespace(
        outcomes=lambda _: outcomes, digest="", data=types.SimpleNamespace(manifest=manifest)
    )

    def scored(of_rows, of_groups=0):
        score = logits + of_rows * random.normal(size=rows) + of_groups * random.normal(size=rows)[groups]
        return types.SimpleNamespace(scores={"valid": score[:, None]}, settings=None, checkpoints=None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "SourceOnlyIds", lambda *_: types.SimpleNamespace(tables={}))
        return choice.choose(held_out, scored(*model_noise), scored(*control_noise), earlier)


def test_a_tie_goes_to_transfer_and_a_clear_lead_to_the_control():
    assert [choose([1], [1], seed=seed).exported for seed in range(20)].count("control") <= 1
    assert choose([3], [0.5]).exported == "control"
    assert choose([9], [0], rows=15).exported == "model"  # A handful of clicks shows nothing.


@pytest.mark.parametrize(("group", "exported"), [("", "model"), ("request", "control")])
def test_with_groups_the_ranking_within_them_decides(group, exported):
    assert choose([1.2, 0], [0, 3], rows=5000, group=group).exported == exported


def test_evidence_adds_up_over_nights_and_does_not_flip():
    earlier, chosen = None, []
    for night in range(20):
        made = choose([1.2], [1.0], seed=night, earlier=earlier)
        earlier = results(exported=made.exported, evidence={name: vars(one) for name, one in made.evidence.items()})
        chosen.append(made.exported)
    alone = [choose([1.2], [1.0], seed=night).exported for night in range(20)]
    assert alone.count("control") < 10 and chosen[10:] == ["control"] * 10


@pytest.mark.parametrize("control_wins", [False, True])
def test_items_that_only_the_source_knows_keep_what_it_knows(control_wins, tmp_path, monkeypatch):
    if control_wins:
        leads = iter([0, -1, 0])  # In GAUC, in AUC, and on the rows with such items
        monkeypatch.setattr(choice, "_lead", lambda *_, **__: next(leads))
    target, fresh = coin_flips(30_000, 0, users=300, signal=1.2), coin_flips(5000, 2, users=300, signal=1.2)
    frames = {"target": target[target.item < 10], "source": coin_flips(10_000, 1, users=300, signal=1.2)}
    found = cctl_tf.train(write_logs(tmp_path, frames), tmp_path / "run", quick())
    assert (found["exported"], found["keeps_source_ids"]) == (("control", True) if control_wins else ("model", False))
    new = fresh[fresh.item >= 10]
    assert roc_auc_score(new.click, cctl_tf.load(tmp_path / "run").predict(new)) > 0.72


@pytest.mark.parametrize("seed", [0, 1])
def test_a_target_of_200_rows_ranks_as_well_as_the_source_and_is_calibrated(seed, tmp_path):
    source, fresh = (coin_flips(20_000, own, users=300, signal=0.8) for own in (10, 11))
    frames = {"target": coin_flips(200, seed, users=300, signal=0.8), "source": source}
    found = cctl_tf.train(write_logs(tmp_path, frames, time="time"), tmp_path / "run")
    score = cctl_tf.load(tmp_path / "run").predict(fresh)
    alone = pd.Series(fresh.item.map(source.groupby("item").click.mean()))
    assert roc_auc_score(fresh.click, score) > roc_auc_score(fresh.click, alone) - 0.01
    assert score.mean() == pytest.approx(fresh.click.mean(), rel=0.25) and not found["trust"]["distrusted"]
