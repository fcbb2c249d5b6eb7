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

_HELD_OUT_CHUNK_ROWS = 2**16  # Held-out rows are hashed this many at a time, which bounds memory.


def sound_chunks(data: Prepared, domain: str, stream: Stream, first: int, is_windowed: bool) -> Iterator[Batch]:
    """Yields `streaming.chunks` without the repeats of held-out rows, and without a source's repeats of the target.

    Args:
        is_windowed: Whether there are several windows. Folds keep a row from its copy only within one window, so of
            the target's own copies only the first is then kept.
    """
    links = data.manifest.links
    chunks = streaming.chunks(data, domain, stream, first)
    if domain == TARGET and is_windowed:
        within_target = links.folding[TARGET].identity
        if within_target and within_target.has_copies:
            all_events = _index(within_target, streaming.chunks(data, domain, stream))
            chunks = _first_copies(chunks, all_events, within_target, first)
    identity = links.held_out if domain == TARGET else links.sources[stream.source]
    if not identity:
        return chunks

    originals: Iterable[Batch] = _held_out(data)
    if domain == SOURCE and identity.is_seen:  # This takes a pass over the target, so only where repeats were seen.
        (target,) = streaming.of_domain(data.manifest, TARGET)
        originals = itertools.chain(originals, streaming.chunks(data, TARGET, target))
    events = _index(identity, originals)

    def find(batch: Batch) -> np.ndarray:
        return events.find(streaming.keys(batch, identity), batch["time"] - identity.clock_offset)

    if identity.is_seen:  # The stream's first rows show which events have too many repeats to be events.
        head_chunks = max(opening.STREAM_SAMPLE_ROWS // streaming.CHUNK_ROWS, 1)
        head = itertools.islice(streaming.chunks(data, domain, stream), head_chunks)
        events.drop_crowded(np.concatenate([find(batch) for batch in head]))
    return (records.take(batch, find(batch) < 0) for batch in chunks)


def _index(identity: Identity, batches: Iterable[Batch]) -> Events:
    keys, times = zip(*((streaming.keys(batch, identity), batch["time"]) for batch in batches), strict=True)
    return Events(identity, np.concatenate(keys), np.concatenate(times))


def _first_copies(chunks: Iterable[Batch], events: Events, identity: Identity, first: int) -> Iterator[Batch]:
    """Keeps the first row of each event. `events` indexes the whole stream, and `chunks` start at chunk `first`."""
    for number, batch in enumerate(chunks, first):
        originals = events.find(streaming.keys(batch, identity), batch["time"])
        rows = number * streaming.CHUNK_ROWS + np.arange(len(originals))
        yield records.take(batch, (originals < 0) | (originals == rows))


def _held_out(data: Prepared) -> Iterator[Batch]:
    """Yields the times of the held-out rows, and their cells as `streaming.keys` reads them."""
    features = data.manifest.columns[TARGET].logged
    encoder = data.encoder(TARGET)
    for split in HELD_OUT:
        if split not in data.manifest.splits:
            continue
        for rows in files.read_parquet(data.held_out_path(split)).to_batches(_HELD_OUT_CHUNK_ROWS):
            groups = tensors.from_texts(rows["group"].fill_null("")) if data.manifest.task.group else None
            cells = streaming.compared_cells(raw_tensors(rows, features), groups, encoder)
            batch = {name: column.numpy() for name, column in cells.items()}
            yield batch | {"time": rows["time"].to_numpy(zero_copy_only=False)}
