"""Searching the partitions of the source for segments whose slopes are low beyond chance."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from cctl_tf.statistics import logistic
from cctl_tf.statistics.arrays import distinct
from cctl_tf.statistics.base import Statistic
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import Schema
from cctl_tf.statistics.screening.reference import (
    REGRESSED_ROWS,
    Sharpened,
    TargetModel,
    pair_terms,
    regressed_terms,
    sharpen,
)
from cctl_tf.statistics.screening.segments import SOURCE_NUMBER, Segment, weigh_down
from cctl_tf.statistics.screening.slopes import SAMPLE_ROWS, SURE_Z, SourceSample

_SEARCHES = 4  # Those that may start a finding, of which Bonferroni's correction counts each
_ROUNDS = 4  # Partitions that one search may take segments from
_RECHECKED = 6  # Suspects in a round that get the slower test with clustered variances
_PAIRED_COLUMNS = 6  # 15 pairs
_PAIRED_CATEGORIES = 33  # With more, a pair's cells have too few clicks.
_PAIRED_SAMPLE_STEP = 16  # Every so-manyth row is enough to count a column's common categories.
_MOST_CELLS = 2**20
_COST_OF_A_CELL = 4  # In χ², so that a finer partition must explain more. A pair of columns must explain twice as much.
_LIKELY_Z = 2.0  # Standard errors, for the parts of a finding that is itself beyond chance
_LEAST_WEIGHT = 0.01  # Not 0, so that the selector can still see such rows
_LEAST_SLOPE = 0.1  # A whole source that is surely under this teaches nothing.
_LEAST_TARGET_CLICKS = 100  # With fewer, the reference is noise, which no source agrees with.
# Shares of the slope of the sound cells
_LOW = 1 / 2  # A cell under this is nearer to noise than to them.
_POOR = 1 / 4  # The low cells together must be under this.
_NEXT_TO_NOISE = 1 / 8  # What a kind of user or item must surely be under
_WHOLE_SOURCE = Segment([], [], _LEAST_WEIGHT, certain=True)


class Partition(NamedTuple):
    """The names of one column or two, and whether any of them describes a user or an item in the target too."""

    columns: tuple[str, ...]
    is_attribute: bool


def screen(
    schema: Schema, logs: Sequence[Rows], model: TargetModel, significance: float, earlier: Sequence[Segment] = ()
) -> list[Segment]:
    """The segments to weigh down.

    Args:
        logs: The target's rows, and then each source's.
        significance: The chance of finding any in a source whose parts are all alike.
        earlier: Those of the run before, which stay unless today's rows clear them.
    """
    target, *sources = logs
    if not model.effects or not sum(map(len, sources)):
        return list(earlier)
    sample = SourceSample.of(schema, sources, model)
    partitions = find_partitions(schema, sample)
    traffic = [partition for partition in partitions if not partition.is_attribute]
    kept = [segment for segment in earlier if not is_cleared(sample, segment)]
    threshold = significance / max(_SEARCHES * len(partitions), 1)

    def sharpened(weight: np.ndarray) -> Sharpened:
        """With the source's own effects fitted to the rows that have this weight."""
        mean_logit = logistic.log_odds(float(np.average(sample.label, weights=weight + 1e-9)))
        trusted = Observations(sample.label, weight, np.full_like(sample.label, mean_logit))
        return sharpen(model, target, sample.columns, trusted, sample.is_second)

    # First by the target, with as much of the source's own effects as holds in it.
    references = sharpened(sample.weight_outside(kept))
    by_target = dataclasses.replace(sample, logits=references.by_target)
    distrusted = search(by_target, partitions, threshold, kept)
    if distrusted == kept:
        # Then by the target alone. Where clicks are rare, a user with many clicks in the sound rows and one with many
        # in the inverted rows both get a high effect, so the source's own effects hide the inversion.
        distrusted = search(sample, traffic, threshold, kept)

    # Last by the source's own effects, which tell most, once they are fitted to rows that agree with each other.
    if distrusted != kept:
        references = sharpened(sample.weight_outside(distrusted))
    elif (side := _first_side(sample, traffic)) is not None:  # Two opposite sides of equal size would cancel out.
        by_side = sharpened(sample.weight_outside(kept) * side)
        if by_side.has_direction:  # Otherwise chance would say which side is the sound one.
            references = by_side
    by_source = search(dataclasses.replace(sample, logits=references.by_source), partitions, threshold, kept)
    if by_source != kept:
        distrusted = by_source

    if _is_rest_useless(by_target, sample.weight_outside(distrusted), target):
        return [*(segment for segment in distrusted if segment.columns), _WHOLE_SOURCE]
    return distrusted


def screen_further(
    schema: Schema,
    logs: Sequence[Rows],
    model: TargetModel,
    significance: float,
    known: Sequence[Segment],
    statistics: Sequence[Statistic],
) -> list[Segment]:
    """The `known` segments and those that show only by statistics of a user and an item together, such as tastes.

    Where users and items have few effects of their own, the additive model cannot tell a sound part from noise.
    """
    sampled = [rows.take(slice(SAMPLE_ROWS // (len(logs) - 1))) for rows in logs[1:]]
    if not statistics or not sum(map(len, sampled)):
        return list(known)
    sample = SourceSample.of(schema, sampled, model)
    partitions = find_partitions(schema, sample)
    if not any(len(distinct(sample.cells(columns))) > 1 for columns, _ in partitions):
        return list(known)
    threshold = significance / max(_SEARCHES * len(partitions), 1)

    def with_terms(distrusted: Sequence[Segment]) -> SourceSample:
        terms = pair_terms(statistics, weigh_down(logs, distrusted), list(map(len, sampled)))
        return dataclasses.replace(sample, logits=sample.logits + terms)

    parts = [segment for segment in known if segment.columns]
    sharpened = with_terms(parts)
    distrusted = search(sharpened, partitions, threshold, parts)
    if distrusted != parts:  # The statistics are sharper without those rows, and may show more.
        sharpened = with_terms(distrusted)
        distrusted = max(distrusted, search(sharpened, partitions, threshold, parts), key=len)
    return distrusted + [segment for segment in known if not segment.columns]


def whole_sample_sizes(domains: int) -> list[int]:
    """The rows of each domain that `screen_whole` needs."""
    return [REGRESSED_ROWS, *[SAMPLE_ROWS // max(domains - 1, 1)] * (domains - 1)]


def screen_whole(
    schema: Schema,
    logs: Sequence[Rows],
    model: TargetModel,
    known: Sequence[Segment],
    likeness: Sequence[np.ndarray],
    significance: float = 0.0,
) -> list[Segment]:
    """The `known` segments, with those of whole sources added or removed if `Statistic.likeness_columns` say so.

    Other statistics cannot tell: a user's inverted residuals predict their inverted labels as well as sound ones do.

    Args:
        logs: A sample of each domain's rows; or none, if no statistic has such columns.
        likeness: What those rows read in them out of fold, each [rows, columns].
        significance: As for `screen`. Unless it is 0, parts of the sources are searched by likeness too.
    """
    if not sum(map(len, logs[1:])) or not _has_enough_clicks(logs[0]):
        return list(known)
    target, *sources = logs
    target_inputs, *source_inputs = likeness
    by_effects = SourceSample.of(schema, sources, model)
    by_likeness = dataclasses.replace(
        by_effects, logits=regressed_terms(target_inputs, target, np.concatenate(source_inputs))
    )
    parts = [segment for segment in known if segment.columns]
    if significance:
        partitions = find_partitions(schema, by_likeness)
        # A part that agrees only on what is popular would still blur which items go together.
        unspared = dataclasses.replace(by_likeness, model=TargetModel(model.effects))
        parts = search(unspared, partitions, significance / max(_SEARCHES * len(partitions), 1), parts)
    weight = by_effects.weight_outside(parts)
    by_source = {number: weight * (by_effects.columns[SOURCE_NUMBER] == number) for number in range(len(sources))}
    by_source = {number: of_source for number, of_source in by_source.items() if of_source.any()}
    unlike = [number for number, of_source in by_source.items() if _is_unlike(by_likeness, by_effects, of_source)]
    if unlike and len(unlike) == len(by_source):
        return [*parts, _WHOLE_SOURCE]
    parts += [Segment([SOURCE_NUMBER], [number], _LEAST_WEIGHT, certain=True) for number in unlike]
    weight = by_effects.weight_outside(parts)
    # Inverted ratings pass this test, since a user's dislikes are alike too. The items' own effects give them away.
    if _z_score(by_likeness, weight, _POOR) > SURE_Z and _z_score(by_effects, weight, 0) > -SURE_Z:
        return parts
    return parts + [segment for segment in known if not segment.columns]


def _is_unlike(by_likeness: SourceSample, by_effects: SourceSample, weight: np.ndarray) -> bool:
    """Whether the rows with weight have a slope on likeness that is under _POOR, and surely under _LOW."""
    is_low = _z_score(by_likeness, weight, _POOR) < 0 and _z_score(by_likeness, weight, _LOW) < -SURE_Z
    # Where likeness matters little, its regression is mostly noise, and the columns' own effects tell more.
    return is_low and _z_score(by_effects, weight, _LOW) < SURE_Z


def _z_score(sample: SourceSample, weight: np.ndarray, slope: float) -> float:
    """The standard errors by which the slope of all rows with weight is above the given one; 0 if there is none."""
    whole = sample.slopes((), weight)
    return float((whole.slope[0] - slope) / math.sqrt(whole.variance[0])) if len(whole.cells) else 0.0


def _first_side(sample: SourceSample, partitions: list[Partition]) -> np.ndarray | None:
    """`one_side` of the first single column that has two sides."""
    sides = (sample.one_side(partition.columns[0]) for partition in partitions if len(partition.columns) == 1)
    return next((side for side in sides if side is not None), None)


def _has_enough_clicks(target: Rows) -> bool:
    clicks = np.count_nonzero(target.observations().label)
    return bool(min(clicks, len(target) - clicks) >= _LEAST_TARGET_CLICKS)


def _is_rest_useless(sample: SourceSample, weight: np.ndarray, target: Rows) -> bool:
    """Whether the rows that still have weight surely teach the target nothing."""
    if not _has_enough_clicks(target) or _z_score(sample, weight, _LEAST_SLOPE) >= -SURE_Z:
        return False
    return not sample.teaches((), np.zeros(1, np.intp), weight)


def find_partitions(schema: Schema, sample: SourceSample) -> list[Partition]:
    """By each column of few categories, and by pairs of those that are most likely to mark a kind of traffic."""
    fields = schema.source.fields
    attributes = {name for name, field in schema.target.fields.items() if field.token != "context"}
    names = [name for name in schema.source.categories if fields[name].low_cardinality]
    names.sort(key=lambda name: (name in attributes, fields[name].token != "context"))
    if schema.sources > 1:
        names = [SOURCE_NUMBER, *(name for name in names if name != schema.source_column)]
    pairable = [n for n in names if len(distinct(sample.columns[n][::_PAIRED_SAMPLE_STEP])) <= _PAIRED_CATEGORIES]
    column_sets: list[tuple[str, ...]] = [(name,) for name in names]
    for left, right in itertools.combinations(pairable[:_PAIRED_COLUMNS], 2):
        if sample.sizes[left] * sample.sizes[right] < _MOST_CELLS:
            column_sets.append((left, right))
    return [Partition(columns, not attributes.isdisjoint(columns)) for columns in column_sets]


def search(sample: SourceSample, partitions: list[Partition], threshold: float, known: list[Segment]) -> list[Segment]:
    """The `known` segments and further ones. Each round takes out the low cells of the most suspect partition.

    Sources come first, then kinds of traffic, and then kinds of user or item.

    Args:
        threshold: The p-value under which a partition's slopes are taken to differ.
    """
    distrusted = list(known)
    for _ in range(_ROUNDS):
        weight = sample.weight_outside(distrusted)
        suspects = []
        for partition in partitions:
            slopes = sample.slopes(partition.columns, weight, clustered=False)
            if slopes.p_value() < threshold:
                explained = (slopes.chi_squared() - _COST_OF_A_CELL * len(slopes.cells)) / len(partition.columns)
                if partition.columns == (SOURCE_NUMBER,):
                    explained = math.inf
                suspects.append((partition.is_attribute, -explained, partition))
        checked = (low_cells(sample, partition, weight, threshold) for *_, partition in sorted(suspects)[:_RECHECKED])
        segments = next(filter(None, checked), None)
        if not segments:
            break
        distrusted += segments
    return distrusted


def low_cells(sample: SourceSample, partition: Partition, weight: np.ndarray, threshold: float) -> list[Segment]:
    """If a partition's cells differ beyond chance, those that are nearer to noise than to its sound cells.

    Each gets its slope, less one standard error, as a share of the sound cells' slope for its weight.
    """
    slopes = sample.slopes(partition.columns, weight)
    if slopes.p_value() >= threshold:
        return []
    better_half, _ = slopes.pooled(slopes.slope >= slopes.pooled()[0])
    if better_half <= 0:
        return []
    sound, sound_error = slopes.pooled(slopes.slope >= _LOW * better_half)
    is_low = slopes.slope < _LOW * sound
    if sound < _LIKELY_Z * sound_error or not is_low.any():
        return []

    low, low_error = slopes.pooled(is_low)
    if partition.is_attribute:  # A kind of user or item may well be harder to predict, in the target too.
        is_surely_low = low + SURE_Z * low_error <= _NEXT_TO_NOISE * sound
    else:
        is_surely_low = low + _LIKELY_Z * low_error <= _LOW * sound
    if low > _POOR * sound or not is_surely_low or sample.teaches(partition.columns, slopes.cells[is_low], weight):
        return []

    errors = np.sqrt(slopes.variance)
    z_scores = (sound - slopes.slope) / np.hypot(errors, sound_error)
    certain_z = -scipy.special.ndtri(threshold / len(errors))  # Bonferroni's correction, for the cells too
    shape = [sample.sizes[name] for name in partition.columns]
    segments = []
    for index in np.flatnonzero(is_low & (z_scores > _LIKELY_Z)):
        categories = list(map(int, np.unravel_index(slopes.cells[index], shape)))
        own_weight = max(float((slopes.slope[index] - errors[index]) / sound), _LEAST_WEIGHT)
        segments.append(Segment(list(partition.columns), categories, own_weight, bool(z_scores[index] > certain_z)))
    are_many = len(segments) > len(errors) / 4  # Chance puts a few cells two errors low, but not a quarter of them.
    return segments if are_many or any(segment.certain for segment in segments) else []


def is_cleared(sample: SourceSample, segment: Segment) -> bool:
    """Whether an earlier segment's slope is now likely above _POOR of the rest's, and above _LEAST_SLOPE."""
    is_inside = segment.contains(sample.columns, len(sample.label))
    inside = sample.slopes((), sample.weight * is_inside)
    if not len(inside.cells):
        return False
    rest = sample.slopes((), sample.weight * ~is_inside)
    return bool(inside.slope[0] - _LIKELY_Z * math.sqrt(inside.variance[0]) > max([_LEAST_SLOPE, *_POOR * rest.slope]))
