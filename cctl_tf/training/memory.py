"""Refusing a model that will not fit, before any of it is made."""

import contextlib
import logging
import pathlib

import numpy as np
import psutil

from cctl_tf.dataset import categories
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.errors import UserError
from cctl_tf.features.target_encoding import FEATURES, SUMS
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.settings import Settings
from cctl_tf.spec import DOMAINS, TARGET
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
            sizes = categories.sizes(self._manifest, domain).values()
            found += rows * (_ROW_BYTES + sum(np.min_scalar_type(size).itemsize for size in sizes))
        return found

    def for_counting(self, layout: EncodingLayout) -> float:
        # Random folds hold the sums of the folds before a view, of those after it, and of both.
        sums = len(SUMS) * (1 if self._manifest.timed else 2.5)
        return self.for_rows() + 4 * layout.rows * (len(FEATURES) + sums) + 2 * _match_bytes(layout)

    def for_training(self, layout: EncodingLayout) -> float:
        """Each table row has a vector, a bias and three optimiser sums. A pure tower has only the target's rows."""
        rows = layout.layout.rows + layout.layout.served_rows * method_class(self._settings).has_selector
        tables = rows * (self._settings.network.embedding_size + 4) + layout.rows * len(FEATURES)
        return self._base + 4 * tables + _match_bytes(layout)

    def check_rows(self) -> None:
        what = f"counting {sum(self._rows.values()):,} training rows"
        _refuse_beyond_memory(self.for_rows(), what, "use --stream, or fewer rows")

    def check_tables(self, layout: EncodingLayout, on_this_machine: bool) -> None:
        rows = max(layout.layout.rows, layout.rows)
        if rows >= 2**31:
            raise UserError(f"the tables would have {rows:,} rows; the limit is {2**31 - 1:,}. Hash large columns")
        size = max(self.for_counting(layout), self.for_training(layout) if on_this_machine else 0)
        logging.getLogger("cctl_tf").info("%s will need about %.2f GB", self._settings.method, size / 1e9)
        advice = "declare large columns as hashed, lower Network.embedding_size, or use parameter servers"
        _refuse_beyond_memory(size, f"a model with tables of {rows:,} rows", advice)


def _match_bytes(layout: EncodingLayout) -> int:
    return 4 * sum(int(np.prod(shape)) for match in layout.matches for shape in match.shapes.values())


def _refuse_beyond_memory(size: float, what: str, advice: str) -> None:
    if size > (limit := available()):
        raise UserError(
            f"{what} needs {size / 1e9:.1f} GB, which is more than this machine holds ({limit / 1e9:.1f} GB); {advice}"
        )
