"""A large array for a dynamic first dimension is run in parts only if the model computes its rows apart."""

import tracemalloc

import numpy as np
import pytest

import encircle
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.reading import read
from encircle.quantization.measuring.samples import rows_are_independent
from helpers.checks import floats, parse
from helpers.quantized import least_sqnr

CONSTANTS = {
    "w": floats(4, 4, 3),
    "m": floats(8, 8),
    "first": [0],
    "last": [-1],
    "flat": [-1, 8],
    "one": [1],
    "end": [9**9],
}
APART = {
    "c = Conv(x, w)  g = GlobalAveragePool(c)  y = Flatten(g)": True,
    "t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  y = Softmax(s)": True,
    "r = Reshape(x, flat)  p = MatMul(r, m)  y = ReduceMean(p, last)": True,
    "t = Transpose<perm = [1, 0, 2]>(x)  y = Tanh(t)": True,
    "s = ReduceSum(x, first)  y = Sub(x, s)": False,
    "y = Softmax<axis = 0>(x)": False,
    "y = Slice(x, one, end, first)": False,
    "y = Concat<axis = 0>(x, x)": False,
    "r = Reshape(x, flat)  y = Gemm<transB = 1>(r, r)": False,
    "t = Transpose<perm = [2, 1, 0]>(x)  y = Conv<pads = [1, 1]>(t, w)": False,
    "y = LSTM<hidden_size = 2>(x, lw, lr)": False,
}


@pytest.mark.parametrize(("body", "is_batch"), APART.items())
def test_a_batch_is_told_from_a_length(body, is_batch):
    model = parse(f"(float[N,4,8] x) => (y) {{ {body} }}", lw=floats(1, 8, 8), lr=floats(1, 8, 2), **CONSTANTS)
    assert rows_are_independent(lower(read(model), frozenset())) == is_batch


def test_a_sequence_that_fits_is_one_sample(tmp_path):
    model = parse("(float[t,1,8] x) => (y) { s = ReduceSum(x, first)  y = Add(x, s) }", first=[0])
    feeds = {"x": floats(5000, 1, 8, low=0, high=1)}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds).output
    assert least_sqnr(path, model, feeds) > 30


def test_memory_does_not_follow_a_batch(tmp_path):
    model, data = parse("(float[N,8192] x) => (y) { y = Abs(x) }"), floats(500, 8192)
    np.save(tmp_path / "data.npy", data)
    encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=data[:1])  # for its imports
    tracemalloc.start()
    encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=tmp_path / "data.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 4
    assert least_sqnr(tmp_path / "model.tflite", model, {"x": data}) > 35
