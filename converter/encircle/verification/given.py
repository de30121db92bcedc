"""The user's own inputs, checked against what the source and the file take."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from encircle.errors import OptionError
from encircle.files import StrPath
from encircle.ir.dtypes import Array
from encircle.onnx_tools.graph.infer import Dims
from encircle.verification.matching import show_dims
from encircle.verification.source import Feeds, Source

Data = StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]]
_BY_POSITION = ("arr_{}", "in_{}", "input_{}")


def read_feeds(data: Data, source: Source) -> list[Feeds]:
    entries = [_load(data)] if isinstance(data, str | os.PathLike) else [data] if isinstance(data, Mapping) else data
    if not (isinstance(entries, Sequence) and entries and all(isinstance(entry, Mapping) for entry in entries)):
        raise OptionError("--data takes a path, a dict of arrays, or a list of such dicts")
    return [_typed(entry, source) for entry in entries]


def _typed(arrays: Mapping[str, Any], source: Source) -> Feeds:
    """An array for each input, found by its name or its position, in the input's type."""
    feeds = {}
    for place, value in enumerate(source.inputs):
        keys = [value.name, *(pattern.format(place) for pattern in _BY_POSITION)]
        key = next((key for key in keys if key in arrays), None)
        if key is None:
            raise OptionError(f"--data has no array for input '{value.name}', only {list(arrays)}")
        array = np.asarray(arrays[key])
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if array.dtype.kind not in "biuf" or (dtype.kind in "biu" and not np.array_equal(array.astype(dtype), array)):
            raise OptionError(f"--data: input '{value.name}' is {dtype}, which cannot hold these {array.dtype} values")
        feeds[value.name] = array.astype(dtype)
    return feeds


def split_samples(feeds: Feeds, declared: Mapping[str, Dims]) -> list[Feeds]:
    """`feeds` may hold several samples, stacked on a new first axis or joined along a batch axis of fixed size."""
    stacks = {name: _stack(name, feeds[name], dims) for name, dims in declared.items()}
    if len(counts := {len(stack) for stack in stacks.values()}) > 1:
        raise OptionError(f"--data: the inputs have different numbers of samples: {sorted(counts)}")
    return [{name: np.asarray(stacks[name][place]) for name in stacks} for place in range(max(counts, default=1))]


def _stack(name: str, array: Array, dims: Dims) -> Array:
    stack = array if array.ndim == len(dims) + 1 else array[np.newaxis]
    batch = dims[0] if dims and array.ndim == len(dims) else None
    if isinstance(batch, int) and batch and len(array) % batch == 0:
        stack = array.reshape(len(array) // batch, batch, *array.shape[1:])
    fixed = ((dim, size) for dim, size in zip(dims, stack.shape[1:], strict=False) if isinstance(dim, int))
    if not len(stack) or stack.ndim != len(dims) + 1 or any(dim != size for dim, size in fixed):
        raise OptionError(f"--data: input '{name}' takes shape {show_dims(dims)}, not {list(array.shape)}")
    return stack


def _load(path: StrPath) -> dict[str, Array]:
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return {_BY_POSITION[0].format(0): loaded}
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise OptionError(f"--data: cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise OptionError(f"--data: {path} is not an .npz or .npy file of numeric arrays") from error
