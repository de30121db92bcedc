"""--image-mean and --image-std: a file that takes raw pixels gives what its source gives for the normalized ones."""

import numpy as np
import pytest
from PIL import Image

import encircle
from encircle.cli.main import main
from helpers.checks import assert_same, floats, load_litert, parse, refusal, run_litert, run_onnx

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 8, 10, 3), np.uint8)
WEIGHTS = {"w": floats(4, 3, 3, 3), "half": floats(4, 3, 3, 3).astype(np.float16), "grey": floats(4, 1, 3, 3)}


def convolution(attributes="pads=[1,1,1,1]"):
    return parse(f"(float[1,3,8,10] x) => (y) {{ y = Conv<{attributes}>(x, w) }}", **WEIGHTS)


def normalized(pixels, mean=MEAN, std=STD):
    return np.moveaxis((pixels - np.float32(mean)) / np.float32(std), -1, -3)


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize(
    ("attributes", "mean", "steps"),
    [
        ("strides=[2,2]", MEAN, 0),
        ("pads=[1,1,1,1]", (0, 0, 0), 0),
        ("pads=[1,1,1,1]", MEAN, 1),
        ("pads=[2,0,0,1]", MEAN, 2),
    ],
)
def test_the_first_layer_takes_what_leaves_its_borders_right(attributes, mean, steps, bgr, tmp_path):
    """Padding is zero after the normalization, so before a padded layer the mean keeps an operator."""
    model, path = convolution(attributes), tmp_path / "m.tflite"
    encircle.convert(model, path, image_mean=mean, image_std=STD, image_bgr=bgr, channels_last=True, verify=True)
    [want] = run_onnx(model, {"x": normalized(PIXELS[..., ::-1] if bgr else PIXELS, mean)})
    assert_same(run_litert(path, {"x": PIXELS}), [want.transpose(0, 2, 3, 1)])
    assert sum(encircle.inspect(path)["operators"].values()) == 2 + steps


@pytest.mark.parametrize(
    ("text", "shape", "feed"),
    [
        ("(float[1,8,10,3] x) => (y) { y = Tanh(x) }", (1, 8, 10, 3), lambda x: np.moveaxis(x, 1, -1)),
        ("(float[3,8,10] x) => (y) { y = Tanh(x) }", (8, 10, 3), lambda x: x),
        ("(float[N,3,H,W] x) => (y) { y = Conv(x, w) }", (1, 8, 10, 3), lambda x: x),
        ("(float[1,1,8,10] x) => (y) { y = Conv(x, grey) }", (1, 8, 10, 1), lambda x: x),
        ("(float16[1,3,8,10] x) => (y) { h = Conv(x, half) y = Cast<to=1>(h) }", (1, 8, 10, 3), np.float16),
    ],
)
def test_images_of_each_form(text, shape, feed, tmp_path):
    model, path, pixels = parse(text, **WEIGHTS), tmp_path / "m.tflite", PIXELS[..., : shape[-1]].reshape(shape)
    encircle.convert(model, path, image_mean=100, image_std=50, verify=True)
    want = run_onnx(model, {"x": feed(normalized(pixels, 100, 50))})
    assert_same(run_litert(path, {"x": pixels}), want, 1e-3 if feed is np.float16 else 1e-5)
    encircle.verify(model, path)


def test_a_source_that_takes_pixels_only_gets_its_channels_last(tmp_path):
    model = parse("(uint8[1,3,8,10] x) => (y) { f = Cast<to=1>(x) y = Conv(f, w) }", **WEIGHTS)
    encircle.convert(model, tmp_path / "m.tflite", image_mean=0, image_std=1, image_bgr=True, verify=True)
    want = run_onnx(model, {"x": np.moveaxis(PIXELS[..., ::-1], -1, 1)})
    assert_same(run_litert(tmp_path / "m.tflite", {"x": PIXELS}), want)
    assert "takes uint8 pixels already" in refusal(model, image_mean=MEAN, image_std=STD)


def test_of_several_inputs_the_image_is_named(tmp_path):
    model = parse("(float[1,3,8,10] gain, float[1,3,8,10] x) => (y) { y = Mul(x, gain) }")
    assert "--image-input" in refusal(model, image_mean=MEAN, image_std=STD)
    assert "'z' is none of the inputs" in refusal(model, image_mean=MEAN, image_std=STD, image_input="z")
    path, gain = tmp_path / "m.tflite", floats(1, 3, 8, 10)
    data = {"x": PIXELS, "gain": gain}
    encircle.convert(model, path, image_mean=MEAN, image_std=STD, image_input="x", verify=True, data=data)
    assert_same(run_litert(path, data), [normalized(PIXELS) * gain])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image_mean": MEAN}, "both --image-mean and --image-std"),
        ({"image_bgr": True}, "both --image-mean and --image-std"),
        ({"image_mean": (1, 2), "image_std": 1}, "--image-mean has 2 numbers, and input 'x' has 3 channels"),
        ({"image_mean": 0, "image_std": (1, 0, 1)}, "above 0"),
        ({"image_mean": float("nan"), "image_std": 1}, "--image-mean takes a number"),
        ({"image_mean": 0, "image_std": 1, "input_type": "int16"}, "--input-type uint8, int8 or float32"),
        ({"image_mean": 0, "image_std": 1, "target": "micro", "input_type": "uint8"}, "try --input-type int8"),
        ({"image_mean": 0, "image_std": 1, "route": "onnx-tf"}, "--route onnx-tf does not take --image-mean"),
    ],
)
def test_wrong_flags_are_refused(options, cause):
    assert cause in refusal(convolution(), **options)


def test_an_input_that_is_no_image_is_refused():
    assert "no image" in refusal(parse("(float[1,8] x) => (y) { y = Tanh(x) }"), image_mean=0, image_std=255)


def test_a_deviation_that_looks_like_a_share_of_one_is_noted(tmp_path):
    report = encircle.convert(convolution(), tmp_path / "m.tflite", image_mean=0.45, image_std=0.225)
    assert "pixel units" in report.summary()


@pytest.mark.parametrize(("target", "suffix"), [("gpu", ".tflite"), ("circle", ".circle")])
def test_other_targets_take_pixels(target, suffix, tmp_path):
    path = tmp_path / f"m{suffix}"
    encircle.convert(convolution(), path, target=target, image_mean=MEAN, image_std=STD, image_bgr=True)
    assert_same(run_litert(path, {"x": PIXELS}), run_onnx(convolution(), {"x": normalized(PIXELS[..., ::-1])}))


@pytest.mark.parametrize(("target", "suffix"), [("litert", ".tflite"), ("micro", ".tflite"), ("onert", ".circle")])
@pytest.mark.parametrize("input_type", ["int8", "float32"])
def test_other_types_of_pixels(input_type, target, suffix, tmp_path):
    path, options = tmp_path / f"m{suffix}", {"image_bgr": True, "input_type": input_type, "verify": True}
    encircle.convert(convolution(), path, target=target, image_mean=MEAN, image_std=STD, **options)
    source = normalized(PIXELS[..., ::-1])
    fed = (PIXELS - 128.0).astype(np.int8) if input_type == "int8" else PIXELS.astype(np.float32)
    assert_same(run_litert(path, {"x": fed}), run_onnx(convolution(), {"x": source}))


@pytest.mark.parametrize(("target", "suffix"), [("micro", ".tflite"), ("onert", ".circle")])
def test_a_target_without_uint8_gets_int8_pixels(target, suffix, tmp_path):
    path = tmp_path / f"m{suffix}"
    report = encircle.convert(convolution(), path, target=target, image_mean=MEAN, image_std=STD)
    assert "pixel - 128" in report.summary()
    want = run_onnx(convolution(), {"x": normalized(PIXELS)})
    assert_same(run_litert(path, {"x": (PIXELS - 128.0).astype(np.int8)}), want)


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({"input_type": "int8"}, ["float32", "int8"]),
        ({"input_type": "uint8"}, ["float32", "uint8"]),
        ({"input_type": "float32", "quantize": "int8", "integer_io": True}, ["int8", "float32"]),
    ],
)
def test_the_input_type_is_only_the_images(options, types, tmp_path):
    model = parse("(float[1,3,8,10] gain, float[1,3,8,10] x) => (y) { y = Mul(x, gain) }")
    data = {"x": PIXELS, "gain": floats(1, 3, 8, 10)}
    samples = {"calibration" if "quantize" in options else "data": data, "verify": True}
    encircle.convert(
        model, tmp_path / "m.tflite", image_mean=MEAN, image_std=STD, image_input="x", **samples, **options
    )
    assert [each["type"] for each in encircle.inspect(tmp_path / "m.tflite")["inputs"]] == types


def check_integer(path, model, feed, source):
    """No tensor is float, and the result is near the source's."""
    interpreter = load_litert(path)
    assert np.float32 not in {tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    [steps], [want] = run_litert(interpreter, {"x": feed}), run_onnx(model, {"x": source})
    scale, zero_point = interpreter.get_output_details()[0]["quantization"]
    np.testing.assert_allclose((steps - float(zero_point)) * scale, want, atol=0.025 * np.abs(want).max())


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize("mean", [MEAN, 0])
def test_a_calibrated_model_is_integer_from_the_pixels_on(mean, mode, tmp_path):
    path, options = tmp_path / "m.tflite", {"quantize": mode, "calibration": PIXELS, "integer_io": True}
    encircle.convert(convolution(), path, image_mean=mean, image_std=STD, image_bgr=True, verify=True, **options)
    check_integer(path, convolution(), PIXELS, normalized(PIXELS[..., ::-1], mean))


@pytest.mark.parametrize("bgr", [False, True])
def test_a_quantized_source_is_integer_from_the_pixels_on(bgr, tmp_path):
    text = """(float[1,3,8,10] x) => (y) {
        q = QuantizeLinear(x, fine, zero) d = DequantizeLinear(q, fine, zero) v = DequantizeLinear(w, fine, zero)
        c = Conv<pads=[1,1,1,1]>(d, v) r = QuantizeLinear(c, coarse, zero) y = DequantizeLinear(r, coarse, zero)
    }"""
    scales = {"fine": np.float32(0.021), "coarse": np.float32(0.2), "zero": np.int8(0)}
    model, path = parse(text, w=(WEIGHTS["w"] * 30).astype(np.int8), **scales), tmp_path / "m.tflite"
    encircle.convert(model, path, image_mean=MEAN, image_std=STD, image_bgr=bgr, integer_io=True, verify=True)
    check_integer(path, model, PIXELS, normalized(PIXELS[..., ::-1] if bgr else PIXELS))


@pytest.mark.parametrize(
    "start",
    [
        "f = Cast<to=1>(x) t = Transpose<perm=[0,3,1,2]>(f)",
        "r = Gather<axis=3>(x, swap) s = Transpose<perm=[0,3,1,2]>(r) t = Cast<to=1>(s)",
    ],
)
def test_a_source_that_takes_pixels_needs_no_flag_for_that(start, tmp_path):
    text = f"(uint8[1,8,10,3] x) => (y) {{ {start} n = Div(t, white) y = Conv<pads=[1,1,1,1]>(n, w) }}"
    model, path = parse(text, white=np.float32(255), swap=[2, 0, 1], **WEIGHTS), tmp_path / "m.tflite"
    encircle.convert(model, path, quantize="int8", calibration=PIXELS, integer_io=True, verify=True)
    check_integer(path, model, PIXELS, PIXELS)


@pytest.mark.parametrize("input_type", ["uint8", "int8", "float32"])
def test_calibration_sees_the_letterbox(input_type, tmp_path):
    Image.new("RGB", (40, 8)).save(tmp_path / "black.png")
    model = parse("(float[1,3,8,10] x) => (y) { y = Conv(x, w) }", w=np.ones((1, 3, 1, 1), np.float32))
    options = {"quantize": "int8", "calibration": tmp_path, "input_type": input_type, "output_type": "int8"}
    encircle.convert(model, tmp_path / "m.tflite", image_mean=0, image_std=114, letterbox=True, **options)
    [scale] = encircle.inspect(tmp_path / "m.tflite")["outputs"][0]["quantization"]["scale"]
    assert scale == pytest.approx(3 / 255, rel=0.05)


def test_inspect_says_how_the_image_is_normalized(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    encircle.convert(convolution(), tmp_path / "m.tflite", image_mean=0, image_std=255)
    assert main(["inspect", str(tmp_path / "m.tflite")]) == 0
    assert "image: x, which the file normalizes by mean 0,0,0 and std 255,255,255" in capsys.readouterr().out
