"""A model's checkpoints, and the progress that goes with them.

`progress.json` names the latest and the best checkpoint. It is replaced only once they are whole, and older ones
are deleted only after that, so a kill or a full disk at any moment leaves a good state.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Final

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.errors import UserError
from cctl_tf.training.reward import Baseline

FORMAT: Final = 1
_STATISTICS = "statistics"


@dataclasses.dataclass
class Progress:
    """How far training has come. Input positions and random state follow from `round`.

    Attributes:
        round: The rounds done.
        stale: Evaluations since the best.
        witness: The best model's logits for the first validation rows. Its export must reproduce them.
        history: Figures of each round.
        timed_rows, timed_seconds: Of the rounds after each process's first, which is spent tracing.
    """

    round: int = 0
    step: int = 0
    finished: bool = False
    best_round: int = 0
    best_passes: int = 1
    best_auc: float = -1.0
    stale: int = 0
    witness: list[float] = dataclasses.field(default_factory=list)
    baseline: Baseline = dataclasses.field(default_factory=Baseline)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    rows: int = 0
    timed_rows: int = 0
    timed_seconds: float = 0.0
    format: int = FORMAT

    def share_taken(self) -> float:
        """The mean share of the mixed tower in the syncs up to the best checkpoint."""
        shares = [figures.get("sync", 1.0) for figures in self.history[: self.best_round]]
        return float(np.mean(shares)) if shares else 0.0


@contextlib.contextmanager
def _blaming(prefix: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise UserError(f"{prefix}: the checkpoint is damaged or incomplete; train again in another folder") from error


class Stored:
    """The arrays of a checkpoint, by name."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def _read(self, name: str) -> tf.Tensor:
        """A checkpoint reader would hold a large table in memory twice."""
        with tf.device("CPU"), _blaming(self._prefix):
            names = [f"{name}/.ATTRIBUTES/VARIABLE_VALUE"]
            return tf.raw_ops.RestoreV2(
                prefix=self._prefix, tensor_names=names, shape_and_slices=[""], dtypes=[tf.float32]
            )[0]

    def __contains__(self, name: str) -> bool:
        return any(key.startswith(f"{name}/") for key, _ in tf.train.list_variables(self._prefix))

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._read(name).numpy())

    def load(self, variables: Mapping[str, Any]) -> None:
        """A table with fewer rows than the stored one takes its first rows."""
        for name, variable in variables.items():
            variable.assign(self._read(name)[: variable.shape[0]] if len(variable.shape) else self._read(name))


class Checkpoints:
    """The checkpoints of one model, in one folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def progress(self) -> Progress | None:
        if not files.gfile.exists(self._path("progress.json")):
            return None
        values = files.read_json(self._path("progress.json"), FORMAT)
        return Progress(**values | {"baseline": Baseline(**values["baseline"])})

    def best(self) -> Stored:
        progress = self.progress()
        assert progress
        return Stored(self._path(f"round-{progress.best_round}"))

    def statistics(self) -> Stored:
        return Stored(self._path(_STATISTICS))

    def restore(self, variables: Mapping[str, Any], progress: Progress) -> None:
        with _blaming(prefix := self._path(f"round-{progress.round}")):
            tf.train.Checkpoint(**variables).read(prefix).assert_existing_objects_matched().expect_partial()

    def save_statistics(self, arrays: Mapping[str, np.ndarray]) -> None:
        """They do not change in training, so they are written once, before the first checkpoint."""
        with tf.device("CPU"):
            self._write({name: tf.Variable(array) for name, array in arrays.items()}, _STATISTICS)

    def save(self, variables: Mapping[str, Any], progress: Progress) -> None:
        """Once training has finished, only the best checkpoint is kept."""
        kept = {progress.best_round} if progress.finished else {progress.best_round, progress.round}
        if progress.round in kept:
            self._write(variables, f"round-{progress.round}")
        files.write_json(self._path("progress.json"), dataclasses.asdict(progress))
        for name in files.entries(self.folder):
            if name.startswith("round-") and name.split(".")[0] not in {f"round-{number}" for number in kept}:
                files.remove(self._path(name))

    def _write(self, variables: Mapping[str, Any], name: str) -> None:
        files.gfile.makedirs(self.folder)
        tf.train.Checkpoint(**variables).write(self._path(name))
