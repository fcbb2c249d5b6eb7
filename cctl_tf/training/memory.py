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
from cctl_tf.spec import DOMAINS, TARGET
from cctl_tf.statistics.encodings.sums import FEATURES, SUMS
from cctl_tf.transfer.base import method_class

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ROW_BYTES = 16  # A row's label, weight, position, time and place
_COUNTED_ROW_BYTES = 28  # What counting adds for each row of the domain at hand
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
        self._manifest, self._settings = manifest, settings
        self._base = psutil.Process().memory_info().rss + _WORKING_BYTES
        self._rows = {
            domain: manifest.splits[domain].rows for domain in (DOMAINS if settings.uses_source else [TARGET])
        }

    def for_rows(self) -> float:
        """While they are counted, all training rows are in memory, with a small integer for each column."""
        found = self._base + _COUNTED_ROW_BYTES * max(self._rows.values())
        for domain, rows in self._rows.items():
            schema = training_rows.schema(self._manifest)
            sizes = (schema.target if domain == TARGET else schema.source).categories.values()
            found += rows * (_ROW_BYTES + sum(np.min_scalar_type(size).itemsize for size in sizes))
        return found

    def for_counting(self, layout: Layout) -> float:
        # Random folds hold the sums of the folds before a view, of those after it, and of both.
        sums = len(SUMS) * (1 if self._manifest.timed else 2.5)
        if self._manifest.origin.identity["--warm_start"]:  # The earlier sums stay while their copies grow.
            sums += len(SUMS)
        return self.for_rows() + 4 * layout.encodings.layout.rows * (len(FEATURES) + sums) + 2 * _other_bytes(layout)

    def for_training(self, layout: Layout) -> float:
        """Each table row has a vector, a bias and three optimiser sums. A pure tower has only the target's rows."""
        rows = layout.rows + layout.served_rows * method_class(self._settings).has_selector
        tables = rows * (self._settings.network.embedding_size + 4) + layout.encodings.layout.rows * len(FEATURES)
        return self._base + 4 * tables + _other_bytes(layout)

    def check_rows(self) -> None:
        what = f"counting {sum(self._rows.values()):,} training rows"
        _refuse_beyond_memory(self.for_rows(), what, "use --stream, or fewer rows")

    def check_tables(self, layout: Layout, on_this_machine: bool) -> None:
        rows = max(layout.rows, layout.encodings.layout.rows)
        if rows >= 2**31:
            raise UserError(f"the tables would have {rows:,} rows; the limit is {2**31 - 1:,}. Hash large columns")
        size = max(self.for_counting(layout), self.for_training(layout) if on_this_machine else 0)
        logging.getLogger("cctl_tf").info("%s will need about %.2f GB", self._settings.method, size / 1e9)
        advice = "declare large columns as hashed, lower Network.embedding_size, or use parameter servers"
        _refuse_beyond_memory(size, f"a model with tables of {rows:,} rows", advice)


def _other_bytes(layout: Layout) -> int:
    """The tables of the statistics other than the target encodings."""
    _, *others = layout.statistics.values()
    specs = (spec for statistic in others for spec in statistic.table_specs().values())
    return sum(np.dtype(spec.dtype).itemsize * int(np.prod(spec.shape)) for spec in specs)


def _refuse_beyond_memory(size: float, what: str, advice: str) -> None:
    if size > (limit := available()):
        raise UserError(
            f"{what} needs {size / 1e9:.1f} GB, which is more than this machine holds ({limit / 1e9:.1f} GB); {advice}"
        )
