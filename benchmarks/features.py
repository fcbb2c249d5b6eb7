"""Each feature and each other command, on simulated logs of two sizes."""

import argparse
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import cctl, flags_of, header, row

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import cctl_tf
from cctl_tf.dataset.simulator import Simulation


def measure(folder: Path, rows: int) -> dict[str, str]:
    logs = Simulation(rows * 4 // 5, rows // 5, users=rows // 40, items=rows // 100).write(folder, "parquet")
    plain = dataclasses.replace(logs, item="item_id,category,price:numeric", time="")
    found = {}

    def rate(name: str, given: cctl_tf.Logs, backbone: str = "deepfm") -> None:
        bindings = ["Transfer.control=False", "Schedule.passes=2", f"Network.backbone='{backbone}'"]
        trained = cctl_tf.train(given, folder / name, cctl_tf.load_settings(gin_params=bindings))
        found[f"training, {name}"] = f"{trained['train_rows_per_second']:,.0f} rows/s"

    for backbone in ("deepfm", "mlp", "dcn", "dlrm"):
        rate(backbone, plain, backbone)
    rate("deepfm with tags", dataclasses.replace(logs, time=""))
    rate("deepfm with histories", dataclasses.replace(plain, time="time"))

    flags, model = flags_of(logs), f"--model={folder}/run"
    for name, arguments in {
        "`train`, default settings": ["train", *flags, f"--output_dir={folder}/run"],
        "`predict`, the target": ["predict", model, f"--input={logs.target}", f"--output={folder}/s.csv"],
        "`evaluate`, the target": ["evaluate", model, f"--input={logs.target}"],
        "`weights`, the source": ["weights", model, f"--input={logs.source}", f"--output={folder}/w.csv"],
        "`export`": ["export", model],
        "`compare`, five methods, one seed": ["compare", *flags, "--seeds=0", f"--output_dir={folder}/compared"],
        "`train --help`": ["train", "--help"],
    }.items():
        found[name] = f"{cctl(*arguments).seconds:.2f} s"
    calls: dict[str, Callable[[], object]] = {
        "`cctl_tf.prepare`": lambda: cctl_tf.prepare(logs, folder / "data"),
        "`cctl_tf.predict`, the target": lambda: cctl_tf.predict(folder / "run", logs.target, folder / "s.csv"),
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
