"""Recognizes the parts of a normalization, however they are spelled: centring, a sum of squares, and its root."""

import math
from typing import NamedTuple

from encircle.ir import Op, Value, dims
from encircle.ir.operators import COPYING

FLOAT32_ROUNDING = 2.0**-22
"""Two factors that differ by this share are equal but for float32's rounding, as 1 and 3 times a third are."""
_POWERS = {"SQUARE": 2, "SQRT": 0.5, "RSQRT": -0.5}
_MOVES = COPYING - {"SPLIT", "SPLIT_V"}


class Radicand(NamedTuple):
    """Describes the operand of a root as `guard(factor * reduction(squares), epsilon)`. Each step may be missing."""

    squares: Value
    """Nothing proves that these are squares. `x` says whether they are spelled as one."""
    reduction: Op | None
    """This is a MEAN, a SUM or an AVERAGE_POOL_2D."""
    factor: float
    guard: Op | None
    """This is an ADD or a MAXIMUM with the constant `epsilon`."""
    epsilon: float
    moves: tuple[Op, ...]
    """These operators rearrange the sum on its way to the root, in this order."""

    @property
    def x(self) -> Value | None:
        """This is the tensor that is squared."""
        return base_of(self.squares, 2)

    @property
    def is_plain(self) -> bool:
        """The radicand is just a MEAN or a SUM of a square, to which an epsilon may be added."""
        is_reduced = self.reduction is not None and self.reduction.kind != "AVERAGE_POOL_2D"
        is_added = self.guard is None or self.guard.kind == "ADD"
        return is_reduced and is_added and self.factor == 1 and not self.moves and self.x is not None


class Norm(NamedTuple):
    """Describes `x / sqrt(reduction(x ** 2) + epsilon)`, where the reduction is a MEAN or a SUM that keeps its axes."""

    x: Value
    reduction: Op
    epsilon: float

    @property
    def uncentred(self) -> Value | None:
        """If `x` holds the deviations from a mean along the same axes, as in a layer norm, this is their source."""
        mean = match_centring(self.x.producer)
        return mean.inputs[0] if mean and mean.attrs == self.reduction.attrs else None


class Mean(NamedTuple):
    """Describes `factor` times the mean of `x` along `axes`."""

    x: Value
    axes: tuple[int, ...]
    factor: float


def match_norm(op: Op) -> Norm | None:
    """Return the normalization that ends in `op`, a product with an inverse root or a division by a root."""
    if op.kind not in ("DIV", "MUL") or op.activation:
        return None
    first, second = op.inputs
    if op.kind == "DIV":
        return match_root(first, second, 0.5)
    return match_root(first, second, -0.5) or match_root(second, first, -0.5)


def match_root(x: Value, root: Value, exponent: float) -> Norm | None:
    """Return the normalization of `x` if `root` is the mean or the sum of its squares, raised to `exponent`."""
    base = base_of(root, exponent)
    found = match_radicand(base) if base else None
    if found and found.reduction and found.is_plain and found.x is x and found.reduction.attrs["keep_dims"]:
        return Norm(x, found.reduction, found.epsilon)
    return None


def match_radicand(value: Value) -> Radicand:
    """Take the operand of a root apart, looking through moves and positive constant factors."""
    moves: list[Op] = []

    def unmoved(x: Value) -> Value:
        while move := x.made_by(*_MOVES):
            moves.insert(0, move)
            x = move.inputs[0]
        return x

    x, guard, epsilon, factor = unmoved(value), None, 0.0, 1.0
    if found := _made_with_scalar(x, "ADD", "MAXIMUM"):
        guard, epsilon = found
        x = unmoved(guard.inputs[0])
    while (found := _made_with_scalar(x, "MUL", "DIV")) and found[1] > 0:
        scaling, number = found
        factor = factor * number if scaling.kind == "MUL" else factor / number
        x = unmoved(scaling.inputs[0])
    reduction = x.made_by("AVERAGE_POOL_2D", "MEAN", "SUM", unfused=True)
    return Radicand(reduction.inputs[0] if reduction else x, reduction, factor, guard, epsilon, tuple(moves))


def match_centring(op: Op | None) -> Op | None:
    """Return the MEAN if `op` computes `x - mean(x)`, with the reduced axes kept."""
    if op is None or op.kind != "SUB" or op.activation:
        return None
    mean = op.inputs[1].made_by("MEAN")
    return mean if mean and mean.inputs[0] is op.inputs[0] and mean.attrs["keep_dims"] else None


def match_variance(op: Op) -> Mean | None:
    """Return `x`, the axes and the positive factor if `op` computes `factor * (mean(x ** 2) - mean(x) ** 2)`."""
    squares = _match_mean(op.inputs[0]) if op.kind == "SUB" and not op.activation else None
    if squares is None:
        return None
    scaled, factor = _unscaled(op.inputs[1])
    x, product = base_of(squares.x, 2), scaled.made_by("MUL", "SQUARE", unfused=True)
    if x is None or product is None or any(each.size != op.output.size for each in (*op.inputs, *product.inputs)):
        return None
    for mean in map(_match_mean, (product.inputs[0], product.inputs[-1])):
        if mean is None or mean.x is not x or mean.axes != squares.axes:
            return None
        factor *= mean.factor
    is_variance = factor > 0 and math.isclose(factor, squares.factor, rel_tol=FLOAT32_ROUNDING)
    return squares._replace(x=x) if is_variance else None


def base_of(power: Value, exponent: float) -> Value | None:
    """Return the tensor that `power` raises to `exponent`, however that is spelled."""
    op = power.made_by("POW", "MUL", *_POWERS, unfused=True)
    if op is None or op.inputs[0].shape != power.shape:
        return None
    if op.kind == "POW":
        found = op.inputs[1].scalar
    elif op.kind == "MUL" and op.inputs[0] is op.inputs[1]:
        found = 2
    else:
        found = _POWERS.get(op.kind)
    return op.inputs[0] if found == exponent else None


def count_of(reduction: Op) -> int:
    """Return how many elements go into each result of a reduction, or 0 if that is a dynamic dimension."""
    count = dims.product(reduction.inputs[0].shape[axis] for axis in reduction.attrs["axes"])
    return count if isinstance(count, int) else 0


def _match_mean(value: Value) -> Mean | None:
    value, factor = _unscaled(value)
    reduction = value.made_by("MEAN", "SUM")
    if reduction is None:
        return None
    count = count_of(reduction) if reduction.kind == "SUM" else 1
    return Mean(reduction.inputs[0], reduction.attrs["axes"], factor * count)


def _unscaled(x: Value) -> tuple[Value, float]:
    """Look through reshapes and constant factors, and return what they start from and the product of the factors."""
    if reshape := x.made_by("RESHAPE"):
        return _unscaled(reshape.inputs[0])
    scaling, number = _made_with_scalar(x, "DIV", "MUL") or (None, 0)
    if not (scaling and number):
        return x, 1.0
    source, factor = _unscaled(scaling.inputs[0])
    return source, factor * number if scaling.kind == "MUL" else factor / number


def _made_with_scalar(x: Value, *kinds: str) -> tuple[Op, float] | None:
    """Return the producer of `x` and its second operand, if that is one number and changes no shape."""
    op = x.made_by(*kinds, unfused=True)
    number = op.inputs[1].scalar if op and op.inputs[0].shape == x.shape else None
    return (op, number) if op and number is not None else None
