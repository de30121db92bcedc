"""Masks lose their huge numbers for the target `circle`, and every row keeps its result."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from helpers.checks import as_tflite, assert_same, check, floats, parse, run_litert, run_onnx

LOWEST = np.finfo(np.float32).min
FILLS = [np.float32(fill) for fill in (LOWEST, -1e9, -1e4)]
INFINITE = np.float32(-np.inf)
LOWER = np.tril(np.ones((4, 4), bool))
SEEN = np.array([[1, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]]).reshape(3, 1, 4)
SPELLINGS = {
    "added": "m = Where(seen, zero, fill) s = Add(x, m)",
    "filled": "s = Where(seen, x, fill)",
    "multiplied": "f = Cast<to=1>(ids) t = Sub(one, f) m = Mul(t, fill) s = Add(x, m)",
    "subtracted": "f = Cast<to=1>(ids) t = Sub(one, f) n = Neg(fill) m = Mul(t, n) s = Sub(x, m)",
    "summed": "m = Where(seen, zero, fill) both = Add(m, causal) s = Add(x, both)",
    "added_twice": "m = Where(seen, zero, fill) t = Add(x, causal) s = Add(t, m)",
    "least": "m = Where(seen, zero, fill) both = Min(m, causal) s = Add(x, both)",
    "greatest": "m = Where(seen, zero, fill) both = Max(m, causal) s = Add(x, both)",
    "clamped": "m = Where(seen, zero, fill) t = Add(x, causal) u = Add(t, m) s = Max(u, lowest)",
    "mixed": "m = Where(seen, zero, fill) t = Where(lower, x, infinite) s = Add(t, m)",
    "biased": "m = Where(seen, bias, fill) s = Add(x, m)",
    "tempered": "m = Where(seen, zero, fill) t = Add(x, m) s = Div(t, two)",
    "switched": "f = Cast<to=1>(ids) t = Sub(one, f) m = Mul(causal, t) s = Add(x, m)",
    "gathered": "m = Where(seen, bias, fill) g = Gather<axis=2>(m, order) s = Add(x, g)",
    "joined_by_comparing": """f = Cast<to=1>(ids) both = Add(causal, f) pads = Equal(both, zero)
                              m = Where(pads, fill, causal) s = Add(x, m)""",
    "with_a_sink": """m = Where(seen, zero, fill) t = Add(x, m) c = Concat<axis=2>(t, x)
                      top = ReduceMax(c, last) s = Sub(c, top)""",
}


def masked(spelling, fill, ending="y = Softmax(s)"):
    text = f"(float[3,4,4] x, int64[3,1,4] ids) => (y) {{ seen = Cast<to=9>(ids) {spelling} {ending} }}"
    numbers = {"zero": 0, "one": 1, "two": 2, "lowest": LOWEST, "infinite": INFINITE, "bias": floats(4, 4)}
    numbers |= {"billion": -1e9, "fill": fill, "causal": np.where(LOWER, 0, fill)}
    return parse(
        text, lower=LOWER, last=[2], order=[1, 3, 0, 0], **{name: np.float32(value) for name, value in numbers.items()}
    )


def run_without_huge_numbers(model, feeds, tmp_path):
    """No constant may stop ONE's quantizer, and no fill may get into the range of a softmax or of its scores."""
    encircle.convert(model, tmp_path / "model.circle")
    interpreter = Interpreter(str(as_tflite(tmp_path / "model.circle")), experimental_preserve_all_tensors=True)
    outputs = run_litert(interpreter, feeds)
    ops = interpreter._get_ops_details()
    made = {index for op in ops for index in op["outputs"]} | {
        each["index"] for each in interpreter.get_input_details()
    }
    constants = {index for op in ops for index in op["inputs"] if index >= 0} - made
    assert all(np.abs(interpreter.get_tensor(index)).max() < 1e30 for index in constants)
    for op in ops:
        if op["op_name"] in ("SOFTMAX", "ARG_MAX"):
            assert np.abs(interpreter.get_tensor(op["inputs"][0])).max() < 4 * np.abs(feeds["x"]).max() + 100
    return outputs


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_rows_keep_their_results_even_if_hidden_whole(spelling, fill, tmp_path):
    model = masked(SPELLINGS[spelling], fill)
    feeds = {"x": np.round(floats(3, 4, 4) * 8) / 8, "ids": SEEN}
    assert_same(run_without_huge_numbers(model, feeds, tmp_path), run_onnx(model, feeds))


def test_a_decoder_shows_the_rows_that_were_hidden_whole(tmp_path):
    spelling = """m = Where(seen, causal, fill) hidden = Equal(m, fill) h = Cast<to=1>(hidden) all = ReduceMin(h, last)
                  whole = Cast<to=9>(all) some = Not(whole) t = Cast<to=1>(some) shown = Mul(m, t) s = Add(x, shown)"""
    model, feeds = masked(spelling, LOWEST), {"x": floats(3, 4, 4), "ids": SEEN}
    assert_same(run_without_huge_numbers(model, feeds, tmp_path), run_onnx(model, feeds))


@pytest.mark.parametrize("fill", [LOWEST, INFINITE])
@pytest.mark.parametrize("offset", [-1e12, -1e5, 1e12])
def test_scores_of_any_magnitude(fill, offset, tmp_path):
    model = masked("s = Add(x, causal)", fill)
    feeds = {"x": floats(3, 4, 4) + np.float32(offset), "ids": SEEN}
    assert_same(run_without_huge_numbers(model, feeds, tmp_path), run_onnx(model, feeds))


@pytest.mark.parametrize("fill", [-1e4, -15150, -1e6, -1e9])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("ending", ["y = Softmax(s)", "y = ArgMax<axis=2>(s)"])
def test_a_score_that_makes_up_for_its_fill_shows_through(spelling, fill, ending):
    model = masked(SPELLINGS[spelling], np.float32(fill), ending)
    feeds = [{"x": floats(3, 4, 4, seed=seed) * np.float32(-fill), "ids": SEEN} for seed in range(3)]
    check(model, *feeds, suffix=".circle")


def test_a_soft_mask_keeps_its_weights():
    text = "(float[3,4] x, float[3,4] keep) => (y) { t = Sub(one, keep) m = Mul(t, fill) s = Add(x, m) y = Softmax(s) }"
    model = parse(text, one=np.float32(1), fill=np.float32(-1e4))
    keep = np.float32([[1, 1, 0, 0], [1, 0.9999, 0.9998, 0.5], [0.9999, 0.9997, 0, 0]])
    assert "ABS" in check(model, {"x": floats(3, 4), "keep": keep}, suffix=".circle")


@pytest.mark.parametrize("bias", [[15150, -15150], [0, -30300], [-10000, -40300]])
@pytest.mark.parametrize("options", [{"suffix": ".circle"}, {"target": "gpu"}])
def test_the_large_bias_of_a_classifier_is_no_mask(bias, options):
    text = "(float[6,1] x) => (y) { p = MatMul(x, w) s = Add(p, b) y = ArgMax<axis=1, keepdims=0>(s) }"
    model = parse(text, w=np.float32([[-15, 15]]), b=np.float32(bias))
    check(model, {"x": np.float32([[990], [995], [1000], [1020], [1025], [1030]])}, **options)


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST])
@pytest.mark.parametrize("ending", ["y = Softmax(s)", "y = ArgMax<axis=2>(s)"])
def test_int8_hides_large_scores_only_as_the_source_does(fill, ending, tmp_path):
    model = masked(SPELLINGS["added"], np.float32(fill), ending)
    levels = np.random.default_rng(0).permuted(np.tile(np.float32([-5, -1, 3, 7]), (3, 4, 1)), axis=-1)
    feeds = {"x": levels * np.float32(1e4), "ids": np.maximum(SEEN, [0, 0, 0, 1])}
    encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=[feeds])
    np.testing.assert_allclose(run_litert(tmp_path / "model.tflite", feeds)[0], run_onnx(model, feeds)[0], atol=0.02)


def test_two_finite_fills_go_only_if_the_scores_are_proven_smaller_than_the_greater():
    spelling = "m = Where(seen, zero, fill) t = Where(lower, {}, billion) s = Add(t, m)"
    feeds = {"x": floats(3, 4, 4), "ids": np.maximum(SEEN, [1, 0, 0, 0])}
    bounded = masked("a = Tanh(x) " + spelling.format("a"), np.float32(-1e4))
    assert "ABS" in check(bounded, feeds, suffix=".circle")
    unbounded = masked(spelling.format("x"), np.float32(-1e4))
    assert "ABS" not in check(unbounded, feeds | {"x": feeds["x"] * np.float32(1e10)}, suffix=".circle")


@pytest.mark.parametrize("fill", [LOWEST, INFINITE])
@pytest.mark.parametrize("spelling", ["added", "filled", "summed"])
def test_the_guard_against_nan_still_finds_hidden_rows(spelling, fill, tmp_path):
    model = masked(SPELLINGS[spelling], fill, "p = Softmax(s) nan = IsNaN(p) y = Where(nan, zero, p)")
    feeds = {"x": floats(3, 4, 4), "ids": SEEN}
    assert_same(run_without_huge_numbers(model, feeds, tmp_path), run_onnx(model, feeds))


def test_attention_gives_zeros_for_a_query_that_sees_nothing(tmp_path):
    model = parse("(float[3,1,4,2] x, bool[3,1,4,4] seen) => (y) { y = Attention(x, x, x, seen) }", opset=23)
    feeds = {"x": floats(3, 1, 4, 2), "seen": (LOWER & (SEEN > 0))[:, None]}
    [y] = run_without_huge_numbers(model, feeds, tmp_path)
    alive = feeds["seen"].any(-1)
    assert_same([y[alive]], [run_onnx(model, feeds)[0][alive]])
    assert not y[~alive].any()


@pytest.mark.parametrize("ending", ["y = ArgMax<axis=2>(s)", "y = Softmax<axis=1>(s)"])
def test_other_readers_of_a_mask(ending, tmp_path):
    model = masked(SPELLINGS["filled"], LOWEST, ending)
    feeds = {"x": floats(3, 4, 4), "ids": SEEN}
    assert_same(run_without_huge_numbers(model, feeds, tmp_path), run_onnx(model, feeds))


@pytest.mark.parametrize(
    ("spelling", "ending"),
    [
        ("s = Mul(x, fill)", "y = Softmax(s)"),  # a temperature, not a mask
        ("s = Where(seen, x, infinite)", "p = Softmax(s) q = Add(p, x) nan = IsNaN(q) y = Where(nan, zero, q)"),
    ],
)
def test_what_would_change_is_left_alone(spelling, ending):
    feeds = {"x": floats(3, 4, 4) * np.float32(1e-4), "ids": SEEN}
    assert "ABS" not in check(masked(spelling, np.float32(-1e4), ending), feeds, suffix=".circle")


def test_a_plain_tflite_file_keeps_its_mask():
    feeds = {"x": floats(3, 4, 4), "ids": SEEN}
    assert check(masked("s = Add(x, causal)", LOWEST), feeds) == {"ADD": 1, "SOFTMAX": 1}


@pytest.mark.parametrize("fill", [*FILLS, INFINITE])
def test_a_hidden_class_has_a_probability_of_exactly_zero(fill):
    model = masked(SPELLINGS["filled"], fill, "p = Softmax(s) y = Greater(p, zero)")
    check(model, {"x": floats(3, 4, 4), "ids": np.broadcast_to(SEEN[0], SEEN.shape)}, suffix=".circle")
