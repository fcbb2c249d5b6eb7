"""A model of format 1, as one configuration of today's."""

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.ranker import Ranker
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET


def architecture(manifest: Manifest, settings: Settings) -> Architecture:
    return Architecture.full(manifest, settings, room_for_source=True)


def weight_names(ranker: Ranker) -> dict[str, str]:
    """From today's name of each array to its name in format 1, which numbered the dense weights."""
    dense, found = ranker.named_dense(), {"encodings": "statistics", "adam/steps": "adam_0"}

    def under(*prefixes: str) -> list[str]:
        return [name for prefix in prefixes for name in dense if name.startswith(prefix)]

    tower = under("heads/0/offset", "heads/0/linear", "pooling/", "heads/0/backbone/")
    source = under("heads/0/source/offsets", "heads/0/source/linear", "source_pooling/", "heads/0/source/san/")
    selector = [f"selector/{name}" for name in ("table", "own", "row", "bias", "top", "offset")]
    for prefix, names in (("tower", tower), ("source", source), ("selector", selector)):
        found |= {name: f"{prefix}_{place}" for place, name in enumerate(names)}
    found["selector_adam/steps"] = "selector_adam_0"
    for adam, names in (("adam", tower + source), ("selector_adam", selector)):
        for place, name in enumerate(names):
            found |= {
                f"{adam}/{name}/mean": f"{adam}_{2 * place + 1}",
                f"{adam}/{name}/square": f"{adam}_{2 * place + 2}",
            }
    for number, encoding in enumerate(ranker.layout.architecture.encodings):
        for domain, side in enumerate((TARGET, SOURCE)):
            if encoding.is_in(columns := ranker.layout.manifest.columns[side]):
                found[f"sums/0/{domain}/{number}"] = f"sums_{side}_{columns.cells(encoding.columns[0])[0]}"
    return found
