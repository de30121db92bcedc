"""Models that come quantized run on integer kernels, with their own scales."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import encircle
from helpers.checks import Reader, feeds_for, floats, load_litert, parse, run_litert, run_onert, run_onnx

f32 = np.float32
WEIGHTS = {
    "w": floats(4, 4, 3, 3) / 6,
    "depthwise": floats(4, 1, 3, 3) / 3,
    "grouped": floats(4, 2, 3, 3) / 4,
    "dense": floats(5, 4),
    "square": floats(8, 8) / 3,
    "cube": floats(3, 1, 2, 3, 3) / 4,
    "axis": [1],
    "bias": floats(4),
    "five": floats(5),
    "slopes": floats(4, 1, 1),
}
NETWORK = """
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, bias)  r = Relu(a)
    d = Conv<pads = [1, 1, 1, 1], group = 4>(r, depthwise)  s = Add(r, d)
    g = Sigmoid(s)  m = Mul(s, g)  l = LeakyRelu(m)
    p = MaxPool<kernel_shape = [2, 2]>(l)  v = AveragePool<kernel_shape = [2, 2]>(l)  c = Concat<axis = 2>(p, v)
    e = GlobalAveragePool(c)  f = Flatten(e)  h = Gemm<transB = 1>(f, dense, five)  y = Softmax(h)
"""


def quantized(folder, nodes, batch=1, **options):
    """What onnxruntime's quantizer makes of these nodes."""
    used = {name: array for name, array in WEIGHTS.items() if f" {name}," in nodes or f" {name})" in nodes}
    model = parse(f"(float[{batch},4,8,8] x) => (y) {{ {nodes} }}", **used)
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    reader = Reader(feeds_for(model, seed, N=2) for seed in range(4))
    ort.quantize_static(folder / "float.onnx", folder / "quantized.onnx", reader, **options)
    return onnx.load(folder / "quantized.onnx")


def qdq(x, y, qparams):
    """Nodes that round `x` to the scale and zero point named `qparams`."""
    return (
        f" {y}_q = QuantizeLinear({x}, s{qparams}, z{qparams}) {y} = DequantizeLinear({y}_q, s{qparams}, z{qparams}) "
    )


def qparams_of(dtype=np.int8, **scales):
    return {key: value for name, s in scales.items() for key, value in [(f"s{name}", f32(s)), (f"z{name}", dtype(5))]}


def last_scale(model):
    last = next(node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    return float(next(onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == last.input[1]))


def convert_and_compare(folder, model, levels=1, scale=None, feeds=None, suffix=".tflite", **options):
    """Check that results are within `levels` scales of onnxruntime's. Return the operators with their result types."""
    path, feeds = folder / f"model{suffix}", feeds or feeds_for(model, N=3)
    report = encircle.convert(model, path, **options)
    for xnnpack in (True, False):
        interpreter = load_litert(path, xnnpack)
        for got, want in zip(run_litert(interpreter, feeds), run_onnx(model, feeds), strict=True):
            assert got.dtype == want.dtype
            np.testing.assert_allclose(got.astype(float), want, atol=1.001 * levels * (scale or last_scale(model)))
    types = {tensor["index"]: tensor["dtype"].__name__ for tensor in interpreter.get_tensor_details()}
    return [(op["op_name"], types[op["outputs"][0]]) for op in interpreter._get_ops_details()], report


def in_float(operators):
    return [kind for kind, dtype in operators if dtype == "float32" and kind not in ("DEQUANTIZE", "TRANSPOSE")]


@pytest.mark.parametrize("form", [ort.QuantFormat.QDQ, ort.QuantFormat.QOperator])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [("QInt8", "QInt8", True), ("QUInt8", "QInt8", True), ("QUInt8", "QInt8", False), ("QUInt8", "QUInt8", False)],
)
def test_a_network_runs_on_integer_kernels(tmp_path, form, activations, weights, per_channel):
    types = {"activation_type": ort.QuantType[activations], "weight_type": ort.QuantType[weights]}
    model = quantized(tmp_path, NETWORK, quant_format=form, per_channel=per_channel, **types)
    operators, report = convert_and_compare(tmp_path, model, levels=3)
    if form == ort.QuantFormat.QDQ:
        assert not in_float(operators)
        assert not report.notes
    assert not {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MAX_POOL_2D"} & set(in_float(operators))


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_the_scales_and_biases_are_those_of_the_source(tmp_path, suffix):
    model = quantized(tmp_path, NETWORK, batch="N", per_channel=True)
    convert_and_compare(tmp_path, model, levels=3, suffix=suffix)
    source = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    interpreter = load_litert(tmp_path / f"model{suffix}", xnnpack=False)
    tensors = {tensor["index"]: tensor["quantization_parameters"] for tensor in interpreter.get_tensor_details()}
    layers = {op["op_name"]: op["inputs"] for op in reversed(interpreter._get_ops_details())}
    for kind, name, axis in [
        ("CONV_2D", "w", 0),
        ("DEPTHWISE_CONV_2D", "depthwise", 3),
        ("FULLY_CONNECTED", "dense", 0),
    ]:
        np.testing.assert_array_equal(tensors[layers[kind][1]]["scales"], source[f"{name}_scale"])
        assert tensors[layers[kind][1]]["quantized_dimension"] == axis
    assert tensors[layers["CONV_2D"][0]]["scales"] == source["x_scale"]
    np.testing.assert_array_equal(interpreter.get_tensor(layers["CONV_2D"][2]), source["bias_quantized"])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv<group = 2, dilations = [2, 1]>(x, grouped)",
        "y = ConvTranspose<strides = [2, 2]>(x, w, bias)",
        "y = MatMul(x, square)",
        "y = MatMul(x, x)",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
    ],
)
@pytest.mark.parametrize("bits", [8, 16])
def test_layers(tmp_path, nodes, bits):
    options = {"activation_type": ort.QuantType[f"QInt{bits}"], "extra_options": {"ActivationSymmetric": bits == 16}}
    model = quantized(tmp_path, f"t = Conv<pads = [1, 1, 1, 1]>(x, w) {nodes.replace('(x', '(t')}", **options)
    operators, _ = convert_and_compare(tmp_path, model, levels=2)
    assert not in_float(operators)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    "node",
    [
        *(f"{kind}(a)" for kind in ("Abs", "Elu", "Exp", "Gelu", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")),
        *(f"{kind}(a, b)" for kind in ("Add", "Sub", "Mul", "Max", "Min", "Concat<axis = 1>")),
        *(f"{kind}(a, axes)" for kind in ("ReduceMean", "ReduceSum", "ReduceMax", "Gather<axis = 1>")),
        "Clip(a, low, high)",
        "Pad(a, pads)",
        "Pad(a, pads, low)",
        'Pad<mode = "reflect">(a, pads)',
        "DepthToSpace<blocksize = 2>(a)",
        "Resize(a, , double)",
        'Resize<mode = "linear">(a, , double)',
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)",
        "Tile(a, twice)",
        "Softmax(a)",
    ],
)
def test_kernels(tmp_path, node, dtype):
    constants = {"axes": [3, 2], "low": f32(-0.3), "high": f32(0.7), "pads": [0, 0, 1, 2, 0, 0, 2, 1]}
    constants |= {"double": f32([1, 1, 2, 2]), "twice": [1, 2, 1, 1], **qparams_of(dtype, a=0.02, b=0.03, y=0.025)}
    nodes = qdq("x", "a", "a") + qdq("u", "b", "b") + f"t = {node}" + qdq("t", "y", "y")
    model = parse(f"(float[1,4,5,5] x, float[1,4,5,5] u) => (y) {{ {nodes} }}", **constants)
    operators, _ = convert_and_compare(tmp_path, model)
    assert not in_float(operators)


def test_training_aware_exports_with_batch_norm_and_float_bias(tmp_path):
    nodes = f"""{qdq("x", "a", "a")}
        wq = QuantizeLinear<axis = 0>(w, sw, zw)  wr = DequantizeLinear<axis = 0>(wq, sw, zw)
        c = Conv(a, wr, bias)  n = BatchNormalization(c, gamma, bias, bias, variance)  r = Relu(n) {qdq("r", "y", "y")}
    """
    constants = {"w": WEIGHTS["w"], "bias": floats(4), "sw": f32([0.01] * 4), "zw": np.zeros(4, np.int8)}
    constants |= {"gamma": f32([1, -2, 0.5, 1]), "variance": f32([1, 2, 3, 4]), **qparams_of(a=0.03, y=0.05)}
    operators, _ = convert_and_compare(tmp_path, parse(f"(float[1,4,8,8] x) => (y) {{ {nodes} }}", **constants))
    assert [kind for kind, _ in operators if kind != "TRANSPOSE"] == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]


def test_what_has_no_kernel_is_right_in_float_and_listed(tmp_path):
    nodes = qdq("x", "a", "a") + "s = Add(a, a)" + qdq("s", "b", "b") + "[wave] t = Sin(b)" + qdq("t", "y", "y")
    model = parse(f"(float[64] x) => (y) {{ {nodes} }}", **qparams_of(a=0.02, b=0.04, y=0.01))
    operators, report = convert_and_compare(tmp_path, model)
    assert {("ADD", "int8"), ("SIN", "float32")} <= set(operators)
    assert "Sin 'wave'" in report.summary()


@pytest.mark.parametrize("scale", [1e-7, 1e4])
@pytest.mark.parametrize("node", ["Add(a, a)", "Mul(a, a)", "MatMul(a, r)", "Sigmoid(a)", "LeakyRelu(a)"])
def test_scales_beyond_what_kernels_take_stay_right(tmp_path, node, scale):
    nodes = qdq("x", "a", "a") + f"r = DequantizeLinear(w, sa) t = {node}" + qdq("t", "y", "y")
    model = parse(f"(float[8,8] x) => (y) {{ {nodes} }}", w=np.eye(8, dtype=np.int8), **qparams_of(a=0.02, y=scale))
    convert_and_compare(tmp_path, model)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_inputs_and_outputs_carry_their_scales(tmp_path, dtype):
    name = dtype.__name__
    nodes = (
        "t = Transpose(x) a = DequantizeLinear(t, sa, za) s = Add(a, a) q = QuantizeLinear(s, sy, zy) y = Flatten(q)"
    )
    model = parse(f"({name}[2,3,4] x) => (y) {{ {nodes} }}", **qparams_of(dtype, a=0.02, y=0.05))
    feeds = {"x": np.arange(24, dtype=dtype).reshape(2, 3, 4) * 5}
    operators, report = convert_and_compare(tmp_path, model, scale=1, feeds=feeds)
    assert not in_float(operators)
    result = report.to_dict()["result"]
    assert [port["quantization"]["scale"] for port in result["inputs"] + result["outputs"]] == [
        [f32(0.02)],
        [f32(0.05)],
    ]


def test_integers_that_are_read_in_several_ways(tmp_path):
    nodes = """
        a = DequantizeLinear(x, sa, za)  b = DequantizeLinear(x, sb, zb)  s = Add(a, b)  q = QuantizeLinear(s, sy, zy)
        plain = Cast<to = 1>(q)  other = DequantizeLinear(q, sa)  y = DequantizeLinear(q, sy, zy)  same = Neg(x)
    """
    model = parse(f"(int8[50] x) => (y, q, plain, other, same) {{ {nodes} }}", **qparams_of(a=0.25, b=0.5, y=0.75))
    operators, _ = convert_and_compare(
        tmp_path, model, levels=0, scale=1, feeds={"x": np.arange(-25, 25, dtype=np.int8)}
    )
    assert ("ADD", "int8") in operators


def test_groups_are_split_into_integer_kernels_for_circle(tmp_path):
    model = quantized(tmp_path, "c = Conv<group = 2>(x, grouped, bias) y = Relu(c)", per_channel=True)
    operators, _ = convert_and_compare(tmp_path, model, suffix=".circle")
    assert operators.count(("CONV_2D", "int8")) == 2
    assert not in_float(operators)


@pytest.mark.parametrize("per_channel", [False, True])
def test_weights_keep_their_scales_through_a_decomposition(tmp_path, per_channel):
    nodes = "u = Unsqueeze(x, axis) y = Conv(u, cube)"
    convert_and_compare(tmp_path, quantized(tmp_path, nodes, per_channel=per_channel), suffix=".circle")


def test_onert_runs_the_integer_kernels_that_it_has(tmp_path):
    pytest.importorskip("onert")
    model, path = quantized(tmp_path, NETWORK, per_channel=True), tmp_path / "model.circle"
    operators, _ = convert_and_compare(tmp_path, model, levels=3, suffix=".circle", target="onert")
    assert {("CONV_2D", "int8"), ("DEPTHWISE_CONV_2D", "int8"), ("ADD", "int8")} <= set(operators)
    feeds = feeds_for(model)
    np.testing.assert_allclose(run_onert(path, feeds.values()), run_onnx(model, feeds), atol=3 * last_scale(model))


def test_a_concat_of_very_different_ranges_is_warned_of(tmp_path):
    nodes = qdq("x", "boxes", "a") + qdq("x", "scores", "b") + "t = Concat<axis = 0>(boxes, scores)"
    model = parse(f"(float[8] x) => (y) {{ {nodes} {qdq('t', 'y', 'a')} }}", **qparams_of(a=0.5, b=0.004))
    assert "--outputs boxes,scores" in convert_and_compare(tmp_path, model)[1].summary()
