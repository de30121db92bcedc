"""float64 converts where float32 only rounds its result, and needs --float32 where it could lose more."""

import numpy as np
import pytest

import encircle
from helpers.checks import check, load_litert, parse, refusal, run_litert, run_onnx

CONSTANTS = {
    "start": np.float64(1.7e9 + 30),
    "later": np.float64(1.7e9 + 33),
    "tenth": np.float64(0.1),
    "half": np.float64(0.5),
    "three": np.float64(3),
    "huge": np.float64(1e300),
    "tiny": np.float64(1e-299),
    "yes": True,
    "axis": 0,
}
X = np.array([0.1, np.nextafter(np.float32(0.1), 0), 3, 1e6 + 0.25, -7.5, 1e-9], np.float32)

WITHIN_ROUNDING = {
    "moves": "(double[6] x) => (y) { a = Abs(x) b = Concat<axis=0>(a, x) y = Max(b, tenth) }",
    "products": "(double[6] x) => (y) { a = Mul(x, x) b = Div(a, start) y = Sqrt(b) }",
    "one sum": "(float[6] x) => (y) { d = Cast<to=11>(x) a = Sub(d, three) b = Mul(a, tenth) y = Cast<to=1>(b) }",
    "floor of halves": "(float[6] x) => (y) { d = Cast<to=11>(x) a = Mul(d, half) b = Floor(a) y = Cast<to=7>(b) }",
    "function": "(float[6] x) => (y) { d = CastLike(x, tenth) y = Sin(d) }",
    "folded difference": "(double[6] x) => (y) { span = Sub(later, start) y = Mul(x, span) }",
    "folded range": "(double[6] x) => (y) { gain = Mul(huge, tiny) y = Mul(x, gain) }",
    "folded node": """(float[6] x) => (y) { c = Constant<value=double {1700000031.0}>() a = Sub(c, start)
      f = Cast<to=1>(a) y = Add(x, f) }""",
    "count": """(float[6] x) => (y) { d = Cast<to=11>(x) m = Less(d, three) c = Cast<to=11>(m) s = CumSum(c, axis)
      y = Sub(s, half) }""",
    "scale from a size": """(float[N] x) => (y) { s = Shape(x) d = Cast<to=11>(s) r = Sqrt(d) q = Div(tenth, r)
      f = Cast<to=1>(q) y = Mul(x, f) }""",
    "size": """(float[N] x) => (y) { s = Shape(x) d = Cast<to=11>(s) a = Add(d, half) m = Mul(a, three)
      q = Div(m, three) c = Ceil(q) y = Cast<to=7>(c) }""",
}
WITHIN_ROUNDING |= {
    f"{name} {operands}": f"(float[6] x) => (y) {{ d = Cast<to=11>(x) y = {name}({operands}) }}"
    for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    for operands in ("d, tenth", "tenth, d")
}


@pytest.mark.parametrize("text", WITHIN_ROUNDING.values(), ids=WITHIN_ROUNDING)
def test_float64_within_rounding_needs_no_flag(text):
    check(parse(text, **CONSTANTS), {"x": X.astype(np.float64) * 1.1 if text.startswith("(double") else X})


def test_static_size_arithmetic_is_folded_in_float64():
    """In float32, 90 times 0.7 is 63."""
    text = "(float[90] x) => (y) { s = Shape(x) d = Cast<to=11>(s) a = Mul(d, k) f = Floor(a) y = Cast<to=7>(f) }"
    model = parse(text, k=np.float64(0.7))
    assert run_onnx(model, {"x": np.zeros(90, np.float32)})[0] == 62
    check(model)


BEYOND_ROUNDING = {
    "Sub": "(double[6] x) => (y) { y = Sub(x, start) }",
    "Add": "(float[6] x) => (y) { d = Cast<to=11>(x) a = Add(d, three) y = Add(a, three) }",
    "Less": "(double[6] x) => (y) { y = Less(x, three) }",
    "Equal": "(float[6] x) => (y) { d = Cast<to=11>(x) y = Equal(d, tenth) }",
    "Floor": "(float[N] x) => (y) { s = Shape(x) d = Cast<to=11>(s) a = Mul(d, tenth) y = Floor(a) }",
    "Cast": "(int64[6] x) => (y) { d = Cast<to=11>(x) y = Cast<to=7>(d) }",
    "Sin": "(double[6] x) => (y) { y = Sin(x) }",
    "ReduceSum": "(float[6] x) => (y) { d = Cast<to=11>(x) y = ReduceSum(d) }",
    "Div": "(float[6] x) => (y) { d = Cast<to=11>(x) e = Exp(d) y = Div(e, e) }",
    "Mod": """(float[6] x, bool c) => (y) { d = If(c) <
      then_branch = a () => (double[6] p) { w = Cast<to=11>(x) p = Mul(w, tenth) },
      else_branch = b () => (double[6] q) { q = Cast<to=11>(x) }> y = Mod<fmod=1>(d, three) }""",
}


@pytest.mark.parametrize("op_type", BEYOND_ROUNDING)
def test_float64_beyond_rounding_needs_the_flag(op_type, tmp_path):
    model = parse(BEYOND_ROUNDING[op_type], **CONSTANTS)
    message = refusal(model)
    assert f"{op_type} node that makes 'y'" in message
    assert "--float32" in message
    assert "float64 is computed in float32" in encircle.convert(model, tmp_path / "m.tflite", float32=True).notes


def test_flag_keeps_the_inputs_and_outputs_of_a_target_with_float64():
    check(parse("(double[6] x) => (y) { y = Add(x, tenth) }", **CONSTANTS), float32=True)


@pytest.mark.parametrize(("target", "suffix"), [("micro", ".tflite"), ("onert", ".circle"), ("circle", ".circle")])
def test_flag_gives_float32_inputs_and_outputs_to_other_targets(target, suffix, tmp_path):
    model, path = parse("(double[6] x) => (y) { y = Mul(x, tenth) }", **CONSTANTS), tmp_path / f"model{suffix}"
    assert "--float32" in refusal(model, suffix, target=target)
    report = encircle.convert(model, path, target=target, float32=True, verify=True)
    assert report.to_dict()["verification"]["passed"]
    assert encircle.verify(model, path).to_dict()["verification"]["passed"]
    [got] = run_litert(load_litert(path), {"x": X})
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, X * 0.1, rtol=1e-6)
