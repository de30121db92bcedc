"""int64 leaves a graph where that is harmless, stays exact where it is not, and never wraps in silence."""

import numpy as np
import pytest

import encircle
from encircle.targets.decompositions.casts import NARROWED
from helpers.checks import (
    assert_same,
    check,
    floats,
    load_litert,
    parse,
    refusal,
    run_litert,
    run_micro,
    run_onert,
    run_onnx,
)
from helpers.gpu import run_gpu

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


@pytest.mark.parametrize("target", ["litert", "gpu"])
@pytest.mark.parametrize("op_type", ["Div", "Mod", "Max", "Mul", "Less"])
def test_int64_is_exact_at_its_extremes(op_type, target):
    x, y = np.meshgrid(EXTREMES, EXTREMES[(EXTREMES != 0) & (EXTREMES != -1)])
    model = parse(f"(int64[9,11] x, int64[9,11] y) => (z) {{ z = {op_type}(x, y) }}")
    check(model, {"x": x, "y": y}, target=target)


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


TIMES = np.array([[1_700_000_000_000, 1_700_003_600_001, -BIG, 5]])
TABLE = floats(24, 2)
NUMBERS = {"hour": 3_600_000, "day": 24, "prime": 31, "zero": 0, "one": 1, "last": 23, "axes": [1], "table": TABLE}
MAY_NOT_FIT = {
    "hour of the day": "{ a = Div(x, hour) y = Mod(a, day) }",
    "hash as an index": "{ a = Mul(x, prime) h = Mod(a, day) y = Gather(table, h) }",
    "clamped index": "{ a = Clip(x, zero, last) y = Gather(table, a) }",
    "hash with padding": "{ m = Cast<to=9>(x) h = Mod(x, day) a = Where(m, h, zero) y = Gather(table, a) }",
    "feature": "{ a = Sub(x, one) y = Cast<to=1>(a) }",
    "sign of a difference": "{ m = ReduceMin(x) a = Sub(x, m) y = Greater(a, zero) }",
    "running sum": "{ y = CumSum(x, one) }",
    "place of the latest": "{ y = ArgMax<axis=1>(x) }",
}


@pytest.mark.parametrize("body", MAY_NOT_FIT.values(), ids=MAY_NOT_FIT)
def test_int64_that_may_not_fit_stays_exact(body, tmp_path):
    model = parse(f"(int64[1,4] x) => (y) {body}", **NUMBERS)
    check(model, {"x": TIMES}, target="gpu")
    path = encircle.convert(model, tmp_path / "model.circle", target="onert").output
    assert_same(run_onert(path, [TIMES]), run_onnx(model, {"x": TIMES}))


@pytest.mark.parametrize("target", ["micro", "ethos-u55"])
@pytest.mark.parametrize("body", MAY_NOT_FIT.values(), ids=MAY_NOT_FIT)
def test_int64_that_may_not_fit_is_refused_by_a_target_without_it(body, target):
    message = refusal(parse(f"(int64[1,4] x) => (y) {body}", **NUMBERS), target=target)
    assert "input 'x', at " in message
    assert "--int32" in message


def test_int64_division_is_exact_beside_float16(tmp_path):
    text = (
        "(int32[1,4] x) => (y) { w = Cast<to=7>(x) t = Mul(w, w) a = Div(t, hour) m = Mod(a, day) y = Cast<to=6>(m) }"
    )
    model, x = parse(text, **NUMBERS), np.array([[2**31 - 1, 1_234_567, -7_654_321, 5]], np.int32)
    path = encircle.convert(model, tmp_path / "model.tflite", target="gpu").output
    assert_same(run_gpu(path, [x], half=True)[0], run_onnx(model, {"x": x}))


def test_integer_product_beside_float16_needs_the_flag():
    model = parse("(uint8[2,8] x) => (y) { y = MatMulInteger(x, w) }", w=np.full((8, 2), 200, np.uint8))
    message = refusal(model, target="gpu")
    assert "MatMulInteger node that makes 'y'" in message
    assert "--int32" in message
    check(model, target="gpu", int32=True)


def test_operator_without_an_exact_form_needs_the_flag(tmp_path):
    model = parse("(int64[N] x) => (y) { s = ReduceSum(x) y = Cast<to=1>(s) }")
    message = refusal(model, ".circle", target="onert")
    assert "ReduceSum node that makes 's'" in message
    assert "--int32" in message
    assert NARROWED in encircle.convert(model, tmp_path / "model.circle", target="onert", int32=True).notes


def test_float_is_truncated_without_int64():
    model = parse("(float[4] x) => (y) { a = Cast<to=7>(x) y = Cast<to=1>(a) }")
    check(model, {"x": np.array([3e9, -2.5, 7.75, -1e15], np.float32)}, target="micro")


def test_float_that_becomes_an_int64_output_needs_the_flag():
    assert "--int32" in refusal(parse("(float[4] x) => (y) { y = Cast<to=7>(x) }"), target="micro")


@pytest.mark.parametrize("delta", [1, -3])
def test_range_is_exact_without_an_int64_kernel(delta):
    model = parse("(int64 a, int64 z) => (y) { y = Range(a, z, delta) }", delta=delta)
    feeds = [{"a": np.array(BIG), "z": np.array(BIG + length)} for length in (7, -7)]
    check(model, *feeds, suffix=".circle")


IDS, MASK = np.array([[5, 23, 1, 1]]), np.array([[1, 1, 0, 0]])
BY_NATURE = {
    "padding and last token": """{ e = Gather(table, ids) p = Equal(ids, one) a = ArgMax<axis=1>(ids) n = Add(a, one)
      w = Where(p, n, ids) c = Cast<to=1>(w) s = ReduceSum(e) y = Add(c, s) }""",
    "positions from the mask": """{ c = CumSum(mask, one) p = Mul(c, mask) e = Gather(table, p) i = Sub(one, mask)
      f = Cast<to=1>(i) s = ReduceSum(e) y = Add(f, s) }""",
    "mean pooling": """{ m = Cast<to=9>(mask) n = ReduceSum(mask, axes) f = Cast<to=1>(n) g = Cast<to=1>(m)
      y = Div(g, f) }""",
    "index by arithmetic": "{ a = Mul(ids, mask) b = Add(a, mask) i = Sub(b, mask) y = Gather(table, i) }",
    "lengths": "{ n = ReduceSum(mask, axes) r = Range(zero, day, one) y = Less(r, n) }",
    "loop": """{ e = Gather(table, ids) y, k = Loop(day, "", e, zero) <body = step (int64 i, bool go, float[1,4,2] s,
      int64 n) => (bool on, float[1,4,2] next, int64 m) { on = Less(n, one) m = Add(n, one) g = Gather(table, ids)
      next = Add(s, g) }> }""",
}


@pytest.mark.parametrize("body", BY_NATURE.values(), ids=BY_NATURE)
def test_indices_and_masks_need_no_flag(body, tmp_path):
    model = parse(f"(int64[1,4] ids, int64[1,4] mask) => (y) {body}", **NUMBERS)
    feeds = {"ids": IDS, "mask": MASK}
    check(model, feeds, target="gpu")
    report = encircle.convert(model, tmp_path / "model.tflite", target="micro")
    assert NARROWED not in report.notes
    assert_same(run_micro(report.output, [x.astype(np.int32) for x in feeds.values()]), run_onnx(model, feeds))


def test_mask_of_dynamic_length_is_counted_without_a_flag(tmp_path):
    model = parse(f"(int64[1,N] mask) => (y) {BY_NATURE['mean pooling']}", **NUMBERS)
    path = encircle.convert(model, tmp_path / "model.circle", target="onert").output
    assert_same(run_litert(path, {"mask": MASK}), run_onnx(model, {"mask": MASK}))


def test_loop_state_that_may_not_fit_needs_the_flag():
    model = parse("""(int64[2] x, int64 n) => (int64[2] y) { y = Loop(n, "", x) <body = step (int64 i, bool go,
      int64[2] s) => (bool on, int64[2] next) { on = Identity(go) next = Add(s, s) }> }""")
    message = refusal(model, target="gpu")
    assert "Loop node" in message
    assert "--int32" in message
