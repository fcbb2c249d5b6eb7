"""Telling when two rows may be one event, so that no held-out event is trained on in any domain.

An event is known by its user and item, or without those by all of its declared columns. Where a great many rows have
those in common (one anonymous user, segments by banners) they cannot all be one event, and the other columns must
agree too. Where that still leaves a great many, each row stands alone.

Keys are DuckDB hashes, which change between its versions. They are made anew from the cells whenever rows are read.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from cctl_tf.features import Feature
from cctl_tf.io import sql

MOST_REPEATS = 30


@dataclasses.dataclass(frozen=True)
class Identity:
    """The columns that tell events apart.

    Attributes:
        ids: The staged names of the user and the item id, or none.
        columns: Those of all declared columns.
        crowded: A table of the keys that too many target rows have; empty if there are none.
    """

    ids: tuple[str, ...]
    columns: tuple[str, ...]
    crowded: str

    @classmethod
    def of(
        cls, db: sql.Database, columns: Sequence[Feature], ids: Mapping[str, Feature], target: str, name: str
    ) -> "Identity":
        """From the `columns` to compare, the "user" and "item" among them, and a query of the target's staged rows."""
        pair = tuple(feature.staged for feature in ids.values() if feature in columns)
        identity = cls(pair if len(pair) == 2 else (), tuple(feature.staged for feature in columns), f"crowded_{name}")
        keys = " UNION ALL ".join(f"SELECT {key} AS key FROM ({target})" for key in (identity._coarse, identity._fine))
        db.run(
            f"CREATE OR REPLACE TABLE {identity.crowded} AS"
            f" SELECT key FROM ({keys}) GROUP BY key HAVING count(*) > {MOST_REPEATS}"
        )
        return identity if db.count(f"FROM {identity.crowded}") else dataclasses.replace(identity, crowded="")

    @property
    def _coarse(self) -> str:
        everything = f"hash({', '.join(self.columns) or 'place'})"
        if not self.ids:
            return everything
        user, item = self.ids
        return f"CASE WHEN {user} = '' OR {item} = '' THEN {everything} ELSE hash({user} || chr(31) || {item}) END"

    @property
    def _fine(self) -> str:
        return f"hash({self._coarse}, detail, floor(time))"

    def keyed(self, query: str) -> str:
        """The rows with a `key`, which the repeats of an event have in common."""
        key = (
            f"CASE WHEN {self._coarse} NOT IN (FROM {self.crowded}) THEN {self._coarse}"
            f" WHEN {self._fine} NOT IN (FROM {self.crowded}) THEN {self._fine} ELSE place END"
        )
        return f"SELECT *, hash({key if self.crowded else self._coarse}) AS key FROM ({query})"

    def event(self, precision: int) -> str:
        """SQL over keyed rows: the key with the time, rounded down to `precision` seconds."""
        return f"hash(key, floor(time / {max(precision, 1)}))"
