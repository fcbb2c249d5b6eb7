"""What collaborative filtering costs, on simulated logs whose users have tastes: as they grow, and at its limits."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import cctl, header, latency, metrics, row

_GENRES = 16
_HEAVY_USERS = 100  # The first so many
_CASES = {  # Rows, users, items, and the further rows of each heavy user
    "small": (1_000_000, 50_000, 10_000, 0),
    "large": (4_000_000, 200_000, 40_000, 0),
    "huge": (50_000_000, 10_000_000, 40_000, 0),
    "catalogue": (8_000_000, 200_000, 1_200_000, 0),
    "heavy": (1_000_000, 50_000, 50_000, 10_000),
}


def write_logs(folder: Path, rows: int, users: int, items: int, heavy_rows: int) -> list[str]:
    """Each user likes one genre of items, and half of what they are shown is of it. A fifth is the target's."""
    random = np.random.default_rng(0)
    user = np.concatenate([random.integers(users, size=rows), np.repeat(np.arange(_HEAVY_USERS), heavy_rows)])
    skew = 4 if items > users else 2  # A large catalogue has a long tail.
    item = (items * random.random(len(user)) ** skew).astype(int)
    is_liked = random.random(len(user)) < 0.5
    item = np.where(is_liked, item - item % _GENRES + user % _GENRES, item)
    click = random.logistic(np.where(item % _GENRES == user % _GENRES, 0.5, -1.5)) > 0
    log = pd.DataFrame({"user_id": user, "item_id": item, "click": click.astype(int)})
    is_target = random.random(len(log)) < 0.2
    log[is_target].to_parquet(folder / "target.parquet")
    log[~is_target].to_parquet(folder / "source.parquet")
    files = [f"--{name}={folder / name}.parquet" for name in ("source", "target")]
    return [*files, "--label=click", "--user=user_id", "--item=item_id", "--shared=user_id,item_id"]


def measure(folder: Path, rows: int, users: int, items: int, heavy_rows: int) -> None:
    run = folder / "run"
    timed = cctl("train", *write_logs(folder, rows, users, items, heavy_rows), f"--output_dir={run}")
    if not json.loads((run / "checkpoints/model/architecture.json").read_text())["tastes"]:
        raise SystemExit("The run chose no tastes, so its time says nothing of them.")
    request = {"user_id": np.array(["1"]), "item_id": np.arange(100).astype(str)}
    milliseconds = latency(run / "export" / "1", request)
    seen = pd.concat(pd.read_parquet(path).item_id for path in folder.glob("*.parquet")).nunique()
    name = f"{rows:,} rows of {users:,} users and {seen:,} items"
    if heavy_rows:
        name += f", and {_HEAVY_USERS} users with {heavy_rows:,} more each"
    row(
        name, f"{timed.seconds:.0f}", f"{timed.gigabytes:.1f}", f"{milliseconds:.1f}", f"{metrics(run)['test_auc']:.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(_CASES), choices=list(_CASES))
    cases = parser.parse_args().cases
    header(["logs", "seconds", "peak memory, GB", "100 candidates, ms", "test AUC"])
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), *_CASES[case])
