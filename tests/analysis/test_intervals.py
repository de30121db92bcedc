"""Each interval holds what onnxruntime computes, at any magnitude, and is as narrow as passes rely on."""

import math

import numpy as np
import pytest

from encircle.analysis.intervals import Intervals
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.reading import read
from helpers.checks import floats, parse, run_onnx

INF = math.inf
CONSTANTS = {"w": np.float32([[1, -2]] * 4), "one": np.float32(1), "six": np.float32(6), "gamma": np.ones(4, "f4")}


@pytest.mark.parametrize(
    ("body", "low", "high"),
    [
        ("y = MatMul(x, w)", -INF, INF),
        ("y = Relu(x)", 0, INF),
        ("a = Mul(x, x) y = Add(a, one)", 1, INF),
        ("a = Sigmoid(x) y = Mul(x, a)", -0.2785, INF),
        ("y = HardSwish(x)", -0.375, INF),
        ("y = Clip(x, one, six)", 1, 6),
        ("a = Tanh(x) y = MatMul(a, w)", -8, 8),
        ("a = Sin(x) b = Mul(a, six) y = LeakyRelu<alpha=0.5>(b)", -3, 6),
        ("a = Abs(x) b = Add(a, one) y = Div(six, b)", 0, 6),
        ("a = Tanh(x) y = Div(one, a)", -INF, INF),
        ("a = Softmax(x) y = ReduceSum(a)", 0, 32),
        ("y = LayerNormalization(x, gamma)", -2, 2),
        ("a = Cos(x) b = Mul(a, six) y = Cast<to=6>(b)", -6, 6),
        ("y = ArgMax(x)", 0, 32),
    ],
)
def test_interval(body, low, high):
    model = parse(f"(float[8,4] x) => (y) {{ {body} }}", **CONSTANTS)
    found = Intervals().of(lower(read(model), frozenset()).outputs[0])
    assert found == pytest.approx((low, high))
    for scale in (1e-6, 1, 1e9):
        [y] = run_onnx(model, {"x": floats(8, 4) * np.float32(scale)})
        assert low - 1e-5 <= y.min() and y.max() <= high + 1e-5
