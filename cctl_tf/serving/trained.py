"""Trained models, rebuilt from a checkpoint with no optimiser and no second tower."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.models.ranker import Ranker
from cctl_tf.models.scoring import COLUMNS, in_chunks, in_chunks_by_user
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.transfer.weighing import Weigher

_MOST_UNTRACED_ROWS = 256  # As many as an export is checked on. Tracing would take longer than scoring them.


class Trained:
    """The best checkpoint, loaded as a function of one domain's records.

    For the target that is the ranker's logits, [rows, labels], and only the table rows that the target uses are
    loaded. For the source it is the selector's weight, [rows].

    Args:
        profiles: Whether to load what statistics store of single users: their profiles and their histories.
    """

    def __init__(
        self, data: Prepared, settings: Settings, checkpoints: Checkpoints, domain: str = TARGET, profiles: bool = True
    ) -> None:
        self.data = data
        self.checkpoints = checkpoints
        self.layout = checkpoints.layout(data.manifest, settings)
        is_source = domain == SOURCE
        statistics = self.layout.statistic_layers(served=not is_source, with_histories=profiles)
        ranker = Ranker(self.layout, statistics, settings, is_source, trains=False)
        self.ranker = ranker

        stored = checkpoints.best(ranker)
        dense = ranker.named_dense()
        forward: Callable[[Batch], tf.Tensor] = ranker
        if is_source:
            weigher = Weigher(ranker, checkpoints.distrusted())
            dense |= weigher.named_weights()
            forward = weigher
        stored.load(dense)
        stored.load_first_rows(ranker.named_tables())
        checkpoints.statistics(self.layout).load_first_rows(statistics.named_weights())
        self.variables = dense | ranker.named_tables() | statistics.named_weights()

        self._columns = data.manifest.columns[domain]
        widths = self._columns.widths
        signature = {
            "ids": tf.TensorSpec([None, widths["ids"]], tf.int32),
            "numbers": tf.TensorSpec([None, widths["numbers"]]),
            "source": tf.TensorSpec([None], tf.int32),
        }
        self.function = tf.function(lambda batch: forward(batch), input_signature=[signature], autograph=False)

    def __call__(self, batch: Batch, threaded: bool = True) -> np.ndarray:
        if "encodings" in batch:  # They are from a replay. What is left is too few ops to be worth tracing.
            return in_chunks(self.ranker, batch, (*COLUMNS, "encodings"))
        if len(batch["ids"]) <= _MOST_UNTRACED_ROWS:
            return in_chunks(self.function.python_function, batch)
        return in_chunks_by_user(self.function.get_concrete_function(), batch, self._columns, threaded)
