"""A chain of warm starts finds what its first night could not, whether it counts all rows again or goes on."""

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, START, quick
from sklearn.metrics import roc_auc_score

import cctl_tf
from cctl_tf import Logs
from cctl_tf.runs.folder import Run

pytestmark = pytest.mark.slow
GOES_ON = "Preparation.expire_after=99"  # Such a chain never counts its rows again.
both_ways = pytest.mark.parametrize("bindings", [(), (GOES_ON,)], ids=["recounts", "goes on"])


def logged(logit, random, day, **columns):
    time = START + day * DAY + np.sort(random.integers(DAY, size=len(logit)))
    click = (random.random(len(logit)) < 1 / (1 + np.exp(-logit))).astype(int)
    return pd.DataFrame({"item": random.integers(50, size=len(logit))} | columns | {"time": time, "click": click})


def after_two_nights(folder, day, settings, **columns):
    """The AUC on the third day. `day` gives the rows of each flag."""
    for number in range(2):
        logs = Logs(**day(number), **{"label": "click", "time": "time", "user": "user", "item": "item"} | columns)
        cctl_tf.train(logs, folder / str(number), settings, warm_start=folder)
    assert Run(folder / "1").data().manifest.recounts == (not settings.preparation.expire_after)
    fresh = day(2)["target"]
    return roc_auc_score(fresh.click, cctl_tf.load(folder / "1").predict(fresh))


@both_ways
def test_a_taste_that_the_first_night_was_too_small_to_show(tmp_path, bindings):
    taste = np.random.default_rng(0).normal(0, 1.5, (500, 4))

    def day(number):
        random = np.random.default_rng(number + 1)
        user, item = random.integers(500, size=(2, 12_000 if number else 200))
        return {"target": logged(taste[user, item % 4] - 1, random, number, user=user, item=item, kind=item % 4)}

    # Each user's own rate alone gives 0.63.
    assert after_two_nights(tmp_path, day, quick("target_only", *bindings), item="item,kind") > 0.73


@pytest.mark.exhaustive
@both_ways
def test_a_source_that_grows_and_a_surface_that_starts_later(tmp_path, bindings):
    keenness = np.random.default_rng(0).normal(-1, 1.5, 5000)

    def day(number):
        random = np.random.default_rng(number + 1)
        users = {
            "target": random.integers(5000, size=1500),
            "source": random.integers(5000, size=25_000 if number else 200),
        }
        logs = {name: logged(keenness[user], random, number, user=user) for name, user in users.items()}
        logs["source"]["surface"] = np.where(np.arange(len(logs["source"])) < 200, "old", "new")
        return logs

    settings = quick("cctl", "Transfer.control=False", *bindings)
    assert after_two_nights(tmp_path, day, settings, shared="user", source_column="surface") > 0.72
    data = Run(tmp_path / "1").data()
    assert [source.name for source in data.manifest.sources] == ["old", "new"]
    items = data.vocabulary(data.manifest.columns["source"]["item"].vocabulary)["id"].to_pylist()
    assert {"7", "new/7"} <= set(items) and "old/7" not in items


@pytest.mark.exhaustive
def test_words_that_come_after_the_first_night(tmp_path):
    taste = np.random.default_rng(0).choice([-2.5, 0.5], (200, 8))

    def day(number):
        random = np.random.default_rng(number + 1)
        topic = random.integers(4, size=200) + 4 * bool(number)
        titles = np.array([" ".join(f"w{own}x{word}" for word in random.integers(12, size=5)) for own in topic])
        user, item = random.integers(200, size=(2, 8000))
        columns = {"user": user, "item": item + 1000 * number, "title": titles[item]}
        return {"target": logged(taste[user, topic[item]], random, number, **columns)}

    settings = quick("target_only", GOES_ON, "Schedule.passes=6")
    assert after_two_nights(tmp_path, day, settings, item="item,title:text") > 0.72
