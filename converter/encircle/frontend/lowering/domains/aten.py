"""Lowers the PyTorch operators that its exporter falls back to. A node of type ATen goes by `ATen::operator`.

Arguments come as attributes where the exporter knew the operator, and else as inputs in PyTorch's order.
"""

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.domains.detector_plugins import grid_sampler
from encircle.frontend.lowering.domains.microsoft_fused import triangle
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node, lower_as
from encircle.frontend.lowering.families.normalization import layer_normalization
from encircle.frontend.lowering.helpers.arguments import ints, known, single
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.ir import FLOAT32, INT32, Builder, Value
from encircle.ir.builder import axis_of


def _number(argument: Value | None, what: str) -> float:
    invalid_unless(argument and argument.size == 1, "{} must be one number", what)
    assert argument
    return float(known(single(argument, what), what).item())


@lowering("ATen::layer_norm")
def layer_norm(
    b: Builder, x: Value, *rest: Value | None, cudnn_enable: int = 0, eps: float = 1e-5, normalized_shape: Ints = ()
) -> Value:
    first, second, third, fourth = (*rest, None, None, None, None)[:4]
    if normalized_shape:
        count, weight, bias = len(normalized_shape), first, second
    else:
        invalid_unless(first, "normalized_shape is missing")
        assert first
        count, weight, bias, eps = len(b.as_dims(first)), second, third, _number(fourth, "eps")
    return layer_normalization(b, x, weight or b.constant(1, FLOAT32), bias, axis=-count, epsilon=eps)[0]


@lowering("ATen::group_norm")
def group_norm(
    b: Builder,
    x: Value,
    *rest: Value | None,
    node: Node,
    cudnn_enabled: int = 0,
    eps: float = 1e-5,
    num_groups: int = 0,
) -> Value:
    first, second, third, fourth = (*rest, None, None, None, None)[:4]
    weight, bias = (first, second) if num_groups else (second, third)
    if not num_groups:
        num_groups, eps = int(_number(first, "num_groups")), _number(fourth, "eps")
    invalid_unless(x.rank > 1 and num_groups > 0, "{} does not make {} groups", x, num_groups)
    weight, bias = weight or b.full(x.shape[1:2], 1, FLOAT32), bias or b.full(x.shape[1:2], 0, FLOAT32)
    return lower_as(b, node, "GroupNormalization", x, weight, bias, num_groups=num_groups, epsilon=eps, opset=21)


@lowering("ATen::grid_sampler", "ATen::grid_sampler_2d", limits="floats only")
def sampler(b: Builder, x: Value, grid: Value, interpolation: Value, padding: Value, align_corners: Value) -> Value:
    mode, padding_mode, aligned = (int(_number(each, "a mode")) for each in (interpolation, padding, align_corners))
    return grid_sampler(b, x, grid, align_corners=aligned, interpolation_mode=mode, padding_mode=padding_mode)


@lowering("ATen::triu", "ATen::tril")
def triu_or_tril(b: Builder, x: Value, diagonal: Value | None = None, *, node: Node) -> Value:
    return triangle(b, x, diagonal, upper=node.op_type.endswith("triu"))


@lowering("ATen::cumsum")
def cumsum(b: Builder, x: Value, axis: Value | None = None, *, node: Node, dim: int = 0) -> Value:
    return lower_as(b, node, "CumSum", x, axis or b.constant(dim, INT32))


@lowering("ATen::embedding")
def embedding(b: Builder, table: Value, indices: Value, *for_training: Value | None) -> Value:
    return b.gather(table, indices, 0)


@lowering("ATen::unfold", limits="constant arguments")
def unfold(b: Builder, x: Value, *arguments: Value, dimension: int = 0, size: int = 0, step: int = 0) -> Value:
    if len(arguments) == 3:
        dimension, size, step = (int(_number(argument, "an argument")) for argument in arguments)
    invalid_unless(size > 0 and step > 0, "size and step must be positive")
    axis = axis_of(dimension, x.rank)
    starts = b.mul(positions(b, (x.shape[axis] - size) // step + 1, 0, 2), step)
    return b.move_axis(b.gather(x, b.add(starts, b.arange(size)), axis), axis + 1, -1)


@lowering("ATen::roll", limits="constant shifts along named axes")
def roll(b: Builder, x: Value, shifts: Value, axes: Value) -> Value:
    unsupported_unless(shifts.size == axes.size, "a roll of the flattened tensor is not supported")
    for shift, axis in zip(ints(b.cast(shifts, INT32), "shifts"), ints(b.cast(axes, INT32), "dims"), strict=True):
        size = x.shape[axis_of(axis, x.rank)]
        cut = -shift % size if size != 0 else 0
        x = b.reshape(b.concat([b.slice(x, axis, cut, size), b.slice(x, axis, 0, cut)], axis), x.shape)
    return x
