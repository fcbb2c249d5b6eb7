"""A user's latest clicks, as a feature that is derived from the times."""

import dataclasses
from collections.abc import Mapping
from typing import Final

from cctl_tf.features.base import Feature
from cctl_tf.features.kinds.lists import Sequence
from cctl_tf.spec import DOMAINS, SOURCE, TARGET

# A declared name is stripped of spaces, so it cannot be one of these.
HISTORY: Final = " history"
SOURCE_HISTORY: Final = " source history"


class History(Sequence):
    """The items that the row's user clicked before it, oldest first. `features.clicks` finds them."""

    kind = "history"
    derived = True

    def clicked_in(self, domain: str) -> str:
        """The domain whose clicks it lists, for a row of `domain`."""
        return SOURCE if self.name == SOURCE_HISTORY else domain


def derive(ids: Mapping[str, Mapping[str, Feature]], length: int) -> dict[str, list[Feature]]:
    """Returns the history features of each domain, given its "user" and "item" id.

    A domain that has both ids gets its own history. Where the domains share their users, target rows also get the same
    user's source history, which only REN reads.
    """
    histories: dict[str, list[Feature]] = {domain: [] for domain in DOMAINS}
    for domain in DOMAINS:
        if "user" in ids[domain] and "item" in ids[domain]:
            item = ids[domain]["item"]
            histories[domain].append(History(HISTORY, "user", length, item.vocabulary, item.shared))
    if all(histories.values()) and ids[TARGET]["user"].vocabulary == ids[SOURCE]["user"].vocabulary:
        histories[TARGET].append(dataclasses.replace(histories[SOURCE][0], name=SOURCE_HISTORY, served=False))
    return histories
