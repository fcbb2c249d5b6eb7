"""Checkpoints. Those of format 1 store no architecture, and number their weights rather than naming them."""

from collections.abc import Mapping, Sequence
from typing import Any

from cctl_tf.features.columns import Columns
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.encodings import FEATURES, Block, Encoding, Priors

FORMAT_1_MARK = "_CHECKPOINTABLE_OBJECT_GRAPH"  # A key that only tf.train.Checkpoint writes
_FORMAT_1_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_RENAMED_SINCE_1 = {"witness": "reference_logits", "best_passes": "best_epochs", "baseline": "memory"}
_NO_EFFECT = 1e-9  # A variance that keeps effects at 0


def upgrade_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """Returns today's fields, without "format"."""
    return {_RENAMED_SINCE_1.get(key, key): value for key, value in progress.items() if key != "format"}


def format_1_encodings(
    target: Columns, slots: Sequence[str], shared: Sequence[str]
) -> tuple[list[Encoding], dict[str, Priors]]:
    """Every id had every feature. Priors were fixed, and only the user and the item id had effects."""
    encodings = [Encoding([name], list(FEATURES), name in shared) for name in slots if target[name].is_id]
    priors = {}
    for number, encoding in enumerate(encodings):
        variance = 1.0 if encoding.columns[0] in target.id_names.values() else _NO_EFFECT
        for domain in (0, 1):
            priors[Block(0, domain, number).name] = Priors(variance, spread=1.0)
    return encodings, priors


def format_1_key(name: str, old_names: Mapping[str, str]) -> str:
    """The key of one of today's arrays in a checkpoint of format 1."""
    return old_names.get(name, name) + _FORMAT_1_SUFFIX


def format_1_weight_names(dense: Sequence[str]) -> dict[str, str]:
    """From today's name of each weight and optimiser slot to that of format 1. Takes the dense weights' names."""

    def under(*prefixes: str) -> list[str]:
        return [name for prefix in prefixes for name in dense if name.startswith(prefix)]

    tower = ["heads/0/offset", "heads/0/linear", *under("pooling/", "heads/0/backbone/")]
    source = ["heads/0/source/offsets", "heads/0/source/linear", *under("source_pooling/", "heads/0/source/san/")]
    selector = [f"selector/{name}" for name in ("table", "own", "row", "bias", "top", "offset")]
    old_names: dict[str, str] = {}
    for prefix, names in (("tower", tower), ("source", source), ("selector", selector)):
        old_names |= {name: f"{prefix}_{number}" for number, name in enumerate(names)}
    for adam, names in (("adam", tower + source), ("selector_adam", selector)):
        old_names[f"{adam}/steps"] = f"{adam}_0"
        for number, name in enumerate(names):
            old_names[f"{adam}/{name}/mean"] = f"{adam}_{2 * number + 1}"
            old_names[f"{adam}/{name}/square"] = f"{adam}_{2 * number + 2}"
    return old_names


def format_1_statistic_names(columns: Mapping[str, Columns], encodings: Sequence[Encoding]) -> dict[str, str]:
    """Likewise for target encodings, whose sums were named by their column's cell in a record."""
    old_names = {"encodings": "statistics"}
    for number, encoding in enumerate(encodings):
        for domain, side in enumerate((TARGET, SOURCE)):
            if columns[side].get(encoding.columns[0]):
                old_names[f"sums/0/{domain}/{number}"] = f"sums_{side}_{columns[side].cells(encoding.columns[0])[0]}"
    return old_names
