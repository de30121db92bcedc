"""Attention, its masks and normalizations in integers, and the SQNR that says what is left of a model."""

import re

import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse, run_litert, run_onnx
from helpers.quantized import float_operators, least_sqnr, sqnr

LOWEST = np.finfo(np.float32).min
ATTENTION = """(float[1,12,16] x, int64[1,12] seen) => (y) {{
    q = MatMul(x, wq)  k = MatMul(x, wk)  kt = Transpose<perm = [0, 2, 1]>(k)  scores = MatMul(q, kt)
    {}  p = Softmax(masked)  y = MatMul(p, x)
}}"""
MASKS = {
    "added": "masked = Add(scores, causal)",
    "filled": "hidden = Equal(seen, none)  masked = Where(hidden, fill, scores)",
    "multiplied": "f = Cast<to = 1>(seen)  hidden = Sub(one, f)  m = Mul(hidden, fill)  masked = Add(scores, m)",
}


@pytest.mark.parametrize(
    ("mask", "fill"),
    [(mask, fill) for mask in MASKS for fill in (-np.inf, LOWEST, -1e4) if (mask, fill) != ("multiplied", -np.inf)],
)
def test_a_fill_enters_no_range_even_if_the_samples_hide_nothing(tmp_path, mask, fill):
    constants = {"wq": floats(16, 16) / 8, "wk": floats(16, 16, seed=1) / 8, "fill": np.float32(fill)}
    constants |= {"causal": np.triu(np.full((12, 12), fill, np.float32), 1), "one": np.float32(1), "none": np.int64(0)}
    model, data = parse(ATTENTION.format(MASKS[mask]), **constants), floats(8, 12, 16)
    calibration = {"x": data, "seen": np.ones((8, 12), np.int64)}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=calibration).output
    assert set(float_operators(path)) <= {"CAST"}
    assert least_sqnr(path, model, {"x": data[:1], "seen": (np.arange(12) < 5)[None].astype(np.int64)}) > 22


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, gain, shift)",
        """m = ReduceMean(x, last)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean(s, last)  e = Add(v, epsilon)
        r = Sqrt(e)  y = Div(d, r)""",
        "s = Pow(x, two)  v = ReduceMean(s, last)  e = Add(v, epsilon)  r = Sqrt(e)  i = Reciprocal(r)  y = Mul(x, i)",
        "y = Gelu(x)",
    ],
)
def test_normalizations_and_gelu_are_integer_kernels(tmp_path, body):
    constants = {"gain": floats(32), "shift": floats(32), "two": np.float32(2), "epsilon": np.float32(1e-5)}
    model, feeds = parse(f"(float[1,6,32] x) => (y) {{ {body} }}", last=[-1], **constants), {"x": floats(1, 6, 32)}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds).output
    assert not float_operators(path)
    assert least_sqnr(path, model, feeds) > 27


def test_the_summary_gives_the_sqnr_and_a_low_one_is_refused(tmp_path):
    model = parse(
        "(float[8,8] x) => (good, bad) { good = Tanh(x)  far = Add(x, k)  bad = Sub(far, k) }", k=np.float32(900)
    )
    feeds = {"x": floats(8, 8)}
    with pytest.raises(encircle.ConversionError, match=r"of SQNR: 'bad' [-\d.]+ dB; .*--keep-float"):
        encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds)
    report = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds, min_decibels=0)
    measured = sqnr(run_litert(report.output, feeds)[0], run_onnx(model, feeds)[0])
    assert float(re.search(r"'good' ([\d.]+) dB", report.summary())[1]) == pytest.approx(measured, abs=0.1)


def test_a_node_in_float_is_named_once(tmp_path):
    model = parse("(float[4,8] x) => (y) { a = Tanh(x)  [soft] y = Softplus(a) }")
    report = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=floats(4, 8))
    assert [note.rpartition(": ")[2] for note in report.notes if "in float" in note] == ["Softplus 'soft'"]


def test_what_was_empty_on_the_samples_stays_float(tmp_path):
    text = """(float[4,3] x) => (y) {
        m = ReduceMax<keepdims = 0>(x, last)  k = Greater(m, least)  c = Compress<axis = 0>(x, k)  y = Mul(c, c)
    }"""
    model = parse(text, last=[1], least=np.float32(50))
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=floats(4, 3)).output
    assert run_litert(path, {"x": floats(4, 3)})[0].shape == (0, 3)
    assert least_sqnr(path, model, {"x": floats(4, 3) * 100}) > 100


def test_a_model_without_floats(tmp_path):
    model, feeds = parse("(int32[4] x) => (y) { y = Add(x, x) }"), {"x": np.arange(4, dtype=np.int32)}
    path = encircle.convert(
        model, tmp_path / "model.tflite", quantize="int8", calibration=feeds, integer_io=True
    ).output
    np.testing.assert_array_equal(run_litert(path, feeds)[0], 2 * feeds["x"])


def test_a_row_of_zeros_does_not_ruin_the_normalization_of_the_others(tmp_path):
    model = parse("(float[6,32] x) => (y) { y = LayerNormalization<epsilon = 1e-12>(x, gain) }", gain=floats(32))
    feeds = {"x": floats(6, 32) * np.float32([[1], [1], [0], [1], [1], [0]])}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds).output
    assert least_sqnr(path, model, feeds) > 27


def test_the_angles_of_a_position_embedding_stay_float(tmp_path):
    text = "(float[64,1] at, float[64,4] x) => (y) { angles = MatMul(at, rates)  c = Cos(angles)  y = Mul(x, c) }"
    model = parse(text, rates=np.float32([[1, 0.3, 0.1, 0.03]]))
    feeds = {"at": np.arange(0, 1280, 20, np.float32)[:, None], "x": floats(64, 4)}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds).output
    assert least_sqnr(path, model, feeds) > 30


@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_a_mask_that_is_an_input(tmp_path, fill):
    model = parse("(float[6,6] x, float[6,6] mask) => (y) { s = Add(x, mask)  y = Softmax(s) }")
    feeds = {"x": floats(6, 6), "mask": np.triu(np.full((6, 6), fill, np.float32), 1)}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds).output
    assert not float_operators(path)
    assert least_sqnr(path, model, feeds) > 30
