"""Choosing an architecture from the training rows: what is encoded, what is crossed, and what is embedded."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from cctl_tf.dataset import categories
from cctl_tf.dataset.categories import Rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import Feature, Slot, effects, interactions
from cctl_tf.features.effects import Observations
from cctl_tf.features.interactions import Cross
from cctl_tf.features.match import Match
from cctl_tf.features.target_encoding import FEATURES, TargetEncoding
from cctl_tf.features.vocabulary import LOW_CARDINALITY
from cctl_tf.models.architecture import Architecture
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET

_SAMPLE_ROWS = 150_000
_LATENT_ROWS = 1_000_000
_MOST_CROSSED_COLUMNS = 16
_MOST_PAIRS = 4_000_000
# Each user has a profile for each match and domain, so contents are shorter where there are many users.
_PROFILE_CELLS, _LEAST_MATCH_SIZE = 2**24, 16
_CATEGORY_SIZE, _DESCRIBED = 32, 16
_WORTH_EMBEDDING = 0.05  # The variance of the logit that an interaction must explain
# With this many rows for each id, embeddings learn about half of a low-rank product. With a handful they learn noise.
_HALF_LEARNT_ROWS = 20
_MANY_VALUES = 60  # With fewer, a column's effect says it all, and its lift and count are left out.


def design(manifest: Manifest, settings: Settings, rows: Sequence[Rows]) -> Architecture:
    """Takes the target's rows, and those of each source if the model uses any."""
    full = Architecture.full(manifest, settings)
    if not settings.network.statistics:
        return full
    target, sizes = manifest.columns[TARGET], categories.sizes(manifest, TARGET)
    source = manifest.columns[SOURCE]
    shared = {
        f.name for f in target if len(rows) > 1 and source.get(f.name) and (f.shared or f.is_dense)
    } & sizes.keys()
    served = [name for name in sizes if target[name].served]
    crosses, pairs = _interactions(manifest, settings, rows, served, shared)

    def features(names: Sequence[str], is_shared: bool, pairs: int = 0) -> list[str]:
        if len(names) == 1 and names[0] in target.id_names.values() and len(target.id_names) == 2:
            return list(FEATURES)
        values = pairs or max(_count_values(own, names[0]) for own in (rows if is_shared else rows[:1]))
        return ["lift", "count", "effect"] if values >= _MANY_VALUES else ["effect"]

    encodings = [TargetEncoding([name], features([name], name in shared), name in shared) for name in served]
    for cross in crosses:
        is_shared = shared.issuperset(cross.columns)
        encodings.append(
            TargetEncoding(list(cross.columns), features(cross.columns, is_shared, cross.pairs), is_shared)
        )
    others = dict.fromkeys(name for own in rows for name in own.columns if name not in served)
    encodings += [TargetEncoding([name], []) for name in others]
    matches = [] if manifest.streamed else _matches(manifest, settings, pairs)
    chosen = dataclasses.replace(
        full, encodings=encodings, matches=matches, source_encodings=settings.source_statistics
    )
    interacting = {name for pair, explained in pairs.items() if explained > _WORTH_EMBEDDING for name in pair}
    if not settings.transfer.adaptive:
        return chosen
    learns_ids = any(_has_many_values(manifest, rows[0], target[name]) for name in interacting)
    return dataclasses.replace(_keep_what_pays(chosen, manifest, settings, interacting), learns_ids=learns_ids)


def _has_many_values(manifest: Manifest, rows: Rows, feature: Feature) -> bool:
    if (vocabulary := manifest.vocabularies.get(feature.vocabulary)) and vocabulary.hashed:
        return _count_values(rows, feature.name) > LOW_CARDINALITY
    return categories.count_categories(manifest, feature) > LOW_CARDINALITY


def _matches(manifest: Manifest, settings: Settings, interacting: Collection[tuple[str, ...]]) -> list[Match]:
    """One for each text and vector of the item, and for each of its categories and tags that users differ on."""
    target, source, found = manifest.columns[TARGET], manifest.columns[SOURCE], []
    user, with_source = target.ids.get("user"), settings.source_statistics
    follows_users = bool(user and user.shared and source.id_names.get("user") == user.name)

    def count(feature: Feature) -> int:
        vocabulary = manifest.vocabularies[feature.vocabulary]
        return vocabulary.size if with_source else vocabulary.target_size

    most = min(settings.network.match_size, max(_PROFILE_CELLS // (count(user) if user else 1), _LEAST_MATCH_SIZE))
    for feature in target.inputs if most else ():
        theirs = source.get(feature.name)
        shared = bool(with_source and theirs and theirs.width == feature.width and (feature.shared or feature.is_dense))
        size = min(feature.width if feature.is_dense else count(feature), most)
        if feature.is_content and (feature.token == "item" or not feature.is_dense):
            described = 0 if feature.is_dense else min(size, _DESCRIBED)
            found.append(Match(feature.name, size, shared, shared and follows_users, described))
        elif (
            user
            and feature.token == "item"
            and feature.vocabulary
            and feature != target.ids.get("item")
            and (user.name, feature.name) in interacting
        ):
            found.append(Match(feature.name, min(size, _CATEGORY_SIZE), shared, shared and follows_users))
    return found


def _count_values(rows: Rows, name: str) -> int:
    return len(effects.distinct(rows.columns[name][effects.evenly(len(rows), _SAMPLE_ROWS)]))


def _interactions(
    manifest: Manifest, settings: Settings, rows: Sequence[Rows], served: list[str], shared: set[str]
) -> tuple[list[Cross], dict[tuple[str, ...], float]]:
    """The crosses that any domain's rows call for, and how much each pair of columns that interacts explains."""
    target, found, interacting = (
        manifest.columns[TARGET],
        dict[tuple[str, str], Cross](),
        dict[tuple[str, ...], float](),
    )
    user, ids = target.id_names.get("user"), list(target.id_names.values())

    def note(pair: tuple[str, ...], evidence: float, left: Observations, second: np.ndarray, part: float = 1.0) -> None:
        if evidence > interactions.BEYOND_CHANCE:
            explained = part * evidence**2 / float(effects.residuals(left, left.offset)[1][second].sum())
            interacting[pair] = max(explained, interacting.get(pair, 0))

    for domain, own in enumerate(rows):
        sizes = categories.sizes(manifest, SOURCE if domain else TARGET)
        sample = own.take(own.sample_places(_SAMPLE_ROWS, user))
        if not sample.observations().weight.any():
            continue
        columns = sample.compact(sizes)
        _, variances, logits = effects.fit(columns, sample.observations(), sweeps=2)
        usable = [name for name in served if name in sizes and len(effects.distinct(columns[name].places)) > 1]
        usable.sort(key=lambda name: (name not in ids and target[name].token != "context", -variances[name]))
        pairs = itertools.combinations(sorted(usable[:_MOST_CROSSED_COLUMNS], key=served.index), 2)
        # A source's own items may interact with shared users, which makes no cross that the target could read.
        candidates = [
            pair
            for pair in pairs
            if _may_interact(target[pair[0]], target[pair[1]], ids) and (not domain or shared.intersection(pair))
        ]
        left, second = sample.observations()._replace(offset=logits), _second_half(sample, manifest)
        for cross in interactions.find_crosses(columns, candidates, left, second, settings.network.crosses):
            note(cross.columns, cross.evidence, left, second)
            in_all_rows = min(
                cross.pairs * len(own) / len(sample), np.prod([sizes[name] for name in cross.columns], dtype=float)
            )
            if in_all_rows <= _MOST_PAIRS and (not domain or shared.issuperset(cross.columns)):
                found[cross.columns] = max(cross, found.get(cross.columns, cross), key=lambda one: one.evidence)
        if len(ids) == 2 and sizes.keys() >= set(ids) and (not domain or shared.intersection(ids)):
            sample = own.take(own.sample_places(_LATENT_ROWS, user))
            pair = sample.compact({name: sizes[name] for name in ids})
            left = sample.observations()._replace(offset=effects.fit(pair, sample.observations())[2])
            second = sample.position > 0.8
            evidence = interactions.latent_evidence(pair[ids[0]], pair[ids[1]], left, second)
            rows_per_id = len(sample) / max(len(effects.distinct(column.places)) for column in pair.values())
            note(tuple(ids), evidence, left, second, rows_per_id / (rows_per_id + _HALF_LEARNT_ROWS))
    return sorted(found.values(), key=lambda cross: -cross.evidence)[: settings.network.crosses], interacting


def _may_interact(left: Feature, right: Feature, ids: list[str]) -> bool:
    """An id settles the other columns of its token."""
    return left.token != right.token or not {left.name, right.name} & set(ids)


def _second_half(rows: Rows, manifest: Manifest) -> np.ndarray:
    """The later rows, where there are times: a cross must hold into the future."""
    order = rows.time if manifest.timed else rows.position
    return order > np.median(order)


def _keep_what_pays(full: Architecture, manifest: Manifest, settings: Settings, interacting: set[str]) -> Architecture:
    """Target encodings carry each column's own effect, so embeddings are for columns that interact.

    Lists stay embedded, and so does the item that attends over them, but under a stronger prior unless they interact.
    """
    target, source = manifest.columns[TARGET], manifest.columns[SOURCE]
    attends = any(target[name].slot is Slot.ATTENTION for name in full.slots)
    kept = interacting | ({target.id_names.get("item", "")} if attends else set())
    slots = [name for name in full.slots if name in kept or not target[name].is_id]
    extra = [
        name
        for name in full.extra
        if not source[name].is_id
        or categories.count_categories(manifest, source[name]) <= LOW_CARDINALITY
        or (manifest.streamed and manifest.vocabularies[source[name].vocabulary].low_cardinality)
    ]
    scale, priors = settings.optimizer.redundant_prior, {}
    for feature in (*target, *source):
        if feature.vocabulary and feature.slot is not Slot.ATTENTION:
            priors[feature.vocabulary] = [
                1.0 if feature.name in interacting else scale,
                scale if feature.is_id else 1.0,
            ]
    return dataclasses.replace(
        full,
        slots=slots,
        per_domain=[name for name in full.per_domain if name in slots],
        extra=extra,
        unserved=[],
        priors=priors,
        aligns=bool(extra) or len(manifest.sources) > 1,
        distinct_ids=False,
    )
