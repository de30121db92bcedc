"""Writes a model, streaming the weights that are still on disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto, numpy_helper

from encircle.files import StrPath, claim, file_name, is_utf8, replacing
from encircle.frontend.onnx import tensor_storage, wire_format
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read_existing
from encircle.frontend.onnx.walk import all_tensors

EXTERNAL_THRESHOLD = 1024
MAX_FILE_BYTES = 2**31 - 1  # This is protobuf's limit.
ALIGNMENT = 64


def save(
    model: Model, path: StrPath, *, external_data: bool = False, threshold: int = EXTERNAL_THRESHOLD
) -> list[Path]:
    """Write `model`, and return the files written.

    With `external_data`, or if one file cannot hold it all, tensors above `threshold` bytes go to `<path>.data`.
    """
    path = Path(path)
    if (
        not external_data
        and sum(tensor_storage.byte_size(tensor) for _, tensor in all_tensors(model.proto)) < MAX_FILE_BYTES
    ):
        pieces = _pieces(model)
        if sum(map(len, pieces)) < MAX_FILE_BYTES:
            with replacing(path) as file:
                _write(pieces, file)
            return [path]

    location = _location_for(path)
    data_path = path.with_name(file_name(location))
    claim(data_path, "the data file", lambda _: _refers_to(path, location))
    model = model.edit()
    with replacing(path) as file, replacing(data_path) as data_file:
        for name, tensor in all_tensors(model.proto):
            if tensor_storage.byte_size(tensor) > threshold and tensor.data_type != TensorProto.STRING:
                _move_out(model, tensor, data_file, location)
            elif tensor_storage.on_disk(tensor):
                model.load(tensor, name)
        file.write(model.proto.SerializeToString())
        file.flush()  # A full disk must show before either file is replaced.
    return [path, data_path]


@contextmanager
def as_file(model: Model) -> Iterator[Path]:
    """Yield a file that another runtime can load while the block lasts, which is the source itself if that will do."""
    finds_data = all(is_utf8(model.files[0].name) and not path.is_symlink() for path in model.files[1:])
    if model.path and not model.edited and finds_data:
        yield model.path
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
        yield save(model, Path(folder, "model.onnx"))[0]


def _location_for(path: Path) -> str:
    """Return the name of the data file. ONNX stores it in UTF-8, so other bytes are spelled as in a URL."""
    return os.fsencode(path.name).decode(errors="backslashreplace").replace("\\x", "%") + ".data"


def _refers_to(path: Path, location: str) -> bool:
    """Return whether the model at `path` keeps its data at `location`, which may then be replaced along with it."""
    return any(tensor_storage.external_location(tensor) == location for _, tensor in all_tensors(read_existing(path)))


def _pieces(model: Model) -> list[bytes | tensor_storage.Span]:
    """Return the pieces of the model as one file, in which the data of each tensor on disk replaces its reference."""
    light = model.proto.SerializeToString()

    def embed(start: int, end: int) -> list[bytes | tensor_storage.Span]:
        tensor = TensorProto.FromString(light[start:end])
        if not tensor_storage.on_disk(tensor):
            return [light[start:end]]
        span = model.span(tensor)
        tensor_storage.drop_reference(tensor)
        tensor.ClearField("raw_data")
        return [tensor.SerializeToString(), wire_format.header(TensorProto.RAW_DATA_FIELD_NUMBER, len(span)), span]

    return wire_format.TensorSwap(light, lambda start, end: light.find(b"location", start, end) >= 0, embed).pieces()


def _write(pieces: list[bytes | tensor_storage.Span], file: BinaryIO) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            piece.copy_to(file)


def _move_out(model: Model, tensor: TensorProto, file: BinaryIO, location: str) -> None:
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    if tensor_storage.on_disk(tensor):
        model.span(tensor).copy_to(file)
    else:
        file.write(tensor.raw_data or numpy_helper.from_array(model.array(tensor)).raw_data)
    tensor_storage.point_to(tensor, location, offset, file.tell() - offset)
