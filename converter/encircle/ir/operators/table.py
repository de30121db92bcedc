"""Defines the rows of the operator table, their traits, and helpers for their shape rules.

Passes ask for the traits of an operator, so they need no lists of names.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from encircle.errors import InvalidModelError, invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import DType
from encircle.ir.graph import Op
from encircle.ir.operators.versions import Versions, oldest_version
from encircle.ir.operators.windows import Window

Result: TypeAlias = tuple[DType, Sequence["Dim | None"]]
"""A result has a type and a shape, with None for a size that depends on the data."""
ValueRule: TypeAlias = Callable[..., Any]
ShapeRule = TypeVar("ShapeRule", bound=Callable[..., Result | list[Result]])


class UndecidedError(Exception):
    """A value rule met dynamic dimensions whose sizes would decide its answer."""


class Role(Enum):
    """Says what an input or a result is to its operator."""

    DATA = auto()
    """It has the type that the kernel computes in, and changes with it."""
    INDICES = auto()
    """It holds indices into the data."""
    OTHER = auto()
    """It is a truth value, a count or the like, whose type does not follow the data."""


class Axes(Enum):
    """Says how an operator treats axes, which decides the axis orders that it can run in and how its axes merge."""

    ELEMENTWISE = auto()
    """It works on each element alone, with NumPy's broadcasting."""
    SCALED = auto()
    """It works on each element alone, but with a `quantization` that may follow one axis."""
    ONE = auto()
    """It works along the attribute `axis`, and keeps the rank."""
    EACH = auto()
    """It has attributes with an entry for each axis."""
    EXPANDED = auto()
    """It broadcasts its input to the attribute `shape`."""
    REVERSED = auto()
    """It reverses the attribute `axes`."""
    REDUCED = auto()
    """It reduces the attribute `axes`, which stay with size 1 if `keep_dims`."""
    SEARCHED = auto()
    """It removes the attribute `axis`."""
    LAST = auto()
    """It works along the last axis of its first input. Other inputs are weights."""
    MATRICES = auto()
    """It works on the last two axes, and broadcasts the others."""
    GATHERED = auto()
    """It replaces the attribute `axis` by the axes of its indices."""
    RESHAPED = auto()
    PERMUTED = auto()
    GENERATED = auto()
    """It makes a tensor of the attribute `shape` from no input."""
    FIXED = auto()
    """Each axis has a meaning of its own, as in an image. This is always safe, as passes leave such axes alone."""


class Effect(Enum):
    """Says what an operator does to its data, which decides the other types in which it gives the same result."""

    MOVES = auto()
    """Each element of the result is an element of the data, or zero."""
    MODULAR = auto()
    """The low bits of the result depend only on the low bits of the data."""
    ORDERS = auto()
    """It only compares elements, and gives a truth value, an index or one of them."""
    COMPUTES = auto()
    """It does any other arithmetic."""
    OPAQUE = auto()
    """The type of each input and result matters by itself, so the operator is never computed in another."""


class Scales(Enum):
    """Says what the integer kernel of an operator asks of the scales of its tensors."""

    SHARED = auto()
    """It only selects elements, so inputs and results have one scale."""
    FREE = auto()
    """Each input and the result may have any scale."""
    DICTATED = auto()
    """The result has a fixed scale, or else that of the input."""
    CLAMPED = auto()
    """It is a clamp, which the range of its result often makes needless."""
    WEIGHTED = auto()
    """It is a layer, whose weights and bias have rules of their own."""
    GATED = auto()
    """It is a recurrent layer: its input and result may have any scale, and each of its weights has one."""


class Row(NamedTuple):
    """Holds what is known of an operator on all targets. A trait that is left out makes passes leave it alone."""

    infer: Callable[..., Result | list[Result]]
    """This returns the type and shape of the results. It takes the input values, and the attributes as keywords."""
    axes: Axes
    effect: Effect
    evaluate: ValueRule | None = None
    """This computes the results from arrays, to fold constants."""
    evaluate_dims: ValueRule | None = None
    """This does the same on object arrays of dimensions, to fold shape arithmetic."""
    inputs: tuple[Role, ...] = ()
    """These are the roles of the first inputs. The others are data."""
    results: tuple[Role, ...] = ()
    """These are the roles of the first results. The others are data."""
    random: bool = False
    """Two runs on the same inputs may differ."""
    copies: bool = False
    """Each element of its results is an element of its first input."""
    keeps_all: bool = False
    """Each element of its data is an element of its result."""
    fuses_clamp: bool = False
    """RELU, RELU6 or RELU_N1_TO_1 can be its attribute `activation`."""
    scales: Scales | None = None
    """This is None if the operator is never quantized."""
    channel_axis: int | None = None
    """Its weights may have a scale for each index along this axis."""
    window: Callable[[Op], Window] | None = None
    """This says what it reads of an image of known size. One that keeps to each position says that by `axes`."""
    operands: tuple[int | str, ...] = ()
    """These are TFLite's inputs, as positions among ours and names of attributes. It is empty if they are just ours."""
    options: str | None = None
    """This names its options table, without "Options". The attributes that are no operands are its fields.

    A row has one exactly where TensorFlow's converter writes one, since vendors test their importers on its files.
    """
    implied: Callable[[Op], Mapping[str, object]] | None = None
    """This gives more fields of that table: those that repeat what the tensors say, or that have one useful value."""
    versions: Versions = MappingProxyType({})


OPERATORS: dict[str, Row] = {}


def operator(
    kind: str, axes: Axes, effect: Effect, *, moves: ValueRule | None = None, **traits: Any
) -> Callable[[ShapeRule], ShapeRule]:
    """Add a row, with the decorated function as its shape rule. `moves` serves as both of its value rules."""
    traits = {"evaluate": moves, "evaluate_dims": moves} | traits

    def declare(infer: ShapeRule) -> ShapeRule:
        OPERATORS[kind] = Row(infer, axes, effect, **traits)
        return infer

    return declare


def kinds_with(*traits: Axes | Effect | Scales) -> frozenset[str]:
    """Return the kinds of the operators that have any of these traits."""
    rows = OPERATORS.items()
    return frozenset(kind for trait in traits for kind, row in rows if trait in (row.axes, row.effect, row.scales))


def version_of(op: Op) -> int:
    """Return the oldest version of TFLite's kernel that computes `op`."""
    return oldest_version(op, OPERATORS[op.kind].versions)


def common_size(a: Dim, b: Dim, what: str) -> Dim:
    """Return one of two sizes that must be equal, preferring a number to an expression."""
    invalid_unless(a == b or not dims.differ(a, b), "{} do not match: {} and {}", what, a, b)
    return b if isinstance(b, int) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            pairs = list(zip(result, (1,) * (len(result) - len(shape)) + shape, strict=True))
            for a, b in pairs:
                if isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b):
                    raise InvalidModelError(f"shapes {list(result)} and {list(shape)} do not broadcast")
            result = tuple([dims.broadcast(a, b) for a, b in pairs])
    return result


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """Return `shape` with `axis` replaced by any number of `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
