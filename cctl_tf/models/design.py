"""Choosing an architecture from the training rows: what is encoded, what is crossed, and what is embedded."""

import dataclasses
from collections.abc import Collection, Sequence

from cctl_tf.dataset import kept, training_rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature, Slot
from cctl_tf.features.kinds.lists import Tags
from cctl_tf.features.kinds.numeric import Numeric
from cctl_tf.features.vocabulary import LOW_CARDINALITY
from cctl_tf.models.architecture import Architecture
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET, parse_names
from cctl_tf.statistics import Rows, Schema, Statistic, confirming, interactions, pieces, recent
from cctl_tf.statistics.affinities import Affinities, Affinity
from cctl_tf.statistics.arrays import distinct, evenly
from cctl_tf.statistics.encodings import FEATURES, Encoding
from cctl_tf.statistics.interactions import Cross
from cctl_tf.statistics.matches import Match, ProfileMatch
from cctl_tf.statistics.tastes import Taste, Tastes, choosing

_SAMPLE_ROWS = 150_000  # Enough to tell a column of few values from one of many
_MANY_VALUES = 60  # With fewer, a column's effect says it all, and its lift and count are left out.
_WORTH_EMBEDDING = 0.05  # The variance of the logit that an interaction must explain. Less is lost in overfitting.
# Each user has a profile for each match and domain, so contents are shorter where there are many users.
_PROFILE_CELLS = 2**24
_LEAST_MATCH_SIZE = 16
_CATEGORY_SIZE = 32  # Random codes of this length are nearly orthogonal.
_DESCRIBED = 16  # The leading topics of a text, which the model reads as they are
_SCREENING_SIZE = 32  # Of factors and contents. A test of whole segments needs only the leading ones.
_MOST_TASTE_ROWS = 2**30  # Each row may be an entry of a history, and those are indexed by int32.
_MOST_EVENT_MATCHES = 4  # The first so many of the item's categories and tags. Each takes time and memory.
_SLOTS_PER_NEIGHBOUR = 10  # Links compete for slots, so there must be more of those.
_VALID_ROWS = 50_000  # Enough to confirm any choice that matters
_MOST_INDICATED_VALUES = 16  # Of one column. With more, each is too rare to matter only in company.
_MOST_INDICATORS = 48  # Of all columns. Each is an input that a small target can overfit.


def design(data: Prepared, settings: Settings, logs: Sequence[Rows]) -> Architecture:
    """Takes the target's rows, and those of each source if the model uses any."""
    manifest = data.manifest
    architecture = Architecture.full(manifest, settings)
    architecture = dataclasses.replace(
        architecture,
        extra_statistics=parse_names(settings.network.extra_statistics),
        positions=bool(settings.transfer.adaptive),  # The published attention has none.
        affinities=_affinities(manifest, settings, logs) if manifest.has_events else [],
    )
    if not settings.network.statistics:
        return architecture
    schema = training_rows.schema(manifest)
    target = manifest.columns[TARGET]
    served = [name for name in schema.target.categories if target[name].served]
    valid = training_rows.target_sample(data, "valid", _VALID_ROWS)
    # Collaborative filtering learns a low-rank product of users and items better than their embeddings do.
    has_tastes = bool(settings.network.factors or settings.network.neighbours)
    encoded = served
    if manifest.has_events:  # Affinities count all events of the ids. Encodings would count only a sample.
        encoded = [name for name in served if name not in target.id_names.values()]
        served = [name for name in served if name != target.id_names["user"]]
        has_tastes = False
    latent = not (has_tastes or manifest.has_events)
    shown = interactions.search(schema, logs, valid, served, settings.network.crosses, latent)
    architecture = dataclasses.replace(
        architecture,
        encodings=_encodings(manifest, schema, logs, encoded, shown.crosses),
        matches=_matches(manifest, settings, shown.explained),
        tastes=_tastes(manifest, settings, logs, valid) if has_tastes else [],
        pieces=_pieces(data, settings, valid),
        indicators=_indicators(manifest, logs[0]) if settings.network.indicators else {},
        recent=_recent(manifest, settings, logs),
        source_encodings=settings.source_statistics,
    )
    if not settings.transfer.adaptive:
        return architecture
    interacting = {name for pair, variance in shown.explained.items() if variance > _WORTH_EMBEDDING for name in pair}
    learns_ids = any(_has_many_values(manifest, schema, logs[0], target[name]) for name in interacting)
    return dataclasses.replace(_keep_what_pays(architecture, manifest, settings, interacting), learns_ids=learns_ids)


def screening_statistics(schema: Schema, architecture: Architecture, logs: Sequence[Rows]) -> list[Statistic]:
    """Small forms of the model's statistics of a user and an item together, which source rows can read too."""
    statistics: list[Statistic] = [
        ProfileMatch(schema, dataclasses.replace(match, size=min(match.size, _SCREENING_SIZE), described=0))
        for match in architecture.matches
        if match.follows_users and schema.target.fields[match.column].is_content
    ]
    tastes = [taste for taste in architecture.tastes if taste.label == 0 and (taste.rank or taste.neighbours)]
    if tastes and choosing.are_linked(schema, logs):
        rank = min(tastes[0].rank, _SCREENING_SIZE)
        statistics.append(Tastes(schema, Taste(rank, 0 if rank else tastes[0].neighbours, False, with_sources=True)))
    return statistics


def _count_values(rows: Rows, name: str) -> int:
    return len(distinct(rows.columns[name][evenly(len(rows), _SAMPLE_ROWS)]))


def _has_many_values(manifest: Manifest, schema: Schema, rows: Rows, feature: Feature) -> bool:
    vocabulary = manifest.vocabularies.get(feature.vocabulary)
    if vocabulary and vocabulary.hashed:  # Its buckets say nothing of its ids.
        return _count_values(rows, feature.name) > LOW_CARDINALITY
    return schema.target.fields[feature.name].categories > LOW_CARDINALITY


def _encodings(
    manifest: Manifest, schema: Schema, logs: Sequence[Rows], served: list[str], crosses: list[Cross]
) -> list[Encoding]:
    """One for each served column and each cross, and one with no features for each other column of any domain."""

    def is_shared(names: Collection[str]) -> bool:
        return len(logs) > 1 and all(schema.target.fields[name].shared for name in names)

    def features(values: int) -> list[str]:
        return ["lift", "count", "effect"] if values >= _MANY_VALUES else ["effect"]

    encodings = []
    for name in served:
        shared = is_shared([name])
        if len(schema.target.ids) == 2 and name in schema.target.ids.values():
            encodings.append(Encoding([name], list(FEATURES), shared))
        else:
            values = max(_count_values(rows, name) for rows in (logs if shared else logs[:1]))
            encodings.append(Encoding([name], features(values), shared))
    encodings += [Encoding(list(cross.columns), features(cross.pairs), is_shared(cross.columns)) for cross in crosses]
    unserved = dict.fromkeys(name for rows in logs for name in rows.columns if name not in served)
    if manifest.has_events:  # A non-event copies its event's other columns, so they explain nothing.
        return encodings
    return encodings + [Encoding([name], []) for name in unserved]


def _matches(manifest: Manifest, settings: Settings, interacting: Collection[tuple[str, ...]]) -> list[Match]:
    """One for each text, for each vector of the item, and for each of its categories and tags that users differ on."""
    if not settings.network.match_size:
        return []
    target = manifest.columns[TARGET]
    source = manifest.columns[SOURCE]
    fields = training_rows.schema(manifest, with_source_ids=settings.source_statistics).target.fields
    user = target.ids.get("user")
    users_are_shared = bool(user and user.shared and source.id_names.get("user") == user.name)
    affordable_size = _PROFILE_CELLS // (fields[user.name].size if user else 1)
    largest_size = min(settings.network.match_size, max(affordable_size, _LEAST_MATCH_SIZE))

    of_items = [feature.name for feature in target.inputs if feature.token == "item" and feature.vocabulary]

    def is_tasted(feature: Feature) -> bool:
        if manifest.has_events:  # A user has too few queries for a test of that.
            return feature.name in of_items[: 1 + _MOST_EVENT_MATCHES]
        return bool(user) and (target.id_names["user"], feature.name) in interacting

    matches = []
    for feature in target.inputs:
        field = fields[feature.name]
        shared = settings.source_statistics and field.shared and source[feature.name].width == feature.width
        size = min(field.size, largest_size)
        describes_item = feature.token == "item" and feature != target.ids.get("item")
        if feature.is_content and (feature.token == "item" or not feature.is_dense):
            described = 0 if feature.is_dense else min(size, _DESCRIBED)  # A vector is an input already.
            matches.append(Match(feature.name, size, shared, shared and users_are_shared, described))
        elif user and describes_item and feature.vocabulary and is_tasted(feature):
            matches.append(Match(feature.name, min(size, _CATEGORY_SIZE), shared, shared and users_are_shared))
    return matches


def _tastes(manifest: Manifest, settings: Settings, logs: Sequence[Rows], valid: Rows) -> list[Taste]:
    network = settings.network
    ids = manifest.columns[TARGET].ids.values()
    if not all(feature.served for feature in ids):
        return []
    schema = training_rows.schema(manifest, with_source_ids=settings.uses_source)
    rows = {domain: kept.seen_rows(manifest, domain) for domain in (TARGET, SOURCE)}
    if rows[TARGET] > _MOST_TASTE_ROWS:
        return []
    counted = logs if settings.source_statistics and sum(rows.values()) <= _MOST_TASTE_ROWS else logs[:1]
    return choosing.choose(schema, counted, valid, network.factors, network.neighbours)


def _recent(manifest: Manifest, settings: Settings, logs: Sequence[Rows]) -> list[recent.Recent]:
    if not manifest.update_seconds:
        return []
    schema = training_rows.schema(manifest, with_source_ids=settings.uses_source)
    chosen = recent.choose(schema, logs if settings.source_statistics else logs[:1], manifest.update_seconds)
    return [counts for counts in chosen if manifest.columns[TARGET][counts.column].served]


def _affinities(manifest: Manifest, settings: Settings, logs: Sequence[Rows]) -> list[Affinity]:
    """One of the target's events, and one of all domains' if they are linked. A large source would drown the first."""
    network = settings.network
    if not network.statistics:
        return [Affinity(0, 0, is_read=False)]
    schema = training_rows.schema(manifest, with_source_ids=settings.uses_source)
    alone = Affinity(network.factors, _SLOTS_PER_NEIGHBOUR * network.neighbours, bool(manifest.task.time))
    affinities = [alone]
    if settings.source_statistics and choosing.are_linked(schema, logs):
        affinities.append(dataclasses.replace(alone, with_sources=True))
    return [Affinities(schema, affinity).affordable() for affinity in affinities]


def _pieces(data: Prepared, settings: Settings, valid: Rows) -> dict[str, bool]:
    """Each text, each column with several tags in a row, and each number that fine bins say more about."""
    if not settings.network.pieces:
        return {}
    manifest = data.manifest
    schema = training_rows.schema(manifest)
    inputs = manifest.columns[TARGET].inputs
    lists = [feature for feature in inputs if isinstance(feature, Tags) and feature.slot is Slot.MEAN]
    chosen = {
        feature.name: settings.source_statistics and schema.target.fields[feature.name].shared
        for feature in lists
        if feature.width > 1
    }
    numbers = [feature.name for feature in inputs if isinstance(feature, Numeric)]
    if numbers:
        sample = training_rows.target_sample(data, TARGET, _SAMPLE_ROWS)
        for label in range(schema.labels):
            baseline = confirming.Baseline.fit(schema.target.categories, sample, valid, label)
            # Each side ranks a number among its own rows, so their bins differ.
            chosen |= {name: False for name in numbers if pieces.adds_to_categories(name, sample, valid, baseline)}
    return chosen


def _indicators(manifest: Manifest, rows: Rows) -> dict[str, int]:
    """The id columns with few values, and how many each has: those of the context first, and then the smallest."""
    features = [feature for feature in manifest.columns[TARGET].inputs if feature.is_id]
    sizes = {feature.name: _count_values(rows, feature.name) for feature in features}
    chosen: dict[str, int] = {}
    for feature in sorted(features, key=lambda feature: (feature.token != "context", sizes[feature.name])):
        size = sizes[feature.name]
        if 1 < size <= _MOST_INDICATED_VALUES and sum(chosen.values()) + size <= _MOST_INDICATORS:
            chosen[feature.name] = size
    return chosen


def _keep_what_pays(full: Architecture, manifest: Manifest, settings: Settings, interacting: set[str]) -> Architecture:
    """Target encodings carry each column's own effect, so embeddings are for columns that interact.

    Lists stay embedded, and so does the item that attends over them, but under a stronger prior unless they interact.
    """
    target = manifest.columns[TARGET]
    source = manifest.columns[SOURCE]
    embedded = set(interacting)
    if "item" in target.id_names and any(target[name].slot is Slot.ATTENTION for name in full.slots):
        embedded.add(target.id_names["item"])
    slots = [name for name in full.slots if name in embedded or not target[name].is_id]

    def has_few_values(feature: Feature) -> bool:
        return feature.categories(manifest.vocabularies[feature.vocabulary].size) <= LOW_CARDINALITY

    extra = [name for name in full.extra if not source[name].is_id or has_few_values(source[name])]
    stronger = settings.optimizer.redundant_prior
    priors = {}
    for feature in (*target, *source):
        if feature.vocabulary and feature.slot is not Slot.ATTENTION:
            on_vectors = 1.0 if feature.name in interacting else stronger
            on_biases = stronger if feature.is_id else 1.0
            priors[feature.vocabulary] = [on_vectors, on_biases]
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
