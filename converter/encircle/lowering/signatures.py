"""Holds a node that ONNX does not define against its lowering's signature, which then is the definition."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir.graph import Value


def check_call(function: Callable[..., Any], inputs: Sequence[object], attributes: Mapping[str, object]) -> None:
    """Refuse missing or surplus inputs, missing attributes, and either of the wrong kind."""
    remaining, parameters = list(inputs), _signature(function).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        unknown = attributes.keys() - parameters.keys()
        unsupported_unless(not unknown, f"attribute '{min(unknown, default='')}' is not supported")
    for name, parameter in list(parameters.items())[1:]:
        wanted, required = parameter.annotation, parameter.default is parameter.empty
        if parameter.kind is parameter.KEYWORD_ONLY and name != "node":
            invalid_unless(name in attributes or not required, "its attribute '{}' is missing", name)
            fits = name not in attributes or _is_of(attributes[name], wanted)
            invalid_unless(fits, "attribute '{}' has the wrong type", name)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            invalid_unless(all(_is_of(item, wanted) for item in remaining), "an input is missing or no tensor")
            remaining = []
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            invalid_unless(name not in attributes, "'{}' is an input, not an attribute", name)
            given = remaining.pop(0) if remaining else None
            invalid_unless(_is_of(given, wanted), "its input '{}' is {}", name, "no tensor" if given else "missing")
    unsupported_unless(not remaining, f"inputs after the first {len(inputs) - len(remaining)} are not supported")


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def _is_of(given: object, wanted: Any) -> bool:
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if origin in (UnionType, typing.Union):
        return any(_is_of(given, option) for option in arguments)
    if origin in (tuple, Sequence):
        return isinstance(given, tuple) and all(isinstance(item, arguments[0]) for item in given)
    return isinstance(given, wanted) if wanted in (Value, int, float, str, type(None)) else True
