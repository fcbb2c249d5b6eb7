"""Clusters of local processes: the bytes that a worker reads, and parameter servers with a table past 2 GB.

Each runs in a network namespace with loopback alone, which needs Linux, `unshare` and `ip`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import cctl, header, metrics, row, write_reference

_LAUNCHER = Path(__file__).parents[1] / "tests" / "cluster.py"
_BUCKETS, _SIZE = 4_500_000, 128


def cluster(counts: dict[str, int], *arguments: str) -> dict[str, list]:
    """Each task's exit status, output and bytes read."""
    isolated = ["unshare", "--net", *(["--user", "--map-root-user"] if os.geteuid() else [])]
    command = [*isolated, sys.executable, _LAUNCHER, json.dumps(counts), "", sys.executable, "-m", "cctl_tf", "train"]
    environment = os.environ | {"CLUSTER_SECONDS": "1800"}
    tasks = json.loads(subprocess.check_output([*command, *arguments], env=environment))
    status, output, _ = next(iter(tasks.values()))
    if status:
        sys.exit(f"{output}\nthe chief exited with {status}")
    return tasks


def reading(folder: Path, rows: int) -> None:
    cctl("prepare", *write_reference(folder, rows, 10_000), "--gin_file=reference", f"--output_dir={folder}/data")
    stored = sum(path.stat().st_size for name in ("source", "target") for path in folder.glob(f"data/{name}-*"))
    flags = [f"--prepared={folder}/data", "--gin_file=reference", "--method=pooled", "--gin_param=Network.units=[16]"]
    flags += ["--gin_param=Schedule.target_batch=4096", "--gin_param=Schedule.source_batch=16384"]
    header(["workers", "MB that the last reads in an epoch", "share of the records"])
    for workers in (2, 3, 4):
        once, thrice = (  # The difference leaves out what it takes to start.
            cluster(
                {"worker": workers},
                *flags,
                f"--gin_param=Schedule.passes={epochs}",
                f"--output_dir={folder}/{workers}-{epochs}",
            )[f"worker{workers - 1}"][2]
            for epochs in (1, 3)
        )
        row(workers, f"{(thrice - once) / 2e6:.0f}", f"{(thrice - once) / 2 / stored:.2f}")


def large_table(folder: Path) -> None:
    """On one server, so that no sharding brings it under the limit."""
    header([f"a table of {_BUCKETS * _SIZE * 4 / 1e9:.1f} GB", "seconds", "validation AUC"])
    bindings = [f"Preparation.hash_buckets={_BUCKETS}", f"Network.embedding_size={_SIZE}"]
    flags = ["--gin_file=reference", "--method=target_only", "--item=item_id", "--shared="]
    flags += [f"--gin_param={binding}" for binding in bindings]
    for night, (name, more) in enumerate(
        {"start and refit": "--refit", "warm start": f"--warm_start={folder}/0/run"}.items()
    ):
        own, start = folder / str(night), time.perf_counter()
        logs = write_reference(own, 200_000, 1000, "hashed", seed=10 * night)
        cluster({"chief": 1, "worker": 1, "ps": 1}, *logs, *flags, more, f"--output_dir={own}/run")
        row(name, f"{time.perf_counter() - start:.0f}", f"{metrics(own / 'run')['valid_auc']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--only", choices=["reading", "table"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "table":
            reading(Path(scratch, "reading"), options.rows)
        if options.only != "reading":
            large_table(Path(scratch, "table"))
