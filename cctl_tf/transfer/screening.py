"""Finding the segments of the source whose credit is low beyond chance, before any source row is learnt from."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import scipy.special

from cctl_tf.dataset import categories
from cctl_tf.dataset.categories import Rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import effects
from cctl_tf.features.vocabulary import LOW_CARDINALITY
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.transfer import segments
from cctl_tf.transfer.credit import Reference, sharpened
from cctl_tf.transfer.segments import SOURCE_NUMBER, Segment
from cctl_tf.transfer.slopes import SURELY, Sample

_PAIRED_COLUMNS, _PAIRED_CATEGORIES = 6, 33
_LEAST_WEIGHT = 0.01
_LEAST_SLOPE = 0.1  # A whole source that is surely under this teaches nothing.
_LEAST_TARGET_CLICKS = 100  # With fewer, the reference is noise, which no source agrees with.
_ROUNDS, _RECHECKED = 4, 6
_COST_OF_A_CELL = 4  # In chi-squared: a finer partition must explain more. A pair must explain twice as much.

# The names of one column or two, and whether any of them describes a user or an item in the target too
_Partition = tuple[tuple[str, ...], bool]


def screen(
    manifest: Manifest, rows: Sequence[Rows], reference: Reference, significance: float, earlier: Sequence[Segment] = ()
) -> list[Segment]:
    """The segments to weigh down.

    Args:
        rows: The target's, and then each source's.
        significance: The chance of finding any in a source whose parts are all alike.
        earlier: Those of the run before, which stay unless today's rows clear them.
    """
    if not reference.effects or not sum(map(len, rows[1:])):
        return list(earlier)
    sample = Sample.of(manifest, rows[1:], reference)
    partitions, kept = _partitions(manifest, sample), [one for one in earlier if not _is_cleared(sample, one)]
    chance = significance / max(3 * len(partitions), 1)

    def sharpen(weight: np.ndarray) -> list[Sample]:
        level = effects.log_odds(float(np.average(sample.label, weights=weight + 1e-9)))
        trusted = effects.Observations(sample.label, weight, np.full_like(sample.label, level))
        found = sharpened(reference, rows[0], sample.columns, trusted, sample.second)
        return [dataclasses.replace(sample, logits=logits) for logits in found]

    # The first search goes by the target. What it finds is kept out of the second's reference, which is the keener.
    by_target, keener = sharpen(sample.remaining(kept))
    if (found := _search(by_target, partitions, chance, kept)) == kept:
        # Where clicks are rare, the source's own effects fit inverted rows too: both camps have their keenest users.
        found = _search(sample, [one for one in partitions if not one[1]], chance, kept)
    if found != kept:
        _, keener = sharpen(sample.remaining(found))
    else:  # Two camps of equal size cancel out in the source's own effects, so one of them is taken alone.
        camps = (sample.camp(names[0]) for names, is_attribute in partitions if len(names) == 1 and not is_attribute)
        for camp in itertools.islice((camp for camp in camps if camp is not None), 1):
            _, keener = sharpen(sample.remaining(kept) * camp)
    if (again := _search(keener, partitions, chance, kept)) != kept:
        found = again
    whole = by_target.slopes((), weight := sample.remaining(found))
    is_useless = len(whole.cells) and whole.slope[0] + SURELY * math.sqrt(whole.variance[0]) < _LEAST_SLOPE
    clicks = np.count_nonzero(rows[0].observations().label)
    can_tell = min(clicks, len(rows[0]) - clicks) >= _LEAST_TARGET_CLICKS
    if is_useless and can_tell and not sample.teaches((), whole.cells, weight):
        found = [segment for segment in found if segment.columns] + [Segment([], [], _LEAST_WEIGHT, certain=True)]
    return found


def _partitions(manifest: Manifest, sample: Sample) -> list[_Partition]:
    """Each column of few categories, and pairs of those most likely to mark a kind of traffic."""
    source = manifest.columns[SOURCE]
    attributes = {feature.name for feature in manifest.columns[TARGET] if feature.token != "context"}

    def is_small(name: str) -> bool:
        vocabulary = manifest.vocabularies.get(source[name].vocabulary)
        return vocabulary.low_cardinality if vocabulary else sample.sizes[name] <= LOW_CARDINALITY

    names = list(filter(is_small, categories.sizes(manifest, SOURCE)))
    names.sort(key=lambda name: (name in attributes, source[name].token != "context"))
    if len(manifest.sources) > 1:
        names = [SOURCE_NUMBER, *(name for name in names if name != manifest.source_column)]
    paired = [name for name in names if len(effects.distinct(sample.columns[name][::16])) <= _PAIRED_CATEGORIES]
    pairs = itertools.combinations(paired[:_PAIRED_COLUMNS], 2)
    found = [(name,) for name in names] + [(a, b) for a, b in pairs if sample.sizes[a] * sample.sizes[b] < 2**20]
    return [(columns, not attributes.isdisjoint(columns)) for columns in found]


def _search(sample: Sample, partitions: list[_Partition], chance: float, known: list[Segment]) -> list[Segment]:
    """Takes out the worst cells of one partition after another, by source and kind of traffic first."""
    found = list(known)
    for _ in range(_ROUNDS):
        weight, suspects = sample.remaining(found), []
        for names, is_attribute in partitions:
            if (slopes := sample.slopes(names, weight, clustered=False)).chance() < chance:
                explained = (slopes.chi_squared() - _COST_OF_A_CELL * len(slopes.cells)) / len(names)
                suspects.append((is_attribute, -math.inf if names == (SOURCE_NUMBER,) else -explained, names))
        checked = (_distrust(sample, (names, kind), weight, chance) for kind, _, names in sorted(suspects)[:_RECHECKED])
        if not (worst := next(filter(None, checked), None)):
            break
        found += worst
    return found


def _distrust(sample: Sample, partition: _Partition, weight: np.ndarray, chance: float) -> list[Segment]:
    """If a partition's cells differ beyond chance, those that are nearer to noise than to its better cells."""
    names, is_attribute = partition
    slopes = sample.slopes(names, weight)
    if slopes.chance() >= chance or (better := slopes.pooled(slopes.slope >= slopes.pooled()[0])[0]) <= 0:
        return []
    sound, sound_error = slopes.pooled(slopes.slope >= better / 2)
    if sound < 2 * sound_error or not (low := slopes.slope < sound / 2).any():
        return []
    # A kind of user or item may well be harder to predict, in the target too. So it must surely be next to noise.
    slope, error = slopes.pooled(low)
    if slope > sound / 4 or (slope + SURELY * error > sound / 8 if is_attribute else slope + 2 * error > sound / 2):
        return []
    if sample.teaches(names, slopes.cells[low], weight):
        return []
    errors = np.sqrt(slopes.variance)
    gaps, certain = (sound - slopes.slope) / np.hypot(errors, sound_error), -scipy.special.ndtri(chance / len(errors))
    found = []
    for place in np.flatnonzero(low & (gaps > 2)):
        cell = np.unravel_index(slopes.cells[place], [sample.sizes[name] for name in names])
        own = max(float((slopes.slope[place] - errors[place]) / sound), _LEAST_WEIGHT)
        found.append(Segment(list(names), list(map(int, cell)), own, certain=bool(gaps[place] > certain)))
    return found if any(segment.certain for segment in found) or len(found) > len(errors) / 4 else []


def _is_cleared(sample: Sample, segment: Segment) -> bool:
    """Whether its slope is now surely above a quarter of the rest's, or for a whole source above the least."""
    inside = np.asarray(segments.weights([dataclasses.replace(segment, weight=0.0)], sample.columns)) == 0
    own, rest = (sample.slopes((), sample.weight * rows) for rows in (inside, ~inside))
    return bool(len(own.cells) and own.slope[0] - 2 * math.sqrt(own.variance[0]) > max([_LEAST_SLOPE, *rest.slope / 4]))
