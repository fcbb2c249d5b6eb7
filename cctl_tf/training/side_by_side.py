"""Running the stages of a small run in threads. A large run takes them in turn, to save memory."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import threadpoolctl

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.io.parallel import THREADS

_Result = TypeVar("_Result")
# Up to these, a second model or statistic takes a few hundred MB at most.
_SMALL_ROWS = 2_000_000
_SMALL_IDS = 2_000_000


def is_small(manifest: Manifest) -> bool:
    """Whether several stages of a run may be in memory at once."""
    rows = sum(split.rows for split in manifest.splits.values())
    ids = sum(vocabulary.size for vocabulary in manifest.vocabularies.values())
    return manifest.partitions == 1 and rows <= _SMALL_ROWS and ids <= _SMALL_IDS


def each(manifest: Manifest, function: Callable[..., _Result], *arguments: Iterable[Any]) -> list[_Result]:
    """As `map`, in threads if the data is small."""
    if not is_small(manifest):
        return list(map(function, *arguments))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, *arguments))


def blas_threads(manifest: Manifest) -> contextlib.AbstractContextManager:
    """Keeps BLAS to one thread for small data. Its others would wait in busy loops, on the cores that ours need."""
    return threadpoolctl.threadpool_limits(1 if is_small(manifest) else None, "blas")
