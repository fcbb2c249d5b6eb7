"""One model to train."""

import dataclasses

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.layout import Layout
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training.handover import Handover
from cctl_tf.training.plan import Plan, make_plan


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
        gives_to, takes_from: For a transfer model and its control, when they are counted side by side.
    """

    data: Prepared
    settings: Settings
    checkpoints: Checkpoints
    tensorboard: str
    earlier: Earlier | None = None
    refit_share: float | None = None
    gives_to: Handover | None = None
    takes_from: Handover | None = None

    def plan(self, architecture: Architecture, replicas: int = 1) -> Plan:
        """Sizes the batches and the rounds from the number of training rows."""
        splits = self.data.manifest.splits
        return make_plan(self.settings, splits[TARGET].rows, splits[SOURCE].rows, replicas, architecture.learns_ids)
