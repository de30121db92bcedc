"""--quantize: each mode, the calibration data, the notes, and the consumers of integer models."""

import subprocess
import sys

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import floats, load_litert, parse, refusal, run_litert, run_onnx
from helpers.quantized import sqnr

CNN = parse(
    """(float[1,3,16,16] image) => (scores, features) {
        [stem] a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, w, bias)  r = Relu(a)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
        d = Conv<pads = [1, 1, 1, 1], group = 8>(p, depthwise)  l = LeakyRelu(d)  features = Add(p, l)
        g = GlobalAveragePool(features)  f = Flatten(g)  [head] scores = Gemm<transB = 1>(f, dense)
    }""",
    w=floats(8, 3, 3, 3) / 5,
    bias=floats(8),
    depthwise=floats(8, 1, 3, 3) / 3,
    dense=floats(10, 8),
)
IMAGES = floats(16, 3, 16, 16)
INT8 = {"quantize": "int8", "calibration": {"image": IMAGES}}


def weight_types(path):
    interpreter = load_litert(path, xnnpack=False)
    types = {tensor["index"]: tensor["dtype"].__name__ for tensor in interpreter.get_tensor_details()}
    operators = interpreter._get_ops_details()
    layers = [op for op in operators if op["op_name"] in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")]
    widened = {op["outputs"][0]: op["inputs"][0] for op in operators if op["op_name"] == "DEQUANTIZE"}
    return [types[widened.get(op["inputs"][1], op["inputs"][1])] for op in layers]


@pytest.mark.parametrize(
    ("mode", "suffix", "weights", "least"),
    [
        ("float16", ".tflite", "float16", 60),
        ("dynamic-int8", ".tflite", "int8", 30),
        ("int8", ".circle", "int8", 25),
        ("int16x8", ".tflite", "int8", 35),
    ],
)
def test_modes_keep_the_interface_and_print_nothing(tmp_path, capfd, mode, suffix, weights, least):
    path, feeds = tmp_path / f"model{suffix}", {"image": IMAGES[:1]}
    calibration = (image[None] for image in IMAGES) if mode.startswith("int") else None
    report = encircle.convert(CNN, path, quantize=mode, calibration=calibration)
    assert capfd.readouterr() == ("", "")
    assert all(note.startswith("SQNR") for note in report.notes)
    assert weight_types(path) == [weights] * 3
    by_name = load_litert(path).get_signature_runner()(**feeds)
    for name, got, want in zip(("scores", "features"), run_litert(path, feeds), run_onnx(CNN, feeds), strict=True):
        assert got.dtype == np.float32
        assert sqnr(got, want) > least
        np.testing.assert_array_equal(by_name[name], got)


@pytest.mark.parametrize(("mode", "share"), [("float16", 0.55), ("dynamic-int8", 0.35)])
def test_embeddings_and_weights_in_loops_shrink_too(tmp_path, mode, share):
    constants = {"table": floats(500, 64), "w": floats(1, 256, 64) / 8, "u": floats(1, 256, 64) / 8}
    text = """(int64[N,1] ids) => (y, z) {
        e = Gather(table, ids)  y = LSTM<hidden_size = 64>(e, w, u)  z = Gather(y, ids)
    }"""
    model, path, feeds = parse(text, **constants), tmp_path / "model.tflite", {"ids": np.array([[2], [0], [1]])}
    encircle.convert(model, path, quantize=mode)
    assert describe(path)["weight_bytes"] < share * sum(array.nbytes for array in constants.values())
    for got, want in zip(run_litert(path, feeds), run_onnx(model, feeds), strict=True):
        assert sqnr(got, want) > 30


def test_a_channel_whose_weights_have_vanished_keeps_its_bias(tmp_path):
    weights = floats(4, 3, 3, 3) / 5 * np.float32([1, 1e-9, 1, 0]).reshape(4, 1, 1, 1)
    model = parse("(float[1,3,16,16] image) => (y) { y = Conv(image, w, b) }", w=weights, b=np.float32([0, 3, 1, -2]))
    encircle.convert(model, tmp_path / "model.tflite", **INT8)
    feeds = {"image": IMAGES[:1]}
    assert sqnr(run_litert(tmp_path / "model.tflite", feeds)[0], run_onnx(model, feeds)[0]) > 30


def test_weights_beyond_float16_are_refused():
    model = parse("(float[1,4] x) => (y) { y = MatMul(x, w) }", w=floats(4, 4) * 1e6)
    assert "beyond float16" in refusal(model, quantize="float16")


def test_nodes_are_kept_in_float_by_name_also_when_fused(tmp_path):
    encircle.convert(CNN, tmp_path / "model.tflite", keep_float=["stem", "he*"], **INT8)
    assert weight_types(tmp_path / "model.tflite") == ["float32", "int8", "float32"]


def test_a_folder_is_calibrated_on_in_full_and_vela_takes_every_operator(tmp_path):
    pytest.importorskip("ethosu.vela")
    np.save(tmp_path / "a.npy", IMAGES[0])
    np.save(tmp_path / "b.npy", IMAGES[1:8])
    np.savez(tmp_path / "c.npz", image=IMAGES[8:, None])
    path = tmp_path / "model.tflite"
    report = encircle.convert(CNN, path, quantize="int8", calibration=tmp_path, integer_io=True, channels_last=True)
    image = describe(path)["inputs"][0]
    assert (image["type"], image["shape"]) == ("int8", [1, 16, 16, 3])
    assert image["quantization"]["scale"] == pytest.approx([np.ptp(IMAGES) / 255])
    assert f"{image['quantization']['scale'][0]:.3g}"[:-1] in report.summary()

    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config=ethos-u55-128"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "CPU operators = 0 " in compiled.stdout


def test_an_unrolled_lstm_agrees_on_a_microcontroller_runtime(tmp_path):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model = parse(
        """(float[1,3,12] x) => (y) {
            c = Conv<strides = [2]>(x, k)  r = Relu(c)  t = Transpose<perm = [2, 0, 1]>(r)
            y = LSTM<hidden_size = 6>(t, w, u, bias)
        }""",
        k=floats(8, 3, 3) / 3,
        w=floats(1, 24, 8) / 3,
        u=floats(1, 24, 6) / 3,
        bias=floats(1, 48) / 3,
    )
    path, data = tmp_path / "model.tflite", floats(16, 3, 12)
    options = {"target": "micro", "unroll": True, "integer_io": True}
    assert "in float" not in encircle.convert(model, path, quantize="int8", calibration=data, **options).summary()
    given, result = (describe(path)[side][0]["quantization"] for side in ("inputs", "outputs"))
    x = (np.round(data[:1] / given["scale"]) + given["zero_point"]).clip(-128, 127).astype(np.int8)
    interpreter = micro.Interpreter.from_file(str(path))
    interpreter.set_input(x, 0)
    interpreter.invoke()
    y = interpreter.get_output(0).astype(int)
    np.testing.assert_allclose(y, run_litert(load_litert(path, xnnpack=False), {"x": x})[0], atol=2)
    assert sqnr((y - result["zero_point"]) * result["scale"], run_onnx(model, {"x": data[:1]})[0]) > 25


def test_boxes_beside_scores_and_float_leftovers_are_reported(tmp_path):
    text = """(float[N,4] x, int64[2] ids) => (y, picked, x) {
        boxes = Mul(x, size)  [wave] s = Sin(x)  scores = Sigmoid(s)  [join] y = Concat<axis = 1>(boxes, scores)
        picked = Gather<axis = 1>(x, ids)
    }"""
    data = [{"x": floats(3, 4), "ids": np.array([1, 0])}]
    path = tmp_path / "model.tflite"
    summary = encircle.convert(parse(text, size=np.float32(320)), path, quantize="int8", calibration=data).summary()
    assert "Sin 'wave'" in summary
    assert "share no scale: 'join'" in summary
    assert [port["name"] for port in describe(path)["outputs"]] == ["y", "picked", "x"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"calibration": None}, "needs --calibration"),
        ({"calibration": "absent.npz"}, "absent.npz does not exist"),
        ({"calibration": __file__}, "not a readable"),
        ({"calibration": []}, "no sample"),
        ({"calibration": {"picture": IMAGES}}, "not input 'image'"),
        ({"calibration": {"image": IMAGES[:0]}}, "'image' is empty"),
        ({"calibration": [IMAGES, IMAGES.transpose(0, 2, 3, 1)]}, "item 1: 'image' has shape [16, 16, 16, 3]"),
        ({"calibration": IMAGES.astype(np.uint8)}, "'image' is uint8"),
        ({"calibration": IMAGES * np.inf}, "not finite"),
        ({"quantize": "float16"}, "--calibration needs --quantize"),
        ({"quantize": None, "calibration": None, "keep_float": ["stem"]}, "--keep-float needs --quantize"),
        ({"keep_float": ["tail"]}, "no node or tensor 'tail'"),
        ({"quantize": "float16", "calibration": None, "target": "micro"}, "micro has no kernels"),
    ],
)
def test_refusals(options, complaint):
    assert complaint in refusal(CNN, **INT8 | options)


def test_a_quantized_model_is_not_calibrated_again():
    model = parse("(float[4] x) => (y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }", s=np.float32(0.1))
    assert "quantized already" in refusal(model, quantize="dynamic-int8")
