"""Transposes go and values stay. Sizes are equal on purpose, so that a wrong order still fits."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, check, feeds_for, floats, parse, refusal, run_litert, run_onnx

CONSTANTS = {
    "w": floats(4, 4, 3, 3),
    "v": floats(4, 4, 3, 3, seed=1),
    "along_w": floats(4),
    "along_h": floats(4, 1),
    "along_c": floats(4, 1, 1),
    "one": [1],
    "three": [3],
    "pads": [0, 0, 1, 0, 0, 0, 0, 2],
    "picks": [3, 0, 2, 1],
    "repeats": [1, 1, 2, 1],
    "groups": [1, 2, 2, 4, 4],
    "image": [1, 4, 4, 4],
    "flat": [1, 4, 16],
}


def between_convs(middle, batch=1):
    return parse(
        f"(float[{batch},4,4,4] x) => (y) {{ a = Conv<pads=[1,1,1,1]>(x, w) {middle} y = Conv(b, v) }}", **CONSTANTS
    )


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize(
    "middle",
    [
        "p = Mul(a, along_w) q = Add(p, along_h) r = Sub(along_c, q) b = Tanh(r)",
        "m = ReduceMean(a, three) b = Sub(a, m)",
        "m = GlobalAveragePool(a) g = Sigmoid(m) b = Mul(a, g)",
        "p, q = Split<axis=1, num_outputs=2>(a) b = Concat<axis=1>(q, p)",
        "p = Slice(a, one, three, three) b = Concat<axis=3>(a, p)",
        'b = Pad<mode="reflect">(a, pads)',
        "b = Gather<axis=2>(a, picks)",
        "b = Tile(a, repeats)",
        "b = Softmax<axis=1>(a)",
        "p = Transpose<perm=[0,2,3,1]>(a) q = LayerNormalization(p, along_w) b = Transpose<perm=[0,3,1,2]>(q)",
    ],
)
def test_only_the_edges_transpose(middle, batch):
    model = between_convs(middle, batch)
    assert check(model, feeds_for(model, N=4))["TRANSPOSE"] == 2


@pytest.mark.parametrize(
    ("middle", "inner"),
    [
        ("p = Reshape(a, flat) q = Tanh(p) b = Reshape(q, image)", 0),
        ("p = Reshape(a, groups) q = Transpose<perm=[0,2,1,3,4]>(p) b = Reshape(q, image)", 1),
        ("b = Transpose<perm=[0,1,3,2]>(a)", 1),
        ("m = ReduceMax<keepdims=0>(a, one) b = Add(a, m)", 0),
    ],
)
def test_reshapes_and_shuffles(middle, inner):
    assert check(between_convs(middle))["TRANSPOSE"] == 2 + inner


def test_a_flatten_orders_the_weights_instead():
    text = "(float[2,4,4,4] x) => (y) { a = Conv(x, w) f = Flatten(a) y = Gemm(f, g) }"
    assert check(parse(text, w=floats(4, 4, 1, 1), g=floats(64, 5)))["TRANSPOSE"] == 1


def test_matmul_absorbs_a_swap():
    text = "(float[2,4,4] q, float[2,4,4] k) => (y) { t = Transpose<perm=[0,2,1]>(k) y = MatMul(q, t) }"
    assert check(parse(text)) == {"BATCH_MATMUL": 1}


@pytest.mark.parametrize(("names", "moved_output"), [(True, True), (["x"], False), (["x", "y"], True)])
def test_channels_last(tmp_path, names, moved_output):
    model, path = between_convs("b = Relu(a)"), tmp_path / "m.tflite"
    feeds = feeds_for(model)
    encircle.convert(model, path, channels_last=names)
    (expected,) = run_onnx(model, feeds)
    got = run_litert(path, {"x": np.moveaxis(feeds["x"], 1, -1)})
    assert_same(got, [np.moveaxis(expected, 1, -1) if moved_output else expected])
    assert encircle.inspect(path)["operators"].get("TRANSPOSE", 0) == (0 if moved_output else 1)


def test_channels_last_wants_real_names():
    assert "'image'" in refusal(between_convs("b = Relu(a)"), channels_last=["image"])


def test_a_channel_gate_with_silu_needs_no_reshape():
    text = """(float[1,4,6,6] x) => (y) {
        c = Conv(x, w)  p = GlobalAveragePool(c)  r = Conv(p, w)  s = Sigmoid(r)  m = Mul(r, s)
        e = Conv(m, w)  g = Sigmoid(e)  gated = Mul(c, g)  y = Conv(gated, w)
    }"""
    assert check(parse(text, w=floats(4, 4, 1, 1)))["RESHAPE"] == 0
