"""How like a candidate is to what its user has clicked, by text, vector, tags or category. It needs no click on it.

A user's *profile* in a domain is two sums of `contents`: c, of the n items that they clicked, and r, of the m that
they passed over. For a candidate with the content x, a row reads of each profile

    x·c / |c|         the cosine with the user's clicks
    x·c / (n + 1)     the mean likeness to them, shrunk towards 0
    x·r / (m + 1)     the same for the rest
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.sparse

from cctl_tf.statistics import contents, narrowing
from cctl_tf.statistics.arrays import evenly, move_rows
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping, Statistic
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.partitions import Part, Partitions
from cctl_tf.statistics.rows import Cells, Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

# These bring the three likenesses, and a content's own numbers, to about the range of the model's other inputs.
LIKENESS_SCALES = (2.0, 6.0, 6.0)
CONTENT_SCALE = 3.0
LEAST_SQUARED_NORM = 1e-3  # Keeps the cosine finite for a user with no clicks
_CHUNK_ROWS = 2**14  # Their profiles take at most about 70 MB.
_MOST_UNKNOWN_WORDS = 0.15  # The share of the words that a basis may lack. New names and typos make up less.
_LEAST_TEXTS = 3  # A basis leaves out the words of one text, and a text may be listed twice.
_BASIS_VALUES = 50_000  # The distinct values of each side that a basis is fitted to


@dataclasses.dataclass(frozen=True)
class Match:
    """The declaration of one, as it is stored.

    Attributes:
        size: The length of its contents.
        shared: Whether its values mean the same in the sources, whose rows then shape the contents too.
        follows_users: Whether a row also reads its user's profile in the other domains.
        described: How many of a content's leading numbers the model also reads as they are.
    """

    column: str
    size: int
    shared: bool
    follows_users: bool
    described: int = 0


def with_count(vectors: np.ndarray) -> np.ndarray:
    """Contents [rows, size] with a last cell of 1, or of 0 if they are missing, so that a sum holds its own count."""
    return np.concatenate([vectors, vectors.any(axis=1, keepdims=True)], axis=1, dtype=np.float32)


def likeness(candidates: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """From contents, [rows, size], and their users' profiles, [rows, 2, size + 1], to the three features, [rows, 3]."""
    sums = profiles[:, :, :-1]
    dots = np.einsum("ik,ijk->ij", candidates, sums)
    cosine = dots[:, 0] / np.sqrt(np.einsum("ik,ik->i", sums[:, 0], sums[:, 0]) + LEAST_SQUARED_NORM)
    return np.column_stack([cosine, dots / (profiles[:, :, -1] + 1)]) * np.array(LIKENESS_SCALES, np.float32)


def _distinct_values(cells: Sequence[Cells]) -> dict[int, np.ndarray]:
    """By their `id`. Several sources may have one array of them between them, which is then worked on once."""
    return {id(column.distinct): column.distinct for column in cells}


@dataclasses.dataclass
class _Profiles:
    """The profiles of one domain's users while they are counted, [users, 2, size + 1]."""

    sums: np.ndarray

    def empty(self) -> "_Profiles":
        return _Profiles(np.zeros_like(self.sums))

    def merge(self, other: "_Profiles") -> "_Profiles":
        return _Profiles(self.sums + other.sums)


@dataclasses.dataclass(frozen=True)
class ProfileMatch(Statistic):
    """One match. A row reads three likenesses for each domain with profiles, and then the `described` numbers.

    Its arrays are the "basis"; the "profiles", [domains × users, 2 × (size + 1)]; and the content of each of the
    target's "items", by which the clicks in a request join a profile.

    Attributes:
        seed: For the random codes of categories.
    """

    counts_events = True

    match: Match
    seed: int = 0

    @property
    def user(self) -> str | None:
        return self.schema.target.ids.get("user")

    @property
    def item(self) -> str | None:
        return self.schema.target.ids.get("item")

    @property
    def users(self) -> int:
        return self.schema.target.fields[self.user].categories if self.user else 1

    @property
    def domains(self) -> int:
        """How many have profiles: the target, and each source if the match follows users."""
        return 1 + self.schema.sources if self.match.follows_users else 1

    @property
    def width(self) -> int:
        return self.domains * len(LIKENESS_SCALES) + self.match.described

    @property
    def likeness_columns(self) -> list[int]:
        """The cosine with each domain's clicks."""
        return [domain * len(LIKENESS_SCALES) for domain in range(self.domains)] if self.match.follows_users else []

    @property
    def whole_columns(self) -> list[str]:
        return [self.match.column]

    @property
    def provenance(self) -> list[Provenance]:
        both = [self.match.column, self.user] if self.user else [self.match.column]
        likenesses = [Provenance(both, domain > 0) for domain in range(self.domains) for _ in LIKENESS_SCALES]
        return likenesses + [Provenance([self.match.column])] * self.match.described

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        fields = self.schema.target.fields
        field = fields[self.match.column]
        size = self.match.size
        return {
            "basis": ArraySpec((field.size + 1 if field.is_dense else field.size, size)),
            "items": ArraySpec((fields[self.item].categories if self.item else 1, size + 1)),
            "profiles": ArraySpec((self.domains * self.users, 2 * (size + 1))),
        }

    def read_by(self, domain: int) -> list[int]:
        """The domains whose profiles a row reads: its own, and then each source's, with the target's for its own."""
        return [domain, *(TARGET_DOMAIN if other == domain else other for other in range(1, self.domains))]

    def empty(self) -> Self:
        return self.with_arrays({"basis": self.array("basis")})

    def still_holds(self, logs: Sequence[Rows]) -> bool:
        """A basis of words knows only those of the rows that it was fitted to."""
        field = self.schema.target.fields[self.match.column]
        if field.is_dense or not field.is_content:
            return True
        cells = logs[TARGET_DOMAIN].cells[self.match.column]
        words = cells.distinct[np.unique(cells.index[evenly(len(cells.index), _BASIS_VALUES)])]
        words = words[(words > 0) & (words < field.size)]
        is_common = np.bincount(words, minlength=field.size) >= _LEAST_TEXTS
        is_unknown = is_common & ~self.array("basis").any(axis=1)
        return bool(is_unknown[words].sum() <= _MOST_UNKNOWN_WORDS * len(words))

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        return self.fit_transform(logs, Folds(1), [0] * len(logs))[0]

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        outputs = self._outputs(logs, folds, first)
        logs = logs if self.match.shared else logs[:1]
        cells = [rows.cells[self.match.column] for rows in logs]
        distinct = _distinct_values(cells)
        basis = self._fit_basis(list(distinct.values()))
        by_array = {key: with_count(contents.contents(values, basis)) for key, values in distinct.items()}
        vectors = [by_array[id(column.distinct)] for column in cells]

        described = self.match.described
        for column, own_vectors, output in zip(cells, vectors, outputs, strict=False):
            leading = CONTENT_SCALE * own_vectors[:, :described].T
            for view, readers in enumerate(output.rows_by_view):
                output.view(view)[self.width - described :] = leading[:, column.index[readers]]

        profiles = self._profiles().copy()
        items = self.array("items").copy()
        if self.user:
            for domain in reversed(range(self.domains)):  # The target is last, so that its content of an item wins.
                self._count_profiles(_Profiles(profiles[domain]), domain, logs, vectors, folds, outputs)
                if self.item and (domain == TARGET_DOMAIN or self.schema.target.fields[self.item].shared):
                    seen, first_row = np.unique(logs[domain].columns[self.item], return_index=True)
                    items[seen] = vectors[domain][cells[domain].index[first_row]] * (seen > 0)[:, None]
        profiles = profiles.reshape(self.table_specs()["profiles"].shape)
        return self.with_arrays({"basis": basis, "items": items, "profiles": profiles}), outputs

    def fit_apart(self, partitions: Partitions, folds: Folds) -> Self:
        """A user's profile comes from one part."""
        settled = self.with_arrays({**self.arrays, "basis": partitions.on_sample(self.empty()._basis_of)})
        partitions.for_each(narrowing.read_own_users, settled, folds, readers_only=True)
        profiles = self._profiles().copy()
        items = self.array("items").copy()
        if self.user:
            for users, own_profiles, seen, item_contents in partitions.map(settled.empty()._count_part):
                profiles[:, users] += own_profiles
                items[seen] = item_contents
        profiles = profiles.reshape(self.table_specs()["profiles"].shape)
        return self.with_arrays({"basis": settled.array("basis"), "items": items, "profiles": profiles})

    def _basis_of(self, sample: Part) -> np.ndarray:
        cells = [rows.cells[self.match.column] for rows in (sample.logs if self.match.shared else sample.logs[:1])]
        return self._fit_basis(list(_distinct_values(cells).values()))

    def _count_part(self, part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A part's users and their profiles, and its items and their contents."""
        assert self.user
        narrow, logs, users = narrowing.narrow(self, part.logs, self.user)
        fitted = narrow.partial_fit(logs, Folds(1))
        seen = np.flatnonzero(fitted.array("items").any(axis=1))
        return users, fitted._profiles(), seen, fitted.array("items")[seen]

    def _profiles(self) -> np.ndarray:
        return self.array("profiles").reshape(self.domains, self.users, 2, self.match.size + 1)

    def _fit_basis(self, distinct: list[np.ndarray]) -> np.ndarray:
        """A basis that has been fitted stays, as profiles are sums in it. New categories get codes."""
        basis = self.array("basis")
        field = self.schema.target.fields[self.match.column]
        if not field.is_content:
            has_code = basis.any(axis=1, keepdims=True)
            return np.where(has_code, basis, contents.category_basis(len(basis), self.match.size, self.seed))
        if basis.any():
            return basis
        sample = np.concatenate([values[evenly(len(values), _BASIS_VALUES)] for values in distinct])
        if field.is_dense:
            return contents.dense_basis(sample, self.match.size)
        return contents.word_basis(sample, len(basis), self.match.size)

    def _count_profiles(
        self,
        profiles: _Profiles,
        counted: int,
        logs: Sequence[Rows],
        vectors: Sequence[np.ndarray],
        folds: Folds,
        outputs: Sequence[OutOfFold],
    ) -> None:
        """Adds the rows of the domain `counted` to its profiles, and lets the rows of all domains read their views."""
        assert self.user
        users = [rows.columns[self.user] for rows in logs[: self.domains]]
        values = [rows.cells[self.match.column].index for rows in logs]
        label, weight, _ = logs[counted].observations()
        rows_by_fold = folds.split(logs[counted])

        def add(state: _Profiles, fold: int) -> _Profiles:
            rows = rows_by_fold[fold]
            user = users[counted][rows]
            # A slot is one of a user's two sums.
            slots, slot = np.unique(2 * user.astype(np.int64) + (label[rows] == 0), return_inverse=True)
            shape = len(slots), len(vectors[counted])
            shown = scipy.sparse.csr_array((weight[rows] * (user > 0), (slot, values[counted][rows])), shape)
            state.sums.reshape(-1, self.match.size + 1)[slots] += shown @ vectors[counted]
            return state

        def read(view: int, state: _Profiles) -> None:
            for domain in range(self.domains):
                start = self.read_by(domain).index(counted) * len(LIKENESS_SCALES)
                features = outputs[domain].view(view)[start : start + len(LIKENESS_SCALES)]
                readers = outputs[domain].rows_by_view[view]
                for chunk_start in range(0, len(readers), _CHUNK_ROWS):
                    chunk = slice(chunk_start, chunk_start + _CHUNK_ROWS)
                    candidates = vectors[domain][values[domain][readers[chunk]]][:, :-1]
                    features[:, chunk] = likeness(candidates, state.sums[users[domain][readers[chunk]]]).T

        folds.cross_fit(profiles, add, read)

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        features = np.zeros((len(rows), self.width), np.float32)
        if domain != TARGET_DOMAIN and not self.match.shared:
            return features
        cells = rows.cells[self.match.column]
        candidates = contents.contents(cells.distinct, self.array("basis"))[cells.index]
        features[:, self.width - self.match.described :] = CONTENT_SCALE * candidates[:, : self.match.described]
        if self.user and domain < self.domains:
            user = np.where(rows.columns[self.user] < self.users, rows.columns[self.user], 0)
            likenesses = [likeness(candidates, self._profiles()[other][user]) for other in self.read_by(domain)]
            features[:, : self.width - self.match.described] = np.concatenate(likenesses, axis=1)
        return features

    def merge(self, other: Self) -> Self:
        if not np.array_equal(self.array("basis"), other.array("basis")):
            raise ValueError("profiles in different bases cannot be merged; fit each part from the same `empty()`")
        has_content = other.array("items").any(axis=1, keepdims=True)
        items = np.where(has_content, other.array("items"), self.array("items"))
        profiles = self.array("profiles") + other.array("profiles")
        return self.with_arrays({"basis": self.array("basis"), "items": items, "profiles": profiles})

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        remapped = dataclasses.replace(self, schema=schema)
        specs = remapped.table_specs()
        arrays = {name: self.array(name) for name in specs}
        if not schema.target.fields[self.match.column].is_dense:
            arrays["basis"] = move_rows(arrays["basis"], remapping.target[self.match.column], specs["basis"].shape[0])
        if self.item:
            arrays["items"] = move_rows(arrays["items"], remapping.target[self.item], specs["items"].shape[0])
        if self.user:
            moved = [move_rows(profiles, remapping.target[self.user], remapped.users) for profiles in self._profiles()]
            moved += [np.zeros_like(moved[0])] * (remapped.domains - self.domains)  # For sources that are new
            arrays["profiles"] = np.concatenate(moved).reshape(specs["profiles"].shape)
        return remapped.with_arrays(arrays)
