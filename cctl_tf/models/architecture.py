"""What a model is made of. It is settled before training, stored with the checkpoints, and kept by warm starts."""

import dataclasses
from typing import Any

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import Feature
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.encodings import Encoding, Priors, TargetEncodings
from cctl_tf.statistics.matches import Match


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The features that a model reads, by name.

    Rows of all domains take one shape, so that a mixed batch goes through a tower once. The target's features set the
    slots, and a source feature of the same name and width fills the same slot.

    Attributes:
        slots: The target's features, in the order of the backbone's input.
        per_domain: The ids among them whose embedding is a common part plus a part for the row's domain.
        extra: The features that only sources have. They reach the backbone through SAN.
        unserved: Training-only columns, which have a bias and no slot.
        empty_tokens: Tokens that the target has no column for, which need room for what SAN makes of the source's.
        source_ids: Whether the tables have rows for ids that only sources have.
        source_rows: Whether it trains on source rows.
        source_encodings: Whether the sources' target encodings are filled.
        estimates: The priors of each block of target encodings, by `Block.name`. The first run fills them in.
        priors: For a vocabulary, how many times the settings' L2 its vectors and its biases get. 1 by default.
        aligns: Whether source rows go through SAN.
        distinct_ids: Whether REN pushes an id's per-domain parts apart.
        learns_ids: Whether a column of many ids has embeddings that are worth a long training.
        extra_statistics: The names of the layers of further statistics.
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

    def with_encodings(self, fitted: TargetEncodings) -> "Architecture":
        """With the sizes of the crosses, and the priors, that fitting has found."""
        return dataclasses.replace(self, encodings=list(fitted.encodings), estimates=dict(fitted.priors))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Architecture":
        nested: dict[str, Any] = {"encodings": [Encoding(**one) for one in values["encodings"]]}
        nested["estimates"] = {name: Priors(**one) for name, one in values["estimates"].items()}
        nested["matches"] = [Match(**one) for one in values["matches"]]
        return cls(**values | nested)

    @classmethod
    def full(cls, manifest: Manifest, settings: Settings, room_for_source: bool | None = None) -> "Architecture":
        """Every column embedded, with no target encodings.

        By default a model of the target alone keeps no room for a source, or it would depend on which there is.
        """
        room = settings.uses_source if room_for_source is None else room_for_source

        def is_shared(feature: Feature) -> bool:
            return room and feature.is_id and feature.shared

        target = manifest.columns[TARGET].features
        served = sorted((feature for feature in target if feature.served), key=lambda feature: not is_shared(feature))
        source = manifest.columns[SOURCE].features if settings.transfer.rows != "none" else []
        slotted = {(feature.name, feature.width) for feature in served}
        tokens = {f.token for f in manifest.columns[SOURCE] if f.served and room} - {f.token for f in served}
        return cls(
            slots=[feature.name for feature in served],
            per_domain=[feature.name for feature in served if is_shared(feature)],
            extra=[f.name for f in source if f.served and (f.name, f.width) not in slotted],
            unserved=list(dict.fromkeys(f.name for f in target + source if not f.served and not f.derived)),
            empty_tokens=sorted(tokens),
            encodings=[],
            source_ids=settings.uses_source,
            source_rows=settings.transfer.rows != "none",
        )
