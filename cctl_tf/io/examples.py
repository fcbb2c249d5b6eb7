"""TFRecords of ordinary tf.Example, and TensorFlow Datasets, which are stored as such."""

import atexit
import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf
from google.protobuf.message import DecodeError

from cctl_tf.errors import UserError
from cctl_tf.files import first_bytes
from cctl_tf.spec import fold_name

_TYPES = {"bytes_list": "string", "int64_list": "int64", "float_list": "float32"}
_TYPE_SAMPLE = 1000


def records(files: Sequence[str] | tf.Tensor, like: str) -> tf.data.Dataset:
    """The serialized examples of files that are compressed as the file `like` is."""
    return tf.data.TFRecordDataset(files, "GZIP" if is_gzipped(like) else "", buffer_size=2**18)


def plain_options() -> tf.data.Options:
    """For a pipeline with nothing to tune. Closing an iterator would wait for the autotuner, which naps for seconds."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return options


def is_gzipped(file: str) -> bool:
    return first_bytes(file).startswith(b"\x1f\x8b\x08")


@contextlib.contextmanager
def blaming(file: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, DecodeError, pa.ArrowInvalid) as error:
        cause = str(getattr(error, "message", error)).split("}} ")[-1].split("[[")[0].split("[Op:")[0]
        cause = cause.strip().rpartition("\n\n")[2]  # In a graph, a traceback comes first.
        raise UserError(f"{file}: cannot be read as tf.Example records: {' '.join(cause.split())[:300]}") from error


def feature_types(file: str, wanted: Collection[str], limit: int | None = None) -> dict[str, str]:
    """The features of a file's first examples, and any `wanted` ones that only come later, within `limit` examples."""
    types: dict[str, str] = {}

    def note(record: bytes) -> None:
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            if kind := feature.WhichOneof("kind"):
                types[name] = _TYPES[kind]

    with blaming(file):
        chunks = records([file], file).take(limit or -1).batch(_TYPE_SAMPLE).with_options(plain_options())
        for number, chunk in enumerate(chunks.as_numpy_iterator()):
            lacking = [name for name in wanted if fold_name(name) not in map(fold_name, types)]
            if number and not lacking:
                break
            # In the bytes of an example, a key stands between its length and the tag and length of its value.
            keys = {one.encode() for name in lacking for one in (name, name.lower(), name.upper(), name.capitalize())}
            framed = b"|".join(re.escape((bytes([len(key)] * (len(key) < 128)) + key).lower()) for key in keys)
            mention = re.compile(b"(?:%s)\x12[^\0]" % framed)
            if not number or mention.search(b"".join(chunk).lower()):
                for record in chunk:
                    note(record)
    if not types:
        raise UserError(f"{file}: the file is empty")
    return dict(sorted(types.items()))


def to_parquet(file: str, types: dict[str, str], parquet: str, limit: int | None) -> tuple[set[str], set[str]]:
    """Rewrites examples with a list column for each feature. Returns those that ever hold several values, and none."""
    spec = {name: tf.io.RaggedFeature(tf.as_dtype(kind), row_splits_dtype=tf.int32) for name, kind in types.items()}
    arrow = {"string": pa.binary(), "int64": pa.int64(), "float32": pa.float32()}
    schema = pa.schema({name: pa.list_(arrow[kind]) for name, kind in types.items()})
    several, sparse = set(), set()
    with blaming(file), pq.ParquetWriter(parquet, schema) as writer:
        for batch in records([file], file).take(limit or -1).batch(16384):
            columns = {
                name: pa.ListArray.from_arrays(
                    cells.row_splits.numpy(), pa.array(cells.values.numpy(), arrow[types[name]])
                )
                for name, cells in tf.io.parse_example(batch, spec).items()
            }
            several |= {name for name, cells in columns.items() if pc.max(cells.value_lengths()).as_py() > 1}
            sparse |= {name for name, cells in columns.items() if not pc.min(cells.value_lengths()).as_py()}
            writer.write_table(pa.table(columns, schema))
    return several, sparse


def dataset_files(spec: str) -> list[str]:
    """The files of `NAME[:VERSION][@SPLIT]` in TFDS_DATA_DIR, or of a prepared data set's folder."""
    import tensorflow_datasets as tfds  # Slow to import, and seldom needed.

    name, _, split = spec.partition("@")
    try:
        if tf.io.gfile.exists(f"{name}/dataset_info.json"):
            builder = tfds.builder_from_directory(name)
        else:
            builder = tfds.builder(name)
            if not builder.is_prepared():
                with contextlib.redirect_stdout(io.StringIO()):
                    builder.download_and_prepare(file_format="tfrecord")
        return [
            _cut(part.filename, part.skip, part.take) if not part.takes_all else part.filename
            for part in builder.info.splits[split or "train"].file_instructions
        ]
    except Exception as error:  # A data set's own code may raise anything.
        raise UserError(f"tfds:{spec}: {str(error).strip().splitlines()[0][:300]}") from error


@functools.cache
def _cut(file: str, skip: int, take: int) -> str:
    """A copy of some of a file's records, which lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="cctl-tf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tf.io.TFRecordWriter(path := os.path.join(folder, os.path.basename(file))) as writer:
        for record in records([file], file).skip(skip).take(take).as_numpy_iterator():
            writer.write(record)
    return path
