"""A model's checkpoints, and the progress that goes with them.

`progress.json` names the latest and the best checkpoint. It is replaced only once they are whole, and older ones
are deleted only after that, so a kill or a full disk at any moment leaves a good state.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.errors import UserError
from cctl_tf.migrations import checkpoints as migrations
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.layout import Layout
from cctl_tf.models.ranker import Ranker
from cctl_tf.models.statistics import Statistics
from cctl_tf.settings import Settings
from cctl_tf.spec import TARGET
from cctl_tf.statistics.screening import Segment, TargetModel
from cctl_tf.storage import bundles
from cctl_tf.storage.bundles import Stored

FORMAT: Final = 3
_ARCHITECTURE = "architecture.json"
_STATISTICS = "statistics"
_SCREENING = "screening.json"
_PROGRESS = "progress.json"
_STREAM = "stream.json"  # Of format 2, which counted a stream window by window. It names the latest.
_REPLAYED = "replayed"
_SERVED_WEIGHTS = ("vectors", "biases", "pooling/", "heads/")  # How their names start
_ENCODED = "encoded"


@dataclasses.dataclass
class Progress:
    """How far training has come. Input positions and random state follow from `round`.

    Attributes:
        round: The rounds done.
        stale: The number of evaluations since the best one, for early stopping.
        reference_logits: The best model's logits of the first label on the first validation rows. Its export must
            reproduce them.
        levels: The best model's `Level` of each label on training rows, where validation rows are not enough.
        memory: What the transfer method keeps from round to round.
        history: Figures of each round.
        rows: The training rows that were consumed.
        timed_rows, timed_seconds: The rows and seconds that throughput is computed from. They leave out each process's
            first round, which is spent tracing.
    """

    round: int = 0
    step: int = 0
    finished: bool = False
    best_round: int = 0
    best_epochs: int = 1
    best_auc: float = -1.0
    best_loss: float | None = None
    stale: int = 0
    reference_logits: list[float] = dataclasses.field(default_factory=list)
    levels: list[dict[str, float]] = dataclasses.field(default_factory=list)
    memory: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    rows: int = 0
    timed_rows: int = 0
    timed_seconds: float = 0.0

    def mean_sync_share(self) -> float:
        """The mean share of the mixed tower in the syncs up to the best checkpoint."""
        shares = [figures.get("sync", 1.0) for figures in self.history[: self.best_round]]
        return float(np.mean(shares)) if shares else 0.0


def _named_arrays(statistics: Statistics) -> dict[str, np.ndarray]:
    return {
        prefix + name: array
        for prefix, statistic in statistics.items()
        for name, array in statistic.to_arrays().items()
    }


def _format_1_architecture(manifest: Manifest, settings: Settings) -> Architecture:
    """Format 1 stored no architecture, so it is worked out again from the data and the settings."""
    full = Architecture.full(manifest, settings, room_for_source=True)
    if not settings.network.statistics or manifest.origin.logs["stream"]:
        return full
    encodings, priors = migrations.format_1_encodings(manifest.columns[TARGET], full.slots, full.per_domain)
    source_encodings = bool(encodings) and settings.source_statistics
    return dataclasses.replace(full, encodings=encodings, estimates=priors, source_encodings=source_encodings)


class Checkpoints:
    """The checkpoints of one model, in one folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        # The files of the training rows' out-of-fold encodings start with this. They are deleted when training ends.
        self.encoded_prefix = self._path(_ENCODED)

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def progress(self) -> Progress | None:
        """Returns the stored progress, or None before the first checkpoint."""
        if not files.gfile.exists(self._path(_PROGRESS)):
            return None
        values = files.read_json(self._path(_PROGRESS), FORMAT)
        return Progress(**migrations.upgrade_progress(values))

    def finished(self) -> Progress:
        """Returns the stored progress, which must exist."""
        progress = self.progress()
        if not progress:
            raise UserError(f"{self.folder} has no progress.json, so its checkpoints cannot be read")
        return progress

    @property
    def has_architecture(self) -> bool:
        """Format 1 has none."""
        return bool(files.gfile.exists(self._path(_ARCHITECTURE)))

    @property
    def has_counts(self) -> bool:
        """Whether `save_start` has been done."""
        return self.has_architecture and bool(files.gfile.exists(self._path(_SCREENING)))

    def layout(self, manifest: Manifest, settings: Settings) -> Layout:
        if self.has_architecture:
            architecture = Architecture.from_dict(files.read_json(self._path(_ARCHITECTURE)))
        else:
            architecture = _format_1_architecture(manifest, settings)
        return Layout(manifest, architecture)

    def round(self, number: int, ranker: Ranker) -> Stored:
        """Opens the checkpoint of a round. The ranker gives the names of the weights, for reading format 1."""
        return Stored(self._path(f"round-{number}"), migrations.format_1_weight_names(list(ranker.named_dense())))

    def best(self, ranker: Ranker) -> Stored:
        return self.round(self.finished().best_round, ranker)

    def best_arrays(self, layout: Layout, settings: Settings, served: bool) -> dict[str, np.ndarray]:
        """The best checkpoint. With `served`, and of format 1, it has only the weights that score the target."""
        stored = Stored(self._path(f"round-{self.finished().best_round}"), {})
        if not stored.is_format_1:
            return stored.arrays(lambda name: not served or name.startswith(_SERVED_WEIGHTS))
        ranker = Ranker(layout, layout.statistic_layers(served=True), settings, trains=False)
        stored = self.best(ranker)
        return {name: stored.array(name) for name in ranker.named_tables() | ranker.named_dense()}

    def statistics(self, layout: Layout) -> Stored:
        """The arrays of all statistics: the tables that their layers read, and what they need to go on counting."""
        name = _STATISTICS
        if files.gfile.exists(self._path(_STREAM)):
            name = f"window-{files.read_json(self._path(_STREAM), FORMAT)['window']}"
        old_names = migrations.format_1_statistic_names(layout.manifest.columns, layout.architecture.encodings)
        return Stored(self._path(name), old_names)

    def load_statistics(self, layout: Layout) -> Statistics:
        """The statistics as they were stored, ready to count further rows."""
        stored = self.statistics(layout)
        loaded = {}
        for prefix, statistic in layout.statistics.items():
            types = {name: tf.as_dtype(dtype) for name, dtype in statistic.state_types().items()}
            arrays = {name: stored.array(prefix + name, types[name]) for name in types if prefix + name in stored}
            loaded[prefix] = statistic.with_arrays(arrays)
        return loaded

    def forget_counts(self) -> None:
        """Makes an unfinished model count its rows anew when it is resumed. It keeps its architecture and weights."""
        progress = self.progress()
        if progress and progress.finished:
            return
        if progress:
            self._write_progress(dataclasses.replace(progress, best_loss=None))
        for name in files.entries(self.folder):
            if name.startswith((_SCREENING, _STREAM, _ENCODED, "window-")):
                files.remove(self._path(name))

    def distrusted(self) -> list[Segment]:
        """Returns the segments of source rows that screening gave a lower weight. Format 1 has none."""
        if not self.has_architecture:
            return []
        return [Segment(**segment) for segment in files.read_json(self._path(_SCREENING))["segments"]]

    def target_model(self) -> TargetModel:
        """Returns the model of the target that screening compared the source with."""
        names = files.read_json(self._path(_SCREENING))["reference"]
        stored = Stored(self._path(_STATISTICS), {})
        return TargetModel({name: stored.array(f"reference/{index}") for index, name in enumerate(names)})

    def save_replayed(self, encodings: np.ndarray, histories: np.ndarray) -> None:
        """What the validation rows and then the test rows read in a replay. See `training.replay`."""
        bundles.write(self._path(_REPLAYED), {"encodings": encodings, "histories": histories})

    def replayed(self) -> tuple[np.ndarray, np.ndarray] | None:
        """None for a model that was not trained on the data that was replayed, such as a refit."""
        if not files.gfile.exists(self._path(f"{_REPLAYED}.index")):
            return None
        stored = Stored(self._path(_REPLAYED), {})
        return stored.array("encodings", tf.float16), stored.array("histories", tf.int32)

    def save_start(
        self,
        architecture: Architecture,
        statistics: Statistics,
        distrusted: list[Segment],
        target_model: TargetModel,
    ) -> None:
        """Stores what training does not change. It is called once, before the first checkpoint.

        The architecture is written last, so that its file shows that the rest is whole.
        """
        files.gfile.makedirs(self.folder)
        effects = {f"reference/{index}": effect for index, effect in enumerate(target_model.effects.values())}
        bundles.write(self._path(_STATISTICS), _named_arrays(statistics) | effects)
        files.write_json(self._path(_SCREENING), {"segments": distrusted, "reference": list(target_model.effects)})
        files.write_json(self._path(_ARCHITECTURE), architecture)

    def _write_progress(self, progress: Progress) -> None:
        files.write_json(self._path(_PROGRESS), dataclasses.asdict(progress) | {"format": FORMAT})

    def save(self, variables: Mapping[str, Any], progress: Progress) -> None:
        """Stores a checkpoint and the progress. It keeps the best checkpoint, and the latest until training ends."""
        kept = {progress.best_round} if progress.finished else {progress.best_round, progress.round}
        if progress.round in kept:
            bundles.write(self._path(f"round-{progress.round}"), variables)
        self._write_progress(progress)
        kept_prefixes = {f"round-{number}" for number in kept}
        for name in files.entries(self.folder):
            is_stale = name.startswith("round-") and name.split(".")[0] not in kept_prefixes
            if is_stale or (progress.finished and name.startswith(_ENCODED)):
                files.remove(self._path(name))
