"""Frames and other Python values as rows, mistakes in Python, and scoring with all kinds of column."""

import unicodedata
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from helpers import coin_flips, quick
from hypothesis import given
from hypothesis import strategies as st

import cctl_tf
from cctl_tf import Logs, Reading, UserError
from cctl_tf.features.kinds import text

pytestmark = pytest.mark.slow

TITLES = ["Café crème", "ガイド 入門", "İstanbul gezisi", "Straße 12", "=SUM(A1)", "'@home", "한국어 책"]
ITEMS = pd.DataFrame({"item": range(100)}).assign(
    title=lambda rows: [TITLES[n % 7] for n in rows.item],
    vector=lambda rows: [[-0.5 - n, n % 3 / 4] for n in rows.item],
    tags=lambda rows: [[f"-t{n % 4}", "=a"] for n in rows.item],
)
ROWS = coin_flips(2000, 0, users=50, signal=1).assign(device=["phone", "+tv(1)"] * 1000).merge(ITEMS, how="left")
COLUMNS = {"label": "click", "user": "user", "item": "item,title:text,vector:vector,tags:tags", "context": "device"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cctl_tf.train(
        Logs(target=ROWS, time="time", **COLUMNS), run := tmp_path_factory.mktemp("run"), quick("target_only")
    )
    return run


@pytest.fixture(scope="module")
def model(run):
    return cctl_tf.load(run)


def polars(rows):
    return pl.from_pandas(rows).with_columns(pl.col("device").cast(pl.Categorical), x=pl.struct("title"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.to_dict("list"),
        lambda rows: rows.to_dict("records"),
        lambda rows: rows.set_index("user").assign(unused=object()),
        lambda rows: rows.astype({"item": object}).replace({"item": {rows.item[0]: str(rows.item[0])}}),
        lambda rows: polars(rows).lazy().with_columns(unused=pl.col("title").cast(int)),
        lambda rows: polars(pd.concat([rows, rows]))[len(rows) :],
        lambda rows: polars(rows).with_columns(pl.col("device").cast(pl.Enum(["phone", "+tv(1)"]))),
        lambda rows: pa.table(polars(rows)),
    ],
    ids=["dict", "records", "unused objects", "mixed ids", "lazy", "sliced", "enum", "string views"],
)
def test_rows_in_any_form_score_alike(convert, model):
    np.testing.assert_array_equal(model.predict(convert(ROWS[:20])), model.predict(ROWS[:20]))


def test_one_row_scores_too(model):
    for row in (ROWS.iloc[3], ROWS.iloc[3].to_dict()):
        np.testing.assert_allclose(model.predict(row), model.predict(ROWS)[3:4], rtol=1e-5)


def test_a_sliced_frame_of_structs_and_categories_is_written_back_whole(run, tmp_path):
    cctl_tf.predict(run, polars(ROWS)[10:], tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet")["x"].to_list() == polars(ROWS)[10:]["x"].to_list()


def test_training_reads_no_unused_column_but_can_suggest_one(tmp_path):
    rows = ROWS.assign(unused=object())
    splits = cctl_tf.prepare(Logs(target=rows, **COLUMNS), tmp_path / "data").manifest.splits
    assert sum(split.rows for split in splits.values()) == len(rows)
    with pytest.raises(UserError, match="the frame target: no column 'clik'; did you mean 'click'"):
        cctl_tf.prepare(Logs(target=rows, **COLUMNS | {"label": "clik"}), tmp_path / "other")
    with pytest.raises(UserError, match="the frame target, column 'unused'"):
        cctl_tf.prepare(Logs(target=rows, **COLUMNS | {"context": "unused"}), tmp_path / "other")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda run, model: model.predict(ROWS.to_numpy()),
        lambda run, model: model.predict(None),
        lambda run, model: model.predict(pl.Series([1])),
        lambda run, model: model.predict([]),
        lambda run, model: model.predict(["a.csv"]),
        lambda run, model: model.predict({"user": [1, 2], "item": [1]}),
        lambda run, model: model.predict(ROWS, "click"),
        lambda run, model: cctl_tf.train(ROWS, run),
        lambda run, model: cctl_tf.train(Logs(target=ROWS, **COLUMNS), run, "cctl"),
        lambda run, model: cctl_tf.train(Logs(target=ROWS, **COLUMNS), run, say=True),
        lambda run, model: cctl_tf.train(Logs(target=ROWS, **COLUMNS), run, epochs=3),
        lambda run, model: cctl_tf.prepare({"target": ROWS}, run),
        lambda run, model: cctl_tf.prepare(Logs(target=ROWS, **COLUMNS), run, quick()),
        lambda run, model: cctl_tf.compare(Logs(target=ROWS, **COLUMNS), run, ["cctl"]),
        lambda run, model: cctl_tf.compare(Logs(target=ROWS, **COLUMNS), run, {"a": quick(), "b": "pooled"}),
        lambda run, model: cctl_tf.evaluate(run, ROWS, slices={"device"}),
        lambda run, model: cctl_tf.recommend(run, ["u1"], ITEMS, run / "top.csv"),
        lambda run, model: cctl_tf.predict(model, ROWS, ROWS),
        lambda run, model: cctl_tf.export(run, serving={"histories": False}),
        lambda run, model: cctl_tf.load(None),
        lambda run, model: cctl_tf.load_settings(gin_params={"Schedule.passes": 2}),
    ],
)
def test_a_mistake_raises_a_user_error(mistake, run, model):
    with pytest.raises(UserError):
        mistake(run, model)


def test_a_history_column_is_used_as_the_signature_uses_it_or_refused(run, model, tmp_path):
    rows = ROWS[:20].assign(history=[[3, 10, 17]] * 10 + [None] * 10)
    plain, fresh = model.predict(ROWS[:20]), model.predict(rows)
    assert (plain[:10] != fresh[:10]).all() and (plain[10:] == fresh[10:]).all()
    cctl_tf.predict(run, rows, tmp_path / "out.parquet")
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "out.parquet").score, fresh)
    cctl_tf.train(Logs(target=ROWS, label="click", item="item"), tmp_path / "run", quick("target_only"))
    with pytest.raises(UserError, match="no histories"):
        cctl_tf.load(tmp_path / "run").predict(rows)


def test_unknown_values_of_any_column_are_remarked_on(run, model, tmp_path):
    said, rows = [], ROWS[:20].assign(device="Phone", tags=[["new", "=a"]] * 5 + [[]] * 15)
    cctl_tf.predict(run, rows, tmp_path / "out.csv", say=said.append)
    assert set(said) == {"Note: 20 of 20 rows have an unknown device.", "Note: 5 of 20 rows have an unknown tags."}
    with pytest.warns(UserWarning, match="Most rows have a device") as caught:
        model.predict(rows)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.predict(ROWS[:20].assign(device=None))


def test_a_title_scores_alike_however_it_is_encoded(model):
    others = [unicodedata.normalize("NFD", TITLES[0]).upper(), "ｶﾞｲﾄﾞ 入門", "istanbul GEZİSİ", "ＳＴＲＡＳＳＥ　１２"]  # noqa: RUF001
    scores = (model.predict(ROWS[:1].loc[[0] * 4].assign(title=titles)) for titles in (TITLES[:4], others))
    np.testing.assert_array_equal(first := next(scores), next(scores))
    assert len(set(first)) == 4


@given(st.lists(st.text(st.characters(categories=["Ll", "Lu", "Lo", "Nd"], exclude_characters="ıİ"), max_size=5)))
def test_composed_and_decomposed_texts_have_the_same_words(texts):
    forms = (tf.constant([unicodedata.normalize(form, one) for one in texts], tf.string) for form in ("NFC", "NFD"))
    composed, decomposed = (text.split_words(text.normalise(form))[0].numpy().tolist() for form in forms)
    assert composed == decomposed


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.csv.zst", "out.jsonl", "out.parquet"])
def test_what_predict_writes_can_be_read_again(name, run, model, tmp_path):
    cctl_tf.predict(run, ROWS, tmp_path / name)
    np.testing.assert_allclose(model.predict(tmp_path / name), model.predict(ROWS), rtol=1e-5)
    assert cctl_tf.evaluate(run, tmp_path / name)["rows"] == len(ROWS)


def test_recommend_joins_tables_gives_no_item_twice_and_reads_a_history(run, model, tmp_path):
    users = pd.DataFrame({"user": ["u1", "u2"], "history": ["3|10", ""]})
    reading = Reading(item_table=ITEMS, user_table=users[["user"]].assign(device="phone"))
    cctl_tf.recommend(run, users, ROWS[["item"]], tmp_path / "top.csv", np.int64(5), reading)
    top = pd.read_csv(tmp_path / "top.csv")
    assert top.groupby("user").item.nunique().tolist() == [5, 5]
    np.testing.assert_allclose(top.score, model.predict(tmp_path / "top.csv", reading), rtol=1e-5)
