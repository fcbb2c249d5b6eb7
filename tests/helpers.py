"""What several test files use."""

import csv
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import cctl_tf
from cctl_tf.cli import main

DAY, START = 86_400, 1_699_920_000

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "cctl_tf"]
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
QUICK = ["Schedule.passes=2", "Network.units=[8]", "Network.folds=4", "Transfer.probe_rows=256"]


def quick(method="cctl", *bindings, seed=0):
    return cctl_tf.load_settings(method, gin_params=[*QUICK, *bindings], seed=seed)


def ids_only(logs, **changes):
    """The simulated logs with few columns and no histories, which trace faster."""
    plain = {"user": "user_id", "item": "item_id", "context": "channel", "shared": "user_id", "time": ""}
    return dataclasses.replace(logs, **plain | changes)


def as_flags(logs):
    return [f"--{name}={value}" for name, value in vars(logs).items() if value and isinstance(value, str)]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def column(path, name):
    return np.array([float(row[name]) for row in read_csv(path)])


def example(row):
    """A row as a serialized tf.Example, with each value's own type. None is a missing feature."""
    import tensorflow as tf

    found = tf.train.Example()
    for name, value in row.items():
        for part in value if isinstance(value, list) else [] if value is None else [value]:
            feature = found.features.feature[name]
            if isinstance(part, str):
                feature.bytes_list.value.append(part.encode())
            else:
                (feature.int64_list if isinstance(part, int) else feature.float_list).value.append(part)
    return found.SerializeToString()


def write_examples(path, rows):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), "GZIP" if str(path).endswith(".gz") else "") as writer:
        for row in rows:
            writer.write(example(row))
    return str(path)


def in_order(data, split):
    """A split's records, in the order of the logs."""
    rows = data.sample(split, 10**9)
    return {name: values[np.argsort(rows["row"])] for name, values in rows.items()}


def results(**given):
    """A run's results, with nothing in the fields that are not given."""
    from cctl_tf.report.results import RunResults

    needed = [f.name for f in dataclasses.fields(RunResults) if f.default is f.default_factory is dataclasses.MISSING]
    return RunResults(**dict.fromkeys(needed) | given)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def command(*arguments):
    """The exit status of `cctl-tf`, run in this process."""
    return main.main(main.parse(["cctl-tf", *map(str, arguments)]))


def coin_flips(rows, seed, day=0, days=10, users=4000, signal=0.0):
    """A simulated log in which nothing foretells a click, but for the item's appeal times `signal`."""
    random = np.random.default_rng(seed)
    user, item = random.integers(users, size=rows), random.integers(100, size=rows)
    odds = np.exp(signal * np.random.default_rng(7).normal(size=100)[item] - 1)
    time = START + day * DAY + random.integers(days * DAY, size=rows)
    click = (random.random(rows) < odds / (1 + odds)).astype(int)
    return pd.DataFrame({"user": np.char.add("u", user.astype(str)), "item": item, "time": time, "click": click})


TOPICS = {
    "en": ["football match", "tax reform", "pasta recipe", "film review"],
    "zh": ["足球比赛", "税收改革", "面条做法", "电影评论"],
}


def readers(rows, seed, day, language):
    """Each user clicks on one topic, and every row shows an item that no other row does."""
    random = np.random.default_rng(seed)
    user, topic = random.integers(100, size=rows), random.integers(4, size=rows)
    click = random.random(rows) < np.where(user % 4 == topic, 0.7, 0.1)
    item, time = np.arange(rows) + 10**6 * seed, START + day * DAY + random.integers(5 * DAY, size=rows)
    title = [f"{TOPICS[language][one]} {n % 7}" for one, n in zip(topic, item, strict=True)]
    return pd.DataFrame({"user": user, "item": item, "title": title, "time": time, "click": click.astype(int)})


def write_logs(folder, frames, **flags):
    """Saves a frame for each of "source", "target", "valid" and "test" that is given."""
    folder.mkdir(exist_ok=True)
    for name, rows in frames.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    columns = {"label": "click", "user": "user", "item": "item", "shared": "user,item"}
    return cctl_tf.Logs(**{name: folder / f"{name}.csv" for name in frames}, **columns | flags)


def score(run, rows):
    rows.to_parquet(run / "given.parquet")
    cctl_tf.predict(run, run / "given.parquet", run / "scored.parquet")
    return pd.read_parquet(run / "scored.parquet").score.to_numpy()


def start_trainer(data, settings, earlier=None):
    """A trainer as it stands before its first round."""
    from cctl_tf.storage.checkpoints import Checkpoints
    from cctl_tf.training import fit
    from cctl_tf.training.job import Job
    from cctl_tf.training.strategies import Devices

    checkpoints = Checkpoints(tempfile.mkdtemp(dir=Path(data.folder).parent))
    return fit.set_up(Job(data, settings, checkpoints, "", earlier), Devices())[0]
