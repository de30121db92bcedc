"""What the passes after `fit` add is also something that the target takes, or the model is refused."""

import numpy as np
import pytest

from helpers.checks import check, floats, parse, refusal

ROW_TIMES_ZERO = parse(
    "(float[4,8] x, float[1,8] row) => (y) { known = Mul(x, zero) y = Max(known, row) }", zero=np.float32(0)
)


def litert_but(folder, line):
    (folder / "mine.toml").write_text(f"extends = 'litert'\n[operators]\n{line}")
    return folder / "mine.toml"


@pytest.mark.parametrize("line", ["PAD = false", "PAD.types = []", "PAD.rank = 1", "PAD.without = ['few_axes']"])
def test_copy_is_no_pad_that_the_target_lacks(line, tmp_path):
    operators = check(ROW_TIMES_ZERO, target=litert_but(tmp_path, line))
    assert (operators["PAD"], operators["CAST"]) == (0, 1)


def test_gpu_gets_no_pad_of_two_axes():
    assert "PAD" not in check(ROW_TIMES_ZERO, target="gpu")


@pytest.mark.parametrize("steps", [50, 100])
def test_loop_of_any_length_needs_no_broadcast(steps, tmp_path):
    text = f"(float[{steps},1,4] x) => (y) {{ y = LSTM<hidden_size=64>(x, w, r) }}"
    model = parse(text, w=floats(1, 256, 4) / 4, r=floats(1, 256, 64) / 16)
    assert "BROADCAST_TO" not in check(model, target=litert_but(tmp_path, "BROADCAST_TO = false"))


def test_arithmetic_on_sizes_needs_its_type(tmp_path):
    model = parse("(float[N] x) => (y) { s = Shape(x) y = Mul(s, three) }", three=[3])
    message = refusal(model, target=litert_but(tmp_path, "MUL.types = ['float32']"))
    assert "has no MUL for int32; fix the input sizes with --input-shape x=" in message


@pytest.mark.parametrize(("target", "suffix"), [("litert", ".tflite"), ("gpu", ".tflite"), ("circle", ".circle")])
def test_transposed_convolution_takes_no_activation(target, suffix):
    model = parse("(float[1,2,3,3] x) => (y) { t = ConvTranspose(x, w) y = Relu(t) }", w=floats(2, 2, 3, 3))
    assert check(model, target=target, suffix=suffix)["RELU"] == 1
