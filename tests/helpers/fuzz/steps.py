"""The ways in which a random graph grows. Each takes the graph and a tensor, and adds a node or a few."""

import math

import numpy as np
from onnx import TensorProto

from helpers.fuzz import magnitudes
from helpers.fuzz.measure import Unfit

STEPS = []


def step(weight, kinds="f", ranks=range(1, 7)):
    def register(function):
        STEPS.append((function, weight, kinds, ranks))
        return function

    return register


def some_axis(g, x):
    return g.randrange(-x.rank, x.rank)


def some_axes(g, x):
    return [axis - x.rank * g.chance(0.3) for axis in g.sample(range(x.rank), g.randint(1, min(x.rank, 3)))]


def fixed(size):
    if size is None:
        raise Unfit
    return size


def constant_for(g, x):
    """A scalar, one number for each index of an axis, or any other shape that broadcasts."""
    is_extreme = x.dtype.kind == "f" and g.extreme(0.5)
    if not x.rank or g.chance(0.35):
        if is_extreme:
            return magnitudes.operand(g, x, [])
        return np.asarray(g.choice([0, 1, 1, -1, 2, 3, 6, 0.5, 1 / 6, g.gauss(0, 1)]), x.dtype)
    kept = (
        [g.choice([1 % x.rank, g.randrange(x.rank)])] if g.chance(0.7) else [axis % x.rank for axis in some_axes(g, x)]
    )
    shape = [size if size and axis in kept else 1 for axis, size in enumerate(x.shape)]
    shape = shape[g.randint(0, min(kept)) :]
    return magnitudes.operand(g, x, shape) if is_extreme else g.floats(*shape, spread=1.5).astype(x.dtype)


def partner(g, x, fits=None):
    """Another tensor of this type, by default one that broadcasts with `x`."""

    def broadcasts(y):
        return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

    return g.choice([y for y in g.tensors if y is not x and y.dtype == x.dtype and (fits or broadcasts)(y)] or [x])


def window(g, x):
    kernel = [g.randint(1, 3) for _ in x.shape[2:]]
    attributes = {"kernel_shape": kernel, "strides": [g.choice([1, 1, 2]) for _ in kernel]}
    if g.chance(0.2):
        return attributes | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = [size // 2 for size in kernel * 2] if g.chance(0.5) else [g.randrange(size) for size in kernel * 2]
    return attributes | {"pads": pads}


@step(12, ranks=(3, 4, 5))
def conv(g, x):
    channels, attributes = fixed(x.shape[1]), window(g, x)
    group = g.choice([1, 1, channels, 1 if channels % 2 else 2])
    if "pads" in attributes and g.chance(0.2):
        attributes["dilations"] = [g.randint(1, 2) for _ in x.shape[2:]]
    count = g.choice([channels, group * g.randint(1, 4)])
    shape = count, channels // group, *attributes["kernel_shape"]
    weights = magnitudes.weights(g, x, *shape, spread=math.prod(shape[1:]) ** -0.5)
    g.add("Conv", x, weights, *[magnitudes.bias(g, count)] * g.chance(0.7), group=group, **attributes)


@step(2, ranks=(3, 4))
def transposed_conv(g, x):
    attributes, count = window(g, x), g.randint(1, 4)
    attributes.pop("auto_pad", None)
    weights = magnitudes.weights(g, x, x.shape[1], count, *attributes["kernel_shape"], spread=0.5)
    g.add("ConvTranspose", x, weights, *[magnitudes.bias(g, count)] * g.chance(0.5), **attributes)


@step(5, ranks=(3, 4))
def pool(g, x):
    if g.chance(0.2):
        return g.add(g.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    attributes = window(g, x)
    smallest = np.min([array.shape[2:] for array in x.values], axis=0)
    if (smallest < np.maximum(attributes["kernel_shape"], 2)).any():
        raise Unfit  # onnxruntime rounds the count of windows up to 1, where ONNX has none
    if "auto_pad" in attributes:
        attributes["strides"] = np.minimum(attributes["strides"], attributes["kernel_shape"]).tolist()
    else:
        attributes["ceil_mode"] = int(g.chance(0.2) and not _last_window_starts_in_padding(x, **attributes))
    if g.chance(0.5):
        return g.add("MaxPool", x, **attributes)
    return g.add("AveragePool", x, count_include_pad=g.randint(0, 1), **attributes)


def _last_window_starts_in_padding(x, kernel_shape, strides, pads):
    """onnxruntime drops such a window but infers shapes with it, and may then not load the whole graph."""
    before, after = np.reshape(pads, (2, -1))
    ends = before + [array.shape[2:] for array in x.values]
    return (np.ceil((ends + after - kernel_shape) / strides) * strides >= ends).any()


@step(2, ranks=(4,))
def resize(g, x):
    scales = np.float32([1, 1, g.choice([2, 3, 0.5]), g.choice([1, 2])])
    mode, transform = g.choice([("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")])
    g.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=transform, nearest_mode="floor")


@step(1, ranks=(4,))
def move_depth(g, x):
    if g.chance(0.5):
        return g.add("SpaceToDepth", x, blocksize=2)
    return g.add("DepthToSpace", x, blocksize=2, mode=g.choice(["DCR", "CRD"]))


@step(10, "fib", range(2, 7))
def transpose(g, x):
    axes = list(range(x.rank))
    usual = [[0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]], [*axes[:-2], axes[-1], axes[-2]]]
    g.add("Transpose", x, perm=g.choice([*usual, g.sample(axes, x.rank), g.sample(axes, x.rank)]))


@step(8, "fib")
def reshape(g, x):
    """Merges neighbours or splits an axis, and now and then regroups everything."""
    shape, axis = x.shape, g.randrange(x.rank)
    if None not in shape and g.chance(0.2):
        return g.add("Reshape", x, g.sample(shape, x.rank))
    if g.chance(0.5):
        middle, end = [-1], axis + g.randint(2, 3)
    else:
        factor = g.choice([size for size in (1, 2, 3, 4) if (shape[axis] or 1) % size == 0])
        middle, end = g.sample([factor, -1], 2), axis + 1
    before = [0 if size is None or g.chance(0.2) else size for size in shape[:axis]]
    if None not in shape[end:]:
        return g.add("Reshape", x, [*before, *middle, *shape[end:]])
    sizes = g.add("Concat", [*before, *middle], g.add("Shape", x, start=end), axis=0)
    return g.add("Reshape", x, sizes)


@step(4, "fib")
def change_rank(g, x):
    if 1 in x.shape and g.chance(0.6):
        return g.add("Squeeze", x, [g.choice([axis for axis, size in enumerate(x.shape) if size == 1])])
    if g.chance(0.5):
        return g.add("Flatten", x, axis=some_axis(g, x))
    return g.add("Unsqueeze", x, [g.randint(-x.rank - 1, x.rank)])


@step(14, "fi", range(7))
def arithmetic(g, x):
    op_type = g.choice(["Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"])
    operands = [x, partner(g, x) if g.chance(0.5) else constant_for(g, x)]
    if g.chance(0.3):
        operands.reverse()
    if op_type == "Div" and not all(np.all(array) for array in getattr(operands[1], "values", [operands[1]])):
        raise Unfit
    g.add(op_type, *operands)


@step(9, ranks=range(7))
def activation(g, x):
    plain = ["Relu"] * 4 + ["Sigmoid", "Tanh", "Abs", "Neg", "Exp", "Erf", "HardSwish", "Softplus", "Sin", "Floor"]
    g.add(g.choice([*plain, "LeakyRelu", "Elu", "HardSigmoid", "Softsign", "Mish", "Identity"]), x)


@step(4, ranks=range(7))
def function(g, x):
    """The rarer functions, most of which are lowered to several operators."""
    if g.chance(0.15):
        return g.add("Gelu", x, approximate=g.choice(["none", "tanh"]))
    if g.chance(0.25):
        return g.add(g.choice(["Log", "Sqrt", "Reciprocal"]), g.add("Abs", x))
    if g.chance(0.2):
        return g.add("Pow", g.add("Abs", x), g.choice([3.0, -2.0, 1.5, -0.5, 0.3, 1 / 2.4]))
    if g.chance(0.1):
        return g.add("Mod", x, constant_for(g, x), fmod=1)
    rare = ["Cos", "Tan", "Atan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Ceil", "Round", "Sign"]
    return g.add(g.choice(rare), x)


@step(5)
def composed_activation(g, x):
    """What exporters spell out, and near misses of it."""
    match g.randrange(7):
        case 0 | 1:
            g.add("Clip", x, *g.choice([(0.0, 6.0), (-1.0, 1.0), (0.0, 1.0), (0.0, None), (None, 0.5), (-0.5, 6.0)]))
        case 2:
            g.add("Mul", x, g.add(g.choice(["Sigmoid", "HardSigmoid"]), x))
        case 3:
            gate = g.add("Clip", g.add("Add", x, g.choice([3.0, 3.0, 2.0])), 0.0, 6.0)
            g.add("Div", g.add("Mul", x, gate), g.choice([6.0, 6.0, 5.0]))
        case 4:
            gate = g.add("Add", g.add("Erf", g.add("Div", x, g.choice([2**0.5, 2**0.5, 1.5]))), 1.0)
            g.add("Mul", g.add("Mul", x, gate), g.choice([0.5, 0.5, 1.0]))
        case 5:
            g.add("PRelu", x, constant_for(g, x))
        case 6:
            g.add("Sqrt", g.add("Add", g.add("Pow", x, 2.0), 0.5))


@step(5, "fib")
def slice_(g, x):
    axes = some_axes(g, x)
    spans = [(0, 2**63 - 1, 1), (1, 99, 1), (0, -1, 1), (0, 1, 1), (-2, 99, 1), (0, 99, 2), (1, 99, 2), (-1, -99, -1)]
    starts, ends, steps = zip(*g.choices([*spans, (2, 0, -1), (1, 3, 1)], k=len(axes)), strict=True)
    g.add("Slice", x, starts, ends, axes, steps)


@step(5, "fib")
def concat(g, x):
    axis = some_axis(g, x)

    def fits(y):
        return y.rank == x.rank and np.delete(y.shape, axis).tolist() == np.delete(x.shape, axis).tolist()

    parts = [x, *(partner(g, x, fits) for _ in range(g.randint(1, 2)))]
    g.add("Concat", *g.sample(parts, len(parts)), axis=axis)


@step(3, "fi")
def split(g, x):
    axis = some_axis(g, x)
    if g.chance(0.5):
        return g.add("Split", x, outputs=2, num_outputs=2, axis=axis)
    first = g.randint(1, size := fixed(x.shape[axis]))
    return g.add("Split", x, [first, size - first], outputs=2, axis=axis)


@step(4, "fi")
def pad(g, x):
    axes, mode = some_axes(g, x), g.choice(["constant"] * 4 + ["reflect", "edge"])
    axes = list(range(2, x.rank)) if x.rank > 2 and g.chance(0.5) else axes
    pads = [g.choice([0, 1, 1, 2, -(mode == "constant")]) for _ in axes * 2]
    if mode == "reflect" and any(array.shape[axis] <= max(pads) for array in x.values for axis in axes):
        raise Unfit
    g.add("Pad", x, pads, g.choice([None, None, np.asarray(g.choice([0, -2]), x.dtype)]), axes, mode=mode)


@step(2, "fib")
def gather(g, x):
    axis = some_axis(g, x)
    size = min(array.shape[axis] for array in x.values)
    indices = g.numbers.integers(-size, size, g.choice([(), (1,), (3,), (2, 2)]))
    g.add("Gather", x, np.arange(size)[g.randint(0, 1) :] if g.chance(0.3) else indices, axis=axis)


@step(3)
def order(g, x):
    """Sorts, and then reads or writes another tensor in that order."""
    axis = some_axis(g, x)
    count = g.randint(1, min(array.shape[axis] for array in x.values))
    values = g.add("TopK", x, [count], outputs=2, axis=axis, largest=g.randint(0, 1))
    places, other = g.tensors[-1], partner(g, x, lambda y: y.shape == x.shape)
    if g.chance(0.4):
        g.add("GatherElements", other, places, axis=axis)
    elif g.chance(0.6):
        g.add("ScatterElements", other, places, values, axis=axis, reduction=g.choice(["none", "add", "max"]))


@step(2)
def count_along(g, x):
    """Arithmetic on a size, in floats as exporters spell a scale."""
    size = g.add("Gather", g.add("Shape", x), some_axis(g, x))
    if g.chance(0.5):
        size = g.add("Cast", g.add("Mul", g.add("Cast", size, to=TensorProto.FLOAT), 1.5), to=TensorProto.INT64)
    steps = g.add("Cast", g.add("Range", 0, size, g.randint(1, 2)), to=TensorProto.FLOAT)
    g.add("Add", x, g.add("ReduceMean", steps))


@step(2, "fi")
def repeat(g, x):
    if g.chance(0.5):
        return g.add("Tile", x, [g.choice([1, 1, 2]) for _ in x.shape])
    return g.add("Expand", x, [2] * g.chance(0.2) + [g.randint(1, 3) if size == 1 else 1 for size in x.shape])


@step(6, "fi")
def reduce(g, x):
    kinds = ["Sum", "Max", "Min"] + ["Mean", "Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp"] * (
        x.dtype.kind == "f"
    )
    kinds += ["Prod"] * (x.dtype.kind == "f" and x.values[-1].size < 500)  # a longer one overflows in some orders
    if g.chance(0.1):
        return g.add("CumSum", x, some_axis(g, x), reverse=g.randint(0, 1), exclusive=g.randint(0, 1))
    return g.add(f"Reduce{g.choice(kinds)}", x, some_axes(g, x), keepdims=int(g.chance(0.6)))


@step(8)
def product(g, x):
    count = g.choice([x.shape[-1] or 2, g.randint(1, 5)])
    if x.rank == 2 and g.chance(0.5):
        weights = magnitudes.weights(g, x, count, x.shape[1], spread=0.5)
        bias = magnitudes.bias(g, *g.choice([(count,), (1, count), ()]))
        return g.add("Gemm", x, weights, bias, transB=1, alpha=g.choice([1.0, 0.5]), beta=g.choice([1.0, 2.0]))
    if x.rank == 1 or g.chance(0.45):
        return g.add("MatMul", x, magnitudes.weights(g, x, x.shape[-1], count, spread=0.5))
    if g.chance(0.25):
        return g.add("MatMul", magnitudes.weights(g, x, count, x.shape[-2], spread=0.5), x)
    if g.chance(0.5):
        return g.add("MatMul", x, partner(g, x, lambda y: y.rank > 1 and y.shape[-2] == x.shape[-1]))
    y = partner(g, x, lambda y: y.shape == x.shape)
    return g.add("MatMul", x, g.add("Transpose", y, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))


@step(3)
def softmax(g, x):
    g.add(g.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=some_axis(g, x))


@step(6, ranks=range(2, 6))
def normalization(g, x):
    if g.chance(0.35):
        axis = g.choice([-1, -1, -2])
        return g.add("LayerNormalization", x, g.floats(*x.shape[axis:]), g.floats(*x.shape[axis:]), axis=axis)
    scale, bias, mean, variance = (magnitudes.bias(g, x.shape[1]) for _ in range(4))
    if g.chance(0.25):
        return g.add("InstanceNormalization", x, scale, bias)
    return g.add("BatchNormalization", x, scale, bias, mean, np.abs(variance) + 0.5)


@step(2, "fi")
def compare(g, x):
    g.add(g.choice(["Greater", "Less", "GreaterOrEqual", "Equal"]), x, g.choice([partner(g, x), constant_for(g, x)]))


@step(2)
def to_integers(g, x):
    if g.chance(0.5):
        return g.add(g.choice(["ArgMax", "ArgMin"]), x, axis=some_axis(g, x), keepdims=g.randint(0, 1))
    return g.add("Cast", g.add("Mul", x, 3.0), to=g.choice([TensorProto.INT32, TensorProto.INT64]))


@step(12, "ib", range(7))
def to_floats(g, x):
    g.add("Cast", x, to=TensorProto.FLOAT)


@step(12, "b", range(7))
def logic(g, x):
    if g.chance(0.4):
        return g.add(g.choice(["And", "Or", "Xor"]), x, g.add("Not", partner(g, x)))
    chosen = g.choice([y for y in g.tensors if y.dtype.kind != "b" and y.shape == x.shape] or g.tensors[:1])
    return g.add("Where", x, chosen, g.choice([partner(g, chosen), constant_for(g, chosen)]))
