"""Infinities reach their observers, although kernels clamp their results to the largest float."""

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import parse, run_onnx
from helpers.fuzz import consumers
from helpers.fuzz.cases import SUFFIXES

LARGEST = np.finfo(np.float32).max
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "small": np.float32(1e-3),
    "infinity": np.float32(np.inf),
    "below": np.float32(-np.inf),
    "w": np.float32([[0.5, -0.25]]),
    "last": [-1],
}
FEED = {
    "x": np.float32([[1], [-2], [3], [0], [LARGEST], [-LARGEST], [3e38], [np.inf], [-np.inf]]),
    "d": np.float32([[0], [0], [2], [0], [1], [1], [3e38], [100], [0.25]]),
}
OBSERVED = {
    "an input": "y = IsInf(x)",
    "a quotient": "q = Div(x, d) y = IsInf(q)",
    "a sum": "q = Add(x, d) y = IsInf(q)",
    "a product": "q = Mul(x, d) y = IsInf<detect_negative=0>(q)",
    "a scaled quotient": "q = Div(x, d) s = Mul(q, small) t = Sub(s, one) y = IsInf(t)",
    "a layer": "q = Div(x, d) s = MatMul(q, w) t = Transpose(s) y = IsInf(t)",
    "a logarithm": "q = Log(d) s = Mul(q, small) y = Equal(s, below)",
    "isfinite": "q = Div(x, d) s = Abs(q) y = Less(s, infinity)",
    "inf - inf": "q = Div(x, d) r = Div(one, d) s = Sub(q, r) y = IsNaN(s)",
    "0 * inf": "q = Div(one, d) s = Mul(q, d) y = IsNaN(s)",
    "a hidden row": "c = Equal(d, zero) m = Where(c, below, d) s = ReduceMax(m, last) y = Greater(s, below)",
    "the guard of a softmax": "c = Equal(d, zero) m = Where(c, below, zero) s = Add(d, m) p = Softmax(s) y = IsNaN(p)",
    "a branch": """top = ReduceMax<keepdims=0>(d) c = Greater(top, zero) r = Div(x, d)
        q = If(c) <then_branch = t () => (float[9,1] a) { a = Mul(r, small) },
                   else_branch = e () => (float[9,1] b) { b = Neg(x) }>
        y = IsInf(q)""",
}


def converted(body, target, folder):
    if package := {"onert": "onert", "micro": "tflite_micro"}.get(target):
        pytest.importorskip(package)
    used = {name: array for name, array in CONSTANTS.items() if f"{name})" in body or f"{name}," in body}
    model = parse(f"(float[9,1] x, float[9,1] d) => (y) {{ {body} }}", **used)
    return model, encircle.convert(model, folder / f"model{SUFFIXES[target]}", target=target)


def assert_equal_to_onnxruntime(body, target, folder, xnnpack=False):
    model, report = converted(body, target, folder)
    [[got]] = consumers.run(target, report, [FEED], xnnpack, output_count=1)
    np.testing.assert_allclose(got, run_onnx(model, FEED)[0], rtol=1e-6)


@pytest.mark.parametrize("name", OBSERVED)
@pytest.mark.parametrize("consumer", ["litert", "xnnpack", "circle", "onert", "micro"])
def test_an_infinity_is_seen_and_the_largest_float_is_not(name, consumer, tmp_path):
    target = consumer.replace("xnnpack", "litert")
    assert_equal_to_onnxruntime(OBSERVED[name], target, tmp_path, xnnpack=consumer == "xnnpack")


@pytest.mark.parametrize("target", ["onert", "micro"])
def test_a_pole_reaches_the_output(target, tmp_path):
    assert_equal_to_onnxruntime("q = Div(x, d) s = Add(q, one) y = Mul(s, small)", target, tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "s = Tanh(x) t = Mul(s, small) y = IsInf(t)",
        "s = Sub(x, one) t = Mul(s, small) y = IsNaN(t)",
        "s = Abs(d) t = Add(s, small) y = Div(x, t)",
        "s = Mul(x, x) t = ReduceSum(s, last) r = Sqrt(t) y = Div(x, r)",
    ],
)
def test_no_cure_where_no_infinity_is_observed(body, tmp_path):
    _, report = converted(body, "micro", tmp_path)
    assert "SELECT_V2" not in describe(report.output)["operators"]
