"""Writes a model, streaming the weights that are still on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto, numpy_helper

from encircle.files import StrPath, protect, replacing
from encircle.onnx_tools.files import storage, wire
from encircle.onnx_tools.graph.walk import all_tensors
from encircle.onnx_tools.model import Model

EXTERNAL_THRESHOLD = 1024
MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit
ALIGNMENT = 64


def save(
    model: Model, path: StrPath, *, external_data: bool = False, threshold: int = EXTERNAL_THRESHOLD
) -> list[Path]:
    """Write `model`, and return the files written.

    With `external_data`, or if one file cannot hold it all, tensors above `threshold` bytes go to `<path>.data`.
    """
    path = Path(path)
    protect(model.files, path)
    if not external_data and sum(storage.byte_size(tensor) for _, tensor in all_tensors(model.proto)) < MAX_FILE_BYTES:
        pieces = _pieces(model)
        if sum(map(len, pieces)) < MAX_FILE_BYTES:
            with replacing(path) as file:
                _write(pieces, file)
            return [path]

    data_path = Path(f"{path}.data")
    protect(model.files, data_path)
    model = model.edit()
    with replacing(path) as file, replacing(data_path) as data_file:
        for name, tensor in all_tensors(model.proto):
            if storage.byte_size(tensor) > threshold and tensor.data_type != TensorProto.STRING:
                _move_out(model, tensor, data_file, data_path.name)
            elif storage.on_disk(tensor):
                model.load(tensor, name)
        file.write(model.proto.SerializeToString())
        file.flush()  # a full disk must show before either file is replaced
    return [path, data_path]


@contextmanager
def as_file(model: Model) -> Iterator[Path]:
    """A file that onnxruntime or another process can load while the block lasts: the source itself, if that will do."""
    if model.path and not model.edited and not any(path.is_symlink() for path in model.files[1:]):
        yield model.path
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
        yield save(model, Path(folder, "model.onnx"))[0]


def _pieces(model: Model) -> list[bytes | storage.Span]:
    """The model as one file, in which the data of each tensor on disk takes the place of its reference."""
    light = model.proto.SerializeToString()

    def embed(start: int, end: int) -> list[bytes | storage.Span]:
        tensor = TensorProto.FromString(light[start:end])
        if not storage.on_disk(tensor):
            return [light[start:end]]
        span = model.span(tensor)
        storage.drop_reference(tensor)
        tensor.ClearField("raw_data")
        return [tensor.SerializeToString(), wire.header(TensorProto.RAW_DATA_FIELD_NUMBER, len(span)), span]

    return wire.TensorSwap(light, lambda start, end: light.find(b"location", start, end) >= 0, embed).pieces()


def _write(pieces: list[bytes | storage.Span], file: BinaryIO) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            piece.copy_to(file)


def _move_out(model: Model, tensor: TensorProto, file: BinaryIO, location: str) -> None:
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    if storage.on_disk(tensor):
        model.span(tensor).copy_to(file)
    else:
        file.write(tensor.raw_data or numpy_helper.from_array(model.array(tensor)).raw_data)
    storage.point_to(tensor, location, offset, file.tell() - offset)
