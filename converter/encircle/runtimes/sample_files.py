"""Reads samples from .npy and .npz files, a piece at a time, from JPEG and PNG images, and from WAV files."""

import math
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from encircle.errors import OptionError
from encircle.runtimes.runner import Array

_ARRAY_SUFFIXES = (".npy", ".npz")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
_SOUND_SUFFIXES = (".wav",)
_LETTERBOX_GREY = 114
"""The YOLO family is trained with this grey."""


class StoredArray:
    """An array in a file, whose values can be read once, a piece at a time. `np.load` would read an .npz whole."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)

    def pieces(self, count: int, shape: tuple[int, ...]) -> Iterator[Array]:
        """Yield the rows of `array.reshape(count, *shape)`."""
        with _reading():
            if self._is_fortran:  # A row is spread over the whole file.
                yield from self._read(self.shape[::-1]).T.reshape(count, *shape)
            else:
                yield from (self._read(shape) for _ in range(count))

    def _read(self, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


def sample_files(path: Path) -> list[Path]:
    """Return `path` itself, or a folder's array files, or else its images or else its sounds at any depth.

    Hidden files, such as macOS's `._x.npy`, are skipped.
    """
    if not os.path.exists(path):
        raise OptionError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    arrays = [each for each in sorted(path.glob("*")) if each.suffix in _ARRAY_SUFFIXES and _is_shown(each, path)]
    return arrays or _files_below(path, _IMAGE_SUFFIXES) or _files_below(path, _SOUND_SUFFIXES)


def _files_below(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in suffixes and path.is_file())
    return [path for path in found if _is_shown(path, folder)]


def _is_shown(path: Path, folder: Path) -> bool:
    return not any(part.startswith(".") for part in path.relative_to(folder).parts)


@contextmanager
def open_arrays(path: Path) -> Iterator[StoredArray | dict[str, StoredArray]]:
    """Open the array of an .npy file, or those of an .npz file by key."""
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


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def is_sound_file(path: Path) -> bool:
    return path.suffix.lower() in _SOUND_SUFFIXES


def read_sound(path: Path) -> Array:
    """Read a WAV file as floats from -1 to 1, with a row for each channel."""
    try:
        import soundfile
    except ImportError as error:
        raise OptionError("reading WAV files needs soundfile: pip install 'path/to/encircle[audio]'") from error

    try:
        frames, _ = soundfile.read(os.fsencode(path), dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise OptionError("it is not a readable WAV file") from error
    return np.asarray(frames.T)


def read_pixels(
    path: Path, height: int | None, width: int | None, channels: int, *, letterbox: bool, crop: float | None
) -> Array:
    """Read an image as upright uint8 pixels with their channels last. A size of None stays as the image has it."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise OptionError("reading images needs Pillow: pip install 'path/to/encircle[pictures]'") from error

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=("JPEG", "PNG")) as stored:
            upright = ImageOps.exif_transpose(stored)
            if upright.mode == "I;16":  # Pillow would clip these levels instead of scaling them.
                upright = upright.point(lambda level: level / 257 + 0.5)
            image = upright.convert("L" if channels == 1 else "RGB")
    except Image.DecompressionBombError as error:
        raise OptionError("it has too many pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds of error.
        raise OptionError("it is not a readable JPEG or PNG file") from error
    size = inner = width or image.width, height or image.height
    if letterbox:
        scale = min(size[0] / image.width, size[1] / image.height)
        inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    if crop:
        scale = crop * min(image.width / size[0], image.height / size[1])
        left, top = (max(whole - scale * side, 0) / 2 for whole, side in zip(image.size, size, strict=True))
        image = image.resize(size, Image.Resampling.BILINEAR, (left, top, image.width - left, image.height - top))
    canvas = Image.new(image.mode, size, (_LETTERBOX_GREY,) * channels)
    canvas.paste(image.resize(inner, Image.Resampling.BILINEAR), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2))
    return np.asarray(canvas).reshape(size[1], size[0], channels)
