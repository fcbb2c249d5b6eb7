"""Checking the arguments of the public functions, so that a wrong type is named where it was passed."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np
import typeguard

from cctl_tf.errors import UserError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_ALL_ITEMS = typeguard.CollectionCheckStrategy.ALL_ITEMS


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a function raise `UserError` for an argument that does not fit its annotation."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UserError(f"{function.__name__}(): {error}") from None
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if isinstance(value, np.generic):
                bound.arguments[name] = value = value.item()
            if annotation in (inspect.Parameter.empty, bool):  # Any value is true or false.
                continue
            try:
                typeguard.check_type(value, annotation, collection_check_strategy=_ALL_ITEMS)
            except typeguard.TypeCheckError:
                expected = inspect.formatannotation(annotation).replace("collections.abc.", "")
                raise UserError(
                    f"{function.__name__}(): {name} must be {expected}, not {type(value).__name__}"
                ) from None
        return function(*bound.args, **bound.kwargs)

    return call
