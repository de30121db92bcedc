"""int64 leaves a graph where that is harmless, stays exact where it is not, and never wraps in silence."""

import numpy as np
import pytest

import encircle
from encircle.targets.casts import NARROWED
from support import assert_same, check, floats, load_litert, parse, refusal, run_litert, run_onnx

BIG = 2**40 + 1
EXTREMES = np.array([-(2**63), -(2**63) + 1, -BIG, -7, -1, 0, 1, 7, BIG, 2**62 + 3, 2**63 - 1])


def int64_tensors(model, folder, **options):
    report = encircle.convert(model, folder / "model.tflite", **options)
    assert NARROWED not in report.notes or options
    details = load_litert(folder / "model.tflite").get_tensor_details()
    return {tensor["name"] for tensor in details if tensor["dtype"] == np.int64}


HARMLESS = {
    "indices": "(int64[2,3] i) => (y) { t = Transpose(i) s = Add(t, one) y = Gather(table, s) }",
    "mask": "(int64[2,3] i) => (y) { u = Unsqueeze(i, axes) e = Expand(u, shape) y = Cast<to=1>(e) }",
    "positions": "(int64[2,3] i) => (y) { m = Cast<to=9>(i) c = Cast<to=7>(m) s = CumSum(c, one) p = Mul(s, c) "
    "y = Greater(p, one) }",
    "arg max": "(float[2,3] i) => (y) { a = ArgMax(i) h = Div(a, two) y = Equal(h, one) }",
    "sizes": "(float[N,3] i) => (y) { s = Shape(i) n = Gather(s, zero) r = Range(zero, n, one) y = Less(r, two) }",
}
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "axes": [1], "shape": [2, 4, 3], "table": floats(5, 2)}


@pytest.mark.parametrize("text", HARMLESS.values(), ids=HARMLESS)
def test_int64_ends_at_the_edge(text, tmp_path):
    model = parse(text, **CONSTANTS)
    is_integer = text.startswith("(int64")
    check(model, {"i": np.array([[0, 2, 1], [3, 0, 1]]) if is_integer else floats(2, 3)})
    compares_with_zero = "Cast<to=9>(i)" in text
    assert len(int64_tensors(model, tmp_path) - {"i"}) <= compares_with_zero


@pytest.mark.parametrize("op_type", ["Div", "Mod", "Max", "Mul", "Less"])
def test_int64_is_exact_at_its_extremes(op_type):
    x, y = np.meshgrid(EXTREMES, EXTREMES[(EXTREMES != 0) & (EXTREMES != -1)])
    model = parse(f"(int64[9,11] x, int64[9,11] y) => (z) {{ z = {op_type}(x, y) }}")
    check(model, {"x": x, "y": y})


def test_sum_of_int32_values_may_pass_int32():
    model = parse("(int32[3] x) => (y) { w = Cast<to=7>(x) y = Add(w, w) }")
    check(model, {"x": np.array([2**31 - 1, -(2**31), 5], np.int32)})


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_chain_of_small_integers_wraps_at_each_step(target):
    model = parse(
        "(int32[4] x) => (y) { a = Cast<to=2>(x) s = Mul(a, a) h = Div(s, k) y = Cast<to=6>(h) }", k=np.uint8(3)
    )
    check(model, {"x": np.array([200, 17, 300, -1], np.int32)}, target=target)


WITHOUT_INT64 = {
    "arithmetic": "(int64[2,3] x) => (y) { p = Mul(x, x) y = Sub(p, two) }",
    "non-zero": "(int64[2,3] x) => (y) { y = NonZero(x) }",
    "clamp": "(int64[2,3] x) => (y) { y = Clip(x, least, most) }",
    "comparison": "(int64[2,3] x) => (y) { y = Less(x, mixed) }",
    "loop": """(int64[2,3] x) => (int64[2,3] y) { n = ReduceMin<keepdims=0>(x) t = Abs(n) y = Loop(t, "", x) <body =
      step (int64 i, bool go, int64[2,3] s) => (bool on, int64[2,3] next) { on = Identity(go) next = Add(s, i) }> }""",
}


@pytest.mark.parametrize("text", WITHOUT_INT64.values(), ids=WITHOUT_INT64)
def test_int32_option_leaves_no_int64(text, tmp_path):
    model = parse(text, two=2, least=-BIG, most=BIG, mixed=[-BIG, 1, BIG])
    x = np.array([[0, 2, -3], [4, 0, 2**31 - 1 if "mixed" in text else 9]])
    assert int64_tensors(model, tmp_path, int32=True) == set()
    [want] = run_onnx(model, {"x": x})
    got = run_litert(tmp_path / "model.tflite", {"x": x.astype(np.int32)})
    assert_same(got, [want.astype(np.int32) if want.dtype == np.int64 else want])


@pytest.mark.parametrize("node", ["Add(x, offset)", "Max(x, offset)"])
def test_constant_beyond_int32_is_kept_or_refused(node):
    model = parse(f"(int64[2] x) => (y) {{ y = {node} }}", offset=[1, BIG])
    check(model)
    assert f"node that makes 'y': a constant holds {BIG}" in refusal(model, int32=True)


def test_target_without_int64_says_that_it_narrows(tmp_path):
    model = parse("(int64[2] x) => (y) { y = Mul(x, x) }")
    assert NARROWED in encircle.convert(model, tmp_path / "model.tflite", target="gpu").notes
    assert "--int32" in refusal(model, target="micro")
