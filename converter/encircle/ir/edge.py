"""How the inputs and outputs of a file stand for those of its source, where flags have changed their meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from encircle.ir.dtypes import FLOAT32, UINT8, Array

Size = TypeVar("Size")


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """The file's input `name` takes RGB or grey pixels with their channels last. The rest is what the source takes."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """The source takes (pixel - mean) / std. Both have an entry for each channel, in the source's order."""
    channels_first: bool
    bgr: bool = False
    letterbox: bool = False
    """Whether image files keep their proportions as they are resized."""

    def in_file_order(self, sizes: Sequence[Size]) -> tuple[Size, ...]:
        """What the source has for each axis, in the order of the file's axes."""
        return (*sizes[:-3], *sizes[-2:], sizes[-3]) if self.channels_first else tuple(sizes)

    def for_source(self, pixels: Array) -> Array:
        ordered = (pixels[..., ::-1] if self.bgr else pixels).astype(FLOAT32)
        normalized: Array = (ordered - np.array(self.mean, FLOAT32)) / np.array(self.std, FLOAT32)
        return np.moveaxis(normalized, -1, -3) if self.channels_first else normalized

    def levels(self, values: Array) -> Array:
        """The inverse of `for_source`, before any rounding."""
        restored: Array = (np.moveaxis(values, -3, -1) if self.channels_first else values) * np.array(self.std)
        return (restored + self.mean)[..., :: -1 if self.bgr else 1]

    def pixels(self, values: Array) -> Array:
        """The image that is nearest to these `values` of the source's input."""
        nearest: Array = np.clip(np.rint(np.nan_to_num(self.levels(values))), 0, 255).astype(UINT8)
        return nearest


@dataclass
class Edge:
    image: ImageInput | None = None
    counts: dict[str, dict[int, str]] = field(default_factory=dict)
    """For each padded output and its padded axes, the output that says how many rows are in use."""


def channels_come_first(shape: Sequence[object]) -> bool | None:
    """None if no image has this shape. Where both orders fit, ONNX's own wins."""
    if len(shape) not in (3, 4):
        return None
    if shape[-1] == 3 and shape[-3] != 3:
        return False
    return True if shape[-3] in (1, 3) else False if shape[-1] == 1 else None
