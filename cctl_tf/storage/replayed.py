"""Reading what `training.replay` has stored."""

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.spec import TARGET
from cctl_tf.storage.checkpoints import Checkpoints


class Replayed:
    """Gives held-out records what they read in a replay. Without --update_every it leaves them as they are."""

    def __init__(self, data: Prepared, checkpoints: Checkpoints) -> None:
        self._manifest = data.manifest
        self._stored = checkpoints.replayed() if data.manifest.update_seconds else None

    def __bool__(self) -> bool:
        return self._stored is not None

    def __call__(self, batch: records.Batch, split: str) -> records.Batch:
        """Returns the records with "encodings", and with their histories as of their periods."""
        if not self._stored:
            return batch
        encodings, histories = self._stored
        rows = batch["row"] + (self._manifest.splits["valid"].rows if split == "test" else 0)
        columns = self._manifest.columns[TARGET]
        cells = [cell for feature in columns if feature.derived for cell in columns.cells(feature.name)]
        ids = batch["ids"].copy()
        ids[:, cells] = histories[rows]
        return batch | {"ids": ids, "encodings": encodings[rows].astype(np.float32)}
