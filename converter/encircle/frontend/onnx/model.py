"""Holds an ONNX model whose weights may still be on disk."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from encircle.errors import InvalidModelError, OptionError, UnsupportedError
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.walk import all_tensors, default_opset
from encircle.ir.budget import folded_bytes_limit


class Model:
    """Holds a model whose tensors may refer to files: get their values from `array`, and write it with `save`.

    `proto` may belong to the caller, so whoever wants to change it calls `edit()` first.
    """

    def __init__(self, proto: onnx.ModelProto, path: Path | None = None) -> None:
        self.proto, self.path, self.edited = proto, path, False
        self.stored_bytes = 0
        """This is the size of the tensors that were read. The limits on folding grow with it."""
        self._data_files: dict[str, Path] = {}
        self._dense_bytes = 0

    @property
    def opset(self) -> int:
        """Return the version of the default domain."""
        return default_opset(self.proto)

    @property
    def files(self) -> list[Path]:
        """Return the model file and its data files, which no output may overwrite."""
        return list(dict.fromkeys([self.path, *self._data_files.values()])) if self.path else []

    @property
    def metadata(self) -> dict[str, str]:
        """Return the `metadata_props`, where exporters put class names and strides."""
        return {_text(entry.key): _text(entry.value) for entry in self.proto.metadata_props}

    def edit(self) -> "Model":
        """Return a copy that may be changed. Weights on disk stay there."""
        copy = Model(onnx.ModelProto(), self.path)
        copy.proto.CopyFrom(self.proto)
        copy.edited, copy.stored_bytes, copy._data_files = True, self.stored_bytes, self._data_files
        return copy

    def span(self, tensor: TensorProto, name: str | None = None) -> tensor_storage.Span:
        """Return where the data of a tensor lies on disk, or refuse unless all of it is there."""
        name = name or tensor.name
        reference = tensor_storage.reference(tensor)
        location = reference.get("location", "")
        if self.path is None:
            raise OptionError(f"tensor '{name}' is stored in '{location}': give the model's path, not its proto")
        if location not in self._data_files:
            self._data_files[location] = tensor_storage.data_file(self.path, location, name)
        path = self._data_files[location]

        needed = tensor_storage.byte_size(tensor)
        try:
            offset = int(reference.get("offset", 0))
            length = int(reference.get("length", 0)) or needed
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0 or tensor.data_type == TensorProto.STRING:
            raise InvalidModelError(f"tensor '{name}' has a broken reference to its data: {reference}")
        if length != needed:
            raise InvalidModelError(f"tensor '{name}' has {length} bytes, but shape {tensor.dims} needs {needed}")
        with tensor_storage.reading(path):
            size = path.stat().st_size
        if offset + length > size:
            raise InvalidModelError(
                f"{path} is too short: it has {size} bytes, tensor '{name}' ends at {offset + length}"
            )
        return tensor_storage.Span(path, offset, length)

    def array(self, tensor: TensorProto, *, briefly: bool = False) -> NDArray[Any]:
        """Return the tensor's value, read anew at each call so that memory follows the largest tensor, not the model.

        With `briefly`, the caller promises to read it only and to drop it soon, so it may be a view of the file.
        """
        tensor_storage.check_header(tensor.name, tensor)
        try:
            if not tensor_storage.on_disk(tensor):
                return numpy_helper.to_array(tensor)
            data = self.span(tensor).mapped() if briefly else self.span(tensor).read()
            if tensor_storage.BITS[tensor.data_type] < 8:
                packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
                return numpy_helper.to_array(packed)
            return data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
        except ValueError as error:
            raise InvalidModelError(f"the data of tensor '{tensor.name}' does not fit shape {tensor.dims}") from error

    def dense(self, sparse: onnx.SparseTensorProto) -> NDArray[Any]:
        """Return the value of a sparse tensor as a dense array."""
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        name, limit = sparse.values.name, folded_bytes_limit(self.stored_bytes)
        self._dense_bytes += math.prod(sparse.dims) * values.itemsize
        if self._dense_bytes > limit:
            raise UnsupportedError(f"with '{name}', the sparse tensors pass the limit of {limit >> 20} MiB when dense")
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise InvalidModelError(f"sparse tensor '{name}' does not fit shape {sparse.dims}") from error
        return dense

    def load(self, tensor: TensorProto, name: str | None = None) -> None:
        """Move the data of a tensor on disk into `tensor` itself."""
        tensor.raw_data = self.span(tensor, name).read().tobytes()
        tensor_storage.drop_reference(tensor)

    def loaded(self, *, external_data: bool = True) -> onnx.ModelProto:
        """Return `proto` after loading its data from disk. Without `external_data`, data files stay unread."""
        for name, tensor in all_tensors(self.proto):
            if tensor_storage.on_disk(tensor) and (external_data or tensor_storage.external_location(tensor) is None):
                self.load(tensor, name)
        return self.proto


def _text(field: str | bytes) -> str:
    """Decode a string field, which protobuf gives as bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
