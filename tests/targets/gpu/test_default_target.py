"""An app moves a default .tflite to the GPU with one option, so the accelerator must compute that file rightly too."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, feeds_for, floats, parse, run_onnx
from helpers.gpu import HALF_TOLERANCE, TOLERANCE, run_gpu
from targets.gpu.test_faults import CONSTANTS, FAULTS, LAYER_NORMS, offset_layer_norm


def check_default_file(folder, model, feed=None, *, half=False):
    feed = feed or feeds_for(model)
    got, _ = run_gpu(encircle.convert(model, folder / "model.tflite").output, feed.values(), half)
    assert_same(got, run_onnx(model, feed), HALF_TOLERANCE if half else TOLERANCE)


@pytest.mark.parametrize("text", FAULTS.values(), ids=FAULTS)
def test_fault_is_avoided(text, tmp_path):
    check_default_file(tmp_path, parse(text, **CONSTANTS))


@pytest.mark.parametrize("nodes", LAYER_NORMS.values(), ids=LAYER_NORMS)
def test_layer_norm_of_inputs_with_an_offset(nodes, tmp_path):
    check_default_file(tmp_path, *offset_layer_norm(nodes))


def test_pool_behind_a_layer_with_low_results(tmp_path):
    nodes = "c = Conv(x, w, bias) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)"
    model = parse(f"(float[1,4,6,6] x) => (y) {{ {nodes} }}", w=floats(4, 4, 1, 1), bias=np.full(4, -3e4, np.float32))
    check_default_file(tmp_path, model)


@pytest.mark.parametrize("half", [False, True])
def test_mask_that_hides_the_first_keys(half, tmp_path):
    nodes = "masked = Where(hidden, fill, x) y = Softmax(masked)"
    model = parse(f"(float[1,2,3,8] x, bool[1,1,1,8] hidden) => (y) {{ {nodes} }}", fill=np.float32(-np.inf))
    feed = {"x": floats(1, 2, 3, 8), "hidden": (np.arange(8) < 5).reshape(1, 1, 1, 8)}
    check_default_file(tmp_path, model, feed, half=half)


SUMS = {
    "sum before a division": "s = ReduceSum(x, last) y = Div(s, count)",
    "layer norm from the sums of values and of squares": """
        s = ReduceSum(x, last) mean = Div(s, count) squares = Mul(x, x) t = ReduceSum(squares, last)
        second = Div(t, count) first = Mul(mean, mean) difference = Sub(second, first) variance = Relu(difference)
        guarded = Add(variance, epsilon) root = Sqrt(guarded) centred = Sub(x, mean) y = Div(centred, root)""",
}


@pytest.mark.parametrize("nodes", SUMS.values(), ids=SUMS)
def test_sum_beyond_float16_whose_quotient_fits(nodes, tmp_path):
    constants = {"last": [-1], "count": np.float32(1024), "epsilon": np.float32(1e-4)}
    model = parse(f"(float[1,2,4,1024] x) => (y) {{ {nodes} }}", **constants)
    check_default_file(tmp_path, model, {"x": floats(1, 2, 4, 1024, low=50, high=250)}, half=True)
