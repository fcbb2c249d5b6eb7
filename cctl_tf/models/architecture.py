"""What a model is made of. It is settled before training, and stored with the checkpoints."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import Feature
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics import Statistic
from cctl_tf.statistics.affinities import Affinities, Affinity
from cctl_tf.statistics.encodings import Encoding, Priors, TargetEncodings
from cctl_tf.statistics.matches import Match
from cctl_tf.statistics.recent import Recent
from cctl_tf.statistics.tastes import Taste, Tastes


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The features that a model reads, by name.

    Rows of all domains take one shape, so that a mixed batch goes through a tower once. The target's features set the
    slots, and a source feature of the same name and width fills the same slot.

    Attributes:
        slots: The target's features, in the order of the backbone's input.
        per_domain: The id slots whose embedding is a common part plus a part for the row's domain.
        extra: The features that only sources have. They reach the backbone through SAN, the semantic
            align network, which maps a source row into the shape of a target row.
        unserved: Training-only columns, which have a bias and no slot.
        empty_tokens: The tokens (groups of columns, such as the user's) that only sources have. Each gets one empty
            field in the backbone's input, for SAN to fill.
        encodings: The columns, and crosses of columns, that have target encodings.
        source_ids: Whether the tables have rows for ids that only sources have.
        source_rows: Whether it trains on source rows.
        source_encodings: Whether the sources' target encodings are filled.
        estimates: The priors of each block of target encodings, by `Block.name`. The first run fills them in.
        priors: For each vocabulary, two multipliers of the settings' L2 penalty, for its vectors and for its biases.
            Both are 1 by default.
        aligns: Whether source rows go through SAN.
        distinct_ids: Whether REN, the representation enhancement loss, pushes an id's per-domain parts apart.
        learns_ids: Whether a column of many ids has embeddings that are worth a long training.
        extra_statistics: The names of the layers of further statistics.
        affinities: What takes the place of `tastes` in logs of events alone.
        recent: The decayed counts, under --update_every.
        pieces: The columns with `PieceEncodings`, and whether the sources' rows count in each.
        indicators: The columns with one-hot codes, and the values of each that have one.
        positions: Whether attention knows how recent each item of a history is.
        scaling: For the target and the source, the `Scaling` of the statistics' columns. The first run
            fills them in. A side without any is read as it is.
    """

    slots: list[str]
    per_domain: list[str]
    extra: list[str]
    unserved: list[str]
    empty_tokens: list[str]
    encodings: list[Encoding]
    source_ids: bool
    source_rows: bool
    source_encodings: bool = False
    estimates: dict[str, Priors] = dataclasses.field(default_factory=dict)
    priors: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    matches: list[Match] = dataclasses.field(default_factory=list)
    aligns: bool = True
    distinct_ids: bool = True
    learns_ids: bool = True
    extra_statistics: list[str] = dataclasses.field(default_factory=list)
    tastes: list[Taste] = dataclasses.field(default_factory=list)
    pieces: dict[str, bool] = dataclasses.field(default_factory=dict)
    indicators: dict[str, int] = dataclasses.field(default_factory=dict)
    positions: bool = False
    scaling: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    affinities: list[Affinity] = dataclasses.field(default_factory=list)
    recent: list[Recent] = dataclasses.field(default_factory=list)

    @property
    def reads_source_clicks(self) -> bool:
        """Whether a user's clicks in the sources move their scores."""
        by_tastes = any(taste.with_sources and taste.label == 0 for taste in self.tastes)
        return by_tastes or any(affinity.with_sources for affinity in self.affinities)

    def with_fitted(self, statistics: Mapping[str, Statistic]) -> "Architecture":
        """Returns a copy with what fitting settles: the priors, and the sizes of crosses and of histories."""
        encodings = next(fitted for fitted in statistics.values() if isinstance(fitted, TargetEncodings))
        tastes = [fitted.taste for fitted in statistics.values() if isinstance(fitted, Tastes)]
        affinities = [fitted.affinity for fitted in statistics.values() if isinstance(fitted, Affinities)]
        return dataclasses.replace(
            self,
            encodings=list(encodings.encodings),
            estimates=dict(encodings.priors),
            tastes=tastes,
            affinities=affinities,
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Architecture":
        nested: dict[str, Any] = {
            "encodings": [Encoding(**encoding) for encoding in values["encodings"]],
            "estimates": {name: Priors(**priors) for name, priors in values["estimates"].items()},
            "matches": [Match(**match) for match in values["matches"]],
            "tastes": [Taste(**taste) for taste in values.get("tastes", [])],
            "affinities": [Affinity(**affinity) for affinity in values.get("affinities", [])],
            "recent": [Recent(**recent) for recent in values.get("recent", [])],
        }
        return cls(**values | nested)

    @classmethod
    def full(cls, manifest: Manifest, settings: Settings, room_for_source: bool | None = None) -> "Architecture":
        """Returns the architecture that embeds every column and has no target encodings.

        Args:
            room_for_source: Whether to add per-domain embeddings and empty tokens. By default only a model that uses
                the source has them, so that a target-only model is the same whichever source was prepared with it.
        """
        if room_for_source is None:
            room_for_source = settings.uses_source
        source_rows = settings.transfer.rows != "none"

        def is_per_domain(feature: Feature) -> bool:
            return room_for_source and feature.is_id and feature.shared

        target = manifest.columns[TARGET].features
        source = manifest.columns[SOURCE].features if source_rows else []
        served = [feature for feature in target if feature.served]
        served.sort(key=lambda feature: not is_per_domain(feature))  # The layout expects the per-domain ids first.
        slot_shapes = {(feature.name, feature.width) for feature in served}
        extra = [feature for feature in source if feature.served and (feature.name, feature.width) not in slot_shapes]
        unserved = [feature for feature in target + source if not feature.served and not feature.derived]

        empty_tokens: set[str] = set()
        if room_for_source:
            source_tokens = {feature.token for feature in manifest.columns[SOURCE] if feature.served}
            empty_tokens = source_tokens - {feature.token for feature in served}

        return cls(
            slots=[feature.name for feature in served],
            per_domain=[feature.name for feature in served if is_per_domain(feature)],
            extra=[feature.name for feature in extra],
            unserved=list(dict.fromkeys(feature.name for feature in unserved)),
            empty_tokens=sorted(empty_tokens),
            encodings=[],
            source_ids=settings.uses_source,
            source_rows=source_rows,
        )
