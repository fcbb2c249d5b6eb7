"""The results that the export does not wait for: each column's importance, and the weights of source rows."""

import functools
from typing import Any

from cctl_tf.evaluation import importance
from cctl_tf.runs import trust
from cctl_tf.runs.folder import CONTROL, MODEL
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.serving.trained import Trained
from cctl_tf.spec import TARGET


def measure(held_out: HeldOut, model: Scored, loaded: dict[str, Trained], exported: str) -> dict[str, Any]:
    """Returns fields of `RunResults`.

    Args:
        loaded: The models by name, or none to leave importance out. It is emptied, which frees their memory.
    """
    fields = _importance(held_out, loaded, exported) if loaded else {}
    loaded.clear()
    source_trust = trust.measure(held_out.data, model)
    sources = trust.by_source(held_out.data.manifest, model.settings, source_trust)
    return fields | {"trust": source_trust, "sources": sources}


def _importance(held_out: HeldOut, loaded: dict[str, Trained], exported: str) -> dict[str, Any]:
    columns = held_out.data.manifest.columns[TARGET]
    sample = held_out.data.sample(held_out.verdict_split, importance.sample_size(columns))

    def of_model(name: str) -> dict[str, float]:
        model = functools.partial(
            loaded[name], threaded=False
        )  # The export, which runs beside this, has the other cores.
        return importance.permutation_importance(model, columns, sample)

    losses = of_model(exported)
    if exported != MODEL or CONTROL not in loaded:
        return {"importance": losses}
    without_source = of_model(CONTROL)
    return {
        "importance": losses,
        "importance_from_source": {name: losses[name] - without_source[name] for name in losses},
    }
