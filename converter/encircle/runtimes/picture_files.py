"""JPEG and PNG files as the pixels that a model takes."""

import warnings
from pathlib import Path

import numpy as np

from encircle.errors import OptionError
from encircle.ir.dtypes import Array

_SUFFIXES = (".jpg", ".jpeg", ".png")
_LETTERBOX_GREY = 114
"""What the YOLO family is trained with."""


def is_picture_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def picture_files(folder: Path) -> list[Path]:
    """Also those in subfolders, but no hidden ones, such as macOS's `._x.jpg`."""
    found = (path for path in sorted(folder.rglob("*")) if is_picture_file(path) and path.is_file())
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def read_pixels(path: Path, height: int | None, width: int | None, channels: int, *, letterbox: bool) -> Array:
    """Upright uint8 pixels with their channels last. A size of None stays as the picture has it."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise OptionError("reading pictures needs Pillow: pip install 'encircle[pictures]'") from error

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=("JPEG", "PNG")) as stored:
            upright = ImageOps.exif_transpose(stored)
            if upright.mode == "I;16":  # Pillow would clip these levels, not scale them
                upright = upright.point(lambda level: level / 257 + 0.5)
            picture = upright.convert("L" if channels == 1 else "RGB")
    except Image.DecompressionBombError as error:
        raise OptionError("it has too many pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise OptionError("it is not a readable JPEG or PNG file") from error
    size = inner = width or picture.width, height or picture.height
    if letterbox:
        scale = min(size[0] / picture.width, size[1] / picture.height)
        inner = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    canvas = Image.new(picture.mode, size, (_LETTERBOX_GREY,) * channels)
    canvas.paste(
        picture.resize(inner, Image.Resampling.BILINEAR), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2)
    )
    return np.asarray(canvas).reshape(size[1], size[0], channels)
