"""Files for `one-npu` have the form that ONE's verifier asks for, and compute what their source does."""

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.schema import operator_names, vector
from helpers.checks import feeds_for, floats, parse, refusal

TYPES = {"int8": "UINT8", "int16x8": "INT16"}
LEAST_SQNR = {"int8": 25, "int16x8": 60}  # The second takes int16 weights.
BIASES = {"UINT8": "INT32", "INT16": "INT64"}
WEIGHT_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
FIXED = {
    "UINT8": {"SOFTMAX": (1 / 255, 0), "LOGISTIC": (1 / 256, 0), "TANH": (2 / 256, 128)},
    "INT16": {"SOFTMAX": (1 / 32767, 0), "LOGISTIC": (1 / 32768, 0), "TANH": (1 / 32768, 0)},
}
CONSTANTS = {
    "w": floats(4, 4, 3, 3) / 6,
    "single": floats(1, 4, 1, 1),
    "depthwise": floats(4, 1, 3, 3),
    "grouped": floats(4, 2, 1, 1),
    "bias": floats(4),
    "gain": floats(4, low=0.01, high=2),
    "slopes": np.float32([0.3, -0.2, 0, 1e-3]).reshape(4, 1, 1),
    "matrix": floats(6, 5),
    "token": floats(1, 1, 6, 6) / 4,
    "table": floats(3, 6),
    "two": np.float32(2),
    "three": np.float32(3),
    "zero": np.int64(0),
}
BODIES = {
    "layers": """a = Conv(x, w, bias)  r = PRelu(a, slopes)  d = Conv<group = 4>(r, depthwise)
        t = ConvTranspose(d, w, bias)  g = Conv<group = 2>(t, grouped, bias)  y = Conv(g, single)""",
    "fixed results": """n = InstanceNormalization(x, gain, bias)  m = MatMul(n, matrix)
        s = Sigmoid(m)  t = Tanh(m)  p = Mul(s, t)  y = Softmax(p)""",
    "no kernel in TFLite": """a = Abs(x)  p = Add(a, three)  r = Sqrt(p)  s = Sin(x)  d = Div(s, r)
        y = Concat<axis = 1>(token, d)""",
    "integers": """c = Cast<to = 1>(ids)  f = Floor(c)  l = Less(f, two)  k = Cast<to = 1>(l)  p = Mul(k, x)
        e = Gather(table, ids)  m = Greater(ids, zero)  a = Add(p, e)  y = Where(m, a, three)""",
}


def model_of(body):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return parse(f"(float[1,4,6,6] x, int64[6] ids, float[2] unused) => (y) {{ {body} }}", **used)


def converted(model, folder, quantize="int8", **options):
    options = {"calibration": feeds_for(model), "verify": True} | options
    return encircle.convert(model, folder / "m.circle", target="one-npu", quantize=quantize, **options)


def parameters(tensor):
    given = tensor.quantization
    return (list(given.scale), vector(given.zeroPoint)) if given else None


def assert_channels(tensor, axis):
    assert tensor.quantization.quantizedDimension == axis
    assert list(map(len, parameters(tensor))) == [tensor.shape[axis]] * 2


def checked_types(path):
    """Holds each operator against the rules of ONE's verifier, and returns the types that operators compute in."""
    schema, model, buffers = container.read(path)
    names, [graph], found = operator_names(schema, model), model.subgraphs, set()

    def type_of(tensor):
        return schema.name("TensorType", tensor.type)

    for operator in graph.operators:
        kind, result = names[operator.opcodeIndex], graph.tensors[operator.outputs[0]]
        inputs = [graph.tensors[index] for index in operator.inputs if index >= 0]
        if kind in ("QUANTIZE", "DEQUANTIZE"):
            continue
        assert "FLOAT32" not in map(type_of, [*inputs, result]), kind
        if not parameters(result):
            continue
        own = type_of(result)
        found.add(own)
        assert len(result.quantization.scale) == 1
        if kind in WEIGHT_AXES:
            x, weights, *bias = [inputs[2], inputs[1], *inputs[3:]] if kind == "TRANSPOSE_CONV" else inputs
            assert type_of(x) == type_of(weights) == own
            assert_channels(weights, WEIGHT_AXES[kind])
            for each in bias:
                assert type_of(each) == BIASES[own]
                assert parameters(each)[0] == list(x.quantization.scale * weights.quantization.scale)
            continue
        assert {type_of(x) for x in inputs if parameters(x)} <= {own}
        if kind in FIXED[own]:
            assert parameters(result) == ([np.float32(FIXED[own][kind][0])], [FIXED[own][kind][1]])
        elif kind in ("PRELU", "INSTANCE_NORM", "RMS_NORM"):
            for each in inputs[1:]:
                assert_channels(each, len(each.shape) - 1)
        elif kind in ("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "CONCATENATION"):
            assert parameters(inputs[0]) == parameters(result)
            assert kind != "CONCATENATION" or not any(buffers[x.buffer] for x in inputs)
        elif kind == "FLOOR":
            assert result.quantization.scale[0].is_integer()
        elif kind == "CAST":
            assert operator.builtinOptions.outDataType == result.type
        assert kind not in ("LOG", "ROUND", "SIN")
    return found


@pytest.mark.parametrize("quantize", TYPES)
@pytest.mark.parametrize("name", BODIES)
def test_every_operator_is_quantized(tmp_path, name, quantize):
    report = converted(model_of(BODIES[name]), tmp_path, quantize, integer_io=True, min_decibels=LEAST_SQNR[quantize])
    assert checked_types(report.output) == {TYPES[quantize]}
    assert "float32" not in [port["type"] for port in report.to_dict()["result"]["inputs"]]
    assert "each tensor rounded" in report.summary()


def test_mixed_has_both_types_and_floats_only_at_its_edges(tmp_path):
    text = "(float[8,6] x) => (y) { t = Relu(x)  far = Add(t, k)  near = Sub(far, k)  y = MatMul(near, matrix) }"
    model = parse(text, k=np.float32(90), matrix=CONSTANTS["matrix"])
    report = converted(model, tmp_path, "mixed", min_decibels=30)
    assert checked_types(report.output) == {"UINT8", "INT16"}


def test_boxes_and_scores_are_joined_in_int16(tmp_path):
    text = "(float[1,8,64] x) => (y) { b = Mul(x, k)  t = Tanh(x)  s = Sigmoid(t)  y = Concat<axis = 1>(b, s) }"
    report = converted(parse(text, k=np.float32(100)), tmp_path)
    assert checked_types(report.output) == {"UINT8", "INT16"}
    assert any("one-quantize" in note for note in report.notes)


def test_pixels_go_straight_into_the_first_layer(tmp_path):
    model = parse("(float[1,3,6,6] x) => (y) { c = Conv(x, w)  y = Ceil(c) }", w=floats(4, 3, 3, 3) * 4)
    pixels = {"x": np.random.default_rng(0).integers(0, 256, (4, 6, 6, 3), np.uint8)}
    report = converted(model, tmp_path, calibration=pixels, image_mean=128, image_std=64, integer_io=True)
    assert checked_types(report.output) == {"UINT8"}


def test_a_dropped_clamp_and_a_constant_output_leave_no_float_arithmetic(tmp_path):
    text = "(float[4,6] x) => (y, c, r) { y = Relu(x)  c = Identity(three)  r = Resize(token, , twice) }"
    model = parse(text, three=CONSTANTS["three"], token=CONSTANTS["token"], twice=np.float32([1, 1, 2, 2]))
    for integer_io in (False, True):
        _, tables, buffers = container.read(converted(model, tmp_path, integer_io=integer_io).output)
        [graph] = tables.subgraphs
        assert not any(buffers[graph.tensors[index].buffer] for index in graph.outputs)


def test_a_quantized_source_needs_no_calibration(tmp_path):
    text = """(float[2,6] x) => (y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear<axis = 1>(codes, scales)
        m = MatMul(d, w)  r = QuantizeLinear(m, s, z)  y = DequantizeLinear(r, s, z)
    }"""
    codes = (floats(6, 5) * 30).astype(np.int8)
    model = parse(text, s=np.float32(0.05), z=np.int8(3), codes=codes, scales=floats(5, low=0.005, high=0.02))
    report = encircle.convert(model, tmp_path / "m.circle", target="one-npu", verify=True)
    assert checked_types(report.output) == {"UINT8"}


def test_the_finished_file_is_verified_and_a_wrong_scale_shows(tmp_path):
    model = model_of(BODIES["layers"])
    path, feeds = converted(model, tmp_path, verify=False).output, feeds_for(model)
    assert "each tensor rounded" in encircle.verify(model, path, data=feeds, min_decibels=25).summary()
    with pytest.raises(encircle.ConversionError, match="TFLite has no CONV_2D with uint8 weights"):
        encircle.rewrite(path, tmp_path / "m.tflite")

    schema, tables, buffers = container.read(path)
    weights = next(x for x in tables.subgraphs[0].tensors if x.quantization and len(x.quantization.scale) > 1)
    weights.quantization.scale = weights.quantization.scale * 3
    with (tmp_path / "wrong.circle").open("wb") as file:
        container.write(file, schema, tables, buffers)
    with pytest.raises(encircle.ConversionError, match="differs from the source"):
        encircle.verify(model, tmp_path / "wrong.circle", data=feeds, min_decibels=25)


@pytest.mark.parametrize(
    ("body", "options", "complaint"),
    [
        ("y = Relu(x)", {"quantize": None, "calibration": None}, "no operators in float; add --quantize int8"),
        ("y = Relu(x)", {"quantize": "float16", "calibration": None}, "no kernels for --quantize float16"),
        ("y = Relu(x)", {"keep_float": ["y"]}, "--keep-float does not apply"),
        ("y = Relu(x)", {"input_type": "int8"}, "no quantized int8"),
        ("e = Exp(x)  a = Add(e, three)  y = Log(a)", {}, "Log node that makes 'y': target 'one-npu' has no quantized"),
        ("y = Cast<to = 6>(x)", {}, "no CAST from floats"),
        ("d = Sub(x, x)  y = Div(x, d)", {}, "infinite or huge numbers on the calibration data"),
    ],
)
def test_what_would_stay_in_float_is_refused(body, options, complaint):
    model = model_of(body)
    options = {"quantize": "int8", "calibration": feeds_for(model)} | options
    assert complaint in refusal(model, ".circle", target="one-npu", **options)


def test_a_back_end_states_what_it_lacks(tmp_path):
    (target := tmp_path / "npu.toml").write_text("extends = 'one-npu'\noperators.HARD_SWISH = false")
    model = model_of("y = HardSwish(x)")
    options = {"quantize": "int8", "calibration": feeds_for(model), "verify": True}
    report = encircle.convert(model, tmp_path / "m.circle", target=target, **options)
    assert checked_types(report.output) == {"UINT8"}
    assert "HARD_SWISH" not in report.to_dict()["result"]["operators"]
