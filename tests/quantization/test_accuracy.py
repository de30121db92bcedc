"""Models that plain int8 ruins, each in the way that one of the accuracy passes mends."""

import numpy as np
import pytest

import encircle
from encircle.quantization.weights.gptq import round_with_feedback
from helpers.checks import floats, load_litert, parse, run_litert, run_onnx
from helpers.quantized import float_operators, least_sqnr, sqnr

SPREAD = np.float32(np.r_[60, 60, np.ones(14)])
"""Two channels are far wider than the others, and mean no more to the next layer."""


def convert(model, tmp_path, data, **options):
    return encircle.convert(model, tmp_path / "model.tflite", **{"quantize": "int8", "calibration": data} | options)


def tensor_names(path):
    return {tensor["name"] for tensor in load_litert(path, xnnpack=False).get_tensor_details()}


def uneven_network(body):
    weights = {"w": floats(16, 4, 3, 3) / 6 * SPREAD[:, None, None, None], "v": floats(8, 16, 1, 1, seed=1)}
    weights["v"] /= SPREAD[:, None, None]
    weights |= {"u": weights["w"][:, ::-1].copy(), "k": floats(16, 1, 3, 3, seed=2), "t": SPREAD[:, None, None] / 4}
    weights |= {"both": np.concatenate([weights["v"]] * 2, 1)}
    return parse(f"(float[1,4,10,10] x) => (y) {{ a = Conv(x, w)  {body} }}", **weights)


BODIES = {
    "relu": "r = Relu(a)  y = Conv(r, v)",
    "hard-swish": "r = HardSwish(a)  y = Conv(r, v)",
    "residual": "b = Conv(x, u)  s = Add(a, b)  r = LeakyRelu(s)  y = Conv(r, v)",
    "depthwise": "r = Relu(a)  s = Sub(r, t)  d = Conv<group = 16, pads = [1, 1, 1, 1]>(s, k)  y = Conv(d, v)",
    "joined": "b = Conv(x, u)  r = Relu(b)  c = Concat<axis = 1>(a, r)  y = Conv(c, both)",
}


@pytest.mark.parametrize(
    ("body", "per_tensor"), [*((body, False) for body in BODIES), ("relu", True), ("depthwise", True)]
)
def test_narrow_channels_keep_their_resolution(tmp_path, body, per_tensor):
    model = uneven_network(BODIES[body])
    path = convert(model, tmp_path, floats(16, 4, 10, 10), per_tensor=per_tensor).output
    assert not float_operators(path)
    assert least_sqnr(path, model, {"x": floats(1, 4, 10, 10, seed=5)}) > 24


def test_a_stretched_tensor_loses_its_name(tmp_path):
    path = convert(uneven_network(BODIES["relu"]), tmp_path, floats(16, 4, 10, 10)).output
    assert not {"a", "r"} & tensor_names(path)


def test_a_tensor_that_is_also_an_output_is_not_stretched(tmp_path):
    weights = {"w": floats(16, 16) * SPREAD, "v": floats(16, 8, seed=1) / SPREAD[:, None]}
    model = parse("(float[8,16] x) => (y, r) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v) }", **weights)
    feeds = {"x": floats(8, 16)}
    assert sqnr(run_litert(convert(model, tmp_path, feeds).output, feeds)[1], run_onnx(model, feeds)[1]) > 30


@pytest.mark.parametrize("body", ["y = Tanh(x)", "y = Sigmoid(x)"])
def test_a_range_ends_where_its_reader_saturates(tmp_path, body):
    model, data = parse(f"(float[1,256] x) => (y) {{ {body} }}"), floats(4, 256)
    data[0, :2] = -300, 300
    assert least_sqnr(convert(model, tmp_path, data).output, model, {"x": data[1:2]}) > 35


@pytest.mark.parametrize("body", ["y = HardSwish(x)", "y = Gelu(x)", "s = Sigmoid(x)  y = Mul(x, s)"])
def test_a_range_ends_where_its_gate_shuts(tmp_path, body):
    model, data = parse(f"(float[1,256] x) => (y) {{ {body} }}"), floats(4, 256)
    data[0, 0] = -300
    assert least_sqnr(convert(model, tmp_path, data).output, model, {"x": data[1:2]}) > 28


WIDTH = 256
BLOCKS = {
    "norm first": "n = LayerNormalization(s, gain, shift)  h = MatMul(n, up)  g = Gelu(h)  d = MatMul(g, down)"
    "  t = Add(s, d)  y = LayerNormalization(t, gain, shift)",
    "norm last": "n = LayerNormalization(s, ones, shift)  h = MatMul(n, up)  g = Gelu(h)  d = MatMul(g, down)"
    "  t = Add(n, d)  y = LayerNormalization(t, gain, shift)",
}


def transformer(block):
    """One channel of its stream is huge, and the last norm's scale takes that back."""
    constants = {
        "w": floats(WIDTH, WIDTH) / 16,
        "shift": floats(WIDTH, seed=1) / 50,
        "ones": np.ones(WIDTH, np.float32),
    }
    constants |= {"up": floats(WIDTH, 96, seed=2) / 16, "down": floats(96, WIDTH, seed=3) / 50}
    constants |= {"gain": np.float32(np.r_[0.05, np.full(WIDTH - 1, 5)]), "places": floats(12, WIDTH, seed=4) / 4}
    constants["places"][:, 0] = [80, -80] * 6
    return parse(f"(float[1,12,{WIDTH}] x) => (y) {{ e = MatMul(x, w)  s = Add(e, places)  {block} }}", **constants)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_huge_channel_of_a_residual_stream_is_spread(tmp_path, block):
    model = transformer(BLOCKS[block])
    path = convert(model, tmp_path, floats(16, 12, WIDTH)).output
    assert not float_operators(path)
    assert least_sqnr(path, model, {"x": floats(1, 12, WIDTH, seed=9)}) > 20
    assert not {"s", "t"} & tensor_names(path)


def test_a_huge_row_leaves_the_others_their_variance(tmp_path):
    model = parse("(float[1,12,8] x) => (y) { y = LayerNormalization(x, gain) }", gain=np.ones(8, np.float32))
    data = floats(16, 12, 8)
    data[:, 0] *= 6
    assert least_sqnr(convert(model, tmp_path, data).output, model, {"x": data[:1]}) > 22


def test_a_norm_is_tuned_on_circle_too_which_has_no_integer_root(tmp_path):
    text = "(float[1,12,8] x) => (y) { n = LayerNormalization(x, gain)  m = MatMul(n, w)  y = Add(m, gain) }"
    model, data = parse(text, gain=np.ones(8, np.float32), w=floats(8, 8)), floats(16, 12, 8)
    data[:, 0] *= 6
    path = encircle.convert(model, tmp_path / "model.circle", quantize="int8", calibration=data).output
    assert "FULLY_CONNECTED" not in float_operators(path)
    assert sqnr(run_litert(path, {"x": data[:1]})[0], run_onnx(model, {"x": data[:1]})[0]) > 22


def test_outliers_behind_a_gelu_get_their_own_scale(tmp_path):
    text = "(float[32,8] x) => (y) { h = MatMul(x, up)  g = Gelu(h)  y = MatMul(g, down) }"
    model = parse(text, up=floats(8, 16) / 3 * SPREAD, down=floats(16, 8) / SPREAD[:, None])
    data = floats(512, 8)
    assert least_sqnr(convert(model, tmp_path, data).output, model, {"x": data[:32]}) > 28


def test_rows_flatter_than_any_sample_keep_their_size_beside_a_huge_row(tmp_path):
    model = parse("(float[1,12,64] x) => (y) { y = LayerNormalization(x, gain) }", gain=np.ones(64, np.float32))
    data = floats(16, 12, 64)
    data /= data.std(-1, keepdims=True)
    data[:, 0] *= 6
    assert least_sqnr(convert(model, tmp_path, data).output, model, {"x": data[:1] * np.float32(0.82)}) > 20


def test_what_all_keys_or_values_share_is_taken_off(tmp_path):
    text = """(float[1,12,16] x) => (y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  far = Add(k, shared)  kt = Transpose<perm = [0, 2, 1]>(far)
        scores = MatMul(q, kt)  p = Softmax(scores)  v = MatMul(x, wv)  high = Add(v, shared)  c = MatMul(p, high)
        m = MatMul(c, wo)  y = Sub(m, back)
    }"""
    weights = {"wq": floats(16, 16) / 8, "wk": floats(16, 16, seed=1) / 4, "wv": floats(16, 16, seed=3) / 4}
    shared, weights["wo"] = floats(16, seed=2) * 40, floats(16, 16, seed=4)
    model = parse(text, shared=shared, back=shared @ weights["wo"], **weights)
    path = convert(model, tmp_path, floats(16, 12, 16)).output
    assert least_sqnr(path, model, {"x": floats(1, 12, 16, seed=9)}) > 24
    assert not {"far", "scores", "high", "c"} & tensor_names(path)


def test_weights_are_rounded_for_the_inputs_that_they_meet(tmp_path):
    """The inputs have a large part in common, which the weights cancel."""
    weights = floats(64, 16)
    model = parse("(float[16,64] x) => (y) { y = MatMul(x, w) }", w=weights - weights.mean(0))
    data = floats(17, 16, 64) + 20 * floats(17, 16, 1, seed=1).clip(-1, 1)
    assert least_sqnr(convert(model, tmp_path, data[1:]).output, model, {"x": data[0]}) > 23


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_gptq_gains_on_convolutions(tmp_path, groups):
    """Each image has a large constant part, which the weights cancel. With 8 groups the layer is depthwise."""
    weights = floats(16, 8 // groups, 5, 5)
    weights -= weights.mean((1, 2, 3), keepdims=True)
    model = parse(f"(float[4,8,8,8] x) => (y) {{ y = Conv<group = {groups}>(x, w) }}", w=weights)
    data = floats(17, 4, 8, 8, 8) + 30 * floats(17, 4, 1, 1, 1, seed=1).clip(-1, 1)
    path = convert(model, tmp_path, data[1:]).output
    assert least_sqnr(path, model, {"x": data[0]}) > 20


def test_gptq_serves_any_scales():
    inputs, weights = floats(500, 8) @ floats(8, 96, seed=1) + floats(500, 96, seed=2) / 4, floats(20, 96, seed=3)
    scales = np.repeat(np.float32([0.25, 0.5, 0.125]), 32)
    rounded = round_with_feedback(
        weights, inputs.T @ inputs, lambda w, index: np.rint(w / scales[index]) * scales[index]
    )
    assert np.array_equal(rounded / scales, np.rint(rounded / scales))
    nearest = np.rint(weights / scales) * scales
    assert sqnr(inputs @ rounded.T, inputs @ weights.T) > sqnr(inputs @ nearest.T, inputs @ weights.T) + 8
