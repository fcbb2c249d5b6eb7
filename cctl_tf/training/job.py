"""One model to train."""

import dataclasses
import math

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.layout import Layout
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training.plan import Plan, make_plan

_WINDOW_ROWS = 2**21  # A stream's default window: about two million rows, which are in memory while they are counted.


@dataclasses.dataclass(frozen=True)
class Earlier:
    """A finished model to go on from, with its layout."""

    checkpoints: Checkpoints
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Job:
    """The data, the settings, and where the results go.

    Attributes:
        tensorboard: The folder for its scalars.
        refit_share: For a refit, the share that each sync takes. Validation rows then steer nothing.
    """

    data: Prepared
    settings: Settings
    checkpoints: Checkpoints
    tensorboard: str
    earlier: Earlier | None = None
    refit_share: float | None = None

    def plan(self, architecture: Architecture, replicas: int = 1) -> Plan:
        """Sizes the batches and the rounds from the number of training rows, and divides a stream into windows."""
        target_rows = self.data.training_rows(TARGET)
        source_rows = self.data.training_rows(SOURCE)
        # A stream's estimate includes rows that are left out. If none of its sample is left, it is only counted.
        trained_source_rows = source_rows if self.data.manifest.splits[SOURCE].rows else 0
        plan = make_plan(self.settings, target_rows, trained_source_rows, replicas, architecture.learns_ids)
        if not self.data.manifest.streams:
            return plan
        # Each window goes over whole tables, which only pays if it has as many rows.
        window_rows = self.settings.schedule.window_rows or max(_WINDOW_ROWS, self.settings.preparation.hash_buckets)
        counted_rows = target_rows + source_rows if self.settings.uses_source else target_rows
        return dataclasses.replace(plan, windows=math.ceil(counted_rows / window_rows))
