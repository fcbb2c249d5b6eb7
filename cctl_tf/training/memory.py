"""Refusing a model that will not fit, before any of it is made."""

import psutil

from cctl_tf.errors import UserError
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.settings import Settings


def check(layout: EncodingLayout, settings: Settings, on_this_machine: bool) -> None:
    rows = layout.layout.rows
    needed = 8 * rows * (settings.network.embedding_size + 4) + 100 * layout.rows
    if (on_this_machine and needed > psutil.virtual_memory().total) or max(rows, layout.rows) >= 2**31:
        raise UserError(
            f"the tables have {rows:,} rows and need {needed / 1e9:.0f} GB, which is more than this machine "
            "holds; declare large columns as hashed, lower Network.embedding_size, or use parameter servers"
        )
