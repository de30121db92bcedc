"""What stands between a caller and the work: arguments are checked, and every failure is a `ConversionError`."""

import functools
import inspect
import logging
import numbers
import os
import reprlib
import traceback
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from encircle.driver.named_files import enter_named_files
from encircle.errors import ArgumentError, ConversionError, OperandError, UnsupportedError, bug
from encircle.files import guarding

logger = logging.getLogger("encircle")
_CALLERS_OWN = "raised by an iterator that was given to encircle"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a function of `encircle.__all__`. Its arguments must fit its annotations, and its files are guarded."""

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            given = inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{function.__name__}(): {error}") from None
        check_arguments(function, given.arguments)
        for name, value in given.arguments.items():
            if isinstance(value, Iterator):
                given.arguments[name] = _marking_errors(value)
        with only_refusals(), guarding():
            enter_named_files(given.arguments)
            return function(*given.args, **given.kwargs)

    return checked


def check_arguments(function: Callable[..., object], given: Mapping[str, Any]) -> None:
    parameters = inspect.signature(function).parameters
    for name, value in given.items():
        is_off = value is None and not parameters[name].default
        if not (is_off or _fits(value, parameters[name].annotation)):
            raise ArgumentError(f"{function.__name__}(): {name} has the wrong type: {reprlib.repr(value)}")


def _marking_errors(items: Iterator[object]) -> Iterator[object]:
    """What the caller's own generator raises is no bug of ours, and reaches the caller unchanged."""
    try:
        for item in items:  # noqa: UP028 (`yield from` would close the caller's generator with this one)
            yield item
    except Exception as error:
        error.add_note(_CALLERS_OWN)
        raise


@contextmanager
def only_refusals() -> Iterator[None]:
    """Turn whatever else the block raises into a `ConversionError` that says whose fault it is."""
    try:
        yield
    except MemoryError:
        raise UnsupportedError("the model needs more memory than there is") from None
    except RecursionError:
        raise UnsupportedError("the model's subgraphs or size arithmetic are nested too deeply") from None
    except Exception as error:
        is_refusal = isinstance(error, ConversionError) and not isinstance(error, OperandError)
        if is_refusal or _CALLERS_OWN in getattr(error, "__notes__", ()):
            raise
        if isinstance(error, OSError):
            raise ConversionError(f"the system refused: {error}") from error
        logger.debug("an unexpected error", exc_info=error)
        raise bug(error, _node_at_work(error)) from error


def _node_at_work(error: Exception) -> object:
    """The ONNX node behind the innermost operator or builder that the failing code held, if any."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for name in ("op", "b"):
            origin = getattr(frame.f_locals.get(name), "origin", None)
            if origin and origin.output:
                return origin
    return None


def _fits(value: Any, annotation: Any) -> bool:
    """As lenient as Python's habits: any number will do for a number, and any collection for a list."""
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is bool:
        return isinstance(value, numbers.Integral) or getattr(value, "shape", None) == ()
    if kind in (int, float):
        return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if kind is Mapping and isinstance(value, Mapping):
        return _all_fit(value, parts[0]) and _all_fit(value.values(), parts[1])
    if kind is Sequence and isinstance(value, str):
        return parts[0] is str  # one name stands for a list of one
    if kind is Sequence:
        is_list = isinstance(value, Collection) and not isinstance(value, bytes) and getattr(value, "ndim", 1) > 0
        return is_list and _all_fit(value, parts[0])
    if kind is Iterable and isinstance(value, Collection):
        return _all_fit(value, parts[0])
    if kind is os.PathLike:
        return isinstance(value, os.PathLike) and isinstance(os.fspath(value), str)
    return isinstance(value, kind)


def _all_fit(values: Collection[Any], annotation: Any) -> bool:
    return annotation is Any or all(_fits(value, annotation) for value in values)
