"""Calibrated files keep to the forms that tflite-runtime 2.14 and Arm's tools take."""

import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import floats, parse, run_onnx
from helpers.old_runtime import PYTHON, run_old
from helpers.quantized import sqnr

needs_old_runtime = pytest.mark.skipif(not PYTHON.exists(), reason="needs ./venv-setup.sh --with-old-runtime")
DENSE = parse("(float[4,8] x) => (y) { y = MatMul(x, w) }", w=floats(8, 6) * floats(6))


def convert(model, x, folder, **options):
    return encircle.convert(model, folder / "model.tflite", calibration=x, **{"quantize": "int8"} | options).output


def sqnr_on_old_runtime(path, model, x):
    [[got]] = run_old(path, [x])
    return sqnr(got, run_onnx(model, {"x": x})[0])


@needs_old_runtime
@pytest.mark.parametrize("node", ["Div(t, k)", "Mul(t, k)"])
def test_products_of_five_axes(tmp_path, node):
    model = parse(f"(float[2,3,2,4,3] x) => (y) {{ t = Tanh(x)  y = {node} }}", k=floats(3, 2, 1, 1, low=1, high=2))
    x = floats(2, 3, 2, 4, 3)
    assert sqnr_on_old_runtime(convert(model, x, tmp_path), model, x) > 30


@needs_old_runtime
def test_int16_with_channel_scales_is_declined_unless_made_for_that_runtime(tmp_path):
    x = floats(4, 8)
    with pytest.raises(RuntimeError, match="Didn't find op for builtin opcode 'FULLY_CONNECTED'"):
        run_old(convert(DENSE, x, tmp_path, quantize="int16x8"), [x])
    assert sqnr_on_old_runtime(convert(DENSE, x, tmp_path, quantize="int16x8", target="tflite-2.14"), DENSE, x) > 35


@pytest.mark.parametrize("before", ["t = MatMul(x, w)", "t = Abs(x)"])
def test_a_hard_sigmoid_needs_no_clamp_of_its_own(tmp_path, before):
    model = parse(f"(float[16,8] x) => (y) {{ {before}  y = HardSigmoid(t) }}", w=floats(8, 6))
    operators = describe(convert(model, floats(16, 8) * 3, tmp_path))["operators"]
    assert not [kind for kind in operators if kind.startswith(("RELU", "MINIMUM", "MAXIMUM"))]
