import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from cctl_tf.evaluation import intervals, metrics
from cctl_tf.evaluation.calibration import Level, calibrate

ROWS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 3), st.integers(0, 2), st.integers(0, 4)), min_size=2)


def test_metrics_on_paper():
    outcomes = metrics.Outcomes(np.array([1, 0, 1, 0]), np.ones(4), np.array([1, 1, 2, 2]))
    found = metrics.measure(outcomes, np.array([0.8, 0.4, 0.2, 0.2]))
    assert found["auc"] == (1 + 1 + 0 + 0.5) / 4
    assert found["gauc"] == (1 + 0.5) / 2
    assert found["log_loss"] == pytest.approx(-np.log(0.8 * 0.6 * 0.2 * 0.8) / 4)
    assert found["predicted_over_observed"] == pytest.approx(0.8)


def test_one_class_has_no_auc():
    found = metrics.measure(metrics.Outcomes(np.zeros(2), np.ones(2), np.zeros(2)), np.array([0.1, 0.2]))
    assert found["auc"] is found["gauc"] is found["predicted_over_observed"] is None


@given(ROWS)
def test_auc_and_gauc_match_scikit_learn(rows):
    label, weight, user, score = np.array(rows).T
    groups = [user == one for one in set(user) if len(set(label[user == one])) == 2]
    assume(groups)
    outcomes = metrics.Outcomes(label, weight, user)
    assert metrics.auc(outcomes, score) == pytest.approx(roc_auc_score(label, score, sample_weight=weight))
    own = [roc_auc_score(label[g], score[g], sample_weight=weight[g]) for g in groups]
    assert metrics.measure(outcomes, score)["gauc"] == pytest.approx(
        np.average(own, weights=[weight[g].sum() for g in groups])
    )


def simulated(rows, seed=0):
    random = np.random.default_rng(seed)
    logits = random.normal(-2, 1, rows)
    label = (random.random(rows) < expit(logits)).astype(float)
    return metrics.Outcomes(label, np.ones(rows), np.arange(rows)), logits, random


def test_the_interval_is_paired_and_by_user():
    outcomes, logits, random = simulated(2000)
    noisy = logits + random.normal(0, 1, 2000)
    assert intervals.difference(outcomes, [logits], [logits]) == intervals.Difference(0, 0, 0, 0)
    once = intervals.difference(outcomes, [logits], [noisy])
    assert 0 < once.low < once.value < once.high
    again = np.repeat(np.arange(2000), 4)  # A user's rows over again bring no new evidence.
    repeated = intervals.difference(outcomes[again], [logits[again]], [noisy[again]])
    assert repeated.error == pytest.approx(once.error)


def test_calibration_recovers_the_truth_and_undoes_down_sampling():
    outcomes, logits, random = simulated(200_000)
    kept = np.flatnonzero((outcomes.label > 0) | (random.random(200_000) < 0.25))
    sampled = metrics.Outcomes(outcomes.label, np.where(outcomes.label > 0, 1, 4.0), outcomes.user)[kept]
    calibration = calibrate(sampled, 2 * logits[kept] + 1, Level())
    assert (calibration.slope, calibration.intercept) == pytest.approx((0.5, -0.5), abs=0.04)


def test_calibration_keeps_the_ranking_and_the_rate_of_a_useless_model():
    outcomes, logits, _ = simulated(5000)
    calibration = calibrate(outcomes, -logits, Level())
    assert calibration.slope > 0
    assert calibration(-logits).mean() == pytest.approx(outcomes.label.mean(), rel=0.01)
