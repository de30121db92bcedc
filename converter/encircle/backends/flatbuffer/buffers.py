"""Makes the bytes of each buffer as it is written, and packs weights of less than a byte."""

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from encircle.backends.flatbuffer.schema import Schema
from encircle.errors import InternalError
from encircle.ir.constants import SMALL_BYTES, Constant, contiguous_slabs
from encircle.ir.dtypes import PACKED_BITS, UINT8, Array, name_of
from encircle.ir.graph import Value

# The contents of buffers, which are made only as they are written.

_WORTH_THREADS = 16 << 20
_ALONE_BYTES = 16 << 20
"""Of the blobs above this size only one is in memory at a time, since they set the peak."""


class Blob(Protocol):
    @property
    def nbytes(self) -> int: ...

    def load(self) -> np.ndarray: ...


class Piece(NamedTuple):
    """A blob, its place in the file, and what comes right before that place."""

    start: int
    prefix: bytes
    blob: Blob


def write_pieces(file: BinaryIO, pieces: Sequence[Piece]) -> None:
    """Gaps become zeros. Many weights go on two threads, since reading, transposing and writing all free the GIL."""
    file_lock, memory_lock = threading.Lock(), threading.Lock()

    def put(place: int, data: bytes | memoryview) -> int:
        with file_lock:
            file.seek(place)
            return place + file.write(data)

    def write(piece: Piece) -> None:
        with memory_lock if piece.blob.nbytes > _ALONE_BYTES else nullcontext():
            functools.reduce(put, _slabs(piece.blob), put(piece.start - len(piece.prefix), piece.prefix))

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
    for slab in [array] if array.flags.c_contiguous else contiguous_slabs(array):
        yield slab.reshape(-1).view(np.uint8).data


# The bytes of weights that take less than a byte each, or that lie between their scales.


def stored_constant(value: Value) -> Constant | None:
    """What the buffer of `value` holds."""
    constant, blocks = value.constant, value.quantization and value.quantization.blocks
    if constant is None:
        return None
    bits = PACKED_BITS.get(name_of(constant.dtype))
    count = -(-constant.nbytes * (bits or 8) // 8)
    if blocks and blocks.ggml:
        return Constant.derived(UINT8, (count + blocks.scales.nbytes,), _ggml_blocks, constant, blocks.scales, bits)
    return Constant.derived(UINT8, (count,), _packed, constant, bits) if bits else constant


def buffers_of(value: Value) -> list[Constant]:
    """Its own, and that of its blocks' scales if they have one."""
    blocks = value.quantization and value.quantization.blocks
    return [each for each in (stored_constant(value), blocks.scales if blocks and not blocks.ggml else None) if each]


def ggml_type(schema: Schema, value: Value) -> int | None:
    if not (value.quantization and value.quantization.blocks and value.quantization.blocks.ggml):
        return None
    return schema.number("TensorType", f"GGML_Q{PACKED_BITS.get(value.dtype.name, 8)}_0")


def _packed(codes: Array, bits: int) -> Array:
    """Elements share bytes, the first in the lowest bits."""
    per_byte, flat = 8 // bits, codes.ravel().view(UINT8)
    packed = np.zeros(-(-len(flat) // per_byte), UINT8)
    for place in range(per_byte):
        part = flat[place::per_byte]
        packed[: len(part)] |= (part & (2**bits - 1)) << (bits * place)
    return packed


def _ggml_blocks(codes: Array, scales: Array, bits: int | None) -> Array:
    """A float16 scale, then the codes. With 4 bits they are raised by 8, and the second half is in the high bits."""
    blocks = codes.view(UINT8).reshape(scales.size, -1)
    if bits:
        low, high = np.split(blocks, 2, axis=1)
        blocks = ((low & 15) | (high << 4)) ^ 0x88
    return np.concatenate([scales.reshape(-1, 1).view(UINT8), blocks], axis=1).ravel()
