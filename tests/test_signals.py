"""Signals of several kinds in simulated logs, each of which a default run must find."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import cctl_tf

pytestmark = pytest.mark.slow


def with_clicks(logit, **columns):
    return pd.DataFrame(columns | {"logit": logit, "click": (np.random.default_rng(9).logistic(logit) > 0).astype(int)})


@pytest.mark.exhaustive
def test_each_label_finds_a_signal_that_no_pair_of_categories_shows(tmp_path):
    random, count = np.random.default_rng(0), 20_000
    a, b, c = random.integers(2, size=(3, count))
    x, item, seen = random.normal(size=count), random.integers(1, 16, count), random.integers(1, 16, (count, 6))
    words = random.integers(40, 2000, (count, 12))
    words[:, 5] = random.integers(40, size=count)
    logits = {
        "three_together": 3.0 * (a ^ b ^ c) - 2,
        "many_peaks": 1.5 * np.sin(5 * x),
        "one_word": 2.4 * (words[:, 5] % 2) - 1.5,
        "last_click": np.where((seen[:, -1] + 1) % 5 == item % 5, 1.0, -2.0),
    }
    rows = pd.DataFrame({name: (random.logistic(logit) > 0).astype(int) for name, logit in logits.items()})
    rows = rows.assign(a=a, b=b, c=c, x=x, item=item, seen=["|".join(map(str, ids)) for ids in seen])
    rows["query"] = [" ".join(f"w{word}" for word in text) for text in words]
    logs = cctl_tf.Logs(
        target=rows, label=",".join(logits), user="seen:sequence", item="item", context="a,b,c,x:numeric,query:text"
    )
    found = cctl_tf.train(logs, tmp_path / "run", cctl_tf.load_settings("target_only"))["labels"]
    for name, logit in logits.items():
        assert found[name]["test_auc"] > roc_auc_score(rows[name], logit) - 0.035, name


def test_a_source_teaches_who_likes_what_and_a_request_brings_clicks_of_either_side(tmp_path):
    """Odd users like odd items on both sides. The target has too few rows of each user to show it."""
    random = np.random.default_rng(0)

    def log(count, prefix):
        user, item = random.integers(1500, size=count), random.integers(60, size=count)
        return with_clicks(1.5 * (-1.0) ** (user + item), user=user, item=[f"{prefix}{n}" for n in item])

    logs = cctl_tf.Logs(log(25_000, "s"), log(5000, "t"), label="click", user="user", item="item", shared="user")
    found = cctl_tf.train(logs, tmp_path / "run", refit=True)
    assert found["test_auc"] > 0.76 > found["models"]["control"]["test"]["auc"] + 0.03

    model, items = cctl_tf.load(tmp_path / "run"), [f"t{n}" for n in range(60)]
    is_odd = np.arange(60) % 2
    signatures = tf.saved_model.load(next((tmp_path / "run/export").iterdir())).signatures
    for name, prefix in (("history", "t"), ("source_history", "s")):
        clicked = "|".join(f"{prefix}{n}" for n in range(1, 20, 2))
        scores = model.predict({"user": ["new"] * 60, "item": items, name: [clicked] * 60})
        assert roc_auc_score(is_odd[20:], scores[20:]) > 0.95
        request = {"user": ["new"], "item": items, "history": [""], "source_history": [""], name: [clicked]}
        served = signatures["candidates_with_histories"](**{key: tf.constant(cells) for key, cells in request.items()})
        np.testing.assert_allclose(served["score"], scores, atol=1e-5)

    # Clicks that come without their non-clicks do not make a user seem keener than they are.
    fresh = log(2000, "t")
    for name, rows in (("history", logs.target), ("source_history", logs.source)):
        fresh[name] = fresh.user.map(rows[rows.click == 1].groupby("user").item.agg("|".join)).fillna("")
    assert model.predict(fresh.assign(user="new")).mean() == pytest.approx(fresh.click.mean(), abs=0.05)
