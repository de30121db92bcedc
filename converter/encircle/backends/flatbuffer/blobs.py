"""The contents of buffers, which are made only as they are written."""

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from encircle.errors import InternalError
from encircle.ir.constants import SMALL_BYTES, contiguous_slabs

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
