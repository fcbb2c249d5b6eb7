"""The command line: the only package that knows flags and gin."""
