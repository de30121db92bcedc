"""The routes on real TensorFlow and onnx-tf. Each start takes seconds, so many operators share a model."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.schema import operator_names
from encircle.driver.tensorflow_routes import find_onnx_tf
from encircle.errors import StageError
from encircle.ir.operators import OPERATORS
from helpers.checks import assert_same, feeds_for, floats, parse, refusal, run_litert, run_onert, run_onnx


def has_onnx_tf():
    try:
        return bool(find_onnx_tf())
    except StageError:
        return False


needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="no --with-tensorflow")
needs_onnx_tf = pytest.mark.skipif(not has_onnx_tf(), reason="no --with-onnx-tf")


def ints(*values):
    return np.array(values, np.int64)


AWKWARD_INTERFACE = parse(
    """(float[1,3,8,8] "z:0", float[1,3,8,8] "a.1", float[2] unused) => (scores, Scores, "1st", best, "a.1") {
        difference = Sub("z:0", "a.1")
        features = Conv<pads=[1,1,1,1]>(difference, w, b)
        "1st" = Relu(features)
        pooled = GlobalAveragePool("1st")
        flat = Flatten(pooled)
        scores = Gemm(flat, dense)
        Scores = Identity(scores)
        best = ArgMax<axis=1, keepdims=0>(scores)
    }""",
    opset=11,
    w=floats(4, 3, 3, 3),
    b=floats(4),
    dense=floats(4, 5),
)


@pytest.mark.parametrize(
    "route",
    ["direct", pytest.param("savedmodel", marks=needs_tensorflow), pytest.param("onnx-tf", marks=needs_onnx_tf)],
)
def test_circle_from_each_route_runs_in_onert_with_the_onnx_interface(tmp_path, capfd, route):
    pytest.importorskip("onert")
    model, output = AWKWARD_INTERFACE, tmp_path / "m.circle"
    encircle.convert(model, output, route=route, target="onert", save_intermediate=True)
    assert capfd.readouterr() == ("", "")
    assert "tensorflow" not in sys.modules

    description = describe(output)
    for side, declared in (("inputs", model.graph.input), ("outputs", model.graph.output)):
        assert [each["name"] for each in description[side]] == [value.name for value in declared]
    feeds = feeds_for(model)
    assert_same(run_onert(output, feeds.values()), run_onnx(model, feeds))
    if route != "direct":
        assert (tmp_path / "m.savedmodel" / "saved_model.pb").exists()
        assert_same(run_litert(tmp_path / "m.tflite", feeds), run_onnx(model, feeds))
        assert "stage tflite-converter: " in (tmp_path / "m.circle.log").read_text()


@needs_onnx_tf
def test_custom_operator_from_onnx_tf_is_refused_by_name():
    model = parse("(float[3] x) => (y) { y = Acos(x) }", opset=11)
    assert "custom or Flex operator Acos" in refusal(model, route="onnx-tf")


UNARY = "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSwish LeakyRelu LogSoftmax Neg Round Sigmoid Sign Sin Softmax Tanh"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub"
NODES = [
    *(f"{name}(x)" for name in UNARY.split()),
    *(f"{name}(x, other)" for name in BINARY.split()),
    *(f"{name}(positive)" for name in ("Log", "Sqrt", "Atan", "Reciprocal")),
    *(f"Reduce{name}(x, one)" for name in ("Max", "Mean", "Min", "Prod", "Sum", "L2")),
    *(f"{name}(whole, divisor)" for name in ("Div", "Mod", "BitwiseXor")),
    *(f"{name}(mask, mask2)" for name in ("And", "Or", "Xor")),
    "Conv<strides=[2,1], pads=[1,0,1,2]>(x, kernel)",
    "Conv<dilations=[2,2]>(x, kernel)",
    "Conv<group=2>(x, grouped)",
    "Conv<group=4, pads=[1,1,1,1]>(x, depthwise)",
    'Conv<group=4, strides=[2,3], auto_pad="SAME_UPPER">(x, depthwise)',
    "Conv<group=4, strides=[2,2], dilations=[2,2], pads=[1,1,2,2]>(x, depthwise)",
    "Conv(volume, kernel3)",
    "ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, kernel)",
    "ConvTranspose<strides=[1,2,2]>(volume, kernel3)",
    "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "AveragePool<kernel_shape=[2,3]>(x)",
    'Resize<mode="linear">(x, "", scales)',
    'Resize<mode="nearest">(x, "", scales)',
    "LRN<size=3>(x)",
    "LpNormalization(x)",
    "PRelu(x, slope)",
    "Pow(positive, other)",
    "Clip(x, zero, unit)",
    "MatMul(x, dense)",
    "MatMul(x, other)",
    "ArgMax<axis=1>(x)",
    "ArgMin<axis=2>(x)",
    "CumSum<reverse=1>(x, axis)",
    "Where(mask, x, other)",
    "Concat<axis=1>(x, other)",
    "Gather<axis=1>(x, indices)",
    "GatherElements<axis=1>(x, places)",
    "ScatterElements<axis=1>(x, places, corner)",
    "OneHot(indices, depth, off_on)",
    "Slice(x, starts, ends, axes, steps)",
    "Slice(x, one, two, one)",
    "Slice(x, origin, beyond)",
    'Pad<mode="reflect">(x, pads)',
    "Pad(x, pads, unit)",
    "Tile(x, repeats)",
    "DepthToSpace<blocksize=2>(x)",
    "SpaceToDepth<blocksize=2>(x)",
    "DequantizeLinear(steps8, scale, zero_point)",
    "NonZero(mask)",
    "Shape(x)",
    "Identity(largest)",
    "Identity(right)",
    "Identity(chosen)",
    "Identity(history)",
    "Identity(states)",
]
MANY_OPERATORS = parse(
    f"""(float[N,4,6,6] x, float[N,4,6,6] other, int32[N,5] whole, int64[2] indices, float[N,3,2] sequence, bool flag)
        => ({", ".join(f"y{place}" for place in range(len(NODES)))}) {{
        positive = Exp(x)
        mask = Greater(x, zero)
        mask2 = Greater(other, zero)
        volume = Unsqueeze(x, two)
        corner = Slice(other, origin, ones)
        steps8 = QuantizeLinear(x, scale, zero_point)
        largest, where = TopK(x, two)
        left, right = Split<axis=1>(x, parts)
        chosen = If<then_branch = yes() => (float[N,4,6,6] a) {{ a = Sin(x) }},
                    else_branch = no() => (float[N,4,6,6] b) {{ b = Add(x, other) }}>(flag)
        last, history = Loop<body = step(int64 i, bool go, float[N,4,6,6] s) => (bool on, float[N,4,6,6] t, float u) {{
            on = Identity(go) t = Add(s, other) u = ReduceSum<keepdims=0>(t) }}>(depth, "", x)
        states = GRU<hidden_size=2>(sequence, gates, gates)
        {" ".join(f"y{place} = {node}" for place, node in enumerate(NODES))}
    }}""",
    kernel=floats(4, 4, 3, 3),
    grouped=floats(4, 2, 3, 3),
    depthwise=floats(8, 1, 3, 3),
    kernel3=floats(4, 4, 1, 2, 2),
    dense=floats(6, 3),
    slope=floats(4, 1, 1),
    gates=floats(1, 6, 2),
    zero=np.float32(0),
    unit=np.float32(1),
    scale=np.float32(0.05),
    zero_point=np.int8(3),
    scales=np.float32([1, 1, 2, 2]),
    off_on=np.float32([-1, 2]),
    divisor=np.int32([-2]),
    one=ints(1),
    two=ints(2),
    axis=np.int64(2),
    depth=np.int64(3),
    parts=ints(1, 3),
    origin=ints(0, 0, 0, 0),
    ones=ints(1, 1, 1, 1),
    beyond=ints(2, 9, 3, 9),
    places=ints(2).reshape(1, 1, 1, 1),
    starts=ints(5, 1),
    ends=ints(0, 6),
    axes=ints(2, 3),
    steps=ints(-2, 2),
    pads=ints(0, 0, 1, 2, 0, 0, 2, 0),
    repeats=ints(1, 2, 1, 3),
)

SERVE = """
import sys, numpy as np, tensorflow as tf
from encircle.backends.tensorflow.exporters import EXPORTERS
serve = tf.saved_model.load("m.savedmodel").signatures["serving_default"]
results = serve(**{name: tf.constant(array) for name, array in np.load("in.npz").items()})
np.savez("out.npz", exporters=list(EXPORTERS), **results)
"""


def options_tables(path):
    """The name of each kind of operator's options table."""
    schema, model, _ = container.read(path, whole=True)
    names = operator_names(schema, model)
    operators = [operator for graph in model.subgraphs for operator in graph.operators or ()]
    return {names[each.opcodeIndex]: schema.name("BuiltinOptions", each.builtinOptionsType) for each in operators}


@needs_tensorflow
def test_many_operators_with_an_open_batch_in_litert_and_in_tensorflow(tmp_path):
    model = MANY_OPERATORS
    encircle.convert(model, tmp_path / "m.tflite", route="savedmodel", save_intermediate=True)
    for batch in (1, 3):
        feeds = feeds_for(model, N=batch) | {"flag": np.array(batch == 1)}
        expected = run_onnx(model, feeds)
        assert_same(run_litert(tmp_path / "m.tflite", feeds), expected)

    encircle.convert(model, tmp_path / "direct.tflite")
    ours, theirs = options_tables(tmp_path / "direct.tflite"), options_tables(tmp_path / "m.tflite")
    shared = ours.keys() & theirs.keys()
    assert {"RESHAPE", "CAST", "CONV_2D"} <= shared
    assert {kind: ours[kind] for kind in shared} == {kind: theirs[kind] for kind in shared}

    np.savez(tmp_path / "in.npz", **feeds)
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as served:
        assert_same([served[value.name] for value in model.graph.output], expected)
        never_written = {"ERF", "FAIL_IF", "NAME_SHAPE", "NAME_VALUES"}
        on_the_direct_route_only = {"CUSTOM", "INSTANCE_NORM", "RMS_NORM", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
        on_the_direct_route_only |= {"RFFT2D", "REAL", "IMAG"}
        assert set(OPERATORS) ^ set(served["exporters"]) == never_written | on_the_direct_route_only


@needs_tensorflow
def test_saved_model_as_the_output(tmp_path):
    encircle.convert(AWKWARD_INTERFACE, tmp_path / "m.savedmodel")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.savedmodel", "m.savedmodel.log"]
    feeds = feeds_for(AWKWARD_INTERFACE)
    np.savez(tmp_path / "in.npz", **dict(zip(["z_0", "a_1", "unused"], feeds.values(), strict=True)))
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as served:
        results = [served[key] for key in ("scores", "Scores_", "a_1st", "best", "a_1")]
    assert_same(results, run_onnx(AWKWARD_INTERFACE, feeds))
