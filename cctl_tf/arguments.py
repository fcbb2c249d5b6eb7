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
# By default typeguard checks only the first item of a collection.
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
            if isinstance(value, np.generic):  # A NumPy scalar is accepted as the Python value that it holds.
                bound.arguments[name] = value.item()
            _check_type(function.__name__, signature.parameters[name], bound.arguments[name])
        return function(*bound.args, **bound.kwargs)

    return call


def _check_type(function_name: str, parameter: inspect.Parameter, value: object) -> None:
    if parameter.annotation in (inspect.Parameter.empty, bool):  # Any value can be taken as true or false.
        return
    try:
        typeguard.check_type(value, parameter.annotation, collection_check_strategy=_ALL_ITEMS)
    except typeguard.TypeCheckError:
        expected = inspect.formatannotation(parameter.annotation).replace("collections.abc.", "")
        actual = type(value).__name__
        hint = "; give its `model_`" if hasattr(value, "model_") else ""  # A fitted `Classifier`
        raise UserError(f"{function_name}(): {parameter.name} must be {expected}, not {actual}{hint}") from None
