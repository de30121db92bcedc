"""Lowers normalizations, softmax and dropout."""

from collections.abc import Callable, Iterable

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.helpers.arguments import known
from encircle.frontend.lowering.helpers.sliding_windows import Ints, channels_first, channels_last, per_channel
from encircle.ir import BOOL, FLOAT32, Builder, Value, dims
from encircle.ir.builder import axis_of


def power_of_magnitude(b: Builder, x: Value, p: float) -> Value:
    if p == 2:
        return b.mul(x, x)
    return b.emit("ABS", x) if p == 1 else b.binary("POW", b.emit("ABS", x), p)


def p_root(b: Builder, x: Value, p: float) -> Value:
    if p == 2:
        return b.emit("SQRT", x)
    return x if p == 1 else b.binary("POW", x, 1 / p)


def _moments(b: Builder, x: Value, axes: Iterable[int]) -> tuple[Value, Value, Value]:
    """Return the mean, the deviations from it, and the variance. SQUARED_DIFFERENCE would slow a layer norm by 35%."""
    mean = b.reduce("MEAN", x, axes)
    deviations = b.sub(x, mean)
    return mean, deviations, b.reduce("MEAN", b.mul(deviations, deviations), axes)


def _inverse_root(b: Builder, x: Value, epsilon: float) -> Value:
    return b.emit("RSQRT", b.add(x, epsilon))


@lowering("BatchNormalization", limits="training only from opset 14")
def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    node: Node,
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    """Lower BatchNormalization. Without `spatial` the statistics have more axes, which broadcasting covers."""
    running = []
    if training_mode:
        batch_mean, _, batch_variance = _moments(b, x, [0, *range(2, x.rank)])
        current = [b.reshape(moment, mean.shape) for moment in (batch_mean, batch_variance)]
        for old, new in zip((mean, variance), current, strict=True):
            running.append(b.add(b.mul(old, momentum), b.mul(new, 1 - momentum)))
        mean, variance = current
    else:
        unsupported_unless(not any(node.outputs[1:]), "the statistics of training are not supported before opset 14")
    factor = b.mul(scale, _inverse_root(b, variance, epsilon))
    offset = b.sub(bias, b.mul(mean, factor))
    return b.add(b.mul(x, per_channel(b, factor, x.rank)), per_channel(b, offset, x.rank)), *running


@lowering("InstanceNormalization")
def instance_normalization(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    _, deviations, variance = _moments(b, x, range(2, x.rank))
    factor = b.mul(_inverse_root(b, variance, epsilon), per_channel(b, scale, x.rank))
    return b.add(b.mul(deviations, factor), per_channel(b, bias, x.rank))


@lowering("GroupNormalization")
def group_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    node: Node,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    batch, channels, *image = x.shape
    depth = channels // num_groups
    _, deviations, variance = _moments(b, b.reshape(x, (batch, num_groups, depth, dims.product(image))), [2, 3])
    # Before opset 21 there is one scale and bias for each group.
    each = (num_groups, depth if node.opset >= 21 else 1, 1)
    factor = b.mul(_inverse_root(b, variance, epsilon), b.reshape(scale, each))
    return b.reshape(b.add(b.mul(deviations, factor), b.reshape(bias, each)), x.shape)


@lowering("LayerNormalization")
def layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    mean, deviations, variance = _moments(b, x, range(axis_of(axis, x.rank), x.rank))
    inverse = _inverse_root(b, variance, epsilon)
    scaled = b.mul(b.mul(deviations, inverse), scale)
    return b.add(scaled, bias) if bias else scaled, mean, inverse


@lowering("RMSNormalization")
def rms_normalization(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    mean_square = b.reduce("MEAN", b.mul(x, x), range(axis_of(axis, x.rank), x.rank))
    return b.mul(b.mul(x, _inverse_root(b, mean_square, epsilon)), scale)


@lowering("MeanVarianceNormalization")
def mean_variance_normalization(b: Builder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    _, deviations, variance = _moments(b, x, axes or range(x.rank))
    return b.div(deviations, b.add(b.emit("SQRT", variance), epsilon))


@lowering("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """Divide by the norm unless it is zero. L2_NORMALIZATION will not do, as it raises any norm below 1e-6 to 1e-6."""
    norm = p_root(b, b.reduce("SUM", power_of_magnitude(b, x, p), [axis]), p)
    return b.div(x, b.select(b.equal(norm, 0), 1, norm))


@lowering("LRN")
def local_response_normalization(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    invalid_unless(size > 0, "size must be positive")
    if x.rank == 4 and size % 2:
        attributes = {"radius": size // 2, "bias": bias, "alpha": alpha / size, "beta": beta}
        return channels_first(b, b.emit("LOCAL_RESPONSE_NORMALIZATION", channels_last(b, x), **attributes))
    squares = b.pad(b.mul(x, x), [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)])
    total = b.slice(squares, 1, 0, x.shape[1])
    for start in range(1, size):
        total = b.add(total, b.slice(squares, 1, start, start + x.shape[1]))
    return b.mul(x, b.binary("POW", b.add(b.mul(total, alpha / size), bias), -beta))


def _hardmax(b: Builder, x: Value) -> Value:
    winners = b.unsqueeze(b.emit("ARG_MAX", x, axis=x.rank - 1), -1)
    return b.cast(b.equal(winners, b.arange(x.shape[-1])), FLOAT32)


_ALONG_LAST_AXIS: dict[str, Callable[[Builder, Value], Value]] = {
    "Softmax": lambda b, x: b.emit("SOFTMAX", x),
    "LogSoftmax": lambda b, x: b.emit("LOG_SOFTMAX", x),
    "Hardmax": _hardmax,
}


@lowering(*_ALONG_LAST_AXIS)
def softmax_of_trailing_axes(b: Builder, x: Value, *, node: Node, axis: int = 1) -> Value:
    axis = axis_of(axis, x.rank)
    rows = b.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return b.reshape(_ALONG_LAST_AXIS[node.op_type](b, rows), x.shape)


@lowering(*_ALONG_LAST_AXIS, since=13)
def softmax(b: Builder, x: Value, *, node: Node, axis: int = -1) -> Value:
    return b.move_axis(_ALONG_LAST_AXIS[node.op_type](b, b.move_axis(x, axis, -1)), -1, axis)


@lowering("Dropout", limits="not in training mode, unless the ratio is 0")
def dropout(
    b: Builder,
    x: Value,
    rate: Value | None = None,
    training_mode: Value | None = None,
    *,
    node: Node,
    is_test: int = 0,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Value, ...]:
    if training_mode and not (rate and rate.scalar == 0):
        unsupported_unless(not known(training_mode, "training_mode"), "training mode is not supported")
    return (x, b.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)) if node.wants(1) else (x,)
