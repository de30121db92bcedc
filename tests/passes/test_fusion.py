"""Scales, shifts, padding and activations end up inside the layers, and only where that keeps the result."""

import numpy as np
import pytest

import encircle
from helpers.checks import check, feeds_for, floats, parse

F = np.float32
CONSTANTS = {
    "w": floats(4, 4, 3, 3),
    "v": floats(4, 4, 3, 3, seed=1),
    "point": floats(4, 4, 1, 1),
    "depth": floats(4, 1, 3, 3),
    "grouped": floats(4, 2, 3, 3),
    "s": floats(4, 1, 1, low=0.5, high=2),
    "t": floats(4, 1, 1, seed=2),
    "rows": floats(6, 1),
    "g": floats(4, low=0.5, high=2),
    "m": floats(4, 4),
    "n": floats(4, 4, seed=1),
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    **{name: F(number) for name, number in {"zero": 0, "one": 1, "three": 3, "six": 6, "half": 0.5}.items()},
    **{name: F(number) for name, number in {"root2": 2**0.5, "k": 0.7978845608, "c": 0.044715, "inf": np.inf}.items()},
}


def operators(body, shape="1,4,6,6", outputs="y"):
    counts = check(parse(f"(float[{shape}] x) => ({outputs}) {{ {body} }}", **CONSTANTS))
    return {kind: count for kind, count in counts.items() if kind not in ("TRANSPOSE", "RESHAPE")}


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Conv(x, w) b = BatchNormalization(a, g, g, g, g) y = Clip(b, zero, six)", {"CONV_2D": 1}),
        ("a = Conv<group=4>(x, depth) b = Div(a, s) d = Sub(b, t) y = Relu(d)", {"DEPTHWISE_CONV_2D": 1}),
        ("a = ConvTranspose(x, w) b = Mul(s, a) y = Add(t, b)", {"TRANSPOSE_CONV": 1}),
        ("a = BatchNormalization(x, g, g, g, g) y = Conv(a, w)", {"CONV_2D": 1}),
        # The source subtracts exactly, however close the input is to the mean.
        ("a = Sub(x, t) b = Div(a, s) y = Conv(b, w)", {"SUB": 1, "CONV_2D": 1}),
        ("a = Mul(x, s) b = Add(a, t) y = Conv<group=4>(b, depth)", {"DEPTHWISE_CONV_2D": 1}),
        ("a = Pad(x, pads) y = Conv(a, w)", {"CONV_2D": 1}),
        # Padding must not be shifted, and SAME would pad the other end.
        ("a = Mul(x, s) b = Add(a, t) y = Conv<pads=[1,1,1,1]>(b, w)", {"ADD": 1, "CONV_2D": 1}),
        (
            "a = Mul(x, s) b = Add(a, t) y = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w)",
            {"ADD": 1, "PAD": 1, "CONV_2D": 1},
        ),
        ("a = Mul(x, s) y = Conv<group=2>(a, grouped)", {"MUL": 1, "SPLIT": 1, "CONV_2D": 2, "CONCATENATION": 1}),
        ("a = Conv<pads=[1,1,1,1]>(x, w) y = Mul(a, rows)", {"CONV_2D": 1, "MUL": 1}),
        ("a = Conv(x, w) b = Relu(a) y = Add(b, t)", {"CONV_2D": 1, "ADD": 1}),
        ("a = Conv(x, w) y = Sub(t, a)", {"CONV_2D": 1, "SUB": 1}),
    ],
)
def test_folding_into_convolutions(body, left):
    assert operators(body) == left


def test_a_result_that_is_also_an_output_stays_raw():
    assert operators("a = Conv(x, w) y = Relu(a)", outputs="a, y") == {"CONV_2D": 1, "RELU": 1}


def test_one_dimensional_convolutions_fuse_too():
    text = "(float[1,4,9] x) => (y) { a = Conv(x, w) b = BatchNormalization(a, g, g, g, g) r = Relu(b) y = Conv(r, v) }"
    counts = check(parse(text, w=floats(4, 4, 3), v=floats(4, 4, 2), g=CONSTANTS["g"]))
    assert (counts["CONV_2D"], counts["RELU"], counts["ADD"], counts["RESHAPE"]) == (2, 0, 0, 2)


def test_sibling_layers_share_out_a_norm():
    body = "a = Mul(x, g) b = Add(a, g) y = MatMul(b, m) z = MatMul(b, n)"
    assert operators(body, "2,3,4", "y, z") == {"FULLY_CONNECTED": 2}


def test_attention_scale_goes_into_the_projection():
    body = "q = MatMul(x, m) p = MatMul(x, n) u = Transpose<perm=[0,2,1]>(p) a = MatMul(q, u) y = Div(a, three)"
    assert operators(body, "2,3,4") == {"FULLY_CONNECTED": 2, "BATCH_MATMUL": 1}


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("a = Add(x, three) b = Clip(a, zero, six) p = Mul(x, b) y = Div(p, six)", "HARD_SWISH"),
        ("a = Add(three, x) b = Clip(a, zero, six) p = Div(b, six) y = Mul(p, x)", "HARD_SWISH"),
        ("a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)", "HARD_SWISH"),
        ("a = Div(x, root2) e = Erf(a) b = Add(e, one) p = Mul(x, b) y = Mul(p, half)", "GELU"),
        ("a = Div(x, root2) e = Erf(a) b = Add(one, e) p = Mul(half, x) y = Mul(p, b)", "GELU"),
        (
            "p = Pow(x, three) a = Mul(c, p) b = Add(x, a) d = Mul(k, b) "
            "e = Tanh(d) f = Add(e, one) h = Mul(x, half) y = Mul(h, f)",
            "GELU",
        ),
        ("a = Relu(x) y = Min(a, six)", "RELU6"),
        ("a = Min(x, one) y = Max(a, zero)", "RELU_0_TO_1"),
    ],
)
def test_spelled_out_activations(body, kind):
    assert operators(body, "3,40") == {kind: 1}


@pytest.mark.parametrize(
    "body",
    [
        "a = HardSigmoid<alpha=0.2>(x) y = Mul(x, a)",
        "a = Div(x, three) e = Erf(a) b = Add(e, one) p = Mul(x, b) y = Mul(p, half)",
        "a = Div(x, root2) e = Erf(a) b = Add(e, three) y = Mul(x, b)",
    ],
)
def test_look_alikes_stay(body):
    assert not operators(body, "3,40").keys() & {"GELU", "HARD_SWISH"}


def test_common_subexpressions_and_dead_code():
    assert operators("a = Tanh(x) b = Tanh(x) dead = Exp(x) y = Sub(a, b)") == {"TANH": 1, "SUB": 1}


@pytest.mark.parametrize(
    "head", ["t = Transpose(table) p = MatMul(e, t)", "p = MatMul(e, copy)", "p = Gemm<transB=1>(e, twin)"]
)
def test_tied_weights_are_stored_once(tmp_path, head):
    table = floats(500, 64)
    text = f"(int64[3] ids) => (y) {{ g = Gather(table, ids) e = Mul(g, gamma) {head} y = Mul(p, half) }}"
    model = parse(text, table=table, copy=table.T, twin=table, gamma=floats(64), half=F(0.5))
    check(model)
    encircle.convert(model, tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").stat().st_size < 1.05 * table.nbytes


def test_weights_that_differ_only_inside_stay_apart():
    one, other = floats(80, 80), floats(80, 80)
    other[40, 40] += 5
    check(parse("(float[1,80] x) => (y, z) { y = MatMul(x, one) z = MatMul(x, other) }", one=one, other=other))


def test_of_many_weights_with_equal_ends_each_content_is_stored_once(tmp_path):
    one = floats(300, 300) / 20
    two, three = one.copy(), one.copy()
    two[298, 40] += 5
    three[40, 298] += 5
    text = """(float[1,300] x) => (y) {
        p = MatMul(x, a) q = MatMul(p, b) r = MatMul(q, c) s = MatMul(r, d) y = MatMul(s, e) }"""
    model = parse(text, a=one, b=two, c=one, d=three, e=two)
    check(model)
    encircle.convert(model, tmp_path / "m.tflite")
    assert 3 * one.nbytes < (tmp_path / "m.tflite").stat().st_size < 3.1 * one.nbytes


GUARDED = """(float[1,4,4] x, bool[4,4] seen) => (y) {{
    q = MatMul(x, m) k = MatMul(x, n) v = MatMul(x, o) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t)
    {mask} a = Add(s, mask) p = Softmax(a) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v) }}"""


@pytest.mark.parametrize("mask", ["mask = Where(seen, zero, hidden)", "mask = Where(fixed, zero, hidden)"])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(F).min])
def test_the_nan_guard_follows_the_mask(mask, hidden):
    seen = np.tri(4, k=-1, dtype=bool)  # the first row sees nothing
    weights = {name: floats(4, 4, seed=seed) for seed, name in enumerate("mno")}
    model = parse(GUARDED.format(mask=mask), zero=F(0), hidden=F(hidden), fixed=seen, **weights)
    assert "NOT_EQUAL" not in check(model, feeds_for(model) | {"seen": seen})


def test_a_nan_guard_on_unknown_scores_stays():
    text = """(float[2,3] a, float[3,2] v) => (y) {
        p = Softmax(a) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v) }"""
    model = parse(text, zero=F(0))
    check(model, feeds_for(model) | {"a": np.array([[-np.inf] * 3, [0, 1, -np.inf]], F)})
