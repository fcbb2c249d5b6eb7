"""Each feature and each other command, on simulated logs of two sizes."""

import argparse
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from common import cctl, flags_of, header, latency, row

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import cctl_tf
from cctl_tf.dataset.simulator import Simulation

_PAIRS_PER_ROW = 5


def measure(folder: Path, rows: int) -> dict[str, str]:
    world = Simulation(rows * 4 // 5, rows // 5, users=rows // 40, items=1000, titles=True)
    logs, found = world.write(folder, "parquet"), {}
    for path in (logs.source, logs.target):
        log = pd.read_parquet(path)
        log.assign(like=log.click * (log.age > 40)).to_parquet(path)
    users = log[["user_id", "segment", "age"]][: rows * _PAIRS_PER_ROW // world.items]
    items = log[["item_id", "category", "price", "title"]].drop_duplicates("item_id")
    users.to_parquet(folder / "users.parquet")
    items.to_parquet(folder / "items.parquet")

    titled = dataclasses.replace(logs, item=f"{logs.item},title:text", shared=f"{logs.shared},title")
    variants = {
        "default settings": flags_of(logs),
        "titles": flags_of(titled),
        "five sources": [*flags_of(logs), "--source_column=channel"],
        "two labels": flags_of(dataclasses.replace(logs, label="click,like")),
    }
    commands = {f"`train`, {name}": ["train", *own, f"--output_dir={folder / name}"] for name, own in variants.items()}
    run = folder / "default settings"
    model, output = f"--model={run}", f"--output={folder}/out.parquet"
    catalogue = [f"--{name}={folder / name}.parquet" for name in ("users", "items")]
    commands |= {
        "`predict`, the target": ["predict", model, f"--input={logs.target}", output],
        f"`recommend`, {_PAIRS_PER_ROW} pairs for each row": ["recommend", model, *catalogue, output],
        "`tune`, two trials": ["tune", f"--prepared={run}/data", "--trials=2", f"--output_dir={folder}/tuned"],
    }
    for name, arguments in commands.items():
        found[name] = f"{cctl(*arguments).seconds:.1f} s"
    request = {name: log[name][: 100 if name in items else 1].to_numpy() for name in (*users, *items)}
    found["100 candidates with titles"] = f"{latency(folder / 'titles' / 'export' / '1', request):.2f} ms"
    calls: dict[str, Callable[[], object]] = {
        "`cctl_tf.prepare`": lambda: cctl_tf.prepare(logs, folder / "data"),
        "`cctl_tf.load(...).predict`, the target": lambda: cctl_tf.load(run).predict(log),
        "`cctl_tf.recommend`": lambda: cctl_tf.recommend(run, users, items, folder / "top.parquet"),
    }
    for name, call in calls.items():
        start = time.perf_counter()
        call()
        found[name] = f"{time.perf_counter() - start:.2f} s"
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        columns = [measure(Path(scratch, str(rows)), rows) for rows in sizes]
    header(["", *(f"{rows:,} rows" for rows in sizes)])
    for feature in columns[0]:
        row(feature, *(column[feature] for column in columns))
