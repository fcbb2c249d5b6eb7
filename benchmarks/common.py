"""The reference workload, and running `cctl-tf` under a clock."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SMALL = [f"field{n}" for n in range(8)]
_CHUNK = 1_000_000


def reference_rows(rows: int, ids: int, seed: int) -> dict[str, np.ndarray]:
    """Simulated rows with two columns of `ids` ids and eight of a thousand, all skewed."""
    random = np.random.default_rng(seed)
    sizes = {"user_id": ids, "item_id": ids} | dict.fromkeys(SMALL, 1000)
    columns = {name: (size * random.random(rows) ** 3).astype(np.int32) for name, size in sizes.items()}
    logit = sum(np.sin(values * (1.0 + place)) for place, values in enumerate(columns.values())) / 2 - 2
    return columns | {"click": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8)}


def write_reference(folder: Path, rows: int, ids: int, kind: str = "id", seed: int = 0) -> list[str]:
    """Writes `rows` training rows, four of the source to one of the target, and returns the flags for them."""
    folder.mkdir(parents=True, exist_ok=True)
    for place, (name, count) in enumerate({"source": rows * 4 // 5, "target": rows // 5, "valid": 20_000}.items()):
        schema = pa.table(reference_rows(1, ids, 0)).schema
        with pq.ParquetWriter(folder / f"{name}.parquet", schema) as writer:
            for start in range(0, count, _CHUNK):
                writer.write_table(pa.table(reference_rows(min(_CHUNK, count - start), ids, seed + start + place)))
    return [
        *(f"--{name}={folder / name}.parquet" for name in ("source", "target", "valid")),
        f"--user=user_id:{kind},{','.join(SMALL[:3])}",
        f"--item=item_id:{kind},{','.join(SMALL[3:6])}",
        f"--context={','.join(SMALL[6:])}",
        "--shared=user_id",
        "--label=click",
    ]


def write_timed(folder: Path, rows: int, per_user: int = 5, per_item: int = 50) -> list[str]:
    """Simulated logs with times, and so many rows for each user and item. A tenth of them are the target's."""
    folder.mkdir(parents=True, exist_ok=True)
    random, small = np.random.default_rng(0), {f"field{n}": 4 * 2**n for n in range(8)}
    sizes = {"user_id": rows // per_user, "item_id": rows // per_item} | small
    effects = {name: random.normal(0, 0.2 if name in small else 0.6, size) for name, size in sizes.items()}
    schema = pa.schema(dict.fromkeys([*sizes, "time", "click"], pa.int64()))
    with (
        pq.ParquetWriter(folder / "source.parquet", schema) as source,
        pq.ParquetWriter(folder / "target.parquet", schema) as target,
    ):
        for start in range(0, rows, _CHUNK):
            count = min(_CHUNK, rows - start)
            columns = {name: (size * random.random(count) ** 2).astype(int) for name, size in sizes.items()}
            logit = sum(effects[name][values] for name, values in columns.items()) - 2.5
            click = (random.random(count) < 1 / (1 + np.exp(-logit))).astype(int)
            table = pa.table(columns | {"time": 1_700_000_000 + (start + np.arange(count)) // 4, "click": click})
            is_target = random.random(count) < 0.1
            source.write_table(table.filter(~is_target))
            target.write_table(table.filter(is_target))
    return [
        *(f"--{name}={folder / name}.parquet" for name in ("source", "target")),
        *("--label=click", "--time=time", "--user=user_id", "--item=item_id"),
        f"--context={','.join(small)}",
        f"--shared={','.join(sizes)}",
    ]


def flags_of(logs: object) -> list[str]:
    return [f"--{name}={value}" for name, value in vars(logs).items() if value and isinstance(value, str)]


@dataclasses.dataclass(frozen=True)
class Timed:
    seconds: float
    gigabytes: float
    log: str


def cctl(*arguments: object) -> Timed:
    """From the start of the process to its end, with its peak resident memory."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "cctl_tf", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    log = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{log}cctl-tf {arguments[0]} failed")
    return Timed(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, log)


def latency(export: Path, request: dict[str, np.ndarray], name: str = "candidates") -> float:
    """The median milliseconds of a signature, in a graph-mode session."""
    import tensorflow.compat.v1 as tf

    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], str(export)).signature_def[name]
        names, times = list(signature.inputs), []
        score = session.make_callable(signature.outputs["score"].name, [signature.inputs[name].name for name in names])
        for _ in range(1000):
            start = time.perf_counter()
            score(*(request[name] for name in names))
            times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def metrics(run: Path) -> dict:
    return json.loads((run / "metrics.json").read_text())


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(cells: Sequence[str]) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
