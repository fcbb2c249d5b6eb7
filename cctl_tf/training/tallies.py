"""Filling a model's table of id statistics."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from cctl_tf.data import graph, statistics
from cctl_tf.data.prepared import Prepared
from cctl_tf.data.records import Batch
from cctl_tf.layers.layout import Layout
from cctl_tf.schema import SOURCE, TARGET

_CACHED_SHARDS = 16


def sums_name(layout: Layout, domain: str, field: str) -> str:
    return f"sums_{domain}_{layout.manifest.cells(domain, field)[0]}"


def tallied(layout: Layout) -> dict[str, dict[str, str]]:
    """For each domain, source first, the fields to tally and their vocabularies."""
    manifest, found = layout.manifest, {}
    for domain in (SOURCE, TARGET):
        names = {name for side, name in layout.statistic_blocks if side == domain}
        if names:
            names |= set(manifest.ids[domain].values())
            found[domain] = {field.name: field.vocabulary for field in manifest.fields[domain] if field.name in names}
    return found


def compute(
    data: Prepared, layout: Layout, weigh: Callable[[Batch], np.ndarray] | None, carried: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns the "statistics" table, and the sums that a warm start goes on from.

    Args:
        weigh: The selector's weights of source rows. Statistics count each row by its weight over that of the
            best rows, so that a harmful part of the source does not spoil them.
        carried: The sums of the run before.
    """
    trust = [weigh(batch) for batch in data.shards(SOURCE)] if weigh and layout.source_statistics else []
    best = max(float(np.quantile(trust[0], 0.9)), 1e-6) if trust and len(trust[0]) else 1.0

    def read(domain: str) -> Iterator[Batch]:
        for place, batch in enumerate(data.shards(domain)):
            weight = batch["weight"] / np.float32(data.manifest.splits[domain].mean_weight)
            yield batch | {
                "weight": weight * np.minimum(trust[place] / best, 1) if trust and domain == SOURCE else weight
            }

    table = np.zeros((layout.folds + 1, layout.statistic_rows, len(statistics.FEATURES)), np.float32)
    found: dict[str, np.ndarray] = {}
    lent: dict[str, statistics.Tally] = {}
    for domain, fields in tallied(layout).items():
        shards: Callable[[], Iterator[Batch]] = functools.partial(read, domain)
        if len(data.manifest.splits[domain].shards) <= _CACHED_SHARDS:
            shards = list(shards()).__iter__
        sizes = {name: layout.indexes(vocabulary) for name, vocabulary in fields.items()}
        before = {name: carried[key] for name in fields if (key := sums_name(layout, domain, name)) in carried}
        places = graph.locate(data, [TARGET] + [SOURCE] * layout.source_statistics) if domain == TARGET else {}
        tallies = statistics.tally(data.manifest, domain, sizes, shards, layout.folds, before, lent, places)
        for name, tally in tallies.items():
            found[sums_name(layout, domain, name)] = tally.sums()
            if block := layout.statistic_blocks.get((domain, name)):
                table[:, block.start : block.stop] = tally.features()
        lent = {field.name: tallies[field.name] for field in layout.shared if field.name in tallies}
    return found | {"statistics": table.reshape(-1, len(statistics.FEATURES))}
