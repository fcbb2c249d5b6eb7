"""The estimator, lists of columns, tables in place of files, explanations, and the host's Keras."""

import gc
import html
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from helpers import ENVIRONMENT, QUICK, coin_flips, command, quick
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit
from sklearn.base import clone, is_classifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_validate

import cctl_tf
from cctl_tf import Classifier, Logs, UserError
from cctl_tf.spec import parse_columns, parse_names

slow = pytest.mark.slow


def tasteful(count, prefix, seed):
    """Simulated. Odd users like odd items, one device doubles the odds and more, and `base` says nothing."""
    random = np.random.default_rng(seed)
    user, item, device, base = (random.integers(size, size=count) for size in (600, 40, 2, 3))
    click = random.logistic(1.5 * (-1.0) ** (user + item) + device - 1) > 0
    items = np.char.add(prefix, item.astype(str))
    return pd.DataFrame({"user": user, "item": items, "device": device, "base": base, "click": click.astype(int)})


SOURCE, TARGET, FRESH = tasteful(12_000, "s", 0), tasteful(3000, "t", 1), tasteful(400, "t", 2)
COLUMNS = {"user": ["user"], "item": ["item"], "context": ["device", "base"], "shared": ["user", "device"]}


@pytest.fixture(scope="module")
def fitted():
    answers = {0: "no click", 1: "click"}
    classifier = Classifier(**COLUMNS, gin_params=["Network.factors=16", "Network.folds=4"])
    return classifier.fit(TARGET, TARGET.click.map(answers), source=SOURCE, source_y=SOURCE.click.map(answers))


@given(st.lists(st.text('ab ,"é', min_size=1).filter(lambda name: name == name.strip() and name[0] != '"')))
def test_a_list_holds_whole_names(names):
    assert parse_names(Logs(slices=names).slices) == names
    columns = parse_columns(Logs(context=[f"{name}:tags" for name in names]).context)
    assert [(column.name, column.kind) for column in columns] == [(name, "tags") for name in names]


def test_lists_give_the_same_logs_as_text(tmp_path):
    listed = Logs(
        target=["a.csv", tmp_path / "b.csv"],
        label=("click", "like"),
        user=pd.Index(["user", "age:numeric"]),
        target_values=[1, 2],
        reading=cctl_tf.Reading(column_names=np.array(["x", "y"])),
    )
    assert listed == Logs(
        target=f"a.csv,{tmp_path}/b.csv",
        label="click,like",
        user="user,age:numeric",
        target_values="1,2",
        reading=cctl_tf.Reading(column_names="x,y"),
    )
    assert Logs(source_names={"user": "uid"}).renames() == {"user": ["uid"]}
    with pytest.raises(UserError, match=r"Logs\.user must be"):
        Logs(user={"user", "age"})  # Which is the id?


@slow
def test_the_estimator_learns_from_the_source_and_survives_a_pickle(fitted):
    probabilities = fitted.predict_proba(FRESH.drop(columns="click"))
    assert fitted.classes_.tolist() == ["click", "no click"] and np.allclose(probabilities.sum(axis=1), 1)
    assert roc_auc_score(FRESH.click, probabilities[:, 0]) > 0.76 > fitted.run_["models"]["control"]["test"]["auc"]
    assert fitted.score(FRESH, fitted.classes_[1 - FRESH.click]) == np.mean((probabilities[:, 0] > 0.5) == FRESH.click)
    assert np.array_equal(fitted.model_.predict(FRESH), probabilities[:, 0])  # The export scores the click.

    restored = pickle.loads(pickle.dumps(fitted))
    assert np.array_equal(restored.predict_proba(FRESH), probabilities) and not hasattr(restored, "run_")
    with pytest.raises(UserError, match="needs the checkpoints of its run folder"):
        cctl_tf.weights(restored.model_, SOURCE)
    with pytest.raises(UserError, match="not Classifier; give its `model_`"):
        cctl_tf.predict(fitted, FRESH)
    copy = clone(fitted).set_params(seed=3)
    assert is_classifier(copy) and copy.get_params() == fitted.get_params() | {"seed": 3}
    with pytest.raises(ValueError, match="not fitted"):
        copy.predict(FRESH)


@slow
def test_the_estimator_is_cross_validated_on_an_array_with_no_source():
    rows = coin_flips(1500, 0, users=30, signal=1.5)
    classifier = Classifier(item=[1], context=[0], gin_params=QUICK)
    array = rows[["user", "item"]].to_numpy()
    done = cross_validate(classifier, array, rows.click, cv=2, scoring="roc_auc", return_estimator=True)
    assert min(done["test_score"]) > 0.7

    run = done.pop("estimator")[0].run_
    gc.collect()
    folder = Path(run)
    assert cctl_tf.load(run).predict({"0": [1], "1": [2]}).shape == (1,)
    del run
    gc.collect()
    assert not folder.exists()


def test_scikit_learn_routes_the_source_to_fit():
    with (
        sklearn.config_context(enable_metadata_routing=True),
        pytest.raises(ValueError, match="source_y has the class 2"),
    ):
        cross_validate(
            Classifier(**COLUMNS),
            TARGET,
            TARGET.click,
            params={"source": SOURCE, "source_y": SOURCE.base},
            error_score="raise",
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": TARGET.base}, "two classes, and has 3"),
        ({"y": TARGET.click[1:]}, "one value for each row"),
        ({"y": TARGET.click.where(TARGET.base > 0)}, "y has missing values"),
        ({"source": SOURCE}, "go together"),
        ({"source": SOURCE, "source_y": SOURCE.base}, "source_y has the class 2"),
        ({"source": {"feed": SOURCE}, "source_y": {"mail": SOURCE.click}}, "labels of each source"),
    ],
)
def test_the_estimator_refuses_labels_that_do_not_fit(arguments, message):
    with pytest.raises(ValueError, match=message):
        Classifier(**COLUMNS).fit(**{"X": TARGET, "y": TARGET.click} | arguments)


@slow
def test_a_loaded_model_gives_tables_of_the_kind_that_it_is_given(fitted, tmp_path):
    model = fitted.model_
    rows = FRESH[::-1].assign(request=pd.array([2**60 + 1, None] * 200, "Int64")).astype({"item": "category"})
    scored = cctl_tf.predict(model, rows)
    assert scored.drop(columns="score").equals(rows) and np.array_equal(scored.score, model.predict(rows))
    assert cctl_tf.predict(model, rows[:0]).columns.tolist() == scored.columns.tolist()

    users = rows[["user", "device", "base"]][:5]
    top = cctl_tf.recommend(model, pl.from_pandas(users), top=3)
    assert cctl_tf.recommend(fitted.run_, users, output=tmp_path / "top.parquet", top=3) == 15
    assert top.equals(pl.read_parquet(tmp_path / "top.parquet"))

    assert cctl_tf.recommend(model, rows[:2], top=1).request.tolist() == [2**60 + 1, None]

    SOURCE[:50].to_csv(tmp_path / "source.csv", index=False)
    weighed = cctl_tf.weights(model, tmp_path / "source.csv")
    assert isinstance(weighed, pa.Table) and len(weighed) == 50 and weighed["weight"].to_numpy().mean() > 0.5

    figures = cctl_tf.evaluate(model, rows.assign(label=rows.click), slices=["device"])
    table = figures.table.to_pandas().set_index("name")
    assert sorted(table.index) == ["device = 0", "device = 1", "export"]
    assert table.auc["export"] == figures["auc"] == pytest.approx(roc_auc_score(rows.click, scored.score))
    assert f"{figures['auc']:.4f}" in figures._repr_html_()


@slow
def test_a_run_shows_its_report(fitted):
    with open(f"{fitted.run_.folder}/report.html", encoding="utf-8") as file:
        assert f'srcdoc="{html.escape(file.read())}"' in fitted.run_._repr_html_() == fitted.model_._repr_html_()


@slow
def test_explanations_sum_to_the_logit_and_name_what_made_it(fitted):
    rows = cctl_tf.predict(fitted.model_, FRESH, explain=True)
    parts = rows.filter(like="because_")
    assert list(parts) == [f"because_{name}" for name in ("base", "user", "item", "device", "column_base")]
    assert np.allclose(parts.sum(axis=1), logit(rows.score), atol=1e-3) and rows.because_base.nunique() == 1
    assert 0.6 < rows.groupby("device").because_device.mean().diff()[1] < 1.4
    assert rows.because_column_base.std() < rows.because_device.std() / 2  # What is left is overfitting.

    number = rows.item.str[1:].astype(int)
    is_liked = (rows.user + number) % 2 == 0
    assert roc_auc_score(is_liked, rows.because_user + rows.because_item) > 0.9
    assert roc_auc_score(is_liked, rows.from_source) > 0.9  # The target has too few rows of each user to tell.
    clicked = pd.concat([TARGET, SOURCE.assign(item="source/" + SOURCE.item)]).query("click == 1")
    named = rows.assign(item=rows.similar_items.str.split("|")).explode("item").query("item != ''")
    assert len(named) > len(rows) and len(named.merge(clicked[["user", "item"]].drop_duplicates())) == len(named)

    stranger = FRESH[:1].assign(user=-1, item="t2", source_history="s4|s6")
    assert set(cctl_tf.predict(fitted.run_, stranger, explain=True).similar_items[0].split("|")) == {
        "source/s4",
        "source/s6",
    }


@slow
def test_explanations_cover_every_kind_of_column_and_follow_an_update(small_logs, tmp_path):
    run = cctl_tf.train(small_logs, tmp_path / "run", quick("target_only"))
    before = cctl_tf.load(run)
    rows = pd.read_csv(small_logs.target)
    cctl_tf.update(before, target=rows.assign(time=rows.time + np.ptp(rows.time)), force=True)
    output = tmp_path / "why.csv"
    assert not command(
        "predict", f"--model={run.folder}", f"--input={small_logs.target}", f"--output={output}", "--explain"
    )
    why = pd.read_csv(output)
    assert np.allclose(why.filter(like="because_").sum(axis=1), logit(why.score), atol=1e-3)
    assert len(why.filter(like="because_").columns) == 1 + len(before.export.inputs.features)
    assert not why.from_source.any()
    with pytest.raises(UserError, match="has since been replaced"):
        cctl_tf.predict(before, rows, explain=True)


HOST = """
import os, sys
import cctl_tf
import tensorflow as tf

rows = {"user": [1], "item": ["t1"], "device": [0], "base": [0]}
assert len(cctl_tf.load(sys.argv[1]).predict(rows)) == len(cctl_tf.recommend(sys.argv[1], rows, top=1)) == 1
assert "TF_USE_LEGACY_KERAS" not in os.environ
if sys.argv[2] == "uses Keras 3":
    assert tf.keras.__version__.startswith("3.")
try:
    print(cctl_tf.weights(sys.argv[1], rows).column_names)
except cctl_tf.UserError as error:
    print(error, "TF_USE_LEGACY_KERAS" in os.environ)
"""


@slow
@pytest.mark.parametrize(("host", "said"), [("uses Keras 3", "work with either False"), ("uses none", "'weight']")])
def test_scoring_leaves_the_hosts_keras_alone(fitted, host, said):
    arguments = [sys.executable, "-c", HOST, fitted.run_.folder, host]
    done = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert said in done.stdout, done.stderr
