"""Reads an ONNX file, leaving its large weights on disk, and refuses what is not a sound model."""

import math
import mmap
import stat
from functools import cache
from pathlib import Path

import onnx
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper

from encircle.errors import InvalidModelError, UnsupportedError
from encircle.files import StrPath, note_read
from encircle.frontend.onnx import tensor_storage, wire_format
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_tensors

LARGE_BYTES = 8192
MAX_DIMENSION = 2**31 - 1
SYNTAX_FIELD = 12  # This is the number of the field `syntax` in a FileDescriptorProto.
LOOKALIKES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model: fetch it with `git lfs pull`"),
    (
        0,
        b"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint, not an ONNX model: export the model to ONNX first",
    ),
    (0, b"\x80", "a pickle, such as a PyTorch checkpoint, not an ONNX model: export the model to ONNX first"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model, not an ONNX model"),
    (0, b"<", "a web page or XML, not an ONNX model"),
    (4, b"TFL3", "a TensorFlow Lite model, not an ONNX model"),
    (4, b"CIR0", "a Circle model, not an ONNX model"),
    (4, b"ORTM", "in onnxruntime's own format, not an ONNX model"),
    (8, b'{"', "a safetensors file, not an ONNX model"),
)


def read(source: StrPath | onnx.ModelProto, *, need_data: bool = True) -> Model:
    """Read and check a model. Without `need_data`, external data files are not looked at."""
    if isinstance(source, onnx.ModelProto):
        model = Model(source)
    else:
        note_read(Path(source))
        model = Model(read_existing(Path(source)), Path(source))
    if not model.proto.HasField("graph") or not model.proto.opset_import:
        lacking = "opset" if model.proto.HasField("graph") else "graph"
        raise InvalidModelError(f"{model.path or 'the source'} is not a whole ONNX model: it has no {lacking}")
    for value in model.proto.graph.input:
        _check_declaration(value)
    model.stored_bytes = check_tensors(model, need_data=need_data)
    return model


def check_tensors(model: Model, *, need_data: bool = True) -> int:
    """Return the bytes of all tensors, and refuse one whose data is missing or does not fit its shape.

    No data is read.
    """
    total = 0
    for name, tensor in all_tensors(model.proto):
        tensor_storage.check_header(name, tensor)
        if not tensor_storage.on_disk(tensor):
            _check_length(name, tensor)
        elif need_data:
            model.span(tensor, name)
        total += tensor_storage.byte_size(tensor)
    return total


def read_existing(path: Path) -> onnx.ModelProto:
    """Parse a file without its large weights and without checks. It is not noted as a source, so it may be replaced."""
    with tensor_storage.reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidModelError(f"cannot read {path}: it is not a regular file")
        if not status.st_size:
            raise InvalidModelError(f"{path} is empty")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                light = _without_large_weights(content)
                _strict_model_class().FromString(light)
                return onnx.ModelProto.FromString(light)
            except DecodeError as error:
                raise InvalidModelError(f"{path} is {_what_else(content[:32])}") from error


@cache
def _strict_model_class() -> type[Message]:
    """Return ModelProto under the rules of proto3, which refuse a name that is not UTF-8 where proto2 gives bytes."""
    schema = (
        onnx.ModelProto.DESCRIPTOR.file.serialized_pb + wire_format.header(SYNTAX_FIELD, len(b"proto3")) + b"proto3"
    )
    file = descriptor_pool.DescriptorPool().AddSerializedFile(schema)
    return message_factory.GetMessageClass(file.message_types_by_name["ModelProto"])


def _what_else(start: bytes) -> str:
    guesses = (guess for offset, magic, guess in LOOKALIKES if start.startswith(magic, offset))
    return next(guesses, "not an ONNX model, or is truncated or corrupted")


def _without_large_weights(content: wire_format.Buffer) -> bytes:
    """Return the serialized model, with references into `content` in place of large data."""

    def leave_data(start: int, end: int) -> list[bytes]:
        numbers = (TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER)
        data = next((field for field in wire_format.fields(content, start, end) if field.number in numbers), None)
        if data is not None and data.end - data.start >= LARGE_BYTES:
            tensor = TensorProto.FromString(content[start : data.tag] + content[data.end : end])
            is_raw = data.number == TensorProto.RAW_DATA_FIELD_NUMBER or tensor.data_type == TensorProto.FLOAT
            if is_raw and not (tensor.raw_data or tensor.float_data or tensor_storage.on_disk(tensor)):
                tensor_storage.point_to(tensor, tensor_storage.EMBEDDED, data.start, data.end - data.start)
                return [tensor.SerializeToString()]
        return [content[start:end]]

    return b"".join(
        wire_format.TensorSwap[bytes](content, lambda start, end: end - start >= LARGE_BYTES, leave_data).pieces()
    )


def _check_declaration(value: onnx.ValueInfoProto) -> None:
    for dim in value.type.tensor_type.shape.dim:
        if not -1 <= dim.dim_value <= MAX_DIMENSION:  # Some exporters write -1 for a dynamic dimension.
            kind = InvalidModelError if dim.dim_value < 0 else UnsupportedError
            raise kind(f"input '{value.name}' has the impossible dimension {dim.dim_value}")


def _check_length(name: str, tensor: TensorProto) -> None:
    if tensor.HasField("raw_data") and tensor.data_type != TensorProto.STRING:
        found, needed, unit = len(tensor.raw_data), tensor_storage.byte_size(tensor), "bytes"
    else:
        found = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
        needed, unit = math.prod(tensor.dims), "values"
        if tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
            needed *= 2
        elif tensor_storage.BITS[tensor.data_type] in (2, 4):
            needed, unit = tensor_storage.byte_size(tensor), "bytes"
    if found != needed:
        raise InvalidModelError(f"tensor '{name}' has {found} {unit}, but shape {tensor.dims} needs {needed}")
