"""A selection of no images passes through the operators that XNNPACK would give a wrong shape."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, check, floats, load_litert, parse, run_litert, run_onnx

CONSTANTS = {"w": floats(4, 4, 3, 3), "d": floats(4, 1, 3, 3), "scales": np.float32([1, 1, 2, 2])}


def selected(count):
    return {"x": floats(3, 4, 4, 4), "keep": np.arange(3) < count}


def model_of(nodes):
    return parse(f"(float[3,4,4,4] x, bool[3] keep) => (y) {{ c = Compress<axis=0>(x, keep) {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads=[1,1,1,1]>(c, w)",
        "Conv<group=4>(c, d)",
        "ConvTranspose<strides=[2,2]>(c, w)",
        "MaxPool<kernel_shape=[2,2]>(c)",
        "AveragePool<kernel_shape=[2,2]>(c)",
        "SpaceToDepth<blocksize=2>(c)",
        "DepthToSpace<blocksize=2>(c)",
        'Resize<mode="linear">(c, , scales)',
    ],
)
def test_operator_on_images(node, tmp_path):
    model = model_of(f"y = {node}")
    interpreter = load_litert(encircle.convert(model, tmp_path / "model.tflite").output)
    [full] = run_onnx(model, selected(3))
    for count in (0, 2, 0, 3):  # onnxruntime itself refuses some of these on no images
        assert_same(run_litert(interpreter, selected(count)), [full[:count]])


def test_one_guard_serves_a_whole_head():
    nodes = "a = Conv<pads=[1,1,1,1]>(c, w) s = Sigmoid(a) r = Add(s, c) y = Conv(r, w)"
    one, two = (check(model_of(text), selected(0), selected(2)) for text in ("y = Conv(c, w)", nodes))
    assert (two["PAD"], two["STRIDED_SLICE"]) == (one["PAD"], one["STRIDED_SLICE"])


def test_open_batch_of_images_costs_no_operator():
    model = parse("(float[N,4,4,4] x) => (y) { y = Conv(x, w) }", w=CONSTANTS["w"])
    assert set(check(model, {"x": floats(2, 4, 4, 4)})) == {"TRANSPOSE", "CONV_2D"}
