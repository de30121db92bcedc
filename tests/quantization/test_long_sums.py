"""No input within the calibrated range overflows an accumulator."""

import numpy as np
import pytest

import encircle
from helpers.checks import parse, run_litert
from helpers.quantized import float_operators, least_sqnr, run_on_floats

CASES = {
    "mean of an image": ("int16x8", (1, 1, 512, 512), "y = GlobalAveragePool(x)"),
    "mean of a prime length": ("int16x8", (1, 200003), "y = ReduceMean(x)"),
    "sum": ("int16x8", (1, 200003), "y = ReduceSum(x)"),
    "pool": ("int16x8", (1, 1, 400, 800), "y = AveragePool<kernel_shape = [400, 400], strides = [400, 400]>(x)"),
    "layer without a bias": ("int16x8", (1, 2048), "y = MatMul(x, w)"),
    "layer": ("int8", (1, 100001), "p = MatMul(x, w)  y = Relu(p)"),
    "convolution": ("int8", (1, 25000, 2, 2), "y = Conv(x, kernel)"),
    "mean in 8 bits": ("int8", (1, 1, 3000, 3000), "y = GlobalAveragePool(x)"),
}


def convert(folder, mode, shape, body, declared=None, **options):
    constants = {"w": np.ones((shape[-1], 2), np.float32), "kernel": np.ones((2, 25000, 2, 2), np.float32)}
    model = parse(f"(float{declared or list(shape)} x) => (y) {{ {body} }}", **constants)
    samples = [{"x": np.full(shape, level, np.float32)} for level in (0.3, 1)]
    path = encircle.convert(model, folder / "model.tflite", quantize=mode, calibration=samples, **options).output
    return path, least_sqnr(path, model, {"x": np.full(shape, 0.98, np.float32)})


@pytest.mark.parametrize("case", CASES)
def test_a_long_sum_is_right_in_integers(tmp_path, case):
    path, decibels = convert(tmp_path, *CASES[case], **({"target": "micro"} if case == "sum" else {}))
    assert decibels > 35
    assert not float_operators(path)


def test_a_long_product_is_split(tmp_path):
    model = parse("(float[4,50001] x, float[50001,4] z) => (y) { y = MatMul(x, z) }")
    random = np.random.default_rng(0)
    feeds = {"x": random.random((4, 50001), np.float32) - 0.5, "z": random.random((50001, 4), np.float32) - 0.5}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=[feeds]).output
    assert least_sqnr(path, model, feeds) > 30
    assert not float_operators(path)


def test_an_int16_mean_of_dynamic_length_stays_in_float(tmp_path):
    path, decibels = convert(tmp_path, "int16x8", (1, 200003), "y = ReduceMean(x)", "[1,N]")
    assert decibels > 35
    assert float_operators(path) == ["MEAN"]


def test_a_long_sum_of_a_quantized_source_is_computed_in_float(tmp_path):
    text = """(float[1,100001] x) => (y) {
        q = QuantizeLinear(x, small, lowest)  d = DequantizeLinear(q, small, lowest)  v = DequantizeLinear(w, small)
        p = MatMul(d, v)  r = QuantizeLinear(p, large, lowest)  y = DequantizeLinear(r, large, lowest)
    }"""
    scales = {"small": np.float32(1 / 255), "large": np.float32(200), "lowest": np.int8(-128)}
    model = parse(text, w=np.full((100001, 2), 127, np.int8), **scales)
    path = encircle.convert(model, tmp_path / "model.tflite").output
    [got] = run_on_floats(path, {"x": np.ones((1, 100001), np.float32)})
    np.testing.assert_allclose(got, 100001 * 127 / 255, atol=200)


def test_a_bias_that_fills_its_accumulator_leaves_the_layer_in_integers(tmp_path):
    nodes = """q = QuantizeLinear(x, step, centre) d = DequantizeLinear(q, step, centre)
        k = DequantizeLinear<axis=0>(weights, scales) b = DequantizeLinear<axis=0>(bias, bias_scales) c = Conv(d, k, b)
        r = QuantizeLinear(c, wide, centre) y = DequantizeLinear(r, wide, centre)"""
    step, scales = np.float32(1 / 127), np.float32([1e-3, 1e-7])
    model = parse(
        f"(float[1,16,2,2] x) => (y) {{ {nodes} }}",
        weights=np.full((2, 16, 1, 1), 127, np.int8),
        bias=np.int32([0, 2**31 - 100_000]),
        scales=scales,
        bias_scales=step * scales,
        step=step,
        wide=np.float32(0.02),
        centre=np.int8(0),
    )
    report = encircle.convert(model, tmp_path / "model.tflite")
    [got] = run_litert(report.output, {"x": np.ones((1, 16, 2, 2), np.float32)})
    assert report.notes == []
    np.testing.assert_allclose(got[0, :, 0, 0], [2.04, 1.7], atol=1e-6)
