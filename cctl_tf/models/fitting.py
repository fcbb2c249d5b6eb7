"""Filling a model's target encodings from the training rows."""

from collections.abc import Callable, Mapping

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import graph_prior, statistics
from cctl_tf.models.encodings import Encodings, side
from cctl_tf.spec import DOMAINS, SOURCE, TARGET


def fit(
    data: Prepared, encodings: Encodings, folds: int, weigh: Callable | None, carried: Mapping, prefix: str
) -> dict:
    layout, manifest = encodings.layout, data.manifest
    shards = {domain: list(data.records(domain)) for domain in DOMAINS}
    if manifest.timed:
        knots = np.quantile(np.concatenate([b["time"] for b in shards[TARGET]]), np.linspace(0, 1, 101))
        for batch in shards[TARGET] + shards[SOURCE]:
            batch["position"] = np.minimum(np.interp(batch["time"], knots, np.linspace(0, 1, 101)), 1 - 1e-6).astype(
                "f"
            )
    trust = [weigh(batch) if weigh else np.ones_like(batch["weight"]) for batch in shards[SOURCE]]
    best = max(float(np.quantile(trust[0], 0.9)), 1e-6) if len(trust[0]) else 1.0
    views, found, lent = np.zeros((folds + 1, layout.rows, 6), np.float32), {}, {}
    for domain in (1, 0):
        blocks = {layout.encodings[b.encoding].columns[0]: b for b in layout.blocks if b.domain == domain}
        if not blocks:
            continue
        columns = manifest.columns[side(domain)]
        sizes = {
            name: layout.layout.indexes(columns[name].vocabulary) for name in (*blocks, *columns.id_names.values())
        }
        rows = [
            b | {"label": b["label"][:, 0], "weight": b["weight"] * (np.minimum(trust[n] / best, 1) if domain else 1)}
            for n, b in enumerate(shards[side(domain)])
        ]
        places = (
            {}
            if domain
            else graph_prior.locate(data, DOMAINS if layout.layout.architecture.source_encodings else [TARGET])
        )
        before = {name: carried[key] for name, b in blocks.items() if (key := "sums/{}/{}/{}".format(*b)) in carried}
        tallies = statistics.tally(manifest, side(domain), sizes, rows.__iter__, folds, before, lent, places)
        for name, block in blocks.items():
            found["sums/{}/{}/{}".format(*block)] = tallies[name].sums()
            views[:, layout.blocks[block].start : layout.blocks[block].stop] = tallies[name].features()
        lent = {name: tallies[name] for name, block in blocks.items() if layout.encodings[block.encoding].shared}
    for domain in DOMAINS if layout.layout.architecture.source_rows else [TARGET]:
        for shard, batch in enumerate(shards[domain]):
            cells, fold = (
                np.zeros((len(batch["ids"]), len(layout.inputs)), "f"),
                statistics.fold_of(batch["position"], folds),
            )
            for view in range(folds):
                encodings.table.assign(views[1 + view])
                cells[fold == view] = encodings(records.take(batch, fold == view), domain)
            records.write_added(
                f"{prefix}-{domain}", shard, {"encodings": cells, "offset": np.zeros(batch["label"].shape)}
            )
    return found | {"encodings": views[0]}
