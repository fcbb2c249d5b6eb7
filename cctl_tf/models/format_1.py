"""A model of format 1, as one configuration of today's."""

import dataclasses

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features.target_encoding import FEATURES, Estimates, TargetEncoding
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.encodings import Block, EncodingLayout
from cctl_tf.models.ranker import Ranker
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET


def architecture(manifest: Manifest, settings: Settings) -> Architecture:
    """Its priors were fixed, and only the user and the item id had effects."""
    full = Architecture.full(manifest, settings, room_for_source=True)
    if settings.network.statistics and not manifest.streamed:
        ids = [name for name in full.slots if manifest.columns[TARGET][name].is_id]
        full.encodings.extend(TargetEncoding([name], list(FEATURES), name in full.per_domain) for name in ids)
    for number, encoding in enumerate(full.encodings):
        has_effect = encoding.columns[0] in manifest.columns[TARGET].id_names.values()
        for domain in (0, 1):
            full.estimates[Block(0, domain, number).name] = Estimates(variance=1.0 if has_effect else 1e-9, spread=1.0)
    return dataclasses.replace(full, source_encodings=bool(full.encodings) and settings.source_statistics)


def weight_names(ranker: Ranker) -> dict[str, str]:
    """From today's name of each array to its name in format 1, which numbered the dense weights."""
    dense, found = ranker.named_dense(), {"adam/steps": "adam_0"}

    def under(*prefixes: str) -> list[str]:
        return [name for prefix in prefixes for name in dense if name.startswith(prefix)]

    tower = ["heads/0/offset", "heads/0/linear", *under("pooling/", "heads/0/backbone/")]
    source = ["heads/0/source/offsets", "heads/0/source/linear", *under("source_pooling/", "heads/0/source/san/")]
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
    return found


def statistic_names(layout: EncodingLayout) -> dict[str, str]:
    found = {"encodings": "statistics"}
    for number, encoding in enumerate(layout.encodings):
        for domain, side in enumerate((TARGET, SOURCE)):
            if encoding.is_in(columns := layout.layout.manifest.columns[side]):
                found[f"sums/0/{domain}/{number}"] = f"sums_{side}_{columns.cells(encoding.columns[0])[0]}"
    return found
