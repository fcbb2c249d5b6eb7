"""Leaving out a stream's rows that repeat an event of another log, by the identities that its sample gave."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import opening, records, streaming
from cctl_tf.dataset.events import Events, Identity
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.dataset.streaming import Stream
from cctl_tf.features import tensors
from cctl_tf.features.columns import raw_tensors
from cctl_tf.spec import HELD_OUT, SOURCE, TARGET


def sound_chunks(data: Prepared, domain: str, stream: Stream, first: int, is_windowed: bool) -> Iterator[Batch]:
    """`streaming.chunks`, less the repeats of held-out rows and a source's repeats of the target's.

    Args:
        is_windowed: Whether there are several windows. Folds keep a row from its copy only within one, so of the
            target's own copies only the first is then kept.
    """
    links = data.manifest.links
    chunks = streaming.chunks(data, domain, stream, first)
    if domain == TARGET and is_windowed and (own := links.folding[TARGET].identity) and own.has_copies:
        chunks = _first_copies(chunks, _index(own, streaming.chunks(data, domain, stream)), own, first)
    if not (identity := links.held_out if domain == TARGET else links.sources[stream.source]):
        return chunks

    originals: Iterable[Batch] = _held_out(data)
    if domain == SOURCE and identity.is_seen:  # It takes a pass over the target.
        (target,) = streaming.of_domain(data.manifest, TARGET)
        originals = itertools.chain(originals, streaming.chunks(data, TARGET, target))
    events = _index(identity, originals)

    def find(batch: Batch) -> np.ndarray:
        return events.find(streaming.keys(batch, identity), batch["time"] - identity.clock_offset)

    if identity.is_seen:
        sampled = max(opening.STREAM_SAMPLE_ROWS // streaming.CHUNK_ROWS, 1)
        head = itertools.islice(streaming.chunks(data, domain, stream), sampled)
        events.drop_crowded(np.concatenate(list(map(find, head))))
    return (records.take(batch, find(batch) < 0) for batch in chunks)


def _index(identity: Identity, batches: Iterable[Batch]) -> Events:
    keys, times = zip(*((streaming.keys(batch, identity), batch["time"]) for batch in batches), strict=True)
    return Events(identity, np.concatenate(keys), np.concatenate(times))


def _first_copies(chunks: Iterable[Batch], events: Events, identity: Identity, first: int) -> Iterator[Batch]:
    for number, batch in enumerate(chunks, first):
        originals = events.find(streaming.keys(batch, identity), batch["time"])
        rows = number * streaming.CHUNK_ROWS + np.arange(len(originals))
        yield records.take(batch, (originals < 0) | (originals == rows))


def _held_out(data: Prepared) -> Iterator[Batch]:
    """The times of the held-out rows, and their cells as `streaming.keys` reads them."""
    features, encoder = data.manifest.columns[TARGET].logged, data.encoder(TARGET)
    for split in filter(data.manifest.splits.get, HELD_OUT):
        for rows in files.read_parquet(data.held_out_path(split)).to_batches(2**16):
            groups = tensors.from_texts(rows["group"].fill_null("")) if data.manifest.task.group else None
            cells = streaming.compared_cells(raw_tensors(rows, features), groups, encoder)
            yield {name: column.numpy() for name, column in cells.items()} | {"time": rows["time"].to_numpy(False)}
