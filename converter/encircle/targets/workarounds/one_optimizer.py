"""Hides from one-optimize the patterns that the passes of its level O1 match and then rewrite wrongly.

O1 also moves and removes reshapes and transposes, so each pattern is looked for through those.
"""

from collections.abc import Callable

import numpy as np

from encircle.analysis.patterns import is_weight
from encircle.analysis.reach import downstream, looking_through, users_of
from encircle.ir import FLOAT32, INT64, Builder, Graph, Op, Value
from encircle.ir.roles import is_quantized
from encircle.passes.rewriting import Replacement, Rules, reemitted, rewrite
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import unfolded_copy

_MOVED = ("RESHAPE", "TRANSPOSE")
_ROUNDING = ("CAST", "CEIL", "FLOOR", "ROUND")
_IMAGE_AXES = 4
_FLOATS = np.finfo(FLOAT32)
_constants, _statistics = Rules(), Rules()


def o1_constants(graph: Graph, target: Target) -> None:
    """Reshape or negate the constants of ADD, MUL and DIV that O1 would fold without checking how they broadcast."""
    rewrite(graph, lambda b, op: None if is_quantized(op) else _constants(b, op))


def _tensor_and_constant(op: Op) -> tuple[Value, Value] | None:
    x, constant = sorted(op.inputs, key=lambda value: value.is_constant)
    return (x, constant) if constant.is_constant and not x.is_constant else None


def _with(b: Builder, op: Op, old: Value, new: Value) -> list[Value]:
    return b.redo(op, *(new if value is old else value for value in op.inputs))


@_constants.on("ADD", "MUL", "DIV")
def _keep_rank(b: Builder, op: Op) -> Replacement:
    """O1 loses the axes that a constant adds, and takes one number in a vector for one number per channel."""
    if not (pair := _tensor_and_constant(op)):
        return None
    x, constant = pair
    if x.rank < constant.rank:
        return _with(b, op, x, b.with_rank(x, constant.rank))
    return _with(b, op, constant, b.reshape(constant, ())) if constant.rank and constant.size == 1 else None


@_constants.on("ADD")
def _subtract_zeros(b: Builder, op: Op) -> Replacement:
    """O1 removes an ADD of zeros that broadcasts, and takes NaN for zero."""
    pair = _tensor_and_constant(op)
    if not pair or op.output.dtype != FLOAT32 or op.activation or (abs(pair[1].array) > _FLOATS.tiny).any():
        return None
    return b.sub(pair[0], -pair[1].array)


@_constants.on("ADD", "MUL")
def _stay_before_layer(b: Builder, op: Op) -> Replacement:
    """O1 folds any vector into the next FULLY_CONNECTED, also one that broadcasts the input or cancels against it."""
    pair = _tensor_and_constant(op)
    if not pair or pair[1].rank != 1 or op.output.rank == 1:
        return None
    is_read = any(user.kind == "FULLY_CONNECTED" for user in _readers(op.output, *_MOVED))
    return _with(b, op, pair[1], b.with_rank(pair[1], 2)) if is_read else None


def _readers(x: Value, *through: str) -> list[Op]:
    return list(users_of(downstream([x], lambda op: op.kind in through, subgraphs=False)))


def o1_statistics(graph: Graph, target: Target) -> None:
    """Respell the means and variances that one-optimize would merge along the wrong axes at level O1.

    The second of two MEANs drops its axes, and a MUL takes the place of SQUARE.
    """
    rewrite(graph, _statistics)


@_statistics.on("MEAN")
def _drop_axes_of_second_mean(b: Builder, op: Op) -> Replacement:
    """O1 merges two MEANs that agree in `keep_dims`, and counts the axes as if both dropped theirs."""
    first = looking_through(op.inputs[0], *_MOVED).made_by("MEAN")
    if not (first and first.attrs["keep_dims"] and op.attrs["keep_dims"]):
        return None
    return b.reshape(b.redo(op, *op.inputs, keep_dims=False)[0], op.output.shape)


@_statistics.on("SQUARE")
def _multiply_deviations(b: Builder, op: Op) -> Replacement:
    """O1 makes INSTANCE_NORM of a normalization along any axes, wherever its epsilon is added."""
    [x] = op.inputs
    deviations = x.made_by("SUB")
    if is_quantized(op) or x.rank < _IMAGE_AXES or not deviations:
        return None
    return b.mul(x, x) if looking_through(deviations.inputs[1], *_MOVED).made_by("MEAN") else None


def o1_neighbours(graph: Graph, target: Target) -> None:
    """Put a copy between two operators that one-optimize would merge wrongly at level O1.

    The sum of two layers of one input is such a pair.
    """
    for each in graph.walk():
        for op in reemitted(each):
            for find in () if is_quantized(op) else _NEIGHBOURS.get(op.kind, ()):
                if x := find(op):
                    b, inputs = Builder(each, op.origin), list(op.inputs)
                    inputs[inputs.index(x)] = unfolded_copy(b, x) if x.rank else b.maximum(x, x)
                    op.set_inputs(inputs)


def _twin_layer(op: Op) -> Value | None:
    """The sum of two FULLY_CONNECTED of one input becomes one layer, which has lost `keep_num_dims`."""
    left, right = map(_layer_behind, op.inputs)
    if not (left and right) or left.output.rank == 2 or left.inputs[1].shape != right.inputs[1].shape:
        return None
    is_twin = looking_through(left.inputs[0], *_MOVED) is looking_through(right.inputs[0], *_MOVED)
    return op.inputs[1] if is_twin else None


def _layer_behind(x: Value) -> Op | None:
    """Return the FULLY_CONNECTED that will make `x` once O1 has folded scales and shifts into it."""
    x = looking_through(x, *_MOVED)
    while (step := x.made_by("ADD", "MUL", "DIV")) and (pair := _tensor_and_constant(step)):
        x = looking_through(pair[0], *_MOVED)
    return x.made_by("FULLY_CONNECTED")


def _clamped_scale(op: Op) -> Value | None:
    """A MUL and an ADD go into the TRANSPOSE_CONV before them, without the activation of the MUL."""
    pair = _tensor_and_constant(op)
    return pair[0] if pair and op.activation and looking_through(pair[0], *_MOVED).made_by("TRANSPOSE_CONV") else None


def _transposed_int64(op: Op) -> Value | None:
    """O1 crashes as it moves a TRANSPOSE behind arithmetic with an int64 constant of four axes."""
    pair = _tensor_and_constant(op)
    if not pair or op.output.dtype != INT64 or pair[1].rank != _IMAGE_AXES:
        return None
    return pair[0] if looking_through(pair[0], "ADD", "MUL").made_by("TRANSPOSE") else None


def _scaled_in_quotient(op: Op) -> Value | None:
    """The numbers of a MUL and a DIV become one, which may overflow, tip a FLOOR, or give a scalar an axis."""
    pair = _tensor_and_constant(op)
    product = pair and looking_through(pair[0], *_MOVED).made_by("MUL")
    factors = product and _tensor_and_constant(product)
    if not (pair and factors) or op.output.dtype != FLOAT32 or (pair[1].size, factors[1].size) != (1, 1):
        return None
    factor, divisor = abs(factors[1].array.item()), abs(pair[1].array.item())
    is_normal = divisor * float(_FLOATS.tiny) < factor < divisor / float(_FLOATS.tiny)
    is_rounded = any(user.kind in _ROUNDING for user in _readers(op.output, *_MOVED, "ADD", "NEG", "SUB"))
    return pair[0] if is_rounded or not is_normal or not factors[0].rank else None


def _input_of_layer(op: Op) -> Value | None:
    """With run-time weights, any TRANSPOSE of the input is taken to swap its last two axes.

    An input of one axis cannot have a constant of two, so it gets a copy in place of what `o1_constants` does.
    """
    x = op.inputs[0]
    if x.rank == 1:
        return x if looking_through(x, *_MOVED).made_by("ADD", "MUL") else None
    is_transposed = looking_through(x, "RESHAPE", "ADD", "MUL", "ABS", "LOGISTIC", "RELU6").made_by("TRANSPOSE")
    return x if is_transposed and x.rank > 2 and not is_weight(op.inputs[1]) else None


def _filled_padding(op: Op) -> Value | None:
    """A fill before a MAX_POOL_2D becomes zero, even if a window holds nothing else. A computed fill crashes O1."""
    pad = looking_through(op.inputs[0], "TRANSPOSE").made_by("PADV2")
    if pad is None:
        return None
    only_borders = pad.output is op.inputs[0] and pad.attrs["paddings"][0] == pad.attrs["paddings"][3] == (0, 0)
    is_safe = only_borders and op.attrs["padding"] == "VALID" and pad.inputs[1].is_constant and pad.output.is_static
    return None if is_safe else op.inputs[0]


_NEIGHBOURS: dict[str, list[Callable[[Op], Value | None]]] = {
    "ADD": [_twin_layer, _transposed_int64],
    "DIV": [_scaled_in_quotient],
    "FULLY_CONNECTED": [_input_of_layer],
    "MAX_POOL_2D": [_filled_padding],
    "MUL": [_clamped_scale, _transposed_int64],
}
"""For each kind of operator, these return the input that must be copied, if there is one."""
