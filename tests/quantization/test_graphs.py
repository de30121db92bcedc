"""--quantize on the shapes of graph that calibration or the integer kernels stumble over."""

import numpy as np
import pytest

import encircle
from helpers.checks import feeds_for, floats, load_litert, parse, run_litert, run_micro, run_onnx

CONSTANTS = {
    "w": floats(4, 4, 3, 3) / 6,
    "row": floats(8),
    "zero": np.float32(0),
    "six": np.float32(6),
    "one": [1],
    "last": [-1],
    "end": [-99],
    "nothing": np.zeros(0, np.int64),
    "repeats": [1, 2, 1, 1],
    "scales": np.float32([1, 1, 0.7, 1]),
}
GRAPHS = {
    "uneven split": "(float[1,4,8,8] x) => (y, z, v) { y, z, v = Split<axis=2, num_outputs=3>(x) }",
    "tile and reverse": "(float[1,4,8,8] x) => (y) { t = Tile(x, repeats) y = Slice(t, last, end, one, last) }",
    "constant of lower rank": "(float[1,4,8,8] x) => (y) { y = Max(x, row) }",
    "float output read by a kernel": "(float[1,4,8,8] x) => (s, y) { s = Sin(x) y = Conv(s, w) }",
    "output read by the last operator": "(float[1,4,8,8] x) => (t, y) { t = Transpose(x) y = Add(t, six) }",
    "reshape to a scalar": "(float[1] x) => (y) { y = Reshape(x, nothing) }",
    "window larger than 1 on open sizes": "(float[1,4,H,H] x) => (y) { y = Conv(x, w) }",
    "coordinates": '(float[1,4,T,2] x) => (y) { y = Resize<mode="linear">(x, "", scales) }',
    "constant that a branch reads too": """(float[1,4,8,8] x, bool c) => (y) {
        a = Add(x, six)  b = Tanh(a)
        y = If(c) <then_branch = t () => (float[1,4,8,8] p) { p = Add(b, six) },
                   else_branch = e () => (float[1,4,8,8] q) { q = Add(x, six) }>
    }""",
    "series": "(float[1,4,8,8] x) => (y, z) { y = Erf(x) z = Softplus(x) }",
}


def quantize_and_compare(text, folder, run=run_litert, **options):
    model = parse(text, **{name: array for name, array in CONSTANTS.items() if f" {name}" in text})
    feed = {name: array if array.dtype == bool else 3 * array for name, array in feeds_for(model, H=6, T=400).items()}
    path = encircle.convert(model, folder / "model.tflite", calibration=[feed], **options).output
    for got, want in zip(run(path, feed), run_onnx(model, feed), strict=True):
        assert (got.dtype, got.size) == (want.dtype, want.size)
        np.testing.assert_allclose(got.ravel(), want.ravel(), atol=0.04 * np.abs(want).max())


@pytest.mark.parametrize("text", GRAPHS.values(), ids=GRAPHS)
def test_int8(text, tmp_path):
    quantize_and_compare(text, tmp_path, quantize="int8")


def test_int16_difference_on_scales_that_are_powers_of_two(tmp_path):
    text = "(float[2,8] x) => (y) { s = Mul(x, six) n = Neg(s) a = Tanh(s) b = Tanh(n) y = Sub(a, b) }"
    quantize_and_compare(text, tmp_path, quantize="int16x8")


@pytest.mark.parametrize("node", ["Clip(x, zero, six)", "Sub(x, x)"])
def test_scales_that_microcontroller_kernels_take_for_granted(node, tmp_path):
    pytest.importorskip("tflite_micro")
    text = f"(float[4,8] x) => (y) {{ y = {node} }}"
    quantize_and_compare(
        text, tmp_path, lambda path, feed: run_micro(path, [feed["x"]]), quantize="int8", target="micro"
    )


def test_a_divisor_that_rounds_to_zero_does_not_abort(tmp_path):
    model = parse("(float[8] x, float[8] z) => (y) { y = Div(x, z) }")
    feed = {"x": floats(8), "z": np.float32([1e-3, *range(1, 8)])}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=[feed]).output
    np.testing.assert_allclose(run_litert(path, feed)[0], feed["x"] / feed["z"], rtol=1e-5)


def test_a_hard_swish_whose_results_are_far_smaller_than_its_inputs(tmp_path):
    model = parse("(float[4] x) => (y, z) { y = HardSwish(x) z = Abs(x) }")
    feed = {"x": np.float32([-900, -500, -100, 0.5])}
    options = {"target": "micro", "quantize": "int8", "calibration": [feed], "min_decibels": -100}
    path = encircle.convert(model, tmp_path / "model.tflite", **options).output
    np.testing.assert_allclose(run_litert(path, feed)[0], run_onnx(model, feed)[0], atol=0.5)


def test_dynamic_dimensions_stay_dynamic_and_an_input_of_zeros_is_warned_of(tmp_path):
    model = parse("(float[N,6] x, float[N,6] state) => (y) { s = Add(x, state) y = Sigmoid(s) }")
    data = {"x": floats(4, 6), "state": np.zeros((4, 6), np.float32)}
    report = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=data)
    assert list(load_litert(report.output).get_output_details()[0]["shape_signature"]) == [-1, 6]
    assert "'state' is 0 in all" in report.summary()
