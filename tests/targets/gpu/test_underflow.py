"""Tensors that small weights take below float16 are held times a power of two, which float32 does not notice."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, check, feeds_for, floats, parse, run_onnx
from helpers.gpu import check_on_gpu, run_gpu

CONSTANTS = {
    "w": floats(4, 4, 1, 1),
    "faint": floats(4, 4, 3, 3) * np.float32(1e-6),
    "fainter": floats(4, 1, 1, 1) * np.float32(1e-3),
    "loud": floats(4, 4, 1, 1, seed=1) * np.float32(1e9),
    "shift": floats(4) * np.float32(1e-9),
    "gain": floats(4),
    "zero": np.float32(0),
    "six": np.float32(6),
}


def faded(nodes, activation="c = Relu(b)"):
    """`tiny` is about 1e-8."""
    start = f"a = Conv(x, w) b = Conv<pads=[1,1,1,1]>(a, faint) {activation} tiny = Conv<group=4>(c, fainter, shift)"
    return parse(f"(float[1,4,4,4] x) => (y) {{ {start} {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "activation", ["c = Clip(b, zero, six)", "c = HardSwish(b)", "c = Gelu(b)", "s = Sigmoid(b) c = Mul(b, s)"]
)
def test_through_an_activation(activation):
    model = faded("y = Conv(tiny, loud)", activation)
    assert check_on_gpu(model, half=True) == set()
    check(model, target="gpu")


REVIVALS = {
    "layer norm": "y = LayerNormalization<epsilon=1e-12>(tiny, gain)",
    "L2 norm": "n = ReduceL2(tiny) y = Div(tiny, n)",
    "joined and pooled": "p = MaxPool<kernel_shape=[2,2]>(tiny) n = Neg(p) j = Concat<axis=2>(p, n) y = Conv(j, loud)",
    "attention": "s = Softmax(x) m = MatMul(s, tiny) r = Add(m, tiny) y = Conv(r, loud)",
}


@pytest.mark.parametrize("nodes", REVIVALS.values(), ids=REVIVALS)
def test_back_to_an_ordinary_size(nodes):
    assert check_on_gpu(faded(nodes), half=True) == set()
    check(faded(nodes), target="gpu")


def test_tiny_output_gets_its_last_factor_on_the_cpu(tmp_path):
    model = faded("y = Neg(tiny)")
    feed, report = feeds_for(model), encircle.convert(model, tmp_path / "model.tflite", target="gpu")
    [got], declined = run_gpu(report.output, feed.values(), half=True)
    assert_same([got * 1e8], [run_onnx(model, feed)[0] * 1e8], 1e-2)
    assert "MUL" in declined


def test_tensor_that_is_only_added_to_a_larger_one_costs_nothing():
    assert "MUL" not in check(faded("y = Add(a, tiny)"), target="gpu")


def test_large_inputs_that_a_model_scales_down_do_not_overflow():
    nodes = "a = Conv(x, faint) r = Relu(a) s = Mul(r, r) c = Conv(s, w) y = LayerNormalization(c, gain)"
    model = parse(f"(float[1,4,6,6] x) => (y) {{ {nodes} }}", **CONSTANTS | {"faint": CONSTANTS["faint"] * 100})
    check_on_gpu(model, {"x": floats(1, 4, 6, 6) * 10_000}, half=True)
