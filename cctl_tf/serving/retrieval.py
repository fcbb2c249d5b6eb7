"""Each user's best items: retrieving candidates from a catalogue, and then ranking those with the model.

It is stock ops, so the export's `top_k` and `recommend` are the same steps. The candidates of a large catalogue are:

- the items that collaborative filtering's factors, neighbours and transitions score highest;
- the best by a low-rank copy of the model, which covers popularity and whatever else the model reads. It is a CUR
  decomposition (Yadav et al., EMNLP 2022): some *anchor* users score the catalogue once, and a ridge regression then
  predicts any user's logits from those of a few *probe* items;
- the last few items that the model does not know.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from cctl_tf.features.tensors import find
from cctl_tf.io.parallel import map_ahead
from cctl_tf.statistics.pairs import PAIR_BASE

Raw = Mapping[str, Any]  # Columns as a request holds them. One of a single row stands for all rows.

MOST_RANKED_WHOLE = 400  # A catalogue of so many items takes no longer to rank whole.
ANCHORS = 48
# The low-rank copy covers the items that are best for a few anchors: a third of all, within these bounds.
SHORTLIST = 4096
_LEAST_SHORTLIST = 1024
_ITEMS_PER_SHORTLISTED = 3

_PROBES = 16
_ANCHORS_PER_SHORTLISTER = 16  # One anchor in so many scores every item, to choose the shortlist.
_RIDGE = 0.02  # As a share of the probes' mean variance
_NEW_ITEMS = 8
_LEAST_RETRIEVED = 90  # From each of the lists
_RETRIEVED_PER_ITEM = 4  # For a longer top
_PAIRS = 2**14  # In one call of the model, which bounds the memory
_CACHED_PAIRS = 2**12  # Where there are many calls. The activations of so many stay in the cache.
_DENSE_CELLS = 2**23  # Users times items, likewise
_LEAST_SCORE = 1e-7  # Keeps a score's logit finite


@dataclasses.dataclass(frozen=True)
class Scorer:
    """What retrieval needs of a model. Only one with collaborative filtering has more than `score`.

    Attributes:
        score: From raw columns to scores, [rows, labels].
        item_indexes: From the items' columns to their indexes in the model's vocabulary, [items].
        related: Takes the users' columns, `Catalogue.offered`, excluded pairs of a user's number and an index, and a
            count. Returns the indexes of so many candidates from each of its lists, [users, n].
        had: From the users' columns to such pairs for the items that must not be recommended again.
    """

    score: Callable[[Raw], tf.Tensor]
    item_indexes: Callable[[Raw], tf.Tensor] | None = None
    related: Callable[[Raw, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor] | None = None
    had: Callable[[Raw], tf.Tensor] | None = None


class LowRank(NamedTuple):
    """A user's logits of the `shortlist`, less their mean, are about `prior + (x − mean x) · weights`.

    There x is their logits of the `probes`, less the `probe_prior`. Items are rows of the catalogue.
    """

    shortlist: Any
    prior: Any
    probes: Any
    probe_prior: Any
    weights: Any
    new_items: Any


class Catalogue(NamedTuple):
    """Items to choose from, as tensors or variables.

    Attributes:
        indexes: Each item's index in the model's vocabulary, or 0, [items].
        row_of_index: The inverse, with −1 for an index that no item has. Its last cell is such a one.
        low_rank: None for a catalogue that is ranked whole.
    """

    columns: Raw
    indexes: Any
    row_of_index: Any
    low_rank: LowRank | None = None

    @classmethod
    def of(
        cls, scorer: Scorer, columns: Raw, count: int, anchors: Raw | None = None, shortlist: int = SHORTLIST
    ) -> "Catalogue":
        """Takes the columns of `count` items. Without the columns of some `anchors`, it is ranked whole."""
        indexes = np.asarray(scorer.item_indexes(columns)) if scorer.item_indexes else np.zeros(count, np.int32)
        row_of_index = np.full(indexes.max(initial=0) + 2, -1, np.int32)
        row_of_index[indexes[::-1]] = np.arange(count)[::-1]  # Of hashed items with one index, the first
        row_of_index[0] = -1
        low_rank = None
        if anchors and count > MOST_RANKED_WHOLE:
            shortlist = min(max(count // _ITEMS_PER_SHORTLISTED, _LEAST_SHORTLIST), shortlist)
            new_items = np.flatnonzero(indexes == 0)[-_NEW_ITEMS:]
            low_rank = LowRank(
                *map(tf.constant, (*_fit_low_rank(scorer, columns, count, anchors, shortlist), np.int32(new_items)))
            )
        return cls(columns, tf.constant(indexes), tf.constant(row_of_index), low_rank)

    @property
    def size(self) -> tf.Tensor:
        return tf.size(self.indexes)

    def users_per_call(self, top: int) -> int:
        if not self.low_rank:
            return max(_PAIRS // int(self.size), 1)
        cells = max(int(self.size), int(tf.size(self.row_of_index)))
        return max(min(_PAIRS // max(_LEAST_RETRIEVED, _RETRIEVED_PER_ITEM * top) // 3, _DENSE_CELLS // cells), 1)

    def rows_of(self, indexes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.row_of_index, tf.minimum(indexes, tf.size(self.row_of_index) - 1))

    def offered(self) -> tf.Tensor:
        """For each index, 0 if an item has it and −∞ if none has. The last cell stands for all later ones."""
        return tf.where(tf.convert_to_tensor(self.row_of_index) >= 0, 0.0, -np.inf)


class Top(NamedTuple):
    """Rows of the catalogue, [users, top], and their scores, [users, top, labels]. Row −1 pads a short list."""

    rows: Any
    scores: Any


def count_rows(columns: Raw) -> tf.Tensor:
    return tf.reduce_max([1, *(tf.shape(column)[0] for column in columns.values())])


def _score_pairs(scorer: Scorer, users: Raw, items: Raw, user: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """The scores of some users and some items, [pairs, labels]."""

    def of_users(column: tf.Tensor) -> tf.Tensor:  # A column of one row is passed as it is, to be encoded once.
        is_single = tf.shape(column)[0] == 1 if items else False
        return tf.gather(column, user[: tf.where(is_single, 1, tf.size(user))] % tf.shape(column)[0])

    if tf.executing_eagerly() and len(row) > 2 * _PAIRS:
        parts = (slice(start, start + _CACHED_PAIRS) for start in range(0, len(row), _CACHED_PAIRS))
        scores = map_ahead(lambda part: _score_pairs(scorer, users, items, user[part], row[part]), parts)
        return tf.concat(list(scores), axis=0)
    pairs = {name: of_users(column) for name, column in users.items()}
    return tf.convert_to_tensor(scorer.score(pairs | {name: tf.gather(cells, row) for name, cells in items.items()}))


def _logits(scorer: Scorer, users: Raw, items: Raw, rows: tf.Tensor) -> tf.Tensor:
    """Every user's logits of the first label for the same rows, [users, rows]."""
    count = count_rows(users)
    pairs = tf.range(count * tf.size(rows))
    scores = _score_pairs(scorer, users, items, pairs // tf.size(rows), tf.gather(rows, pairs % tf.size(rows)))
    scores = tf.clip_by_value(tf.reshape(scores[:, 0], [count, -1]), _LEAST_SCORE, 1 - _LEAST_SCORE)
    return tf.math.log(scores / (1 - scores))


def _fit_low_rank(scorer: Scorer, items: Raw, count: int, anchors: Raw, size: int) -> tuple[np.ndarray, ...]:
    shortlist: np.ndarray = np.arange(count, dtype=np.int32)
    if count > size:
        few = {name: column[: -(-len(column) // _ANCHORS_PER_SHORTLISTER)] for name, column in anchors.items()}
        shortlist = np.argsort(-_logits(scorer, few, items, shortlist).numpy().mean(axis=0), kind="stable")
        shortlist = np.sort(shortlist[:size]).astype(np.int32)
    logits = _logits(scorer, anchors, items, shortlist).numpy().astype(float)
    logits -= logits.mean(axis=1, keepdims=True)
    prior = logits.mean(axis=0)
    residuals = logits - prior
    # Probes are the items that say most about the others. Those that are ever near the top count most.
    is_high = np.argsort(np.argsort(logits.max(axis=0))) / len(shortlist)
    probes = scipy.linalg.qr(residuals * is_high, mode="r", pivoting=True)[1][:_PROBES]
    inputs = residuals[:, probes] - residuals[:, probes].mean(axis=1, keepdims=True)
    gram = inputs.T @ inputs
    weights = np.linalg.solve(gram + (_RIDGE * gram.trace() / _PROBES + 1e-6) * np.eye(_PROBES), inputs.T @ residuals)
    prior = prior.astype(np.float32)
    return shortlist, prior, shortlist[probes], prior[probes], weights.astype(np.float32)


def best_of(scores: tf.Tensor, excluded: tf.Tensor, count: Any) -> tf.Tensor:
    """The columns of each row's `count` highest scores, [users, n], apart from some cells, [pairs, 2]."""
    width = tf.shape(scores)[1]
    excluded = tf.gather_nd(excluded, tf.where(excluded[:, 1] < width))
    scores = tf.tensor_scatter_nd_update(scores, excluded, tf.fill(tf.shape(excluded)[:1], -np.inf))
    return tf.math.top_k(scores, tf.minimum(count, width), sorted=False).indices


def _retrieve(scorer: Scorer, catalogue: Catalogue, users: Raw, top: Any, excluded: tf.Tensor) -> tf.Tensor:
    """Each user's candidates in rising order, [users, n], with −1 in place of a repeat."""
    low_rank = LowRank(*map(tf.convert_to_tensor, catalogue.low_rank or ()))
    count = tf.maximum(_LEAST_RETRIEVED, _RETRIEVED_PER_ITEM * top)
    user, row = tf.unstack(excluded, num=2, axis=1)
    probed = _logits(scorer, users, catalogue.columns, low_rank.probes) - low_rank.probe_prior
    estimates = low_rank.prior + (probed - tf.reduce_mean(probed, axis=1, keepdims=True)) @ low_rank.weights
    best = best_of(estimates, tf.stack([user, find(low_rank.shortlist, row)], axis=1), count)
    lists = [tf.gather(low_rank.shortlist, best), tf.tile(low_rank.new_items[None], [count_rows(users), 1])]
    if scorer.related:
        by_index = tf.stack([user, tf.gather(catalogue.indexes, row)], axis=1)
        lists.append(catalogue.rows_of(scorer.related(users, catalogue.offered(), by_index, count)))
    rows = tf.sort(tf.concat(lists, axis=1), axis=1)
    return tf.where(rows == tf.pad(rows[:, :-1], [[0, 0], [1, 0]], constant_values=-1), -1, rows)


def excluded_rows(scorer: Scorer, catalogue: Catalogue, users: Raw, further: Any = None) -> tf.Tensor:
    """Pairs of a user's number and a row of the catalogue, [pairs, 2]: what each has had, and any `further` ones."""
    excluded = tf.zeros([0, 2], tf.int32) if further is None else tf.cast(further, tf.int32)
    if not scorer.had:
        return excluded
    user, index = tf.unstack(scorer.had(users), num=2, axis=1)
    row = catalogue.rows_of(index)
    return tf.concat([excluded, tf.gather_nd(tf.stack([user, row], axis=1), tf.where(row >= 0))], axis=0)


def _is_among(users: tf.Tensor, items: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
    """Whether each user's number, [users, 1], and each of their items, [users, n], are one of the pairs, [pairs, 2]."""

    def keys(user: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        return tf.cast(user, tf.int64) * PAIR_BASE + tf.cast(item, tf.int64)

    distinct = tf.unique(keys(pairs[:, 0], pairs[:, 1]))[0]
    return find(distinct, keys(users, items)) < tf.size(distinct)


def best(scorer: Scorer, catalogue: Catalogue, users: Raw, top: Any, further: Any = None) -> Top:
    """Each user's `top` items by the first label, apart from the `excluded_rows`. Ties go to the earlier item."""
    count = count_rows(users)
    excluded = excluded_rows(scorer, catalogue, users, further)
    if catalogue.low_rank:
        candidates = _retrieve(scorer, catalogue, users, top, excluded)
    else:
        candidates = tf.tile(tf.range(catalogue.size)[None], [count, 1])

    is_allowed = candidates >= 0
    user = tf.range(count)[:, None]
    if further is not None:
        is_allowed &= ~_is_among(user, candidates, excluded)
    if scorer.had:  # By index, since hashed items may share one.
        is_allowed &= ~_is_among(user, tf.gather(catalogue.indexes, tf.maximum(candidates, 0)), scorer.had(users))
    cells = tf.cast(tf.where(is_allowed), tf.int32)
    scores = _score_pairs(scorer, users, catalogue.columns, cells[:, 0], tf.gather_nd(candidates, cells))
    scores = tf.scatter_nd(cells, scores, tf.concat([tf.shape(candidates), tf.shape(scores)[1:]], axis=0))
    ranked = tf.where(is_allowed, scores[:, :, 0], -1.0)
    kept = tf.math.top_k(ranked, tf.minimum(top, tf.shape(candidates)[1])).indices
    return Top(
        tf.gather(tf.where(is_allowed, candidates, -1), kept, batch_dims=1), tf.gather(scores, kept, batch_dims=1)
    )
