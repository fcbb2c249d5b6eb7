"""Keeping the ids of several sources apart, by putting the source's name before each: "7" becomes "shop/7".

A feature says where its ids start, in `Feature.id_boundaries`. An empty cell holds no id, and stays empty.
"""

import re
from collections.abc import Sequence

from cctl_tf.features import Feature
from cctl_tf.io import sql


def _match_then(prefix: str) -> str:
    """The RE2 replacement that keeps what was matched and puts `prefix` after it."""
    return r"\0" + prefix.replace("\\", "\\\\")


def add_in_sql(value: str, feature: Feature, prefixes: Sequence[str], source: str, separator: str) -> str:
    """SQL for a staged `value` with a prefix before each id. `source` is SQL for the row's index in `prefixes`."""
    boundaries = feature.id_boundaries(separator)
    if not boundaries:
        return value
    replacements = ", ".join(sql.text(_match_then(prefix)) for prefix in prefixes)
    prefixed = value
    for boundary in boundaries:
        prefixed = f"regexp_replace({prefixed}, {sql.text(boundary)}, [{replacements}][{source} + 1], 'g')"
    return f"CASE WHEN {value} = '' THEN '' ELSE {prefixed} END"


def remove_in_sql(value: str, feature: Feature, prefix: str, separator: str) -> str:
    """SQL that undoes `add_in_sql`, for the rows of one source."""
    for boundary in reversed(feature.id_boundaries(separator)):
        pattern = f"({boundary}){re.escape(prefix)}"
        value = rf"regexp_replace({value}, {sql.text(pattern)}, '\1', 'g')"
    return value
