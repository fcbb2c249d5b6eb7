"""A warm start on the newest simulated logs against training on all of them, scored on the days after."""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from common import cctl, flags_of, header, row

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import cctl_tf
from cctl_tf.dataset.simulator import Simulation

SPANS = {"before": (0, 0.85), "today": (0.85, 0.9), "all": (0, 0.9), "after": (0.9, 1)}


def main(folder: Path, rows: int) -> None:
    logs = Simulation(rows * 4 // 5, rows // 5, users=rows // 40, items=rows // 100).write(folder, "parquet")
    spans = {}
    for span, (start, end) in SPANS.items():
        paths = {domain: str(folder / f"{domain}-{span}.parquet") for domain in ("source", "target")}
        for domain, path in paths.items():
            log = pq.read_table(getattr(logs, domain))
            pq.write_table(log[int(start * len(log)) : int(end * len(log))], path)
        spans[span] = dataclasses.replace(logs, **paths)
    header(["run, with `--refit`", "seconds", "AUC on the days after"])
    for name, span, more in (
        ("days 1 to 51", "before", []),
        ("days 52 to 54, warm-started from that", "today", [f"--warm_start={folder}/before"]),
        ("days 1 to 54", "all", []),
    ):
        timed = cctl("train", *flags_of(spans[span]), "--refit", f"--output_dir={folder / span}", *more)
        row(name, f"{timed.seconds:.0f}", f"{cctl_tf.evaluate(folder / span, spans['after'].target)['auc']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().rows)
