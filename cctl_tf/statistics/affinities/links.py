"""A table of each item's strongest links to the target's items, in which one look finds a link.

It is [items, slots] of int32. The link from j to i can only be in row j and slot `i % slots`, which keeps the strongest
of those that compete for it. The commonest items have the lowest indexes, so they never compete with each other. A
cell holds the leading 16 bits of the link's float32 strength, and then `i // slots`.
"""

from typing import Any

import numpy as np
import scipy.sparse

_QUOTIENT = 0xFFFF
_STRENGTH = ~_QUOTIENT
MOST_ITEMS_PER_SLOT = _QUOTIENT


def fill(table: np.ndarray, strengths: scipy.sparse.csr_array) -> None:
    """Writes the positive entries of a matrix, with the same rows as the table, into it."""
    slots = table.shape[1]
    quotient, slot = np.divmod(strengths.indices, slots)
    first_cells = np.repeat(np.arange(len(table)) * slots, np.diff(strengths.indptr))
    cells = strengths.data.astype(np.float32).view(np.int32) & _STRENGTH | quotient.astype(np.int32)
    np.maximum.at(table.reshape(-1), first_cells + slot, cells)  # Positive floats sort as their bits do.


def unpack(cells: Any, library: Any) -> tuple[Any, Any]:
    """From cells to their strengths and to their items' `i // slots`."""
    return library.as_float(cells & _STRENGTH), cells & _QUOTIENT


def strengths(flat_table: Any, slots: int, sources: Any, candidates: Any, library: Any) -> Any:
    """The links from some items, [rows, n], to each row's candidate, [rows, 1]. It is 0 where there is none."""
    strength, quotient = unpack(library.take(flat_table, sources * slots + candidates % slots), library)
    return library.where(quotient == candidates // slots, strength, np.float32(0))
