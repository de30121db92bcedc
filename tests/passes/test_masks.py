"""Masks lose their huge numbers for the target `circle`, and every row keeps its result."""

import numpy as np
import pytest

import encircle
from support import assert_same, check, floats, load_litert, parse, run_litert, run_onnx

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
    numbers |= {"fill": fill, "causal": np.where(LOWER, 0, fill)}
    return parse(
        text, lower=LOWER, last=[2], order=[1, 3, 0, 0], **{name: np.float32(value) for name, value in numbers.items()}
    )


def run_without_huge_numbers(model, feeds, tmp_path):
    encircle.convert(model, tmp_path / "model.circle")
    interpreter = load_litert(tmp_path / "model.circle")
    interpreter.allocate_tensors()
    made = {index for op in interpreter._get_ops_details() for index in op["outputs"]}
    made |= {slot["index"] for slot in interpreter.get_input_details()}
    read = {index for op in interpreter._get_ops_details() for index in op["inputs"] if index >= 0}
    assert all(np.abs(interpreter.get_tensor(index)).max() < 1000 for index in read - made)
    return run_litert(interpreter, feeds)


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
