"""Each fault of the accelerator that the target avoids, on the accelerator. All of these stay on the GPU."""

import numpy as np
import pytest

from helpers.checks import floats, parse
from helpers.gpu import check_on_gpu

CONSTANTS = {
    "matrix": floats(3, 4),
    "cube": floats(2, 3, 4),
    "images": floats(2, 3, 4, 4),
    "row": floats(4),
    "channels": floats(4, 1, 1),
    "table": floats(600, 8),
    "w": floats(4, 4, 3, 3),
    "single": floats(1, 4, 3, 3),
    "pairs": floats(4, 2, 3, 3),
    "doubling": floats(8, 1, 1, 1),
    "counts": np.int32([5, -7, 3]),
    "big": np.int32(2**25 + 1),
    "two": np.float32(2),
    "minus_one": np.float32(-1),
    "minus_three": np.float32(-3),
    "low": np.float32(-1e9),
    "infinite": np.float32(-np.inf),
    "around": [0, 0, 1, 1, 0, 0, 1, 1],
    "outer": [1, 0, 0, 0, 1, 0, 1, 0],
    "ends": [0, 1, 2, 0, 2, 1],
    "repeats": [[2, 0, 1, 1]],
    "third": [2],
    "zero": 0,
    "one": 1,
}
FAULTS = {
    "constant that varies along axis 0": "(float[3,4] a, float[2,3,4] b, float[4] c) => (x, y, z) {"
    "x = Add(a, matrix) y = Mul(b, cube) z = Sub(row, c) }",
    "constant with a batch": "(float[1,1,1,1] x) => (y) { y = Mul(x, images) }",
    "constant that widens a layer": "(float[1,4,5,5] x) => (y) { c = Conv(x, single) y = Mul(c, channels) }",
    "integer constants": "(int32[2,3] i) => (x, y, z) { x = Sub(counts, i) y = Add(i, counts) z = Add(i, big) }",
    "operands of two ranks": "(float[2,3,4] a, float[3,1] b) => (y) { y = Div(b, a) }",
    "one operand twice": "(float[1,4,4] x) => (y, z) { y = MatMul(x, x) z = Less(x, x) }",
    "padding before a pool": "(float[1,4,5,5] x) => (y, z) {"
    "t = Tanh(x) p = Pad(t, around) y = MaxPool<kernel_shape=[2,2]>(p) n = Neg(x) "
    "z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(n) }",
    "pool of masked values": "(float[1,4,8] x) => (y) {"
    "t = Tanh(x) c = Less(t, two) m = Where(c, low, t) y = MaxPool<kernel_shape=[2], strides=[2]>(m) }",
    "padding with a number": "(float[1,4,5,5] x) => (y) { p = Pad(x, around, two) y = Conv(p, w) }",
    "padding of three axes": '(float[2,4,5] x) => (y, z) { y = Pad<mode="reflect">(x, ends) z = Pad(x, ends) }',
    "padding of integers, and with infinity": "(int32[2,4,5] i, float[2,4,5] x) => (y, z) {"
    "y = Pad(i, ends) z = Pad(x, ends, infinite) }",
    "padding of the batch": "(float[1,2,2,4] x) => (y) { y = Pad(x, outer) }",
    "spare channels": "(float[2,3] x) => (y, z) { a = Abs(x) l = Log(a) y = MatMul(l, matrix) z = ReduceSum(l) }",
    "small groups": "(float[1,4,5,5] x) => (y) { y = Conv<group=2>(x, pairs) }",
    "1x1 depthwise multiplier": "(float[1,4,3,3] x) => (y) { y = Conv<group=4>(x, doubling) }",
    "run-time weights": "(float[1,2,5,5] x, float[4,1,3,3] k, float[3,4] a, float[4,4] m) => (y, z) {"
    "y = Conv<group=2>(x, k) z = Gemm(a, m, row) }",
    "run-time bias": "(float[1,4,5,5] x, float[4] bias) => (y) { y = Conv(x, w, bias) }",
    "transposed convolution of an odd size": "(float[1,4,3,3] x) => (y) {"
    "y = ConvTranspose<strides=[2,2], pads=[0,0,1,1]>(x, w) }",
    "products that broadcast": "(float[2,3,2,4] q, float[2,1,4,5] k, float[3,4,2] v) => (y, z) {"
    "y = MatMul(q, k) z = MatMul(q, v) }",
    "products with a constant": "(float[2,4,3] x) => (y, z) { y = MatMul(cube, x) z = MatMul(x, cube) }",
    "blocks of a batch": "(float[2,4,2,4] x) => (y, z) {"
    "y = DepthToSpace<blocksize=2>(x) z = SpaceToDepth<blocksize=2>(x) }",
    "running sums": "(float[3,2,4] x) => (y, z) { y = CumSum(x, zero) z = CumSum<exclusive=1, reverse=1>(x, one) }",
    "vectors": "(float[3] x, float[4] v) => (y, z, p) { y = Softmax(x) z = MatMul(x, matrix) p = PRelu(v, row) }",
    "negative slope": "(float[2,4] x) => (y) { y = PRelu(x, minus_one) }",
    "negative base": "(float[2,4] x, int32[2,4] i) => (y, z) {"
    "y = Pow(x, minus_three) e = Cast<to=1>(i) z = Pow(x, e) }",
    "ties": "(float[3,9] x) => (y) { s = Sign(x) less = Sub(s, two) i = ArgMax<axis=1>(less) y = Cast<to=6>(i) }",
    "extreme of a sum": "(float[1,4,2,4] a, float[1,4,2,4] b, float[1,4,2,4] c) => (y, z) {"
    "s = Add(a, b) y = ReduceMax(s, third) t = Add(a, c) z = ReduceMin(t, third) }",
    "test for NaN": "(float[2,4] x) => (y) { r = Sqrt(x) n = IsNaN(r) y = Where(n, two, r) }",
    "wrapping cast": "(int32[4] i) => (y) { m = Mul(i, big) n = Neg(m) b = Cast<to=2>(n) y = Cast<to=1>(b) }",
    "constant tables": "(int32[2,3] i) => (y, z) { y = Gather(table, i) z = Gather<axis=1>(matrix, i) }",
    "constant table at constant places": "(int32[1,4] i, int32[1,4] j) => (y) {"
    'y = ScatterElements<axis=1, reduction="max">(i, repeats, j) }',
    "maxout": "(float[1,4,3,10] x) => (y) { a, b = Split<axis=-1, num_outputs=2>(x) y = Max(a, b) }",
    "sum of two halves": "(float[4,4,4] x) => (y) { a, b = Split<axis=1, num_outputs=2>(x) y = Add(a, b) }",
    "gated linear unit": "(float[4,4,4] x) => (y) {"
    "a, b = Split<axis=-1, num_outputs=2>(x) gate = Sigmoid(a) y = Mul(b, gate) }",
    "halves joined along another axis": "(float[1,4,3,10] x) => (y) {"
    "a, b = Split<axis=-1, num_outputs=2>(x) y = Concat<axis=1>(a, b) }",
    "halves that change places": "(float[2,8] x) => (y) {"
    "a, b = Split<axis=-1, num_outputs=2>(x) y = Concat<axis=-1>(b, a) }",
    "input that is an output": "(float[3,4] x, float[4] s) => (x, s, y) { y = Sin(x) }",
    "output that a layer reads": "(float[1,4,5,1] x) => (m, y) { m = Mul(x, two) y = Conv<pads=[1,1,1,1]>(m, w) }",
}


@pytest.mark.parametrize("text", FAULTS.values(), ids=FAULTS)
def test_fault_is_avoided(text):
    assert check_on_gpu(parse(text, **CONSTANTS)) == set()


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [2, 1, 2, 1], [3, 0, 0, 2]])
def test_minimum_over_a_depth_map(pads, half):
    pool = f"MaxPool<kernel_shape=[5,3], strides=[2,1], pads={pads}>"
    model = parse(f"(float[1,1,9,8] x) => (y) {{ n = Neg(x) m = {pool}(n) y = Neg(m) }}")
    assert check_on_gpu(model, {"x": floats(1, 1, 9, 8, low=15_000, high=60_000)}, half=half) == set()


LAYER_NORMS = {
    "LayerNormalization": "y = LayerNormalization(x, row, row)",
    "spelled out": "m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes=[-1]>(s) "
    "e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r)",
}


def offset_layer_norm(nodes):
    """Return a layer norm, and an input whose mean is far larger than its deviations."""
    model = parse(f"(float[1,3,4] x) => (y) {{ {nodes} }}", opset=17, epsilon=np.float32(1e-6), **CONSTANTS)
    return model, {"x": floats(1, 3, 4) + 300}


@pytest.mark.parametrize("nodes", LAYER_NORMS.values(), ids=LAYER_NORMS)
def test_layer_norm_of_inputs_with_an_offset(nodes):
    assert check_on_gpu(*offset_layer_norm(nodes)) == set()


QUANTIZED = {
    "strided 1x1 convolution": "k = DequantizeLinear(weights, step, centre) r = Conv<strides=[2,2]>(d, k)",
    "weights behind DEQUANTIZE": "k = DequantizeLinear(square, step, centre) s0 = Sin(d) r = MatMul(s0, k)",
    "small groups": "k = DequantizeLinear(pairs, step, centre) r = Conv<group=2>(d, k)",
    "maxout": "a, b = Split<axis=1, num_outputs=2>(d) r = Max(a, b)",
    "halves that change places": "a, b = Split<axis=1, num_outputs=2>(d) r = Concat<axis=1>(b, a)",
    "product of a batch": "t = Transpose<perm=[0,1,3,2]>(d) r = MatMul(d, t)",
}


@pytest.mark.parametrize("nodes", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_fault_is_avoided(nodes):
    codes = np.random.default_rng(0).integers(-20, 20, 16).astype(np.int8)
    model = parse(
        f"""(float[2,4,4,4] x) => (y) {{
            q = QuantizeLinear(x, step, centre) d = DequantizeLinear(q, step, centre) {nodes}
            s = QuantizeLinear(r, wide, centre) y = DequantizeLinear(s, wide, centre)
        }}""",
        weights=codes.reshape(4, 4, 1, 1),
        square=codes.reshape(4, 4),
        pairs=codes.reshape(4, 2, 2, 1),
        step=np.float32(0.03),
        wide=np.float32(0.07),
        centre=np.int8(0),
    )
    assert check_on_gpu(model, tolerance=0.03) == set()  # a tie may round the other way


PER_CHANNEL = {
    "matrix": ((4, 3), 1, "y = MatMul(x, k)"),
    "rows": ((4, 3), 0, "y = MatMul(x, k)"),
    "filters": ((3, 4, 2, 2), 0, "y = Conv(x, k)"),
    "depthwise filters": ((4, 1, 2, 2), 0, "y = Conv<group=4>(x, k)"),
    "transposed filters": ((4, 3, 2, 2), 1, "y = ConvTranspose(x, k)"),
    "vector": ((4,), 0, "y = Add(x, k)"),
}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("shape", "axis", "node"), PER_CHANNEL.values(), ids=PER_CHANNEL)
def test_weights_with_a_scale_for_each_channel(shape, axis, node, dtype, half):
    random = np.random.default_rng(0)
    model = parse(
        f"(float[1,4,4,4] x) => (y) {{ k = DequantizeLinear<axis={axis}>(codes, steps, zeros) {node} }}",
        codes=random.integers(0, 128, shape).astype(dtype),
        steps=floats(shape[axis], low=0.001, high=0.02),
        zeros=(random.integers(0, 128, shape[axis]) * (dtype == np.uint8)).astype(dtype),
    )
    assert check_on_gpu(model, half=half) == set()
