"""Refusing a model that will not fit, before any of it is made."""

import contextlib
import logging
import pathlib

import numpy as np
import psutil

from cctl_tf.dataset import training_rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.errors import UserError
from cctl_tf.models.layout import Layout
from cctl_tf.settings import Settings
from cctl_tf.spec import DOMAINS, TARGET, events_of
from cctl_tf.statistics import Statistic
from cctl_tf.statistics.affinities import Affinities
from cctl_tf.statistics.encodings.sums import FEATURES, SUMS
from cctl_tf.statistics.tastes import Tastes
from cctl_tf.training.counter import SAMPLE_ROWS
from cctl_tf.transfer.base import method_class

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ROW_BYTES = 16  # A row's label, weight, position, time and record number
_FLOAT_BYTES = 4  # Tables are float32.
_EXTRA_FLOATS_PER_ROW = 4  # Beside its vector, an embedding row has a bias and three optimiser sums.
_ROW_LIMIT = 2**31  # Table rows are indexed by int32.
# Random folds hold the sums of the folds before a view, of those after it, and of both.
_SUM_COPIES_WITH_RANDOM_FOLDS = 2.5
_COUNTED_ROW_BYTES = 28  # What counting adds for each row of the domain at hand
_ENTRY_BYTES = 50  # Of a history while it is counted. Each row may be a new pair of a user and an item.
_WORKING_BYTES = 400e6  # Samples, chunks, batches and graphs


def available() -> int:
    """The machine's bytes, or its container's if those are fewer."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such limit, or "max"
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits)


class Budget:
    """The most that one model's run will take, in bytes. Make it before the training rows are loaded."""

    def __init__(self, manifest: Manifest, settings: Settings) -> None:
        self._manifest = manifest
        self._settings = settings
        self._base = psutil.Process().memory_info().rss + _WORKING_BYTES
        self._rows = {
            domain: sum(split.rows for name, split in manifest.splits.items() if name in (domain, events_of(domain)))
            for domain in (DOMAINS if settings.uses_source else [TARGET])
        }
        self._rows_in_memory = self._rows
        if manifest.partitions > 1:  # A sample, or the parts of the tasks at hand
            self._rows_in_memory = {domain: min(rows, SAMPLE_ROWS) for domain, rows in self._rows.items()}

    def for_rows(self) -> float:
        """While they are counted, rows are in memory with a small integer for each column."""
        total = self._base + _COUNTED_ROW_BYTES * max(self._rows_in_memory.values())
        for domain, rows in self._rows_in_memory.items():
            schema = training_rows.schema(self._manifest)
            sizes = (schema.target if domain == TARGET else schema.source).categories.values()
            total += rows * (_ROW_BYTES + sum(np.min_scalar_type(size).itemsize for size in sizes))
        return total

    def for_counting(self, layout: Layout) -> float:
        """The peak while statistics are fitted: the rows, the encodings' features and sums, and the other tables."""
        sums = len(SUMS) * (1 if self._manifest.timed else _SUM_COPIES_WITH_RANDOM_FOLDS)
        if self._manifest.origin.identity["--warm_start"]:  # The earlier sums stay while their copies grow.
            sums += len(SUMS)
        encoding_bytes = _FLOAT_BYTES * layout.encodings.layout.rows * (len(FEATURES) + sums)
        entries = [self._most_entries(statistic) for statistic in layout.statistics.values()]
        history_bytes = _ENTRY_BYTES * max(entries, default=0)
        return self.for_rows() + encoding_bytes + history_bytes + 2 * _other_bytes(layout)

    def _most_entries(self, statistic: Statistic) -> int:
        """The pairs of a user and an item that a statistic's histories may come to have."""
        if not isinstance(statistic, Tastes | Affinities):
            return 0
        stored = statistic.taste.entries if isinstance(statistic, Tastes) else statistic.affinity.entries
        rows = sum(self._rows.values()) if statistic.with_sources else self._rows[TARGET]
        return min(stored + rows, statistic.nodes("user").total * statistic.nodes("item").total)

    def for_training(self, layout: Layout) -> float:
        """The peak in training: the embedding tables with their optimiser sums, and the statistics' tables."""
        rows = layout.rows
        if method_class(self._settings).has_selector:  # It has a second, pure tower, with only the target's rows.
            rows += layout.served_rows
        embedding_floats = rows * (self._settings.network.embedding_size + _EXTRA_FLOATS_PER_ROW)
        encoding_floats = layout.encodings.layout.rows * len(FEATURES)
        return self._base + _FLOAT_BYTES * (embedding_floats + encoding_floats) + _other_bytes(layout)

    def check_rows(self) -> None:
        what = f"counting {sum(self._rows_in_memory.values()):,} training rows at once"
        _refuse_beyond_memory(self.for_rows(), what, "declare fewer columns, or use a larger machine")

    def check_tables(self, layout: Layout, on_this_machine: bool) -> None:
        rows = max(layout.rows, layout.encodings.layout.rows)
        if rows >= _ROW_LIMIT:
            raise UserError(f"the tables would have {rows:,} rows; the limit is {_ROW_LIMIT - 1:,}. Hash large columns")
        size = max(self.for_counting(layout), self.for_training(layout) if on_this_machine else 0)
        logging.getLogger("cctl_tf").info("%s will need about %.2f GB", self._settings.method, size / 1e9)
        advice = "declare large columns as hashed, lower Network.embedding_size, or use parameter servers"
        if layout.architecture.tastes:
            advice += (
                ". Network.factors=0 with Network.neighbours=0 leaves out the histories of collaborative filtering"
            )
        _refuse_beyond_memory(size, f"a model with tables of {rows:,} rows", advice)


def _other_bytes(layout: Layout) -> int:
    """The tables of the statistics other than the target encodings."""
    _, *others = layout.statistics.values()
    specs = (spec for statistic in others for spec in statistic.table_specs().values())
    return sum(np.dtype(spec.dtype).itemsize * int(np.prod(spec.shape)) for spec in specs)


def _refuse_beyond_memory(size: float, what: str, advice: str) -> None:
    limit = available()
    if size > limit:
        raise UserError(
            f"{what} needs {size / 1e9:.1f} GB, which is more than this machine holds ({limit / 1e9:.1f} GB); {advice}"
        )
