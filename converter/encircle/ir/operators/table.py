"""The rows of the operator table, and helpers for their shape rules."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from encircle.errors import InvalidModelError, invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import DType
from encircle.ir.graph import Op
from encircle.ir.operators.traits import Axes, Effect, Role, Scales
from encircle.ir.operators.versions import Versions, oldest_version

Result: TypeAlias = tuple[DType, Sequence["Dim | None"]]
"""A type and a shape, with None for a size that depends on the data."""
ValueRule: TypeAlias = Callable[..., Any]
ShapeRule = TypeVar("ShapeRule", bound=Callable[..., Result | list[Result]])


class UndecidedError(Exception):
    """A value rule met open dimensions whose sizes would decide its answer."""


class Row(NamedTuple):
    """All that is known of an operator whatever the target. A trait that is left out makes passes leave it alone."""

    infer: Callable[..., Result | list[Result]]
    """Gives the type and shape of the results. Takes the input values, and the attributes as keywords."""
    axes: Axes
    effect: Effect
    evaluate: ValueRule | None = None
    """Takes arrays for the inputs and gives the results, to fold constants."""
    evaluate_dims: ValueRule | None = None
    """The same on object arrays of dimensions, to fold shape arithmetic."""
    inputs: tuple[Role, ...] = ()
    """The roles of the first inputs. The others are data."""
    results: tuple[Role, ...] = ()
    """The roles of the first results. The others are data."""
    random: bool = False
    """Whether two runs on the same inputs may differ."""
    copies: bool = False
    """Each element of its results is an element of its first input."""
    keeps_all: bool = False
    """Each element of its data is an element of its result."""
    fuses_clamp: bool = False
    """Whether RELU, RELU6 or RELU_N1_TO_1 can be its attribute `activation`."""
    scales: Scales | None = None
    """None if it is left in float."""
    channel_axis: int | None = None
    """The axis of its weights that may have a scale for each index."""
    operands: tuple[int | str, ...] = ()
    """TFLite's inputs, as places among ours and names of attributes. Empty if they are just ours."""
    options: str | None = None
    """The name of its options table without "Options". The attributes that are no operands are its fields."""
    implied: Callable[[Op], Mapping[str, object]] | None = None
    """Gives more fields of that table: those that repeat what the tensors say, or that have one useful value."""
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
    """The oldest version of TFLite's kernel that computes `op`."""
    return oldest_version(op, OPERATORS[op.kind].versions)


def common_size(a: Dim, b: Dim, what: str) -> Dim:
    """One of two sizes that have to be equal: a number rather than an expression."""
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
    """`shape` with any number of `sizes` in the place of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
