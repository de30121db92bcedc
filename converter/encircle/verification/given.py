"""The user's own inputs, checked against what the source and the file take."""

import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper

from encircle.errors import OptionError
from encircle.files import StrPath
from encircle.ir.dtypes import Array
from encircle.onnx_tools.infer import Dims
from encircle.verification.matching import show_dims
from encircle.verification.source import Feeds, Source

Data = StrPath | Mapping[str, Any]
_BY_POSITION = ("arr_{}", "in_{}", "input_{}")


def read_feeds(data: Data, source: Source) -> Feeds:
    """An array for each input, under its name or its position, in the input's type."""
    arrays = data if isinstance(data, Mapping) else _load(data)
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


def misfit(feeds: Feeds, declared: Mapping[str, Dims]) -> OptionError | None:
    for name, dims in declared.items():
        shape = feeds[name].shape
        fixed = ((dim, size) for dim, size in zip(dims, shape, strict=False) if isinstance(dim, int))
        if len(dims) != len(shape) or any(dim != size for dim, size in fixed):
            return OptionError(f"--data: input '{name}' takes shape {show_dims(dims)}, not {list(shape)}")
    return None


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
