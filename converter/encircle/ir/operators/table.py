"""What the table knows of an operator: its result's type and shape, its value, and its TFLite operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import DType

Result: TypeAlias = tuple[DType, Sequence["Dim | None"]]
"""A type and a shape, with None for a size that depends on the data."""
ShapeRule = TypeVar("ShapeRule", bound=Callable[..., Result | list[Result]])


class UndecidedError(Exception):
    """A value rule met open dimensions whose sizes would decide its answer."""


@dataclass(frozen=True)
class Operator:
    infer: Callable[..., Result | list[Result]]
    """Takes the input values, and the attributes as keywords."""
    evaluate: Callable[..., Any] | None
    """The same on arrays, to fold constants."""
    evaluate_dims: Callable[..., Any] | None
    """The same on object arrays of dimensions, to fold shape arithmetic."""
    operands: tuple[int | str, ...]
    """TFLite's inputs, as places among ours and names of attributes. Empty if they are just ours."""
    random: bool


OPERATORS: dict[str, Operator] = {}


def operator(
    *kinds: str,
    evaluate: Callable[..., Any] | None = None,
    evaluate_dims: Callable[..., Any] | None = None,
    moves: Callable[..., Any] | None = None,
    operands: tuple[int | str, ...] = (),
    random: bool = False,
) -> Callable[[ShapeRule], ShapeRule]:
    """Declare operators by their shape rule. `moves` is a value rule that serves numbers and dimensions alike."""

    def declare(infer: ShapeRule) -> ShapeRule:
        OPERATORS.update(
            dict.fromkeys(kinds, Operator(infer, evaluate or moves, evaluate_dims or moves, operands, random))
        )
        return infer

    return declare


def common_size(a: Dim, b: Dim, what: str) -> Dim:
    """The plainer of two sizes that have to be equal."""
    invalid_unless(a == b or not dims.differ(a, b), "{} do not match: {} and {}", what, a, b)
    return b if isinstance(b, int) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape != result:
            pairs = list(zip(result, (1,) * (len(result) - len(shape)) + shape, strict=True))
            clash = any(isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b) for a, b in pairs)
            invalid_unless(not clash, "shapes {} and {} do not broadcast", list(result), list(shape))
            result = tuple(dims.broadcast(a, b) for a, b in pairs)
    return result


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with any number of `sizes` in the place of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
