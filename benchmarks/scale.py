"""`prepare` and `predict` on the reference workload at several sizes, and the export's latency."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SMALL, cctl, header, row, write_reference


def latency(export: Path) -> float:
    """The median milliseconds for one user and 100 candidates, in a graph-mode session."""
    import tensorflow.compat.v1 as tf

    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], str(export)).signature_def["candidates"]
        names = list(signature.inputs)
        score = session.make_callable(signature.outputs["score"].name, [signature.inputs[name].name for name in names])
        random, times = np.random.default_rng(0), []
        for _ in range(2000):
            rows = [100 if name in ("item_id", *SMALL[3:6]) else 1 for name in names]
            request = [random.integers(0, 1000, count).astype(bytes).astype(object) for count in rows]
            start = time.perf_counter()
            score(*request)
            times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def main(folder: Path, sizes: list[int]) -> None:
    flags = [*write_reference(folder / "logs", 2_000_000, 1_000_000), "--gin_file=reference"]
    for method in ("cctl", "target_only"):
        cctl("train", *flags, f"--method={method}", f"--output_dir={folder / method}")
    header(["command", "rows", "seconds", "rows/s", "peak memory, GB"])
    for rows in sizes:
        flags = write_reference(logs := folder / "logs", rows, 1_000_000)
        both = f"--input={logs}/source.parquet,{logs}/target.parquet"
        for name, arguments in {
            "prepare": ["prepare", *flags, f"--output_dir={logs}/data"],
            "predict, to Parquet": ["predict", f"--model={folder}/cctl", both, f"--output={logs}/scores.parquet"],
            "predict, to CSV": ["predict", f"--model={folder}/cctl", both, f"--output={logs}/scores.csv"],
        }.items():
            timed = cctl(*arguments)
            row(name, f"{rows:,}", f"{timed.seconds:.1f}", f"{rows / timed.seconds:,.0f}", f"{timed.gigabytes:.2f}")
        shutil.rmtree(logs)
    header(["export", "median ms for 100 candidates"])
    for method in ("cctl", "target_only"):
        row(method, f"{latency(folder / method / 'export' / '1'):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().rows)
