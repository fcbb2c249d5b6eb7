"""Cross-domain click prediction that learns which source rows help.

import cctl_tf

logs = cctl_tf.Logs(source="feed.csv", target="shop.csv", label="click", user="user_id", item="item_id")
cctl_tf.train(logs, "run")
cctl_tf.predict("run", "candidates.csv", "scored.csv")
"""

import importlib
from typing import TYPE_CHECKING, Any

from cctl_tf.errors import UserError
from cctl_tf.settings import Logs, Reading, Settings
from cctl_tf.version import __version__

if TYPE_CHECKING:
    from cctl_tf.cli.config import load_settings
    from cctl_tf.dataset.prepare import prepare
    from cctl_tf.estimator import Classifier
    from cctl_tf.runs.annotate import predict, weights
    from cctl_tf.runs.compare import compare
    from cctl_tf.runs.evaluate import evaluate
    from cctl_tf.runs.history import history
    from cctl_tf.runs.loading import load
    from cctl_tf.runs.publish import export
    from cctl_tf.runs.recommend import recommend
    from cctl_tf.runs.train import train
    from cctl_tf.runs.tune import tune
    from cctl_tf.runs.update import update

# Imported on first use, so that `cctl-tf --help` does not wait for TensorFlow.
_HOMES = {
    "Classifier": "estimator",
    "load_settings": "cli.config",
    "prepare": "dataset.prepare",
    "evaluate": "runs.evaluate",
    "load": "runs.loading",
    "predict": "runs.annotate",
    "weights": "runs.annotate",
    "compare": "runs.compare",
    "export": "runs.publish",
    "recommend": "runs.recommend",
    "train": "runs.train",
    "tune": "runs.tune",
    "update": "runs.update",
    "history": "runs.history",
}
__all__ = [
    "Classifier",
    "Logs",
    "Reading",
    "Settings",
    "UserError",
    "__version__",
    "compare",
    "evaluate",
    "export",
    "history",
    "load",
    "load_settings",
    "predict",
    "prepare",
    "recommend",
    "train",
    "tune",
    "update",
    "weights",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cctl_tf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cctl_tf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__  # So that a notebook completes the names that are not imported yet
