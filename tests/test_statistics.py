"""Each statistic alone, on plain arrays: on paper, against scikit-learn, and by its properties."""

import copy
import dataclasses

import numpy as np
import outside
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from cctl_tf.statistics import (
    Field,
    Folds,
    Remapping,
    Rows,
    Schema,
    Side,
    additive,
    contents,
    interactions,
    logistic,
    svd,
)
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.auc import auc
from cctl_tf.statistics.encodings import FEATURES, Encoding, Priors, TargetEncodings
from cctl_tf.statistics.encodings.sums import SUMS, Sums
from cctl_tf.statistics.matches import Match, ProfileMatch
from cctl_tf.statistics.pairs import pair_indexes, pair_keys
from cctl_tf.statistics.pieces import PieceEncodings
from cctl_tf.statistics.rows import Cells
from cctl_tf.statistics.tastes import Taste, Tastes

SIZES = {"user": 30, "item": 20, "page": 4}
VECTORS = np.random.default_rng(0).normal(size=(SIZES["item"], 5)).astype(np.float32)
TITLES = np.random.default_rng(0).integers(-1, SIZES["item"], (SIZES["item"], 3))


def observations(label, offset=0.0):
    return logistic.Observations(np.float32(label), np.ones(len(label), "f"), np.full(len(label), offset, "f"))


def schema(sizes=SIZES):
    tokens = {"user": "user", "item": "item", "page": "context"}
    fields = {name: Field(size, tokens[name], shared=True, size=size) for name, size in sizes.items()}
    fields["vector"] = Field(0, "item", shared=True, size=5, is_dense=True, is_content=True)
    fields["title"] = Field(0, "item", shared=True, size=sizes["item"], is_content=True)
    side = Side(fields, {"user": "user", "item": "item"})
    return Schema(side, side, sources=1)


def log(rows, seed):
    random = np.random.default_rng(seed)
    columns = {name: random.integers(1, size, rows) for name, size in SIZES.items()}
    label = random.random(rows) < logistic.sigmoid(VECTORS[columns["item"], 0])
    position, time = random.random((2, rows), np.float32)
    cells = {"vector": Cells(VECTORS, columns["item"]), "title": Cells(TITLES, columns["item"])}
    return Rows(columns, label[:, None].astype("f"), np.ones(rows, "f"), position, time, cells)


ENCODINGS = [
    Encoding(["user"], list(FEATURES), shared=True),
    Encoding(["item"], list(FEATURES), shared=True),
    Encoding(["item", "page"], ["lift", "count", "effect"], shared=True),
    Encoding(["page"], []),
]
STATISTICS = {
    "encodings": TargetEncodings(schema(), ENCODINGS, counts_sources=True, source_rows=True),
    "match": ProfileMatch(schema(), Match("vector", 4, shared=True, follows_users=True, described=2)),
    "tastes": Tastes(schema(), Taste(rank=3, neighbours=19, meetings=True, with_sources=True)),
    "pieces": PieceEncodings(schema(), "title", shared=True),
    "outside": outside.UserRate(schema()),
}
LOGS, FRESH = [log(600, 0), log(900, 1)], log(200, 2)
each_statistic = pytest.mark.parametrize("statistic", STATISTICS.values(), ids=STATISTICS)


def blank(statistic):
    """With its priors or its basis, but no rows."""
    return statistic.partial_fit(LOGS, Folds(4)).empty()


# The contract


@each_statistic
def test_fitting_changes_neither_the_statistic_nor_the_rows(statistic):
    fitted = statistic.partial_fit(LOGS, Folds(4))
    before = copy.deepcopy((fitted.to_arrays(), LOGS))
    again, _ = fitted.fit_transform(LOGS, Folds(4))
    unchanged = {name: np.arange(field.size) for name, field in schema().target.fields.items()}
    fitted.merge(again).remap(schema(), Remapping(unchanged, unchanged))
    np.testing.assert_equal(fitted.to_arrays(), before[0])
    np.testing.assert_equal([vars(rows) for rows in LOGS], [vars(rows) for rows in before[1]])
    assert not statistic.arrays and not np.allclose(again.transform(FRESH), fitted.transform(FRESH))


@each_statistic
@settings(max_examples=10)
@given(st.floats(0.1, 0.9), st.booleans())
def test_parts_that_are_merged_or_fitted_in_turn_equal_the_whole(statistic, share, in_turn):
    start = blank(statistic)
    first, second = ([rows.take((rows.time < share) == side) for rows in LOGS] for side in (True, False))
    fitted = start.partial_fit(first, Folds(4))
    both = fitted.partial_fit(second, Folds(4)) if in_turn else fitted.merge(start.partial_fit(second, Folds(4)))
    parts, whole = both.transform(FRESH), start.partial_fit(LOGS, Folds(4)).transform(FRESH)
    exact = np.ones(statistic.width, bool)
    if isinstance(statistic, TargetEncodings):  # Effects are Newton steps, whose order matters a little.
        features = np.array([wanted.feature for wanted in statistic.layout.inputs])
        exact = np.isin(features, ["lift", "count"])
        assert np.abs(parts - whole)[:, features == "effect"].mean() < 0.05
    np.testing.assert_allclose(parts[:, exact], whole[:, exact], atol=1e-4)


@each_statistic
@pytest.mark.parametrize(
    "folds", [Folds(4), Folds.by_time(4, [rows.time for rows in LOGS], 0.1)], ids=["random", "timed"]
)
@settings(max_examples=10)
@given(st.integers(0, 1), st.integers(0, 599))
def test_no_row_reads_its_own_label(statistic, folds, domain, row):
    """It swaps labels with another row of its fold, so that the click rate of all rows stays."""
    start, rows = blank(statistic), LOGS[domain]
    fold = folds.fold(rows.position, rows.time)
    differs = (rows.label[:, 0] != rows.label[row, 0]) & (rows.columns["user"] != rows.columns["user"][row])
    differs &= rows.columns["item"] != rows.columns["item"][row]
    others = np.flatnonzero((fold == fold[row]) & differs)
    label = rows.label.copy()
    label[[row, *others[:1]]] = label[[*others[:1], row]]
    swapped = [dataclasses.replace(rows, label=label) if own is rows else own for own in LOGS]
    (before, read_before), (after, read_after) = (start.fit_transform(logs, folds) for logs in (LOGS, swapped))
    np.testing.assert_array_equal(read_before[domain][row : row + 1], read_after[domain][row : row + 1])
    assert not len(others) or not np.array_equal(before.transform(rows, domain), after.transform(rows, domain))


@each_statistic
@pytest.mark.parametrize("domain", [0, 1])
def test_out_of_fold_values_are_those_of_a_fit_to_the_earlier_spans(statistic, domain):
    folds, start = Folds(2, np.array([0.5])), blank(statistic)
    values = start.fit_transform(LOGS, folds)[1][domain][:][:, : statistic.width]
    earlier = start.partial_fit([rows.take(rows.time < 0.5) for rows in LOGS], folds)
    is_later = LOGS[domain].time >= 0.5
    expected = earlier.transform(LOGS[domain].take(is_later), domain)
    # The click rate and the partners' counts are those of all rows.
    assert np.abs(values[is_later] - expected).mean() < 0.01 < np.abs(expected).mean()


@each_statistic
@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_remapped_ids_keep_their_values_and_forgotten_ones_are_unknown(statistic, seed):
    random, sizes = np.random.default_rng(seed), {name: size + 5 for name, size in SIZES.items()}
    new = {name: np.append(0, 1 + random.permutation(sizes[name] - 1)[: size - 1]) for name, size in SIZES.items()}
    new["user"][7] = -1
    new["title"] = np.arange(SIZES["item"])
    logs = LOGS
    if isinstance(statistic, Tastes):  # Its items are fitted anew, without the forgotten user.
        logs = [rows.take(rows.columns["user"] != 7) for rows in LOGS]
    fitted = statistic.partial_fit(logs, Folds(4))
    remapped = fitted.remap(schema(sizes), Remapping(new, new))
    moved = {name: np.maximum(new[name][column], 0) for name, column in FRESH.columns.items()}
    unknown = {**FRESH.columns, "user": np.where(FRESH.columns["user"] == 7, 0, FRESH.columns["user"])}
    expected = fitted.transform(dataclasses.replace(FRESH, columns=unknown))
    # A forgotten user's partners no longer count towards the usual popularity.
    np.testing.assert_allclose(remapped.transform(dataclasses.replace(FRESH, columns=moved)), expected, atol=0.06)


@dataclasses.dataclass
class Seen:
    folds: list

    def empty(self):
        return Seen([])

    def merge(self, other):
        return Seen(self.folds + other.folds)


@given(st.integers(2, 9), st.booleans())
def test_a_view_has_the_earlier_folds_or_all_the_others(count, timed):
    folds, views = Folds(count, np.arange(count - 1) if timed else None), []
    total = folds.cross_fit(Seen([]), lambda seen, fold: Seen([*seen.folds, fold]), lambda _, seen: views.append(seen))
    for view, seen in enumerate(views):
        assert sorted(seen.folds) == [fold for fold in range(view if timed else count) if fold != view]
    assert total.folds == list(range(count)) and len(views) == count


# Target encodings


def test_features_on_paper():
    sums = Sums({0: np.zeros((len(SUMS), 3), np.float32)}, {0: Priors(variance=1, spread=0.5)}, click_rate=0.5)
    sums.assign(sums.touched_by({0: np.array([1, 1, 1, 1, 2, 0])}, observations([1, 1, 1, 0, 0, 1]), {}))
    assert sums.feature(0, "lift") == pytest.approx([0, np.arcsinh((3 - 2) / (1 + 2)), np.arcsinh(-0.5 / (0.25 + 2))])
    assert sums.feature(0, "count") == pytest.approx([0, np.log(5) / 4, np.log(2) / 4])
    assert sums.feature(0, "effect") == pytest.approx([0, 1 / (1 + 1), -0.5 / (0.25 + 1)])


def test_the_lift_is_scikit_learns_smoothed_mean_on_another_scale():
    rows, spread = LOGS[0], 0.5
    statistic = TargetEncodings(schema(), [Encoding(["item"], ["lift"])], {"0/0/0": Priors(1.0, spread)})
    lift = statistic.partial_fit([rows], Folds(4)).transform(FRESH)[:, 0]
    rate = rows.label.mean()
    encoder = TargetEncoder(smooth=float(1 / (spread * rate * (1 - rate))))
    mean = encoder.fit(rows.columns["item"][:, None], rows.label[:, 0]).transform(FRESH.columns["item"][:, None])[:, 0]
    np.testing.assert_allclose(rate + np.sinh(lift) * rate * (1 - rate), mean, atol=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_item_that_only_the_source_knows_borrows_its_effect_the_right_way_up(sign):
    target, source = log(3000, 3), log(9000, 4)
    source = dataclasses.replace(source, label=source.label if sign > 0 else 1 - source.label)
    statistic = TargetEncodings(schema(), [Encoding(["item"], ["effect"], shared=True)], counts_sources=True)
    fitted = statistic.partial_fit([target.take(target.columns["item"] < 12), source], Folds(8))
    new = FRESH.take(FRESH.columns["item"] >= 12)
    effect, source_effect = fitted.transform(new).T
    np.testing.assert_allclose(effect, fitted.priors["0/1/0"].borrowed * source_effect, rtol=1e-5)
    assert np.corrcoef(effect, VECTORS[new.columns["item"], 0])[0, 1] > 0.9


@given(st.lists(st.tuples(st.integers(0, 2**31 - 1), st.integers(0, 3)), min_size=1))
def test_each_pair_has_an_index_of_its_own_and_missing_ones_have_0(pairs):
    keys = pair_keys(*np.array(pairs, np.int64).T)
    known = np.union1d([0], keys[1:])
    indexes = pair_indexes(known, keys)
    assert len(set(indexes[1:]) - {0}) == len({pair for pair in pairs[1:] if all(pair)})
    assert bool(indexes[0]) == (all(pairs[0]) and pairs[0] in pairs[1:])


# The additive model


def test_logistic_regression_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(500, 3)).astype(np.float32)
    label = random.random(500) < logistic.sigmoid(inputs @ [1, -0.5, 0] + 0.3)
    expected = LogisticRegression(C=1 / 4, tol=1e-8).fit(inputs, label).coef_[0]
    np.testing.assert_allclose(logistic.regress(inputs, observations(label), 0, 4), expected, atol=1e-3)


def test_backfitting_reaches_the_ridge_regression_of_the_variances_that_it_estimates():
    rows = log(4000, 0)
    model = additive.fit(rows.codes({"item": 20, "user": 30}), observations(rows.label[:, 0]), sweeps=40)
    blocks = [OneHotEncoder().fit_transform(rows.columns[n][:, None]) * v**0.5 for n, v in model.variances.items()]
    inputs = scipy.sparse.hstack(blocks).tocsr()
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(inputs, rows.label[:, 0])
    np.testing.assert_allclose(model.logits, expected.decision_function(inputs), atol=5e-3)


@pytest.mark.parametrize("spread", [0.0, 0.2, 0.6])
def test_a_columns_prior_is_estimated_from_its_rows(spread):
    random = np.random.default_rng(0)
    ids = random.integers(1, 2000, 100_000)
    rows = observations(random.random(100_000) < logistic.sigmoid(random.normal(0, spread, 2000)[ids]))
    assert additive.fit({"id": Codes.of(ids, 2000)}, rows).variances["id"] == pytest.approx(
        spread**2, rel=0.2, abs=0.006
    )
    assert (additive.variance_z_score(Codes.of(ids, 2000), rows, rows.offset) > 3) == bool(spread)


def test_the_variance_by_pairs_on_paper():
    """Three values with two rows each. Each gradient is ±1/2 and each Hessian 1/4, and two of the pairs agree."""
    rows = observations([1, 1, 0, 0, 1, 0])
    variance = additive.variance_by_pairs(Codes.of(np.array([1, 1, 2, 2, 3, 3]), 4), rows, rows.offset)
    assert variance == pytest.approx((1 / 4 + 1 / 4 - 1 / 4) / (3 / 16))


def test_the_variance_by_pairs_holds_where_ids_have_so_few_rows_that_the_plain_one_is_low():
    random, count = np.random.default_rng(0), 100_000
    ids = {name: random.integers(1, count, 3 * count) for name in ("user", "item")}
    logits = sum(random.normal(0, 0.5, count)[column] for column in ids.values())
    rows = observations(random.random(3 * count) < logistic.sigmoid(logits))
    columns = {name: Codes.of(column, count) for name, column in ids.items()}
    model = additive.fit(columns, rows)
    others = model.logits - model.effects["user"][columns["user"].codes]
    by_pairs = additive.variance_by_pairs(columns["user"], rows, others)
    assert by_pairs == pytest.approx(0.25, rel=0.25) and model.variances["user"] < 0.7 * by_pairs


@given(st.lists(st.integers(0, 299), min_size=1), st.sampled_from([1, 2, 1000]))
def test_codes_give_back_their_categories_whichever_way_they_are_made(categories, stretch):
    categories = np.array(categories) * stretch
    for size in (categories.max() + 1, 300 * stretch):
        column = Codes.of(categories, size)
        np.testing.assert_array_equal(column.values[column.codes], categories)


# Interactions, matches and their parts


@pytest.mark.parametrize(("kind", "expected"), [("none", []), ("cross", [("item", "page")])])
def test_a_cross_is_found_where_there_is_one(kind, expected):
    rows = log(6000, 0)
    item, page = rows.columns["item"], rows.columns["page"]
    logits = VECTORS[item, 0] + page + (kind == "cross") * (-1.0) ** (item + page) - 2
    label = np.random.default_rng(1).random(6000) < logistic.sigmoid(logits)
    rows = dataclasses.replace(rows, label=np.float32(label[:, None]))
    shown = interactions.search(schema(), [rows.take(slice(5000))], rows.take(slice(5000, None)), list(SIZES), 6)
    assert [cross.columns for cross in shown.crosses] == expected == list(shown.explained)


def test_a_cross_that_the_validation_rows_contradict_is_dropped():
    rows = log(6000, 0)
    logits = (-1.0) ** (rows.columns["item"] + rows.columns["page"]) * (np.arange(6000) < 5000)
    rows = dataclasses.replace(rows, label=np.float32(np.random.default_rng(1).logistic(logits) > 0)[:, None])
    training = rows.take(slice(4000))
    for valid, crosses in ((slice(4000, 5000), 1), (slice(5000, None), 0)):
        assert len(interactions.search(schema(), [training], rows.take(valid), list(SIZES), 6).crosses) == crosses


@pytest.mark.parametrize("pair", [("item", "page"), ("page", "item")])
def test_a_cross_is_not_credited_with_rows_that_lack_either_value(pair):
    """Items differ only in the rows without a page, for which the served cross says nothing."""
    random = np.random.default_rng(0)
    item, page = random.integers(1, 20, 6000), random.integers(0, 3, 6000)
    rows = observations(random.random(6000) < logistic.sigmoid(2 * (page == 0) * (-1.0) ** item))
    columns = {"item": Codes.of(item, 20), "page": Codes.of(page, 3)}
    assert not interactions.find_crosses(columns, [pair], rows, np.arange(6000) >= 3000, most=1)


def test_a_match_on_paper():
    """User 1 has clicked categories 1 and 2, and passed over category 2."""
    fields = {"user": Field(3, "user", size=3), "kind": Field(3, "item", size=3)}
    statistic = ProfileMatch(Schema(Side(fields, {"user": "user"})), Match("kind", 2, False, False))

    def rows(user, kind, label):
        cells, ones = {"kind": Cells(np.arange(3)[:, None], np.array(kind))}, np.ones(len(user), "f")
        return Rows({"user": np.array(user)}, np.float32(label)[:, None], ones, ones / 2, ones, cells)

    fitted = statistic.partial_fit([rows([1, 1, 1], [1, 2, 2], [1, 1, 0])], Folds(2))
    expected = [[2 / 2**0.5, 6 / 3, 0], [2 / 2**0.5, 6 / 3, 6 / 2], [0, 0, 0]]
    np.testing.assert_allclose(fitted.transform(rows([1, 1, 2], [1, 2, 1], [0, 0, 0])), expected, atol=1e-3)


def test_texts_are_as_alike_as_their_tf_idf_vectors_where_there_is_room():
    texts = np.array([np.random.default_rng(seed).choice(np.arange(1, 9), 3, replace=False) for seed in range(40)])
    vectors = contents.contents(texts, contents.word_basis(texts, words=9, size=8))
    tf_idf = TfidfTransformer().fit_transform(np.eye(9)[texts].sum(axis=1)).toarray()
    np.testing.assert_allclose(vectors @ vectors.T, tf_idf @ tf_idf.T, atol=1e-3)


@pytest.mark.parametrize("rank", [0, 2, 30])
def test_the_randomised_svd_finds_the_leading_directions_that_there_are(rank):
    random = np.random.default_rng(0)
    matrix = np.float32(random.normal(size=(200, rank)) * 0.7 ** np.arange(rank) @ random.normal(size=(rank, 50)))
    expected = np.linalg.svd(matrix)[2][: min(rank, 4)]
    np.testing.assert_allclose(np.abs(expected @ svd.leading_directions(matrix, 4)), np.eye(len(expected)), atol=0.01)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 4), st.integers(1, 3)), min_size=1))
def test_auc_agrees_with_scikit_learn(rows):
    label, score, weight = np.array(rows).T
    expected = pytest.approx(roc_auc_score(label, score, sample_weight=weight)) if np.ptp(label) else None
    assert auc(label, score, weight) == expected
