"""What several test files use."""

import csv
import dataclasses
import os
import sys
from pathlib import Path

import numpy as np

import cctl_tf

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


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}
