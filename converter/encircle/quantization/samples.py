"""Calibration data, read a file at a time and checked against the model's inputs."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from encircle.errors import OptionError
from encircle.files import StrPath
from encircle.ir.dtypes import Array, DType, is_float

Entry = Mapping[str, ArrayLike] | Array
"""One sample or several. A bare array serves a model with one input."""
Calibration = StrPath | Mapping[str, ArrayLike] | Iterable[Entry]


@dataclass(frozen=True)
class Input:
    """`shape` is ONNX's, with None for an open size. `dtype` is the converted model's."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    channels_last: bool

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))


def samples(calibration: Calibration, inputs: Sequence[Input]) -> Iterator[list[Array]]:
    """For each run of the converted model, its inputs in order."""
    count = 0
    for place, entry in _entries(calibration):
        try:
            for sample in _split([_array(entry, each, len(inputs)) for each in inputs], inputs):
                count += 1
                yield [_converted(np.asarray(array), each) for array, each in zip(sample, inputs, strict=True)]
        except OptionError as error:
            raise OptionError(f"--calibration: {place}: {error}") from error
    if not count:
        raise OptionError("--calibration holds no sample")


def files_of(path: Path) -> list[Path]:
    if not os.path.exists(path):
        raise OptionError(f"--calibration: {path} does not exist")
    files = sorted(path.glob("*.np[yz]")) if path.is_dir() else [path]
    if not files:
        raise OptionError(f"--calibration: {path} holds no .npy or .npz file")
    return files


def _entries(calibration: Calibration) -> Iterator[tuple[str, Entry]]:
    """Each with the words that find it."""
    if isinstance(calibration, str | os.PathLike):
        yield from ((str(path), _load(path)) for path in files_of(Path(calibration)))
    elif isinstance(calibration, Mapping | np.ndarray):
        yield "the data", calibration
    else:
        yield from ((f"item {place}", entry) for place, entry in enumerate(calibration))


def _load(path: Path) -> Entry:
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise OptionError(f"--calibration: {path} is not a readable .npy or .npz file of numbers") from error


def _array(entry: Entry, wanted: Input, input_count: int) -> Array:
    if isinstance(entry, Mapping) and wanted.name not in entry:
        raise OptionError(f"it has {list(entry)}, but not input '{wanted.name}'")
    if not isinstance(entry, Mapping) and input_count > 1:
        raise OptionError(f"the model has {input_count} inputs, so the arrays must be keyed by name")
    try:
        array = np.asarray(entry[wanted.name] if isinstance(entry, Mapping) else entry)
    except ValueError as error:
        raise OptionError(f"'{wanted.name}' is not an array: {error}") from error
    # Integers for a float input are most often pictures that nobody has normalized.
    if array.dtype.kind.replace("u", "i") != wanted.dtype.kind.replace("u", "i"):
        raise OptionError(f"'{wanted.name}' is {array.dtype}, and the model takes {wanted.dtype}")
    if not array.size:
        raise OptionError(f"'{wanted.name}' is empty")
    return array


def _split(arrays: Sequence[Array], inputs: Sequence[Input]) -> Iterable[Sequence[Array]]:
    stacks = [_stack(array, each) for array, each in zip(arrays, inputs, strict=True)]
    if len({len(stack) for stack in stacks}) == 1:
        return zip(*stacks, strict=True)
    if all(each.fits(array.shape) for array, each in zip(arrays, inputs, strict=True)):
        return [arrays]  # an open first axis that is no batch axis
    counts = ", ".join(f"{len(stack)} of '{each.name}'" for each, stack in zip(inputs, stacks, strict=True))
    raise OptionError(f"the inputs have different numbers of samples: {counts}")


def _stack(array: Array, wanted: Input) -> Array:
    """The samples along a first axis. They may come so, or joined along the batch axis, or as one without that axis."""
    batch = (wanted.shape[0] or 1) if wanted.shape else 0
    if array.ndim and wanted.fits(array.shape[1:]):
        return array
    if batch and array.ndim and len(array) % batch == 0 and wanted.fits((batch, *array.shape[1:])):
        return array.reshape(-1, batch, *array.shape[1:])
    for shape in (array.shape, (1, *array.shape)):
        if wanted.fits(shape):
            return array.reshape(1, *shape)
    declared = ", ".join("?" if size is None else str(size) for size in wanted.shape)
    hint = "; the data keeps the ONNX layout" if wanted.channels_last else ""
    raise OptionError(f"'{wanted.name}' has shape {list(array.shape)}, and the model takes [{declared}]{hint}")


def _converted(array: Array, wanted: Input) -> Array:
    with np.errstate(over="ignore"):
        cast = array.astype(wanted.dtype)
    if not (np.isfinite(cast).all() if is_float(wanted.dtype) else np.array_equal(cast, array)):
        raise OptionError(f"'{wanted.name}' holds values that are not finite, or beyond {wanted.dtype}")
    return np.moveaxis(cast, 1, -1) if wanted.channels_last else cast
