"""TFRecords of ordinary tf.Example, and TensorFlow Datasets, which are stored as such."""

import atexit
import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf
from google.protobuf.message import DecodeError

from cctl_tf.errors import UserError, without_op_names
from cctl_tf.files import first_bytes
from cctl_tf.spec import fold_name

# The dtype of each kind of tf.train.Feature, and the Arrow type of each dtype.
_DTYPES = {"bytes_list": "string", "int64_list": "int64", "float_list": "float32"}
_ARROW_TYPES = {"string": pa.binary(), "int64": pa.int64(), "float32": pa.float32()}
_TYPE_SAMPLE = 1000  # Examples that are decoded to learn their features. Decoding in Python is slow.
_PARSE_BATCH = 16_384  # Examples that TensorFlow parses in one call, which spreads the cost of the call.
_READ_BUFFER_BYTES = 2**18  # Small, because many files may be open at once.
_GZIP_MAGIC = b"\x1f\x8b\x08"
_ONE_BYTE_LENGTHS = 128  # Protocol buffers write a length below this as a single byte.
_MAX_CAUSE_LENGTH = 300  # A library's message is cut to this, since it may quote a whole record.


def records(files: Sequence[str] | tf.Tensor, like: str) -> tf.data.Dataset:
    """Returns the serialized examples of `files`, which are compressed in the same way as the file `like`."""
    compression = "GZIP" if is_gzipped(like) else ""
    return tf.data.TFRecordDataset(files, compression, buffer_size=_READ_BUFFER_BYTES)


def plain_options() -> tf.data.Options:
    """Returns options for a pipeline with nothing to tune.

    With autotuning on, closing an iterator waits for the tuner's thread, which sleeps for seconds at a time.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return options


def is_gzipped(file: str) -> bool:
    return first_bytes(file).startswith(_GZIP_MAGIC)


@contextlib.contextmanager
def blaming(file: str) -> Iterator[None]:
    """Turns a failure to read or parse examples into a `UserError` that names the file."""
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, DecodeError, pa.ArrowInvalid) as error:
        raise UserError(f"{file}: cannot be read as tf.Example records: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """Returns what went wrong, as one line.

    For an op in a graph, TensorFlow puts a traceback before the cause and a list of "[[nodes]]" after it, all inside
    `OpError.message`. No call gives the cause alone, so it is cut out of the text.
    """
    message = error.message if isinstance(error, tf.errors.OpError) else str(error)
    before_nodes = without_op_names(message).partition("[[")[0].strip()
    last_paragraph = before_nodes.rpartition("\n\n")[2]
    return " ".join(last_paragraph.split())[:_MAX_CAUSE_LENGTH]


def feature_types(file: str, wanted: Collection[str]) -> dict[str, str]:
    """Returns the dtype of each feature in a file's first examples, and of `wanted` features that only come later.

    After the first batch, only one that mentions a missing feature is decoded.
    """
    types: dict[str, str] = {}
    with blaming(file):
        batches = records([file], file).batch(_TYPE_SAMPLE).with_options(plain_options())
        for batch_index, batch in enumerate(batches.as_numpy_iterator()):
            if batch_index > 0:
                known = set(map(fold_name, types))
                missing = [name for name in wanted if fold_name(name) not in known]
                if not missing:
                    break
                if not _may_hold_features(batch, missing):
                    continue
            for record in batch:
                types |= _dtypes_of(record)
    if not types:
        raise UserError(f"{file}: the file is empty")
    return dict(sorted(types.items()))


def _dtypes_of(record: bytes) -> dict[str, str]:
    """Returns the dtype of each feature of a serialized example. A feature with no kind set is left out."""
    features = tf.train.Example.FromString(record).features.feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: _DTYPES[kind] for name, kind in kinds.items() if kind}


def _may_hold_features(batch: Iterable[bytes], names: list[str]) -> bool:
    """Searches serialized examples for any of these features, in any case, without decoding them.

    In the bytes of an example, a feature's name comes after its length, and before the tag (0x12) and the length of
    its value. A length of 0 means that it has no value.
    """
    patterns = set()
    for name in names:
        # `bytes.lower` changes only ASCII letters, so the usual spellings of other letters are each searched for.
        for spelling in (name, name.lower(), name.upper(), name.capitalize()):
            key = spelling.encode()
            length_prefix = bytes([len(key)]) if len(key) < _ONE_BYTE_LENGTHS else b""
            patterns.add(re.escape((length_prefix + key).lower()))
    feature_with_value = b"(?:%s)\x12[^\0]" % b"|".join(patterns)
    return re.search(feature_with_value, b"".join(batch).lower()) is not None


def to_parquet(file: str, types: dict[str, str], parquet: str) -> tuple[set[str], set[str]]:
    """Rewrites examples as a Parquet file with a list column for each feature.

    Returns:
        The features that hold several values in some example, and the features that hold none in some example.
    """
    spec = {name: tf.io.RaggedFeature(tf.as_dtype(dtype), row_splits_dtype=tf.int32) for name, dtype in types.items()}
    schema = pa.schema({name: pa.list_(_ARROW_TYPES[dtype]) for name, dtype in types.items()})
    multivalued = set()
    sparse = set()
    with blaming(file), pq.ParquetWriter(parquet, schema) as writer:
        for batch in records([file], file).batch(_PARSE_BATCH):
            columns = {}
            for name, ragged in tf.io.parse_example(batch, spec).items():
                values = pa.array(ragged.values.numpy(), _ARROW_TYPES[types[name]])
                columns[name] = pa.ListArray.from_arrays(ragged.row_splits.numpy(), values)
                lengths = columns[name].value_lengths()
                if pc.max(lengths).as_py() > 1:
                    multivalued.add(name)
                if pc.min(lengths).as_py() == 0:
                    sparse.add(name)
            writer.write_table(pa.table(columns, schema))
    return multivalued, sparse


def dataset_files(spec: str) -> list[str]:
    """Returns the files of `NAME[:VERSION][@SPLIT]` in TFDS_DATA_DIR, or of a prepared data set's folder."""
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
            shard.filename if shard.takes_all else _copy_of_slice(shard.filename, shard.skip, shard.take)
            for shard in builder.info.splits[split or "train"].file_instructions
        ]
    except Exception as error:  # A data set's own code may raise anything.
        first_line = str(error).strip().splitlines()[0]  # TFDS goes on to list every data set that it knows.
        raise UserError(f"tfds:{spec}: {first_line[:_MAX_CAUSE_LENGTH]}") from error


@functools.cache
def _copy_of_slice(file: str, skip: int, take: int) -> str:
    """Copies `take` records after the first `skip` to a file that lasts as long as the process, and returns it."""
    folder = tempfile.mkdtemp(prefix="cctl-tf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = os.path.join(folder, os.path.basename(file))
    with tf.io.TFRecordWriter(path) as writer:
        for record in records([file], file).skip(skip).take(take).as_numpy_iterator():
            writer.write(record)
    return path
