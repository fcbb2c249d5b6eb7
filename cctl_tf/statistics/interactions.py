"""Tests of whether two columns interact beyond their own effects.

Each test fits an interaction on one part of the rows, and takes a score test of its predictions x on the other:

    z = Σ x·gradient / √(Σ x²·Hessian)

Without an interaction z is about N(0, 1), however many values there are, since the two parts share no label.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from cctl_tf.statistics import additive, confirming, logistic, svd
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.arrays import distinct
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.pairs import pair_keys
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

_SIGNIFICANT_Z = 3.5  # Some hundreds of pairs may be tried.
_SIGNIFICANT_Z_WITHIN = 2.0  # For the one further test of a cross that has passed
_CROSS_PRECISION = 5.0  # Of the prior on a pair's effect: a standard deviation of about 0.45
_RETRIED_CROSSES = 16  # The best so many are tested again, each given those before it.
_MOST_CROSSED_COLUMNS = 16  # 120 pairs
_MOST_PAIRS = 4_000_000  # In one cross, whose table then takes about 100 MB
_CROSS_SAMPLE_ROWS = 150_000
_LATENT_SAMPLE_ROWS = 1_000_000  # A low-rank product needs many rows of each id to show.
_LATENT_RANK = 4
_LATENT_ITERATIONS = 12  # Residuals are mostly noise, so their leading directions converge slowly.
_LATENT_FITTED_SHARE = 0.8
# With this many rows for each id, embeddings learn about half of a low-rank product. With a handful they learn noise.
_HALF_LEARNT_ROWS = 20


class Cross(NamedTuple):
    """Two columns, the z-score of their interaction, and how many pairs of values the rows have."""

    columns: tuple[str, str]
    z: float
    pairs: int


@dataclasses.dataclass(frozen=True)
class Interactions:
    """What any domain's rows show.

    Attributes:
        crosses: Those that the target's rows can read, the strongest first.
        explained: For each pair of columns that interact, about the variance of the logit that a model could gain.
    """

    crosses: list[Cross]
    explained: dict[tuple[str, ...], float]


def search(
    schema: Schema, logs: Sequence[Rows], valid: Rows, served: Sequence[str], most_crosses: int, latent: bool = False
) -> Interactions:
    """Looks for interactions among the `served` columns, for each label, in a sample of each domain's rows.

    Where the rows have times, crosses are tested on the later half, since they must hold into the future. Those that
    the target would read must also hold in the `valid` rows.

    Args:
        latent: Whether to test for a low-rank product of the user and the item too.
    """
    crosses: dict[tuple[str, str], Cross] = {}
    explained: dict[tuple[str, ...], float] = {}
    for label in range(schema.labels):
        of_label = _search_label(schema, logs, valid, served, most_crosses, label)
        for cross in of_label.crosses:
            crosses.setdefault(cross.columns, cross)
        for pair, variance in of_label.explained.items():
            explained[pair] = max(variance, explained.get(pair, 0))
        if latent and (variance := _latent_variance_in_any(schema, logs, label)):
            ids = tuple(schema.target.ids.values())
            explained[ids] = max(variance, explained.get(ids, 0))
    return Interactions(list(crosses.values()), explained)


def _search_label(
    schema: Schema, logs: Sequence[Rows], valid: Rows, served: Sequence[str], most_crosses: int, label: int
) -> Interactions:
    shared = {name for name in schema.target.categories if len(logs) > 1 and schema.target.fields[name].shared}
    samples = [rows.take(rows.cluster_sample(_CROSS_SAMPLE_ROWS, schema.target.ids.get("user"))) for rows in logs]
    baseline = confirming.Baseline.fit(schema.target.categories, samples[TARGET_DOMAIN], valid, label)
    crosses: dict[tuple[str, str], Cross] = {}
    explained: dict[tuple[str, ...], float] = {}

    def note(pair: tuple[str, ...], variance: float) -> None:
        explained[pair] = max(variance, explained.get(pair, 0))

    for domain, (rows, sample) in enumerate(zip(logs, samples, strict=True)):
        is_target = domain == TARGET_DOMAIN
        categories = schema.side(domain).categories
        observations = sample.observations(label)
        if not observations.weight.any():
            continue
        columns = sample.codes(categories)
        model = additive.fit(columns, observations, sweeps=2)
        candidates = _candidates(schema, served, columns, model.variances)
        if not is_target:  # A source's own items may interact with shared users. That calls for embeddings of users.
            candidates = [pair for pair in candidates if shared.intersection(pair)]
        observations = observations.with_offset(model.logits)
        order = sample.time if sample.time.any() else sample.position
        is_tested = order > np.median(order)
        for cross in find_crosses(columns, candidates, observations, is_tested, most_crosses):
            is_read = is_target or shared.issuperset(cross.columns)
            if is_read and not confirming.holds(_cross_term(cross, sample, observations, valid), baseline.valid):
                continue
            note(cross.columns, _explained_variance(cross.z, observations, is_tested))
            possible_pairs = np.prod([categories[name] for name in cross.columns], dtype=float)
            if is_read and min(cross.pairs * len(rows) / len(sample), possible_pairs) <= _MOST_PAIRS:
                crosses[cross.columns] = max(cross, crosses.get(cross.columns, cross), key=lambda cross: cross.z)
    return Interactions(sorted(crosses.values(), key=lambda cross: -cross.z)[:most_crosses], explained)


def _cross_term(cross: Cross, sample: Rows, observations: Observations, valid: Rows) -> np.ndarray:
    """What a cross that is fitted to a sample adds to the logit of each validation row, [rows]."""
    left, right = (np.concatenate([sample.columns[name], valid.columns[name]], dtype=int) for name in cross.columns)
    pairs, codes = np.unique(pair_keys(left, right), return_inverse=True)
    fitted = Codes(codes[: len(sample)], pairs)
    gradient, hessian = additive.summed_derivatives(fitted, observations, observations.offset)
    effects = gradient / (hessian + 1 / additive.variance(fitted, gradient, hessian)) * fitted.is_known
    return effects[codes[len(sample) :]]


def _candidates(
    schema: Schema, served: Sequence[str], columns: Mapping[str, Codes], variances: Mapping[str, float]
) -> list[tuple[str, str]]:
    """Pairs of the ids, the context columns, and the other columns with the largest effects of their own."""
    fields = schema.target.fields
    ids = set(schema.target.ids.values())
    usable = [name for name in served if name in columns and len(distinct(columns[name].codes)) > 1]
    usable.sort(key=lambda name: (name not in ids and fields[name].token != "context", -variances[name]))
    pairs = itertools.combinations(sorted(usable[:_MOST_CROSSED_COLUMNS], key=served.index), 2)

    def may_interact(pair: Collection[str]) -> bool:
        """An id settles the other columns of its token, so it cannot interact with them."""
        return len({fields[name].token for name in pair}) == 2 or not ids.intersection(pair)

    return list(filter(may_interact, pairs))


def _explained_variance(z: float, rows: Observations, is_tested: np.ndarray) -> float:
    """z² is about twice the gain in log likelihood, which is the variance explained times the rows' information."""
    _, hessian = logistic.derivatives(rows, rows.offset)
    return z**2 / float(hessian[is_tested].sum())


def _z_score(predictions: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, floor: float = 1e-6) -> float:
    return float(predictions @ gradient / np.sqrt(predictions**2 @ hessian + floor))


def find_crosses(
    columns: Mapping[str, Codes],
    candidates: Sequence[tuple[str, str]],
    rows: Observations,
    is_tested: np.ndarray,
    most: int,
) -> list[Cross]:
    """The crosses that are beyond chance, each given those before it.

    Args:
        rows: With the columns' own effects in their offset.
        is_tested: Which rows are in the part that is tested on, [rows].
    """

    def crossed(pair: tuple[str, str]) -> Codes:
        return _cross(columns[pair[0]], columns[pair[1]])

    gradient, hessian = logistic.derivatives(rows, rows.offset)
    first_z = {pair: _cross_z(crossed(pair), gradient, hessian, is_tested) for pair in candidates}
    crosses: list[Cross] = []
    for pair in sorted(first_z, key=lambda pair: -first_z[pair])[:_RETRIED_CROSSES]:
        if first_z[pair] <= _SIGNIFICANT_Z or len(crosses) == most:
            break
        cross = crossed(pair)
        larger = max((columns[name] for name in pair), key=lambda column: len(column.values))
        gradient, hessian = logistic.derivatives(rows, rows.offset)
        z = _cross_z(cross, gradient, hessian, is_tested)
        if z > _SIGNIFICANT_Z and _z_within(cross, larger, gradient, hessian, is_tested) > _SIGNIFICANT_Z_WITHIN:
            crosses.append(Cross(pair, z, int(np.count_nonzero(np.bincount(cross.codes)))))
            rows = rows.with_offset(additive.fit({pair: cross}, rows, sweeps=1).logits)
    return crosses


def _cross(left: Codes, right: Codes) -> Codes:
    # Codes are moved up by one, so that 0 is left for missing values.
    left_codes = (left.codes + 1) * left.is_known[left.codes]
    right_codes = (right.codes + 1) * right.is_known[right.codes]
    base = len(right.values) + 1
    return Codes.of(pair_keys(left_codes, right_codes, base), (len(left.values) + 1) * base)


def _pair_effects(cross: Codes, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """From each pair's summed derivatives to its effect. All are [n]."""
    return gradient / (hessian + _CROSS_PRECISION) * cross.is_known


def _cross_z(cross: Codes, gradient: np.ndarray, hessian: np.ndarray, is_tested: np.ndarray) -> float:
    by_part = Codes(2 * cross.codes + is_tested, np.arange(2 * len(cross.values)))
    fitted_gradient, tested_gradient = by_part.total(gradient).reshape(-1, 2).T
    fitted_hessian, tested_hessian = by_part.total(hessian).reshape(-1, 2).T
    return _z_score(_pair_effects(cross, fitted_gradient, fitted_hessian), tested_gradient, tested_hessian)


def _z_within(cross: Codes, larger: Codes, gradient: np.ndarray, hessian: np.ndarray, is_tested: np.ndarray) -> float:
    """The test on contrasts within each value of the cross's larger column.

    That column's own effects are shrunk, so they leave a trace in the residuals that a cross would pick up.
    """
    fitted = cross.take(~is_tested)
    effects = _pair_effects(cross, fitted.total(gradient[~is_tested]), fitted.total(hessian[~is_tested]))
    predictions = effects[cross.codes[is_tested]]
    larger = larger.take(is_tested)
    hessian = hessian[is_tested]
    predictions -= (larger.total(hessian * predictions) / (larger.total(hessian) + 1e-9))[larger.codes]
    return _z_score(predictions, gradient[is_tested], hessian)


def _latent_variance_in_any(schema: Schema, logs: Sequence[Rows], label: int) -> float:
    """The largest `_latent_variance` of the target, and of the sources that share its users or its items."""
    ids = list(schema.target.ids.values())
    shares_one = any(schema.target.fields[name].shared for name in ids)
    variances = [0.0]
    for domain, rows in enumerate(logs if shares_one else logs[:1]):
        categories = schema.side(domain).categories
        if len(ids) == 2 and categories.keys() >= set(ids) and rows.observations(label).weight.any():
            variances.append(_latent_variance(rows, {name: categories[name] for name in ids}, label))
    return max(variances)


def _latent_variance(rows: Rows, ids: Mapping[str, int], label: int) -> float:
    """The variance that embeddings of the user and the item could explain; 0 unless it is beyond chance."""
    user, item = ids
    sample = rows.take(rows.cluster_sample(_LATENT_SAMPLE_ROWS, user))
    columns = sample.codes(ids)
    observations = sample.observations(label)
    observations = observations.with_offset(additive.fit(columns, observations).logits)
    is_tested = sample.position > _LATENT_FITTED_SHARE
    z = latent_z(columns[user], columns[item], observations, is_tested)
    if z <= _SIGNIFICANT_Z:
        return 0.0
    rows_per_id = len(sample) / max(len(distinct(column.codes)) for column in columns.values())
    return rows_per_id / (rows_per_id + _HALF_LEARNT_ROWS) * _explained_variance(z, observations, is_tested)


def latent_z(left: Codes, right: Codes, rows: Observations, is_tested: np.ndarray) -> float:
    """The test of a low-rank product, such as users' tastes times items' flavours, fitted by an SVD of the residuals.

    Unlike a cross, it can show where no pair of values occurs twice. The arguments are as for `find_crosses`.
    """
    gradient, hessian = logistic.derivatives(rows, rows.offset)
    is_fitted = ~is_tested
    # Each id's residuals are scaled to about unit variance, or the commonest ids would take the leading directions.
    left_scale = (left.total(hessian * is_fitted) + 1) ** -0.5 * left.is_known
    right_scale = (right.total(hessian * is_fitted) + 1) ** -0.5 * right.is_known
    scale = left_scale[left.codes] * right_scale[right.codes]
    cells = left.codes[is_fitted], right.codes[is_fitted]
    matrix = scipy.sparse.csr_array(((gradient * scale)[is_fitted], cells), (len(left.values), len(right.values)))
    _, right_vectors = svd.leading_subspaces(matrix, min(_LATENT_RANK, len(right.values)), _LATENT_ITERATIONS)
    right_factors = svd.orthonormal(right_vectors)
    left_factors = matrix @ right_factors
    products = np.einsum("ij,ij->i", left_factors[left.codes[is_tested]], right_factors[right.codes[is_tested]])
    return _z_score(products * scale[is_tested], gradient[is_tested], hessian[is_tested], floor=1e-12)
