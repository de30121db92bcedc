"""--max-arena makes a model fit with the same results to the bit, or refuses with the least that it can reach."""

import re

import pytest
from tflite_micro.python.tflite_micro import runtime

import encircle
from encircle.cli.main import main
from encircle.options import Options
from helpers.checks import floats, parse
from helpers.micro import assert_identical, for_micro, result_of

WEIGHTS = {
    "widen": floats(32, 2, 1, 1),
    "narrow": floats(2, 32, 1, 1) / 4,
    "each": floats(32, 1, 3, 3) / 2,
    "full": floats(32, 32, 2, 3) / 12,
    "scale": floats(32, 1, 1),
    "ramp": floats(1, 1, 45, 1),
    "pads": [0, 0, 2, 0, 0, 0, 1, 3],
    "fill": floats(),
}
BLOCKS = {
    "depthwise": "b = Conv<group=32, pads=[1,1,1,1]>(a, each)",
    "strided": "b = Conv<group=32, strides=[2,2], pads=[1,1,1,1]>(a, each)",
    "dilated": "b = Conv<group=32, dilations=[2,3], pads=[2,3,2,3]>(a, each)",
    "uneven": 'b = Conv<strides=[3,2], auto_pad="SAME_UPPER">(a, full)',
    "residual": "c = Conv<group=32, pads=[1,1,1,1]>(a, each)  s = Sigmoid(c)  m = Mul(s, c)  b = Add(m, a)",
    "max_pool": 'b = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(a)',
    "average_pool": "b = AveragePool<kernel_shape=[5,3], pads=[2,1,2,1]>(a)",
    "filled": "p = Pad(a, pads, fill)  b = MaxPool<kernel_shape=[2,2]>(p)",
    "broadcast": "t = Tanh(a)  m = Mul(t, ramp)  b = Max(m, scale)",
    "split": "l, r = Split<axis=1, num_outputs=2>(a)  t = Tanh(l)  b = Concat<axis=1>(r, t)",
}


def bottleneck(block, outputs="y"):
    """A model that is narrow at both ends, and wide around this block."""
    text = f"(float[1,2,45,52] x) => ({outputs}) {{ w = Conv(x, widen)  a = Relu(w)  {block}  y = Conv(b, narrow) }}"
    return parse(text, **{name: array for name, array in WEIGHTS.items() if re.search(rf"\b{name}\b", text)})


def assert_fits(model, folder, mode, share):
    whole = for_micro(model, folder / "whole.tflite", mode)
    limit = int(result_of(whole)["arena_bytes"] * share)
    patched = for_micro(model, folder / "patched.tflite", mode, max_arena=limit)
    assert result_of(patched)["arena_bytes"] <= limit
    runtime.Interpreter.from_file(patched.output, arena_size=limit)
    assert_identical(patched.output, whole.output)
    return whole, patched


@pytest.mark.parametrize("block", BLOCKS)
def test_each_kind_of_window_gives_the_same_in_patches(tmp_path, block):
    assert_fits(bottleneck(BLOCKS[block]), tmp_path, "float", 0.3)


@pytest.mark.parametrize(("mode", "block"), [("int8", "residual"), ("int8", "average_pool"), ("int16x8", "strided")])
def test_integers_are_the_same_in_patches(tmp_path, mode, block):
    whole, patched = assert_fits(bottleneck(BLOCKS[block]), tmp_path, mode, 0.5)
    assert result_of(patched)["multiply_adds"] < 1.12 * result_of(whole)["multiply_adds"]
    assert any("computed in patches" in note for note in patched.notes)


def test_a_tensor_that_leaves_in_the_middle_is_joined_too(tmp_path):
    block = "n = Conv<strides=[2,2]>(a, narrow)  " + BLOCKS["depthwise"]
    assert_fits(bottleneck(block, "y, n"), tmp_path, "float", 0.3)


@pytest.mark.parametrize("mode", ["float", "int8"])
def test_a_signal_is_cut_along_its_one_axis(tmp_path, mode):
    model = parse(
        """(float[1,1,4000] x) => (y) {
            a = Conv<pads=[2,2]>(x, v)  r = Relu(a)  y = Conv<strides=[4], pads=[2,2]>(r, w)
        }""",
        v=floats(16, 1, 5),
        w=floats(2, 16, 8),
    )
    assert_fits(model, tmp_path, mode, 0.5)


def test_a_model_that_fits_is_left_as_it_is(tmp_path):
    model = bottleneck(BLOCKS["depthwise"])
    whole = for_micro(model, tmp_path / "whole.tflite", "float")
    roomy = for_micro(model, tmp_path / "roomy.tflite", "float", max_arena=result_of(whole)["arena_bytes"])
    assert roomy.output.read_bytes() == whole.output.read_bytes()


def test_a_refusal_names_the_least_arena_which_can_then_be_asked_for(tmp_path):
    model, path = bottleneck(BLOCKS["depthwise"]), tmp_path / "model.tflite"
    with pytest.raises(encircle.ConversionError, match=r"^Conv node .* does not fit --max-arena 1,000") as refusal:
        for_micro(model, path, "float", max_arena="1K")
    assert not path.exists()
    least = int(re.search(r"can reach is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert result_of(for_micro(model, path, "float", max_arena=least, verify=True))["arena_bytes"] <= least
    with pytest.raises(encircle.ConversionError, match=f"can reach is {least:,} bytes"):
        for_micro(model, path, "float", max_arena=least - 1)


def test_a_refusal_names_the_options_that_would_help(tmp_path):
    model = parse("(float[1,8,32,32] x) => (y) { y = Conv<strides=[4,4]>(x, w) }", w=floats(2, 8, 3, 3))
    with pytest.raises(encircle.ConversionError, match=r"try --channels-last and --integer-io$"):
        for_micro(model, tmp_path / "model.tflite", max_arena=20_000, channels_last=False, integer_io=False)


def test_a_model_without_images_fits_or_is_refused(tmp_path):
    model = parse("(float[64,64] x) => (y) { t = Tanh(x)  y = MatMul(t, x) }")
    with pytest.raises(encircle.ConversionError, match=r"^MatMul node .* the least that it can reach"):
        encircle.convert(model, tmp_path / "model.cc", max_arena=40_000)


def test_what_the_target_lacks_is_refused_first(tmp_path):
    with pytest.raises(encircle.ConversionError, match="--input-shape"):
        encircle.convert(parse("(float[N,64] x) => (y) { y = Tanh(x) }"), tmp_path / "model.cc", max_arena=10)


@pytest.mark.parametrize(
    ("text", "count"), [(700000, 700_000), ("700K", 700_000), ("1.5MB", 1_500_000), ("2KiB", 2048)]
)
def test_units(text, count):
    assert Options(max_arena=text).arena_limit == count


@pytest.mark.parametrize("text", ["", "0", "-5", "much", "7G", "nan"])
def test_a_size_that_is_none_is_refused(text):
    with pytest.raises(encircle.ConversionError, match="--max-arena takes a number of bytes"):
        Options(max_arena=text)


@pytest.mark.parametrize("target", ["litert", "ethos-u55"])
def test_other_targets_are_refused(tmp_path, target, capsys, monkeypatch):
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    (source := tmp_path / "model.onnx").write_bytes(bottleneck(BLOCKS["depthwise"]).SerializeToString())
    assert main(["convert", str(source), "-o", str(tmp_path / "m.tflite"), "--target", target, "--max-arena", "700K"])
    assert "--max-arena is for the lean files of --target micro" in capsys.readouterr().err
