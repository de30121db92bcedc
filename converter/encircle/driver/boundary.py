"""Wraps the public functions: checks their arguments, guards their files, and turns failures into refusals."""

import functools
import inspect
import logging
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from encircle.errors import ArgumentError, ConversionError, OperandError, UnsupportedError, bug
from encircle.files import claim, guarding, note_read, refuse_irregular

logger = logging.getLogger("encircle")
_INPUTS = ("source", "converted", "definitions", "labels", "tokenizer", "chat_template")
_SAMPLES = ("calibration", "data")
_CALLERS_OWN = "raised by an iterator or a function that was given to encircle"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def public(
    function: Callable[Arguments, Result], *, folder_suffixes: Collection[str] = ()
) -> Callable[Arguments, Result]:
    """Mark a function of `encircle.__all__`. Its arguments must fit its annotations, and its files are guarded."""

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        signature = inspect.signature(function)
        try:
            given = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{function.__name__}(): {error}") from None
        parameters = signature.parameters
        optional = {name for name, each in parameters.items() if not each.default}
        annotations = {name: each.annotation for name, each in parameters.items()}
        check_arguments(function.__name__, given.arguments, annotations, optional)
        for name, value in given.arguments.items():
            if isinstance(value, Iterator):
                given.arguments[name] = _marking_errors(value)
            elif name == "metric" and value is not None:
                given.arguments[name] = _marking_errors_of_calls(value)
        with only_refusals(), guarding():
            enter_named_files(given.arguments, folder_suffixes=folder_suffixes)
            return function(*given.args, **given.kwargs)

    return checked


def check_arguments(
    function: str, given: Mapping[str, Any], annotations: Mapping[str, Any], optional: Container[str]
) -> None:
    """Refuse an argument that does not fit its annotation. None turns off one of the `optional` ones."""
    for name, value in given.items():
        if not ((value is None and name in optional) or _fits(value, annotations[name])):
            raise ArgumentError(f"{function}(): {name} has the wrong type: {reprlib.repr(value)}")


def _marking_errors(items: Iterator[object]) -> Iterator[object]:
    """What the caller's own generator raises is no bug of ours, and reaches the caller unchanged."""
    try:
        for item in items:  # noqa: UP028 (`yield from` would close the caller's generator with this one)
            yield item
    except Exception as error:
        error.add_note(_CALLERS_OWN)
        raise


def _marking_errors_of_calls(function: Callable[..., Result]) -> Callable[..., Result]:
    """What the caller's own function raises reaches the caller unchanged too."""

    def marked(*arguments: object) -> Result:
        try:
            return function(*arguments)
        except Exception as error:
            error.add_note(_CALLERS_OWN)
            raise

    return marked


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
            raise ConversionError(f"the system refused: {_without_folder(error)}") from error
        logger.debug("an unexpected error", exc_info=error)
        raise bug(error) from error


def _without_folder(error: OSError) -> str:
    """Word the error with only the name of its file, whose folder may be one that the user never gave."""
    if not (error.strerror and isinstance(error.filename, str | os.PathLike)):
        return str(error)
    return f"{error.strerror}: {os.path.basename(error.filename)!r}"


def _fits(value: Any, annotation: Any) -> bool:
    """Return whether a value fits a type. Any number will do for a number, and any collection for a list."""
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
        return parts[0] is str  # One name stands for a list of one.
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


def enter_named_files(arguments: Mapping[str, Any], *, folder_suffixes: Collection[str] = ()) -> None:
    """Enter the files that a public function's arguments name into the ledger, so that a clash is refused at once."""
    for given in (arguments, *(arguments.get("signatures") or {}).values()):
        for keyword in _INPUTS:
            note_read(*_paths(given.get(keyword)))
        for keyword in _SAMPLES:
            if isinstance(samples := given.get(keyword), str | os.PathLike):
                note_read(*_sample_files(Path(samples)))
    for output in _paths(arguments.get("output")):
        if output.suffix not in folder_suffixes:
            refuse_irregular(output)
        claim(output, "the output")
    for report in _paths(arguments.get("report")):
        claim(report, "the report")


def _paths(given: object) -> Iterator[Path]:
    for each in given if isinstance(given, Collection) and not isinstance(given, str) else [given]:
        if isinstance(each, str | os.PathLike):
            yield Path(each)


def _sample_files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    from encircle.runtimes.sample_files import sample_files

    return sample_files(path)
