"""Filling a model's matches: the profiles that served rows read, and each training row's own out-of-fold values."""

from collections.abc import Sequence

import numpy as np

from cctl_tf.dataset.categories import Rows
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import effects, folds, match
from cctl_tf.features.folds import Folds
from cctl_tf.features.match import Profiles
from cctl_tf.models.counting import Readers
from cctl_tf.models.matches import MatchLayout
from cctl_tf.spec import SOURCE, TARGET

_CHUNK_ROWS = 2**14
_BASIS_ROWS = 50_000  # distinct values of each domain


def _distinct_cells(data: Prepared, layout: MatchLayout, domain: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of the column, [n, width], and each record's place among them."""

    def distinct(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mixed = np.random.default_rng(0).random(cells.shape[1])
        _, first, place = np.unique(np.einsum("ij,j->i", cells, mixed), return_index=True, return_inverse=True)
        return cells[first], place.astype(np.int32)

    shards = [
        distinct(data.manifest.columns[domain].read(batch, layout.match.column)) for batch in data.records(domain)
    ]
    cells, merged = distinct(np.concatenate([own for own, _ in shards]))
    starts = np.cumsum([0, *(len(own) for own, _ in shards)])
    return cells, np.concatenate([merged[start + place] for start, (_, place) in zip(starts, shards, strict=False)])


def fit(
    data: Prepared,
    layout: MatchLayout,
    rows: Sequence[Rows],
    all_folds: Folds,
    readers: Sequence[Readers],
    column: int,
    carried: dict[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Returns the match's tables. What training rows read goes into their `readers`, from `column` on.

    Args:
        carried: An earlier run's tables, by today's indexes.
    """
    size, sides = layout.match.size, [TARGET, *[SOURCE] * (len(rows) - 1 if layout.match.shared else 0)]
    loaded = {side: _distinct_cells(data, layout, side) for side in dict.fromkeys(sides)}
    tables = {name: carried.get(name, np.zeros(shape, np.float32)) for name, shape in layout.shapes.items()}
    basis, items, profiles = tables.values()
    sample = np.concatenate([cells[effects.evenly(len(cells), _BASIS_ROWS)] for cells, _ in loaded.values()])
    if not layout.feature.is_content:
        new = ~basis.any(axis=1)
        basis[new] = match.category_basis(len(basis), size, layout.number)[new]
    elif not basis.any():
        basis[:] = (
            match.dense_basis(sample, size) if layout.feature.is_dense else match.word_basis(sample, len(basis), size)
        )
    contents = {side: match.counted(match.content(cells, basis)).numpy() for side, (cells, _) in loaded.items()}
    which = [loaded[side][1][own.place] for side, own in zip(sides, rows, strict=False)]
    for side, places, own in zip(sides, which, readers, strict=False):
        described = match.DESCRIBED_SCALE * contents[side][:, : layout.match.described].T
        own.values[column + layout.width - len(described) : column + layout.width] = described[
            :, places[np.concatenate(own.by_view)]
        ]
    if not layout.user:
        return tables
    users = [own.columns[layout.user.name] for own in rows[: layout.domains]]

    def count(counted: int) -> None:
        """Makes one domain's profiles, and lets the training rows of all domains read their views."""
        own, (label, weight, _) = rows[counted], rows[counted].observations()
        by_fold = folds.group(all_folds.fold(own.position, own.time), all_folds.count)

        def add(state: Profiles, fold: int) -> None:
            at = by_fold[fold]
            state.add(users[counted][at], label[at], weight[at], which[counted][at], contents[sides[counted]])

        state = Profiles(profiles.reshape(layout.domains, layout.users, 2, size + 1)[counted])
        for view, seen in enumerate(all_folds.views(state, add)):
            for domain in range(layout.domains):
                first = column + layout.read_by(domain).index(counted) * len(match.FEATURES)
                values, at = (
                    readers[domain].part(view)[first : first + len(match.FEATURES)],
                    readers[domain].by_view[view],
                )
                for part in (slice(start, start + _CHUNK_ROWS) for start in range(0, len(at), _CHUNK_ROWS)):
                    sums, candidates = (
                        seen.sums[users[domain][at[part]]],
                        contents[sides[domain]][which[domain][at[part]]],
                    )
                    values[:, part] = match.likeness(candidates[:, :-1], sums[:, 0], sums[:, 1]).numpy().T

    for domain in reversed(range(layout.domains)):
        count(domain)
        if layout.item and (not domain or layout.item.shared):
            known, first = np.unique(rows[domain].columns[layout.item.name], return_index=True)
            items[known] = contents[sides[domain]][which[domain][first]] * (known > 0)[:, None]
    return tables
