"""What NPU toolchains ask for: types of inputs and outputs, one scale for a tensor, states, and no float operator."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import Reader, floats, load_litert, parse, refusal, run_litert, run_onnx
from helpers.quantized import float_operators, layer_weights, least_sqnr, sqnr, to_floats, to_integers

WEIGHTS = {"w": floats(6, 3, 3, 3) / 5, "bias": floats(6), "v": floats(6, 6, 1, 1) / 2, "dense": floats(5, 6)}
NET = parse(
    """(float[1,3,8,8] x) => (y) {
        a = Conv(x, w, bias)  r = Relu(a)  c = Conv(r, v)  s = Add(c, r)
        g = GlobalAveragePool(s)  f = Flatten(g)  y = Gemm<transB = 1>(f, dense)
    }""",
    **WEIGHTS,
)
DATA = floats(16, 3, 8, 8)
FEEDS = {"x": DATA[:1]}
INT8 = {"quantize": "int8", "calibration": DATA}


def by_onnxruntime(folder, model=NET, data=DATA, **options):
    onnx.save(model, folder / "float.onnx")
    samples = Reader({"x": sample[None]} for sample in data)
    quantization.quantize_static(folder / "float.onnx", folder / "qdq.onnx", samples, per_channel=True, **options)
    return onnx.load(folder / "qdq.onnx")


def io_types(path):
    return tuple(describe(path)[side][0]["type"] for side in ("inputs", "outputs"))


def assert_vela_takes_all(path):
    pytest.importorskip("ethosu.vela")
    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config=ethos-u55-128"]
    assert "CPU operators = 0 " in subprocess.run(command, cwd=path.parent, capture_output=True, text=True).stdout


@pytest.mark.parametrize("source", ["int8", "int16x8", "QInt8", "QUInt8"])
@pytest.mark.parametrize("types", [("uint8", "float32"), ("int8", "int16"), ("int16", "uint8")])
def test_inputs_and_outputs_have_the_types_that_were_asked_for(tmp_path, source, types):
    options = {"input_type": types[0], "output_type": types[1]}
    if source.startswith("Q"):
        model = by_onnxruntime(tmp_path, activation_type=quantization.QuantType[source])
    else:
        model, options = NET, options | INT8 | {"quantize": source}
    path = encircle.convert(model, tmp_path / "model.tflite", **options).output
    assert io_types(path) == types
    assert not float_operators(path)
    assert least_sqnr(path, NET, FEEDS) > 28


def test_an_explicit_type_overrides_integer_io(tmp_path):
    options = {"integer_io": True, "output_type": "float32"}
    path = encircle.convert(by_onnxruntime(tmp_path), tmp_path / "model.tflite", **options).output
    assert io_types(path) == ("int8", "float32")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"integer_io": True}, "input 'x' has no scale"),
        ({"output_type": "int4"}, "--output-type takes"),
        ({"input_type": "uint8", "target": "micro"} | INT8, "no quantized uint8"),
        ({"states": {"h": "y"}} | INT8, "'h' is none of the inputs"),
        ({"states": {"x": "y"}} | INT8, "does not fit input 'x'"),
    ],
)
def test_refusals(options, complaint):
    assert complaint in refusal(NET, **options)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("by_target", [False, True])
def test_one_scale_for_each_tensor(tmp_path, is_quantized, by_target):
    target = tmp_path / "npu.toml"
    lines = (f'{kind} = {{ without = ["per_axis"] }}' for kind in ("CONV_2D", "FULLY_CONNECTED"))
    target.write_text("\n".join(['extends = "litert"', "[operators]", *lines]))
    options = ({"target": target} if by_target else {"per_tensor": True}) | ({} if is_quantized else INT8)
    report = encircle.convert(by_onnxruntime(tmp_path) if is_quantized else NET, tmp_path / "model.tflite", **options)
    assert [len(each["quantization_parameters"]["scales"]) for each in layer_weights(report.output)] == [1, 1, 1]
    assert ("rounded again" in report.summary()) == is_quantized
    assert least_sqnr(report.output, NET, FEEDS) > 28


def test_a_source_with_scales_only_before_its_layers_keeps_them(tmp_path):
    model = parse(
        """(float[1,3,8,8] x) => (y) {
            xq = QuantizeLinear(x, sx, zero)  xd = DequantizeLinear(xq, sx, zero)
            wq = QuantizeLinear(w, sw, zero)  wd = DequantizeLinear(wq, sw, zero)
            a = Conv(xd, wd, bias)  r = Relu(a)
            rq = QuantizeLinear(r, sr, zero)  rd = DequantizeLinear(rq, sr, zero)
            c = Conv(rd, v)  s = Add(c, r)  y = GlobalAveragePool(s)
        }""",
        **{name: WEIGHTS[name] for name in ("w", "bias", "v")},
        sx=np.float32(0.04),
        sw=np.float32(0.007),
        sr=np.float32(0.06),
        zero=np.int8(0),
    )
    path = encircle.convert(model, tmp_path / "model.tflite", integer_io=True, **INT8).output
    scales = {tensor["quantization"][0] for tensor in load_litert(path).get_tensor_details()}
    assert scales >= {float(np.float32(scale)) for scale in (0.04, 0.007, 0.06)}
    assert least_sqnr(path, model, FEEDS) > 30
    assert_vela_takes_all(path)


def test_uint16_with_zero_points_becomes_int16_and_still_clamps(tmp_path):
    text = "(float[1,3,8,8] x) => (y) { a = Conv(x, w, bias)  r = Relu(a)  c = Conv(r, v)  y = Clip(c, low, high) }"
    net = parse(text, low=np.float32(-0.5), high=np.float32(2), **{name: WEIGHTS[name] for name in ("w", "bias", "v")})
    model = by_onnxruntime(tmp_path, net, activation_type=quantization.QuantType.QUInt16)
    report = encircle.convert(model, tmp_path / "model.tflite", integer_io=True)
    assert io_types(report.output) == ("int16", "int16")
    assert "symmetric int16" in report.summary()
    assert least_sqnr(report.output, model, FEEDS) > 60
    assert_vela_takes_all(report.output)


@pytest.mark.parametrize("node", ["Div(a, k)", "Neg(a)", "Pow(a, two)"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_arithmetic_becomes_products(tmp_path, node, is_quantized):
    pair = "{0}q = QuantizeLinear({1}, s{0}, zero)  {0} = DequantizeLinear({0}q, s{0}, zero)"
    body = (
        f"{pair.format('a', 'x')}  b = {node}  {pair.format('y', 'b')}"
        if is_quantized
        else f"a = Identity(x)  y = {node}"
    )
    numbers = {"k": 0.3, "two": 2, "sa": 1 / 127, "sy": 3.4 / 127}
    model = parse(
        f"(float[4,8] x) => (y) {{ {body} }}", zero=np.int8(0), **{k: np.float32(v) for k, v in numbers.items()}
    )
    feeds = {"x": floats(4, 8, low=-1, high=1)}
    options = {} if is_quantized else {"quantize": "int8", "calibration": feeds}
    path = encircle.convert(model, tmp_path / "model.tflite", integer_io=True, **options).output
    assert describe(path)["operators"] == {"MUL": 1}
    assert least_sqnr(path, model, feeds) > 35


def test_arg_max_takes_integers(tmp_path):
    model = parse("(float[64,6] x) => (y) { s = Gemm<transB = 1>(x, w)  y = ArgMax<axis = 1>(s) }", w=floats(5, 6))
    feeds = {"x": floats(64, 6)}
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=feeds).output
    assert not float_operators(path)
    assert np.mean(run_litert(path, feeds)[0] == run_onnx(model, feeds)[0]) > 0.9


CELL = parse(
    """(float[1,4] x, float[1,8] h) => (y, next) {
        a = MatMul(x, w)  t = Tanh(a)  kept = Mul(h, decay)  next = Add(kept, t)  y = MatMul(next, v)
    }""",
    w=floats(4, 8),
    v=floats(8, 3),
    decay=np.float32(0.8),
)


@pytest.mark.parametrize("types", [{"integer_io": True}, {"input_type": "uint8"}])
def test_the_bytes_of_a_state_can_be_copied_back(tmp_path, types):
    options = {"quantize": "int8", "calibration": {"x": floats(200, 4)}, "states": {"h": "next"}, "verify": True}
    report = encircle.convert(CELL, tmp_path / "model.tflite", **options | types)
    (x, h), (y, following) = (describe(report.output)[side] for side in ("inputs", "outputs"))
    assert (h["type"], h["quantization"]) == (following["type"], following["quantization"])
    assert "--state" not in report.summary()

    interpreter, exact = load_litert(report.output), np.zeros((1, 8), np.float32)
    state, got, wanted = to_integers(exact, h), [], []
    for step in floats(50, 1, 4, seed=1):
        result, state = run_litert(interpreter, {"x": to_integers(step, x), "h": state})
        want, exact = run_onnx(CELL, {"x": step, "h": exact})
        got.append(to_floats(result, y))
        wanted.append(want)
    assert sqnr(got[-10:], np.array(wanted[-10:])) > 28


def test_a_state_that_is_not_named_is_pointed_out(tmp_path):
    data = {"x": floats(8, 4), "h": floats(8, 8)}
    report = encircle.convert(CELL, tmp_path / "model.tflite", quantize="int8", calibration=data)
    assert "--state h=next" in report.summary()


@pytest.mark.parametrize("route", ["savedmodel", "onnx-tf"])
def test_the_routes_through_tensorflow_give_way(tmp_path, route):
    report = encircle.convert(NET, tmp_path / "model.tflite", route=route, integer_io=True, **INT8)
    assert "took the direct route" in report.summary()
    assert least_sqnr(report.output, NET, FEEDS) > 28
    assert "does not take --integer-io" in refusal(by_onnxruntime(tmp_path), ".savedmodel", integer_io=True)


HALF = parse(
    """(float16[1,3,8,8] x) => (y) {
        a = Conv(x, w)  wide = Cast<to = 1>(a)  t = Tanh(wide)  narrow = Cast<to = 10>(t)  y = Conv(narrow, v)
    }""",
    **{name: np.float16(WEIGHTS[name]) for name in "wv"},
)


def test_a_float16_model_gets_integer_io_and_no_cast(tmp_path):
    data = np.float16(DATA)
    path = encircle.convert(HALF, tmp_path / "m.tflite", quantize="int8", calibration=data, integer_io=True).output
    assert io_types(path) == ("int8", "int8")
    assert not float_operators(path)
    assert least_sqnr(path, HALF, {"x": data[:1]}) > 25


def test_the_noise_of_a_float16_output_is_measured(tmp_path):
    report = encircle.convert(HALF, tmp_path / "m.tflite", quantize="int8", calibration=np.float16(DATA))
    assert io_types(report.output) == ("float16", "float16")
    assert "SQNR on calibration data: 'y'" in report.summary()


def test_a_quantized_source_says_that_its_float16_io_stays(tmp_path):
    text = "(float16[4] x) => (y) { f = Cast<to = 1>(x)  q = QuantizeLinear(f, s)  y = DequantizeLinear(q, s) }"
    report = encircle.convert(parse(text, s=np.float32(0.1)), tmp_path / "m.tflite", integer_io=True)
    assert "input 'x' stays float16" in report.summary()
