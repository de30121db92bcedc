"""Makes the bytes of each buffer as it is written, and packs weights of less than a byte."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from encircle.backends.flatbuffer.schema import Schema
from encircle.errors import InternalError
from encircle.ir import UINT8, Array, Constant, Value
from encircle.ir.constants import SMALL_BYTES, contiguous_slabs
from encircle.ir.dtypes import PACKED_BITS, name_of

_WORTH_THREADS = 16 << 20
_ALONE_BYTES = 16 << 20
"""Of the blobs above this size only one is in memory at a time, since they set the peak."""


class Blob(Protocol):
    @property
    def nbytes(self) -> int: ...

    def load(self) -> np.ndarray: ...


class Piece(NamedTuple):
    """A blob, its offset in the file, and the bytes that come right before it."""

    start: int
    prefix: bytes
    blob: Blob


def write_pieces(file: BinaryIO, pieces: Sequence[Piece]) -> None:
    """Write each piece at its offset, with zeros in the gaps.

    Large weights go on two threads, since reading, transposing and writing all free the GIL.
    """
    file_lock, memory_lock = threading.Lock(), threading.Lock()

    def put(offset: int, data: bytes | memoryview) -> int:
        with file_lock:
            file.seek(offset)
            return offset + file.write(data)

    def write(piece: Piece) -> None:
        with memory_lock if piece.blob.nbytes > _ALONE_BYTES else nullcontext():
            offset = put(piece.start - len(piece.prefix), piece.prefix)
            for slab in _slabs(piece.blob):
                offset = put(offset, slab)

    is_heavy = sum(piece.blob.nbytes for piece in pieces) > _WORTH_THREADS
    threaded = []
    for piece in pieces:
        if is_heavy and piece.blob.nbytes > SMALL_BYTES:
            threaded.append(piece)
        else:
            write(piece)
    if threaded:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(write, threaded))
    file.seek(0, os.SEEK_END)


def _slabs(blob: Blob) -> Iterator[memoryview]:
    array = np.atleast_1d(blob.load())
    if array.nbytes != blob.nbytes:
        raise InternalError(f"a weight has {array.nbytes} bytes where {blob.nbytes} were expected")
    slabs = [array] if array.flags.c_contiguous else contiguous_slabs(array)
    for slab in slabs:
        yield slab.reshape(-1).view(np.uint8).data


def stored_constant(value: Value) -> Constant | None:
    """Return what the buffer of `value` holds, packed if its elements take less than a byte."""
    constant, blocks = value.constant, value.quantization and value.quantization.blocks
    if constant is None:
        return None
    bits = PACKED_BITS.get(name_of(constant.dtype))
    count = -(-constant.nbytes * (bits or 8) // 8)
    if blocks and blocks.ggml:
        return Constant.derived(UINT8, (count + blocks.scales.nbytes,), _ggml_blocks, constant, blocks.scales, bits)
    return Constant.derived(UINT8, (count,), _packed, constant, bits) if bits else constant


def buffers_of(value: Value) -> list[Constant]:
    """Return the buffer of `value`, and that of its blocks' scales if they have one."""
    blocks = value.quantization and value.quantization.blocks
    return [each for each in (stored_constant(value), blocks.scales if blocks and not blocks.ggml else None) if each]


def ggml_type(schema: Schema, value: Value) -> int | None:
    if not (value.quantization and value.quantization.blocks and value.quantization.blocks.ggml):
        return None
    return schema.number("TensorType", f"GGML_Q{PACKED_BITS.get(value.dtype.name, 8)}_0")


def _packed(values: Array, bits: int) -> Array:
    """Pack several elements into each byte, the first in the lowest bits."""
    per_byte, flat = 8 // bits, values.ravel().view(UINT8)
    packed = np.zeros(-(-len(flat) // per_byte), UINT8)
    for position in range(per_byte):
        part = flat[position::per_byte]
        packed[: len(part)] |= (part & (2**bits - 1)) << (bits * position)
    return packed


def _ggml_blocks(values: Array, scales: Array, bits: int | None) -> Array:
    """Lay out GGML's blocks: a float16 scale, then the quantized values.

    Values of 4 bits are raised by 8, and the second half of a block lies in the high bits.
    """
    blocks = values.view(UINT8).reshape(scales.size, -1)
    if bits:
        low, high = np.split(blocks, 2, axis=1)
        blocks = ((low & 15) | (high << 4)) ^ 0x88
    return np.concatenate([scales.reshape(-1, 1).view(UINT8), blocks], axis=1).ravel()
