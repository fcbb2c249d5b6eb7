"""Moving rows between partitions through files.

Each sender writes one Arrow file, in which batch k has rows for partition k modulo the partitions. The file's footer
says where each batch lies, so a receiver reads only its own bytes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from cctl_tf.io import sql

_CHUNK_BYTES = 2**27  # Rows are dealt out when so many have come. Less would make the batches too small to read fast.
_BATCH_ROWS = 2**15
_PARTITION = " partition"  # The space keeps it apart from the query's own columns.


def send(db: sql.Database, query: str, key: str, partitions: int, path: str) -> None:
    """Writes a query's rows, each for the partition `key` modulo `partitions`. `key` is SQL."""
    dealt = f"SELECT *, (({key}) % {partitions})::INTEGER AS {sql.name(_PARTITION)} FROM ({query})"
    batches = db.batches(dealt, _BATCH_ROWS)
    schema = batches.schema.remove(len(batches.schema) - 1)
    with pa.ipc.new_file(path, schema, options=pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)) as writer:
        for chunk in _chunks(batches):
            destinations = chunk[_PARTITION].to_numpy().astype(np.min_scalar_type(partitions))
            rows = chunk.drop_columns(_PARTITION).take(np.argsort(destinations, kind="stable"))
            sizes = np.bincount(destinations, minlength=partitions)
            for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
                writer.write_batch(rows.slice(stop - size, size))


def _chunks(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    waiting: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        waiting.append(batch)
        size += batch.nbytes
        if size >= _CHUNK_BYTES:
            yield pa.concat_batches(waiting)
            waiting = []
            size = 0
    if waiting:
        yield pa.concat_batches(waiting)


def receive(paths: Sequence[str], partition: int, partitions: int) -> pa.RecordBatchReader:
    """One partition's rows of some files that `send` wrote, in their order."""

    def batches() -> Iterator[pa.RecordBatch]:
        for path in paths:
            with pa.OSFile(path) as file:
                reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
                yield from map(reader.get_batch, range(partition, reader.num_record_batches, partitions))

    with pa.OSFile(paths[0]) as first:
        schema = pa.ipc.open_file(first).schema
    return pa.RecordBatchReader.from_batches(schema, batches())
