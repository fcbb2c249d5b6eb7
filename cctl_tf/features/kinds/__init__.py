"""The kinds of column. Each module here is found by `features.base.KINDS`."""
