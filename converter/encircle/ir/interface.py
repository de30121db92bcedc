"""Records how the inputs and outputs of a file stand for those of its source, where flags have changed them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from encircle.ir.dtypes import FLOAT32, UINT8, Array

Size = TypeVar("Size")
BOX_COLUMNS = 4
BOX_REACH = 4
"""Overlaps are measured on what lies within this many widths and heights of the image's corner."""
DETECTION_CLASSES = "detection_classes"
DETECTION_OUTPUTS = ("detection_boxes", DETECTION_CLASSES, "detection_scores", "num_detections")
"""These are the names and the order that TensorFlow's own detectors have."""


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """The file's input `name` takes RGB or grey pixels, channels last. The other fields say what the source takes."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """The source takes (pixel - mean) / std. Both have an entry for each channel, in the source's order."""
    channels_first: bool
    bgr: bool = False
    letterbox: bool = False
    """Image files keep their proportions as they are resized."""
    crop: float | None = None
    """Image files are cut to this share of the largest window at their centre that has the input's proportions."""

    def in_file_order(self, sizes: Sequence[Size]) -> tuple[Size, ...]:
        """Reorder items that follow the source's axes, so that they follow the file's."""
        return (*sizes[:-3], *sizes[-2:], sizes[-3]) if self.channels_first else tuple(sizes)

    def for_source(self, pixels: Array) -> Array:
        """Return the normalized tensor that the source takes for these pixels."""
        ordered = (pixels[..., ::-1] if self.bgr else pixels).astype(FLOAT32)
        normalized: Array = (ordered - np.array(self.mean, FLOAT32)) / np.array(self.std, FLOAT32)
        return np.moveaxis(normalized, -1, -3) if self.channels_first else normalized

    def levels(self, values: Array) -> Array:
        """Undo `for_source`, without rounding to whole pixel values."""
        restored: Array = (np.moveaxis(values, -3, -1) if self.channels_first else values) * np.array(self.std)
        return (restored + self.mean)[..., :: -1 if self.bgr else 1]

    def pixels(self, values: Array) -> Array:
        """Return the uint8 image that is nearest to these `values` of the source's input."""
        nearest: Array = np.clip(np.rint(np.nan_to_num(self.levels(values))), 0, 255).astype(UINT8)
        return nearest


@dataclass(frozen=True, kw_only=True)
class Detections:
    """The file gives `DETECTION_OUTPUTS` in place of the source's `output`, which has boxes and their class scores."""

    output: str
    are_corners: bool
    """A box is x1, y1, x2, y2, and not its centre, width and height."""
    box_axis: int
    """This axis of the output holds one box and its scores."""
    has_objectness: bool
    """A factor of all class scores comes before them."""
    width: int
    height: int
    """The image has this size, in the unit of the boxes."""
    max_detections: int = 100
    min_score: float = 0.25
    max_overlap: float = 0.45
    """A box is suppressed if its intersection over union with a better one of its class is above this."""

    @property
    def first_class(self) -> int:
        """The class scores start at this index of `box_axis`."""
        return BOX_COLUMNS + self.has_objectness


@dataclass
class Interface:
    image: ImageInput | None = None
    counts: dict[str, dict[int, str]] = field(default_factory=dict)
    """This maps each padded output and axis to the output that says how many rows are in use."""
    own_buffers: list[str] | None = None
    """CompiledModel cannot size these outputs before a run. It is None if all are static, or if nobody has looked."""
    detections: Detections | None = None
    softmax: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """These outputs have a softmax along the last of the listed axes. One that lists none has a sigmoid."""


def channels_come_first(shape: Sequence[object]) -> bool | None:
    """Guess an image's layout, or return None if no image has this shape. Where both fit, ONNX's own wins."""
    if len(shape) not in (3, 4):
        return None
    if shape[-1] == 3 and shape[-3] != 3:
        return False
    if shape[-3] in (1, 3):
        return True
    return False if shape[-1] == 1 else None
