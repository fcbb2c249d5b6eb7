"""Each feature and each other command, on simulated logs of two sizes, through the command line and Python."""

import argparse
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from common import cctl, flags_of, header, latency, row

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import cctl_tf
from cctl_tf.dataset.simulator import Simulation

_PAIRS_PER_ROW = 5


def measure(folder: Path, rows: int, is_brief: bool) -> dict[str, list[str]]:
    """The time of each feature through the command line, and in a Python process that has done its imports."""
    world = Simulation(rows * 4 // 5, rows // 5, users=rows // 40, items=1000, titles=True)
    logs, found = world.write(folder, "parquet"), {}
    for path in (logs.source, logs.target):
        log = pd.read_parquet(path)
        log.assign(like=log.click * (log.age > 40)).to_parquet(path)
    users = log[["user_id", "segment", "age"]][: rows * _PAIRS_PER_ROW // world.items]
    items = log[["item_id", "category", "price", "title"]].drop_duplicates("item_id")
    users.to_parquet(folder / "users.parquet")
    items.to_parquet(folder / "items.parquet")

    variants = {
        "default settings": (logs, []),
        "no crosses or matches": (logs, ["Network.crosses=0", "Network.match_size=0"]),
        "titles": (dataclasses.replace(logs, item=f"{logs.item},title:text", shared=f"{logs.shared},title"), []),
        "five sources": (dataclasses.replace(logs, source_column="channel"), []),
        "two labels": (dataclasses.replace(logs, label="click,like"), []),
    }

    def both(name: str, arguments: list[str], call: Callable[[], object]) -> None:
        seconds, start = cctl(*arguments).seconds, time.perf_counter()
        call()
        found[name] = [f"{seconds:.1f}", f"{time.perf_counter() - start:.1f}"]

    for name, (own, bindings) in list(variants.items())[: 1 if is_brief else None]:
        flags = [*flags_of(own), *(f"--gin_param={binding}" for binding in bindings), f"--output_dir={folder / name}"]
        settings = cctl_tf.load_settings(gin_params=bindings)
        both(f"`train`, {name}", ["train", *flags], partial(cctl_tf.train, own, folder / f"{name}, again", settings))
    run, output = folder / "default settings", folder / "out.parquet"
    model = f"--model={run}", f"--output={output}"
    both(
        "`prepare`",
        ["prepare", *flags_of(logs), f"--output_dir={folder}/data"],
        partial(cctl_tf.prepare, logs, folder / "data, again"),
    )
    both("`predict`, the target", ["predict", *model, f"--input={logs.target}"], lambda: cctl_tf.load(run).predict(log))
    both(
        "`predict --explain`",
        ["predict", *model, f"--input={logs.target}", "--explain"],
        partial(cctl_tf.predict, run, log, explain=True),
    )
    both(
        "`weights`, the source",
        ["weights", *model, f"--input={logs.source}"],
        partial(cctl_tf.weights, run, logs.source),
    )
    both("`evaluate`", ["evaluate", model[0], f"--input={logs.target}"], partial(cctl_tf.evaluate, run, log))
    columns = {name: getattr(logs, name) for name in ("user", "item", "context", "shared", "time")}
    source = pd.read_parquet(logs.source)
    start = time.perf_counter()
    cctl_tf.Classifier(**columns).fit(log, log.click, source, source.click)
    found["`Classifier.fit`"] = ["", f"{time.perf_counter() - start:.1f}"]
    both(
        f"`recommend`, {_PAIRS_PER_ROW} pairs for each row",
        ["recommend", *model, *(f"--{name}={folder / name}.parquet" for name in ("users", "items"))],
        partial(cctl_tf.recommend, run, users, items, output),
    )
    if is_brief:
        return found
    both(
        "`tune`, two trials",
        ["tune", f"--prepared={folder}/data", "--trials=2", f"--output_dir={folder}/tuned"],
        partial(cctl_tf.tune, folder / "data", folder / "tuned, again", trials=2),
    )
    request = {name: log[name][: 100 if name in items else 1].to_numpy() for name in (*users, *items)}
    found["100 candidates with titles"] = ["", f"{latency(folder / 'titles' / 'export' / '1', request):.2f} ms"]
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--brief", action="store_true", help="Leave out the variants of train, and tune.")
    options = parser.parse_args()
    sizes = options.rows
    with tempfile.TemporaryDirectory() as scratch:
        columns = [measure(Path(scratch, str(rows)), rows, options.brief) for rows in sizes]
    header(["seconds", *(f"{rows:,} rows, {way}" for rows in sizes for way in ("command", "Python"))])
    for feature in columns[0]:
        row(feature, *(cell for column in columns for cell in column[feature]))
