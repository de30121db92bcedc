"""Finds where the bytes of a tensor lie on disk, and how many there must be."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from encircle.errors import InvalidModelError
from encircle.files import file_name, note_read

# This location marks data that was left in the model file. ONNX's checker looks for no file if it starts with #.
EMBEDDED = "#embedded"
MAX_ELEMENTS = 2**48
COPY_BYTES = 4 << 20
_MAPPED_BYTES = 16 << 20
"""Smaller spans are read, since a mapping holds a file descriptor and mapping from 1 MiB on converts no faster."""
PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
BITS = {
    code: PACKED_BITS.get(TensorProto.DataType.Name(code), 8 * helper.tensor_dtype_to_np_dtype(code).itemsize)
    for code in helper.get_all_tensor_dtypes()
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's complaints about `path` into a refusal."""
    try:
        yield
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror or error}") from error


class Span:
    """Names a range of bytes in a file."""

    def __init__(self, path: Path, offset: int, length: int) -> None:
        self.path, self.offset, self.length = path, offset, length

    def __len__(self) -> int:
        return self.length

    def read(self) -> NDArray[np.uint8]:
        with reading(self.path):
            data = np.fromfile(self.path, np.uint8, self.length, offset=self.offset)
        if data.size < self.length:
            raise InvalidModelError(f"{self.path} was cut short while it was in use")
        return data

    def mapped(self) -> NDArray[np.uint8]:
        """Return the bytes as `read` does, but map a long span, which spares filling as much new memory."""
        if self.length < _MAPPED_BYTES:
            return self.read()
        with reading(self.path):
            return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, self.length))

    def copy_to(self, file: BinaryIO) -> None:
        for done in range(0, self.length, COPY_BYTES):
            file.write(Span(self.path, self.offset + done, min(COPY_BYTES, self.length - done)).read().data)


def byte_size(tensor: TensorProto) -> int:
    """Return the number of bytes that the tensor's type and shape call for."""
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return (math.prod(tensor.dims[:]) * BITS[tensor.data_type] + 7) // 8


def check_header(name: str, tensor: TensorProto) -> None:
    if tensor.data_type not in BITS:
        raise InvalidModelError(f"tensor '{name}' has the unknown element type {tensor.data_type}")
    dims = tensor.dims[:]
    if dims and (min(dims) < 0 or math.prod(filter(None, dims)) > MAX_ELEMENTS):
        raise InvalidModelError(f"tensor '{name}' has the impossible shape {dims}")


def on_disk(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def reference(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def external_location(tensor: TensorProto) -> str | None:
    """Return the data file that the tensor names, or None if its data is part of the model."""
    location = reference(tensor).get("location", "") if on_disk(tensor) else EMBEDDED
    return None if location == EMBEDDED else location


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    for field in ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def drop_reference(tensor: TensorProto) -> None:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def data_file(model_path: Path, location: str, name: str) -> Path:
    """Return the file that holds tensor `name`. A model must not be able to pull just any file into its output."""
    if location == EMBEDDED:
        return model_path
    if not location or "\0" in location:
        raise InvalidModelError(f"tensor '{name}' is marked as external, but names no file")
    path = model_path.parent / file_name(location)
    # In the Hugging Face cache, model and data are both links into one other folder.
    folders = (os.path.realpath(model_path.parent), os.path.dirname(os.path.realpath(model_path)))
    if os.path.isabs(location) or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
        raise InvalidModelError(f"the data of tensor '{name}' lies outside the model's folder: {location}")
    if not os.path.isfile(path):
        raise InvalidModelError(f"the data file of tensor '{name}' is missing: {path}")
    note_read(path)
    return path
