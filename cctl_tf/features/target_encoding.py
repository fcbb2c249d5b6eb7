"""Target encodings: what the training rows say about each value of a column, or of a pair of columns."""

import dataclasses

from cctl_tf.features.columns import Columns

FEATURES = ("lift", "count", "effect", "popularity", "company", "graph_prior")


@dataclasses.dataclass(frozen=True)
class TargetEncoding:
    """The declaration of one.

    Attributes:
        columns: One name; or two, for a cross.
        features: Those of FEATURES that the model reads.
        shared: Whether a row also reads what the other domains say about its value.
    """

    columns: list[str]
    features: list[str]
    shared: bool = False

    def is_in(self, columns: Columns) -> bool:
        return all(columns.get(name) for name in self.columns)
