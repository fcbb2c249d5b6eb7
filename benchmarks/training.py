"""`cctl-tf train` beside its peers on the reference workload, and against the size of its tables."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import cctl, header, metrics, row, write_reference
from peers import PEERS


def peer(name: str, ids: int) -> float:
    command = [sys.executable, str(Path(__file__).with_name("peers.py")), name, str(ids)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-500:]}\n{name} did not run. The peers come with: pip install '.[benchmarks]'")
    return float(done.stdout.split()[-1])


def ours(folder: Path, method: str, *flags: str) -> tuple[float, float]:
    """Rows a second, and peak gigabytes."""
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    flags = ("--gin_file=reference", f"--method={method}", f"--prepared={folder / 'data'}", *flags)
    timed = cctl("train", *flags, f"--output_dir={run}")
    return metrics(run)["train_rows_per_second"], timed.gigabytes


def against_peers(folder: Path, rows: int, repeats: int) -> None:
    header(["ids", "trainer", "rows/s", "pooled ÷ this"])
    for ids in (1_000_000, 10_000):
        cctl(
            "prepare",
            *write_reference(own := folder / str(ids), rows, ids),
            "--gin_file=reference",
            f"--output_dir={own}/data",
        )
        # Trainers take turns, so that a change in the machine's pace falls on all alike.
        turns = [
            {f"cctl-tf {method}": ours(own, method)[0] for method in ("pooled", "cctl")}
            | {"cctl-tf pooled, bfloat16": ours(own, "pooled", "--gin_param=Network.precision='mixed_bfloat16'")[0]}
            | {name: peer(name, ids) for name in PEERS}
            for _ in range(repeats)
        ]
        rates = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
        for name, rate in rates.items():
            row(f"{ids:,}", name, f"{rate:,.0f}", f"{rates['cctl-tf pooled'] / rate:.2f}")


def whole_command(folder: Path, rows: int) -> None:
    """From Parquet files to an export and a report."""
    header(["rows", "seconds", "the command's rows/s", "the step's rows/s", "the command ÷ the step"])
    for count in (rows, 5 * rows):
        flags = [*write_reference(folder, count, 1_000_000), "--gin_file=reference", "--method=pooled"]
        seconds = cctl("train", *flags, f"--output_dir={folder}/{count}").seconds
        whole, step = count / seconds, metrics(folder / str(count))["train_rows_per_second"]
        row(f"{count:,}", f"{seconds:.1f}", f"{whole:,.0f}", f"{step:,.0f}", f"{whole / step:.2f}")


def against_table_size(folder: Path, rows: int) -> None:
    """The same ten thousand ids, hashed into tables of two sizes, so that as many rows are touched."""
    header(["ids a column", "method", "ms a step", "tables and slots, GB", "peak memory, GB"])
    flags = write_reference(folder, rows, 10_000, "hashed")
    for buckets in (10_000, 10_000_000):
        size = f"--gin_param=Preparation.hash_buckets={buckets}"
        shutil.rmtree(folder / "data", ignore_errors=True)
        cctl("prepare", *flags, "--gin_file=reference", size, f"--output_dir={folder}/data")
        for towers, method in enumerate(("pooled", "cctl"), 1):
            rate, peak = ours(folder, method, size)
            # The user's three parts and each domain's items; in a pure tower, all but the source's two.
            tables = (5 + 3 * (towers - 1)) * buckets * (16 + 4) * 4 / 1e9
            row(f"{buckets:,}", method, f"{2048e3 / rate:.2f}", f"{tables:.2f}", f"{peak:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["peers", "whole", "tables"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.only in (None, "peers"):
            against_peers(Path(scratch), options.rows, options.repeats)
        if options.only in (None, "whole"):
            whole_command(Path(scratch, "whole"), options.rows)
        if options.only in (None, "tables"):
            against_table_size(Path(scratch, "hashed"), options.rows // 2)
