"""Test AUC of the methods, or of `cctl` with one part left out, on simulated logs or on pairs of real ones.

A pair is a folder of source.csv.gz, the target's train.csv.gz, valid.csv.gz and test.csv.gz, and flags.json, which
holds the column flags: {"label": "label", "user": "user_id", "item": "item_id", "shared": "user_id"}.
"""

import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
from common import header, row

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import cctl_tf
from cctl_tf.dataset.simulator import Simulation
from cctl_tf.settings import METHODS

ABLATIONS = {
    "all of cctl": [],
    "no credit": ["Transfer.credit=False"],
    "no tower reward": ["Transfer.alpha=0.0"],
    "no REN": ["Transfer.beta=0.0"],
    "no SAN": ["Transfer.san_units=0"],
    "no guard": ["Transfer.guard=False"],
    "no source statistics": ["Transfer.statistics=False"],
    "no statistics at all": ["Network.statistics=False"],
    "no crosses": ["Network.crosses=0"],
    "no matches": ["Network.match_size=0"],
    "no tastes": ["Network.factors=0", "Network.neighbours=0"],
    "no factors": ["Network.factors=0"],
    "no neighbours": ["Network.neighbours=0"],
    "no pieces": ["Network.pieces=False"],
    "no indicators": ["Network.indicators=False"],
    "not adaptive": ["Transfer.adaptive=False"],
    "no source rows": ["Transfer.rows='none'"],
}


def simulated(seed: int, scratch: Path) -> cctl_tf.Logs:
    """A 2% click rate, with harm in half of the (channel, device) pairs."""
    world = Simulation(400_000, 150_000, 1000, 300, source_rate=0.02, target_rate=0.02, harm="pair", seed=seed)
    logs = world.write(scratch, "parquet")
    rows = pq.read_table(logs.target)
    parts = {"target": rows[:30_000], "valid": rows[30_000:45_000], "test": rows[45_000:]}
    for name, part in parts.items():
        pq.write_table(part, scratch / f"{name}.parquet")
    return dataclasses.replace(logs, time="", **{name: scratch / f"{name}.parquet" for name in parts})


def real(folder: Path, flip: bool, scratch: Path) -> cctl_tf.Logs:
    files = {"source": "source", "target": "train", "valid": "valid", "test": "test"}
    flags = {role: folder / f"{name}.csv.gz" for role, name in files.items()}
    logs = cctl_tf.Logs(**flags, **json.loads((folder / "flags.json").read_text()))
    if not flip:
        return logs
    rows = duckdb.read_csv(logs.source, all_varchar=True).to_arrow_table()
    channel = np.random.default_rng(0).integers(0, 8, len(rows))
    label = (rows[logs.label].to_numpy() == "1") ^ (channel < 4)
    rows = rows.drop_columns(logs.label).append_column(logs.label, [label]).append_column("channel", [channel])
    pq.write_table(rows, scratch / "source.parquet")
    return dataclasses.replace(logs, source=scratch / "source.parquet", context="channel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", help="Folders, or whole numbers as the seeds of simulated worlds.")
    parser.add_argument("--ablation", action="store_true", help="With no control to fall back on.")
    parser.add_argument("--flip", action="store_true", help="Invert the labels of four of eight source channels.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--gin_param", action="append", default=[])
    options = parser.parse_args()
    bindings = {name: (name, []) for name in METHODS}
    if options.ablation:
        bindings = {name: ("cctl", ["Transfer.control=False", *own]) for name, own in ABLATIONS.items()}
    methods = {
        name: cctl_tf.load_settings(method, gin_params=own + options.gin_param)
        for name, (method, own) in bindings.items()
    }
    found: dict[str, list[float]] = {}
    for pair in options.pairs:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            logs = simulated(int(pair), scratch) if pair.isdecimal() else real(Path(pair), options.flip, scratch)
            for result in cctl_tf.compare(logs, scratch / "out", methods, options.seeds):
                found.setdefault(result["method"], []).append(result["auc"])
    header(["", *(Path(pair).name for pair in options.pairs), "mean"])
    for method, aucs in found.items():
        row(method, *(f"{auc:.4f}" for auc in (*aucs, np.mean(aucs))))


if __name__ == "__main__":
    main()
