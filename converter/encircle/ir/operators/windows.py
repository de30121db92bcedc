"""Says which rows and columns of its input an operator on images reads for each position of its result."""

from enum import Enum, auto
from typing import NamedTuple


class Slide(NamedTuple):
    """Along one axis, the result at `i` reads `reach` elements from `i * stride - before` on."""

    reach: int = 1
    stride: int = 1
    before: int = 0


class Border(Enum):
    """Says what an operator does where its window lies outside the input."""

    ZEROS = auto()
    """It reads zeros, so that a PAD and VALID give the same."""
    SKIPPED = auto()
    """It leaves those elements out."""
    FILLED = auto()
    """It is itself a padding, by its attribute `paddings`."""


class Window(NamedTuple):
    """Describes an operator whose tensors are [batch, height, width, channels]. The default is a single position."""

    slides: tuple[Slide, ...] = (Slide(), Slide())
    """These are for the height and the width."""
    border: Border = Border.ZEROS
