"""Logs of events alone: a default run beside implicit's ALS with a LightGBM ranker, and top lists of a large catalogue.

The logs are simulated unless --source and --target name Parquet files with the columns user_id and item_id.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from common import cctl, header, latency, row

_GROUPS = 500  # Of items. Each user likes two.
_CANDIDATES = 100  # That the peer's ranker sees for each user
_RANKED_USERS = 20_000  # As many as our queries
_CHECKED_USERS = 19  # Their pairs with 100,000 items are few enough for `recommend` to score them all.
_CHECKS = 3


def write_logs(folder: Path, events: int, users: int, items: int) -> list[Path]:
    random = np.random.default_rng(0)
    user = random.integers(users, size=events)
    group = random.integers(_GROUPS, size=(users, 2))[user, random.integers(2, size=events)]
    group = np.where(random.random(events) < 0.2, random.integers(_GROUPS, size=events), group)
    item = (items // _GROUPS * random.random(events) ** 2).astype(int) * _GROUPS + group
    log = pd.DataFrame({"user_id": user, "item_id": item}).drop_duplicates()
    is_target = random.random(len(log)) < 0.5
    log[~is_target].to_parquet(folder / "source.parquet")
    log[is_target].to_parquet(folder / "target.parquet")
    return [folder / "source.parquet", folder / "target.parquet"]


def train(source: Path, target: Path, run: Path, flags: list[str]) -> float:
    files = (f"--source={source}", f"--target={target}", f"--output_dir={run}")
    return cctl("train", "--events", "--user=user_id", "--item=item_id", *files, *flags).seconds


def peer_seconds(source: pd.DataFrame, target: pd.DataFrame) -> float:
    """From rows in memory: ALS without one event of each user, a ranker of its candidates, and ALS on all events."""
    import implicit
    import lightgbm
    import threadpoolctl

    start = time.perf_counter()
    rows = pd.concat([target, source], ignore_index=True)
    user, item = pd.factorize(rows.user_id)[0], pd.factorize(rows.item_id)[0]
    held = target.reset_index(drop=True).sample(frac=1, random_state=0).drop_duplicates("user_id").index[:_RANKED_USERS]

    def fit(kept: np.ndarray) -> tuple:
        shape = user.max() + 1, item.max() + 1
        matrix = scipy.sparse.csr_matrix((np.ones(len(kept), np.float32), (user[kept], item[kept])), shape).sign()
        with threadpoolctl.threadpool_limits(1, "blas"):  # As implicit asks
            model = implicit.als.AlternatingLeastSquares(128, 40, alpha=10, random_state=0)
            model.fit(matrix, show_progress=False)
        return model, matrix

    model, matrix = fit(np.setdiff1d(np.arange(len(rows)), held))
    users = user[held]
    candidates, scores = model.recommend(users, matrix[users], _CANDIDATES, items=np.unique(item[: len(target)]))
    label = candidates == item[held, None]
    degrees = matrix.getnnz(axis=0)[candidates], np.broadcast_to(matrix.getnnz(axis=1)[users, None], scores.shape)
    features = np.stack([scores, *degrees], axis=2)[label.any(axis=1)]
    ranker = lightgbm.LGBMRanker(verbose=-1)
    ranker.fit(features.reshape(-1, 3), label[label.any(axis=1)].ravel(), group=[_CANDIDATES] * len(features))
    fit(np.arange(len(rows)))
    return time.perf_counter() - start


def race(folder: Path, source: Path, target: Path, flags: list[str]) -> None:
    ours = train(source, target, folder / "run", flags)
    theirs = peer_seconds(pd.read_parquet(source), pd.read_parquet(target))
    header(["cctl-tf, seconds", "ALS and a ranker", "ours ÷ theirs"])
    row(f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}")


def catalogue(folder: Path, size: int = 100_000) -> None:
    run = folder / "run"
    seconds = train(*write_logs(folder, 20 * size, size, size), run, ["--shared=user_id,item_id"])

    def recommend(users: np.ndarray) -> tuple[float, pd.DataFrame]:
        pd.DataFrame({"user_id": users}).to_parquet(folder / "users.parquet")
        files = (f"--users={folder / 'users.parquet'}", f"--output={folder / 'top.parquet'}")
        return cctl("recommend", f"--model={run}", *files).seconds, pd.read_parquet(folder / "top.parquet")

    recommending, retrieved = recommend(np.arange(size))
    exact = pd.concat(recommend(np.arange(check, size, size // _CHECKED_USERS + 1))[1] for check in range(_CHECKS))
    found = len(exact.merge(retrieved, on=["user_id", "item_id"])) / len(exact)
    request = {"user_id": np.array(["1"]), "history": np.array(["7|507"]), "k": np.array([10], np.int32)}
    milliseconds = latency(run / "export" / "1", request, "top_k_with_history")
    header(["train, seconds", "recommend, seconds", "of the exact top 10", "top_k, ms"])
    row(f"{seconds:.0f}", f"{recommending:.0f}", f"{found:.1%}", f"{milliseconds:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["race", "catalogue"])
    parser.add_argument("--source", type=Path)
    parser.add_argument("--target", type=Path)
    options, further = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if options.part == "catalogue":
            catalogue(scratch)
        elif options.source:
            race(scratch, options.source, options.target, further)
        else:
            race(scratch, *write_logs(scratch, 1_000_000, 50_000, 20_000), ["--shared=user_id,item_id"])
