"""Reads and writes model files, with the weights kept out of memory."""

import copy
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import flatbuffers
import numpy as np

from encircle.backends.flatbuffer.buffers import Blob, Piece, write_pieces
from encircle.backends.flatbuffer.quick_builder import QuickBuilder, SharingBuilder
from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE, Schema, Table
from encircle.backends.flatbuffer.validate import check_counts, check_model, refuse_unknown_fields
from encircle.errors import InvalidModelError, UnsupportedError

FLATBUFFER_LIMIT = 2**31 - 1
ALIGNMENT = 16
_ALWAYS_INLINE = 4096  # Readers look for metadata and shapes, which have fewer bytes, in the flatbuffer proper.
_LENGTH = struct.Struct("<I")


class FileSpan(NamedTuple):
    """A buffer that is still in its file."""

    path: Path
    offset: int
    nbytes: int

    def load(self) -> np.ndarray:
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)


@dataclass
class _Placement:
    """A stand-in for a `BufferT` whose data lies `start` bytes behind the end of the tables."""

    blob: Blob | None
    inline: bool = True
    start: int = 0
    tables_size: int = 0

    def Pack(self, builder: Any) -> int:
        builder.StartObject(3)
        if self.blob is not None and self.inline:
            # The builder measures from the end of the tables, so what follows them has a negative position.
            builder.PrependUOffsetTRelativeSlot(0, _LENGTH.size - self.start, 0)
        elif self.blob is not None:
            builder.PrependUint64Slot(1, self.tables_size + self.start, 0)
            builder.PrependUint64Slot(2, self.blob.nbytes, 0)
        return int(builder.EndObject())


def write(
    file: BinaryIO,
    schema: Schema,
    model: Table,
    buffers: Sequence[Blob | None],
    *,
    large: bool = True,
    shares: bool = False,
) -> None:
    """Write the tables, then the weights.

    `large` allows `offset`/`size` buffers where 2 GiB do not suffice. With `shares`, equal arrays are stored once.
    """
    placements = [_Placement(blob if blob is not None and blob.nbytes else None) for blob in buffers]
    model = copy.copy(model)
    model.version, model.buffers = schema.version, placements

    tail_size = _lay_out(placements)
    tables = _pack(schema, model, shares=shares) if tail_size <= FLATBUFFER_LIMIT else b""
    if len(tables) + tail_size > FLATBUFFER_LIMIT:
        if not large or not schema.field_name("Buffer", "offset"):
            raise UnsupportedError(
                f"the weights take {tail_size / 2**30:.2f} GiB, and this target cannot load files above 2 GiB"
            )
        tables = _pack_large(schema, model, placements)

    file.write(tables)
    pieces = [
        Piece(len(tables) + each.start, _LENGTH.pack(each.blob.nbytes) if each.inline else b"", each.blob)
        for each in placements
        if each.blob is not None
    ]
    write_pieces(file, pieces)


def _lay_out(placements: Sequence[_Placement]) -> int:
    """Give each buffer an aligned start with room for a length before it, inline ones first, and return the end."""
    end = 0
    for placement in sorted(placements, key=lambda placement: not placement.inline):
        if placement.blob is not None:
            placement.start = -(-(end + _LENGTH.size) // ALIGNMENT) * ALIGNMENT
            end = placement.start + placement.blob.nbytes
    return end


def _pack(schema: Schema, model: Table, *, shares: bool = False) -> bytes:
    builder = SharingBuilder() if shares else QuickBuilder()
    builder.Prep(ALIGNMENT, 0)  # This makes the finished tables a multiple of the alignment long.
    try:
        builder.Finish(model.Pack(builder), schema.identifier.encode())
    except flatbuffers.builder.BuilderSizeError:
        raise UnsupportedError("the graph takes more than 2 GiB without its weights") from None
    return bytes(builder.Output())


def _pack_large(schema: Schema, model: Table, placements: Sequence[_Placement]) -> bytes:
    """Pack the tables of a file above 2 GiB. They are packed twice, since the offsets depend on their size."""
    for placement in placements:
        placement.inline = placement.blob is None or placement.blob.nbytes <= _ALWAYS_INLINE
    _lay_out(placements)
    tables_size = len(_pack(schema, model))
    for placement in placements:
        placement.tables_size = tables_size
    return _pack(schema, model)


class _Mapping(mmap.mmap):
    """A memory map that checks the slices by which strings are read, since a corrupt length could fill memory."""

    bytes_taken = 0

    def __getitem__(self, span: Any) -> Any:
        self.bytes_taken += span.stop - span.start
        if span.stop > len(self) or self.bytes_taken > 64 * len(self):
            raise ValueError("a name is longer than the file")
        return super().__getitem__(span)


def read(
    path: Path, schema: Schema | None = None, *, whole: bool = False, span: range | None = None
) -> tuple[Schema, Table, list[Blob | None]]:
    """Return a file's schema, its checked `ModelT` without buffers, and the buffers.

    `schema` is recognized besides TFLite and Circle. Fields that the schema does not know are skipped, or with `whole`
    refused. `span` gives the bytes that hold the model, if it lies inside a larger file.
    """
    start, stop = (span.start, span.stop) if span else (0, None)
    try:
        with path.open("rb") as file:
            file.seek(start)
            schema = _identify(path, file.read(64), schema)
            mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror or error}") from error

    model_class = schema.table_class("Model")
    try:
        root = schema.reader_class("Model").GetRootAs(mapping, start)
        check_counts(root, len(mapping))
        model = model_class.InitFromObj(root)
        contents = np.frombuffer(mapping, np.uint8)[start:stop]
        buffers = [_span_of(buffer, path, contents, start) for buffer in model.buffers or ()]
        model.buffers = None
        check_model(schema, model, [blob.nbytes if blob else 0 for blob in buffers])
        _inline_custom_options(model, contents)
        if whole:
            refuse_unknown_fields(schema, root)
    except (struct.error, TypeError, IndexError, OverflowError) as error:
        raise InvalidModelError(f"{path} is truncated or corrupted: it points outside itself") from error
    except ValueError as error:
        raise InvalidModelError(f"{path} is truncated or corrupted: {error}") from error
    return schema, model, buffers


def _identify(path: Path, head: bytes, given: Schema | None) -> Schema:
    for schema in (given, TFLITE, CIRCLE):
        if schema and head[4:8] == schema.identifier.encode():
            return schema
    if head.startswith(b"version https://git-lfs"):
        raise InvalidModelError(f"{path} is a Git LFS pointer, not the model: fetch it with git lfs pull")
    cause = f"its identifier is {head[4:8]!r}" if len(head) >= 8 else f"it has {len(head)} bytes"
    raise InvalidModelError(f"{path} is not a TFLite or Circle file: {cause}")


def _span_of(buffer: Table, path: Path, contents: np.ndarray, start: int) -> Blob | None:
    data = _outside(contents, getattr(buffer, "offset", 0), getattr(buffer, "size", 0))
    if data is None:
        data = buffer.data
    if data is None or not data.size:
        return None
    return FileSpan(path, start + data.ctypes.data - contents.ctypes.data, data.size)


def _outside(contents: np.ndarray, offset: int, size: int) -> np.ndarray | None:
    """Return data that lies behind the flatbuffer. By the schema, the offsets 0 and 1 mean that there is none."""
    if offset <= 1:
        return None
    if offset + size > contents.size:
        raise ValueError("a buffer ends behind the end of the file")
    return contents[offset : offset + size]


def _inline_custom_options(model: Table, contents: np.ndarray) -> None:
    """Read options that lie behind the flatbuffer, as their offsets would be wrong in a rewritten file."""
    for subgraph in model.subgraphs:
        for operator in subgraph.operators or ():
            offset = getattr(operator, "largeCustomOptionsOffset", 0)
            if offset > 1:
                operator.customOptions = _outside(contents, offset, operator.largeCustomOptionsSize)
                operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
