"""The values of `Transfer.rows`. Each module here is found by `transfer.base.METHODS`."""
