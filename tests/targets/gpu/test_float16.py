"""In float16, the accelerator's default, nothing overflows whose result fits, and no index is rounded."""

import numpy as np
import pytest

from helpers.checks import floats, parse
from helpers.gpu import check_on_gpu

LARGE = {
    "Softplus": "y = Softplus(x)",
    "Mish": "y = Mish(x)",
    "Asinh": "y = Asinh(x)",
    "RMS norm": "y = RMSNormalization(x, gain)",
    "spelled RMS norm": "s = Pow(x, two) m = ReduceMean(s, last) e = Add(m, tiny) r = Sqrt(e) y = Div(x, r)",
    "L2 norm": "y = LpNormalization(x)",
    "ReduceL2": "y = ReduceL2<keepdims=0>(x, last)",
    "layer norm": "y = LayerNormalization<epsilon=1e-12>(x, gain)",
    "unbiased deviation": "s = Mul(x, x) m = ReduceMean(s, last) v = Mul(m, two) y = Sqrt(v)",
    "complex magnitude": "s = Mul(x, x) h = Div(x, two) t = Pow(h, two) a = Add(s, t) y = Sqrt(a)",
    "squares that move before their root": "s = Mul(x, x) m = ReduceSum(s, last) t = Transpose(m) y = Sqrt(t)",
    "pooled squares": "y = LpPool<kernel_shape=[2,2]>(x)",
    "LRN": "y = LRN<size=3>(x)",
    "spelled Softplus": "h = Div(x, hundred) e = Exp(h) a = Add(e, one) y = Log(a)",
    "spelled LogSoftmax": "h = Div(x, hundred) s = Softmax(h) y = Log(s)",
    "normalize": "n = ReduceL2(x, last) c = Clip(n, tiny) y = Div(x, c)",
    "guarded logarithm": "r = Relu(x) e = Add(r, tiny) y = Log(e)",
    "huge divisor": "y = Div(x, huge)",
    "tiny factor": "y = Mul(x, minute)",
    "mask that no softmax reads": "c = Less(x, one) k = Cast<to=1>(c) m = Mul(k, huge) s = Sub(x, m) y = Sigmoid(s)",
    "instance norm": "y = InstanceNormalization(x, gain, gain)",
}


@pytest.mark.parametrize("nodes", LARGE.values(), ids=LARGE)
def test_large_values_and_a_row_of_zeros(nodes):
    numbers = {"one": 1, "two": 2, "hundred": 100, "huge": 1e5, "minute": 4e-8, "tiny": 1e-12}
    constants = {"gain": floats(4), "last": [-1]} | {name: np.float32(each) for name, each in numbers.items()}
    x = floats(1, 4, 3, 4) * 1000
    x[0, 0] = 0
    check_on_gpu(parse(f"(float[1,4,3,4] x) => (y) {{ {nodes} }}", opset=23, **constants), {"x": x}, half=True)


def test_log_sigmoid_far_below_zero():
    model = parse("(float[1,4] x) => (y) { s = Sigmoid(x) y = Log(s) }")
    check_on_gpu(model, {"x": np.float32([[-13.5, -12, 0, 20]])}, half=True)


def test_long_running_sum():
    model = parse("(float[1,5000,4] x) => (y) { y = CumSum(x, one) }", one=1)
    assert check_on_gpu(model, {"x": floats(1, 5000, 4, low=0, high=1)}, half=True) == set()


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -1e9])
def test_mask(fill):
    nodes = "hidden = Sub(one, seen) mask = Mul(hidden, fill) masked = Add(x, mask) y = Softmax(masked)"
    model = parse(
        f"(float[1,2,4,4] x, float[1,1,1,4] seen) => (y) {{ {nodes} }}", one=np.float32(1), fill=np.float32(fill)
    )
    check_on_gpu(model, {"x": floats(1, 2, 4, 4), "seen": np.float32([[[[1, 1, 0, 1]]]])}, half=True)


def test_token_ids_stay_integers():
    nodes = "t = Transpose(ids) joined = Concat<axis=0>(t, t) next = Add(joined, one) y = Gather(table, next)"
    model = parse(f"(int32[2,2] ids) => (y, next) {{ {nodes} }}", table=floats(30_000, 4), one=np.int32(1))
    assert check_on_gpu(model, {"ids": np.int32([[2049, 29_001], [4099, -3]])}, half=True) == set()


@pytest.mark.parametrize("nodes", ["y = CumSum(i, one)", "t = Transpose(i) y = MatMul(i, t)"])
def test_long_mask_is_counted_in_integers(nodes):
    start = "m = Greater(x, zero) i = Cast<to=6>(m)"
    model = parse(f"(float[2,9000] x) => (y) {{ {start} {nodes} }}", zero=np.float32(0), one=1)
    assert check_on_gpu(model, {"x": np.sign(floats(2, 9000))}, half=True) == set()
