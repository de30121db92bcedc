"""What a row of the operator table can say about an operator. Passes ask for these, so they need no lists of names."""

from enum import Enum, auto


class Role(Enum):
    """What an input or a result is to its operator."""

    DATA = auto()
    """Has the type that the kernel computes in, and changes with it."""
    INDICES = auto()
    """Places in the data."""
    OTHER = auto()
    """A truth value, a count or the like, whose type does not follow the data."""


class Axes(Enum):
    """How an operator treats axes. That decides which axis orders it can run in, and how its axes can be merged."""

    ELEMENTWISE = auto()
    """Each element alone, with NumPy's broadcasting."""
    SCALED = auto()
    """Each element alone, but with a `quantization` that may follow one axis."""
    ONE = auto()
    """Works along the attribute `axis`, and keeps the rank."""
    EACH = auto()
    """Has attributes with an entry for each axis."""
    EXPANDED = auto()
    """Broadcasts its input to the attribute `shape`."""
    REVERSED = auto()
    """Reverses the attribute `axes`."""
    REDUCED = auto()
    """Reduces the attribute `axes`, which stay with size 1 if `keep_dims`."""
    SEARCHED = auto()
    """Removes the attribute `axis`."""
    LAST = auto()
    """Works along the last axis of its first input. Other inputs are weights."""
    MATRICES = auto()
    """Works on the last two axes, and broadcasts the others."""
    GATHERED = auto()
    """Puts the axes of its indices in the place of the attribute `axis`."""
    RESHAPED = auto()
    PERMUTED = auto()
    GENERATED = auto()
    """Makes a tensor of the attribute `shape` from no input."""
    FIXED = auto()
    """Each axis has a meaning of its own, as in an image. Always safe: passes leave the axes as they are."""


class Effect(Enum):
    """What an operator does to the values of its data. That decides in which other types it gives the same result."""

    MOVES = auto()
    """Each element of the result is an element of the data, or zero."""
    MODULAR = auto()
    """The low bits of the result depend only on the low bits of the data."""
    ORDERS = auto()
    """Only compares elements, and gives a truth value, a place or one of them."""
    COMPUTES = auto()
    """Any other arithmetic."""
    OPAQUE = auto()
    """The type of each input and result matters by itself, so the operator is never computed in another."""


class Scales(Enum):
    """What the integer kernel of an operator asks of the scales of its tensors."""

    SHARED = auto()
    """It only selects elements, so inputs and results have one scale."""
    FREE = auto()
    """Each input and the result may have any scale."""
    DICTATED = auto()
    """The result has a fixed scale, or else that of the input."""
    CLAMPED = auto()
    """A clamp, which the range of its result often makes needless."""
    WEIGHTED = auto()
    """A layer, whose weights and bias have rules of their own."""
    GATED = auto()
    """A recurrent layer: its input and result may have any scale, and each of its weights has one."""
