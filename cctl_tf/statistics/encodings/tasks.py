"""What counting target encodings does with the rows of each part. `counting` says when."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.arrays import evenly, group_indexes
from cctl_tf.statistics.encodings import priors
from cctl_tf.statistics.encodings.layout import Block, EncodingLayout
from cctl_tf.statistics.encodings.sums import Priors, Sums, Touched, add_borrowed
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.partitions import OUT_OF_FOLD, Part
from cctl_tf.statistics.rows import Rows, observed
from cctl_tf.statistics.schema import TARGET_DOMAIN

Indexes = Mapping[int, np.ndarray]  # Each encoding's value of each row, [rows]
Indexer = Callable[[Rows, int], dict[int, np.ndarray]]  # From rows and their domain to their `Indexes`
_ARRANGED = "arranged"


class _Fold(NamedTuple):
    """The rows of one fold in one domain. `label` is [rows, labels]."""

    indexes: Indexes
    label: np.ndarray
    weight: np.ndarray


class _Arranged(NamedTuple):
    """A part's rows in the groups in which they are needed, so that a task reads only its own.

    Attributes:
        folds, readers: By domain, and then by fold or by view.
        borrowers: By view, all the target's rows, in the encodings that they borrow. Each needs its prior means.
        target_folds, target_views: The indexes of the target's rows in each fold, and of those that have each view.
    """

    folds: list[list[_Fold]]
    readers: list[list[Indexes]]
    borrowers: list[Indexes]
    target_folds: list[np.ndarray]
    target_views: list[np.ndarray]


class Overview(NamedTuple):
    """Of one domain's rows in a part.

    Attributes:
        totals: Each label's weighted clicks and rows, [labels, 2].
        fold_rows, view_rows: The rows that are counted in each fold, and those that need each view, [folds].
        id_rows: For the encodings of the user and the item id, the values that occur and the rows of each.
        edges: A sample of the rows' values in those two.
    """

    totals: np.ndarray
    fold_rows: np.ndarray
    view_rows: np.ndarray
    id_rows: dict[int, tuple[np.ndarray, np.ndarray]]
    edges: list[np.ndarray]


def _taken(indexes: Indexes, rows: np.ndarray) -> Indexes:
    rows = rows.astype(np.intp)
    return {number: index[rows] for number, index in indexes.items()}


def _observations(label: np.ndarray, weight: np.ndarray, offset: float) -> Observations:
    values, weight = observed(label, weight)
    return Observations(values.astype(np.float32), weight, np.full(len(weight), offset, np.float32))


def arrange(part: Part, layout: EncodingLayout, indexer: Indexer, folds: Folds, edges: int) -> list[Overview]:
    """The first task. Returns an overview of each domain, with so many `edges` at most."""
    arranged = _Arranged([], [], [], [], [])
    overviews = []
    for domain, (rows, first) in enumerate(zip(part.logs, part.first, strict=True)):
        indexes = indexer(rows, domain)
        by_fold = folds.split(rows)
        arranged.folds.append([_Fold(_taken(indexes, own), rows.label[own], rows.weight[own]) for own in by_fold])
        by_view = group_indexes(folds.view(rows.position[:first], rows.time[:first]), folds.count)
        arranged.readers.append([_taken(indexes, own) for own in by_view])
        if domain == TARGET_DOMAIN and (borrowed := {block.encoding for block in layout.all_lenders(0)}):
            by_view = group_indexes(folds.view(rows.position, rows.time), folds.count)
            arranged.borrowers.extend(_taken({n: indexes[n] for n in borrowed}, own) for own in by_view)
            arranged.target_folds.extend(by_fold)
            arranged.target_views.extend(by_view)

        totals = np.zeros((layout.schema.labels, 2))
        for label in range(layout.schema.labels):
            values, weight = observed(rows.label[:, label], rows.weight)
            totals[label] = np.sum(values * weight, dtype=float), np.sum(weight, dtype=float)
        id_rows = {}
        for number in layout.id_encodings(domain):
            column = Codes.of(indexes[number], layout.size(domain, number))
            id_rows[number] = column.values, np.bincount(column.codes, minlength=len(column.values))
        sample = evenly(len(rows), edges)
        fold_rows = np.array(list(map(len, by_fold)))
        view_rows = np.array(list(map(len, by_view)))
        overviews.append(Overview(totals, fold_rows, view_rows, id_rows, [indexes[n][sample] for n in id_rows]))
    part.keep(_ARRANGED, arranged)
    return overviews


class Sample(NamedTuple):
    """Some rows of one domain, as `Sums.touched_by` takes them."""

    indexes: Indexes
    observations: Observations
    prior_means: Indexes

    @classmethod
    def concatenate(cls, parts: Sequence["Sample"]) -> "Sample":
        def joined(columns: Sequence[Indexes]) -> Indexes:
            return {number: np.concatenate([own[number] for own in columns]) for number in columns[0]}

        indexes, observations, prior_means = zip(*parts, strict=True)
        all_observations = Observations(*map(np.concatenate, zip(*observations, strict=True)))
        return cls(joined(indexes), all_observations, joined(prior_means))


class Counted(NamedTuple):
    """What is being counted: one label of one domain, whose rows have this `offset`, and may have prior means."""

    label: int
    domain: int
    offset: float
    borrows: bool = False


def sample(part: Part, counted: Counted, indexer: Indexer, size: int, cluster_column: str | None) -> Sample:
    """About so many rows, as `Rows.cluster_sample` draws them."""
    rows = part.logs[counted.domain]
    chosen = rows.cluster_sample(size, cluster_column)
    rows = rows.take(chosen)
    prior_means = _taken(part.kept(f"prior-means-{counted.label}")[0], chosen) if counted.borrows else {}
    observations = _observations(rows.label[:, counted.label], rows.weight, counted.offset)
    return Sample(indexer(rows, counted.domain), observations, prior_means)


def count_fold(part: Part, counted: Counted, fold: int, sums: Sums, has_own_level: bool, is_alone: bool) -> Touched:
    """The sums of the values that a fold's rows touch, with those rows; or unless it `is_alone`, what they add."""
    indexes, label, weight = part.kept(_ARRANGED).folds[counted.domain][fold]
    if not len(weight):
        return {}
    prior_means = part.kept(f"prior-means-{counted.label}")[1][fold] if counted.borrows else {}
    observations = _observations(label[:, counted.label], weight, counted.offset)
    if has_own_level:
        observations.offset[:] += priors.change_of_level(sums, indexes, observations, prior_means)
    touched = sums.touched_by(indexes, observations, prior_means)
    return touched if is_alone else sums.differences(touched)


class Reading(NamedTuple):
    """The rows of some `domains` that have one view, reading the sums of one label in the domain `counted`."""

    label: int
    counted: int
    view: int
    domains: range

    @property
    def name(self) -> str:
        return f"read-{self.label}-{self.counted}-{self.view}-{self.domains.start}"


def multiple_of(block: Block, known: Mapping[str, Priors]) -> np.float32:
    """The multiple of a source's block that the target borrows."""
    return np.float32(known[block.name].borrowed or 0.0)


def read_view(part: Part, reading: Reading, sums: Sums, layout: EncodingLayout, known: Mapping[str, Priors]) -> None:
    """Keeps the columns that the readers fill, by domain and column; and a source's effects for the borrowers."""
    arranged: _Arranged = part.kept(_ARRANGED)
    label, counted, view, domains = reading
    values: dict[tuple[int, int], np.ndarray] = {}
    of_sources: dict[tuple[int, int], np.ndarray] = {}
    if counted == TARGET_DOMAIN:
        for source in layout.counted_sources:
            of_sources |= part.kept(Reading(label, source, view, range(1 + layout.schema.sources)).name)
    for domain in domains:
        indexes = {number: index.astype(np.intp) for number, index in arranged.readers[domain][view].items()}
        if not any(map(len, indexes.values())):
            continue
        effect_columns = layout.effect_columns(domain)
        for column, block, feature in layout.readings(domain):
            if block.label != label or block.domain != counted:
                continue
            index = indexes[block.encoding]
            values[domain, column] = sums.feature(block.encoding, feature, index).astype(np.float16)
            if feature == "effect" and layout.lenders(block):  # The row has read the sources' effects already.
                lenders = [
                    (multiple_of(b, known), of_sources[domain, effect_columns[b]]) for b in layout.lenders(block)
                ]
                add_borrowed(values[domain, column], sums.shrinkage(block.encoding, index), lenders)
        if domain == counted:
            unread = [number for number in sums.tables if not layout.encodings[number].features]
            if unread:
                offset = sum(sums.feature(number, "effect", indexes[number]) for number in unread)
                values[domain, layout.width + label] = np.asarray(offset, np.float16)
    part.keep(reading.name, values)
    if counted != TARGET_DOMAIN and arranged.borrowers:
        borrowers = arranged.borrowers[view]
        effects = {n: sums.feature(n, "effect", index).astype(np.float16) for n, index in borrowers.items()}
        part.keep(f"lent-{label}-{counted}-{view}", effects)


def collect_lent_effects(part: Part, lenders: Sequence[Block], size: int) -> tuple[np.ndarray, Rows]:
    """Keeps each lender's effect of each of the target's rows. Returns a sample: [rows, lenders], and those rows."""
    target = part.logs[TARGET_DOMAIN]
    label = lenders[0].label
    effects = np.zeros((len(lenders), len(target)), np.float16)
    for view, rows in enumerate(part.kept(_ARRANGED).target_views):
        if len(rows):
            domains = {block.domain for block in lenders}
            lent = {domain: part.kept(f"lent-{label}-{domain}-{view}", is_last_use=True) for domain in domains}
            effects[:, rows] = [lent[block.domain][block.encoding] for block in lenders]
    part.keep(f"lent-{label}", effects)
    chosen = evenly(len(target), size)
    return effects[:, chosen].T, target.without_columns().take(chosen)


def keep_prior_means(part: Part, lenders: Sequence[Block], known: Mapping[str, Priors]) -> None:
    """For each shared encoding, Σ multiple · the source's effect of each target row: in order, and by fold."""
    label = lenders[0].label
    effects = part.kept(f"lent-{label}", is_last_use=True)
    means = {block.encoding: np.zeros(effects.shape[1], np.float16) for block in lenders}
    for block, effect in zip(lenders, effects, strict=True):
        add_borrowed(means[block.encoding], 1.0, [(multiple_of(block, known), effect)])
    part.keep(f"prior-means-{label}", (means, [_taken(means, rows) for rows in part.kept(_ARRANGED).target_folds]))


def keep_out_of_fold(part: Part, readings: Sequence[Reading], folds: Folds, width: int) -> None:
    """The last task: puts together what the readers have read."""
    part.kept(_ARRANGED, is_last_use=True)
    outputs = [OutOfFold(rows, first, folds, width) for rows, first in zip(part.logs, part.first, strict=True)]
    for reading in readings:
        for (domain, column), values in part.kept(reading.name, is_last_use=True).items():
            outputs[domain].view(reading.view)[column] = values
    part.keep(OUT_OF_FOLD, outputs)
