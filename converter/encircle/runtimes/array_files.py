"""The arrays of .npy and .npz files, read a piece at a time. `np.load` would read each array of an .npz whole."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from encircle.errors import OptionError
from encircle.ir.dtypes import Array

_SUFFIXES = (".npy", ".npz")


class StoredArray:
    """An array whose header has been read. Its values can be read once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)

    def pieces(self, count: int, shape: tuple[int, ...]) -> Iterator[Array]:
        """The rows of `array.reshape(count, *shape)`."""
        with _reading():
            if self._is_fortran:  # a row is spread over the whole file
                yield from self._read(self.shape[::-1]).T.reshape(count, *shape)
            else:
                yield from (self._read(shape) for _ in range(count))

    def _read(self, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


def array_files(path: Path) -> list[Path]:
    """`path` itself, or the array files in that folder. Hidden ones, such as macOS's `._x.npy`, are left out."""
    if not os.path.exists(path):
        raise OptionError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    return [each for each in sorted(path.glob("*")) if each.suffix in _SUFFIXES and not each.name.startswith(".")]


@contextmanager
def open_arrays(path: Path) -> Iterator[StoredArray | dict[str, StoredArray]]:
    """The array of an .npy file, or those of an .npz file by key."""
    with ExitStack() as opened:
        with _reading():
            file = opened.enter_context(path.open("rb"))
            if file.peek(len(npy.MAGIC_PREFIX)).startswith(npy.MAGIC_PREFIX):
                arrays: StoredArray | dict[str, StoredArray] = StoredArray(file)
            else:
                archive = opened.enter_context(zipfile.ZipFile(file))
                arrays = {
                    name.removesuffix(".npy"): StoredArray(opened.enter_context(archive.open(name)))
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
        yield arrays


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(f"it cannot be read: {error.strerror or error}") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise OptionError("it is not a readable .npy or .npz file of numbers") from error
