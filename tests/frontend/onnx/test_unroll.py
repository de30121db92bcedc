import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from encircle.driver.onnx_commands import legalize
from encircle.errors import ConversionError
from helpers.onnx_models import assert_equivalent, op_types, parse_as_is, run, uniform

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH, FEATURES, HIDDEN = 3, 2, 5


def layer(kind, opset=17, steps=4, given="B", outputs=None, batch=BATCH, hidden=HIDDEN, **attributes):
    """`given` has a letter for each optional input: Bias, Lengths, initial H and C, Peepholes."""
    count, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * hidden
    weights = {
        "W": uniform(count, width, FEATURES),
        "R": uniform(count, width, hidden),
        "B": uniform(count, 2 * width),
        "P": uniform(count, 3 * hidden),
    }
    fed = {
        "X": uniform(steps, BATCH, FEATURES),
        "L": np.array([steps, 0, 2], np.int32),
        "H": uniform(count, BATCH, hidden, seed=1),
        "C": uniform(count, BATCH, hidden, seed=2),
    }
    names = [name if name in "XWR" + given else "" for name in ("XWRBLHCP" if kind == "LSTM" else "XWRBLH")]
    outputs = outputs or ["Y", "Y_h", "Y_c"][: 2 + (kind == "LSTM")]
    fed = {name: array for name, array in fed.items() if name in names}
    if attributes.get("layout"):
        fed = {name: array.swapaxes(0, 1) if array.ndim == 3 else array for name, array in fed.items()}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [batch if it == BATCH else it for it in array.shape]
        )
        for name, array in fed.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(kind, names, outputs, hidden_size=hidden, **attributes)],
        "layer",
        inputs,
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * (3 + (name == "Y")))
            for name in outputs
            if name
        ],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in names],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]), list(fed.values())


def assert_unrolls(model, inputs, reference=None, **options):
    result = legalize(model, unroll=True, **options)
    assert not GATES.keys() & op_types(result)
    assert_equivalent(result, reference or model, *inputs)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", ["", "BHC", "BL", "BLHCP"])
def test_directions_and_optional_inputs(kind, direction, given):
    assert_unrolls(*layer(kind, direction=direction, given=given, batch="batch"))


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("opset", [7, 8, 9, 11, 13, 18, 22])
def test_opsets(kind, opset):
    assert_unrolls(*layer(kind, opset, given="BLHP", direction="bidirectional", clip=0.7))


@pytest.mark.parametrize("kind", GATES)
def test_opset_6_is_raised_to_7(kind):
    assert_unrolls(*layer(kind, 6, given="BH"), reference=layer(kind, 7, given="BH")[0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"input_forget": 1, "given": "BHCP"}),
        ("LSTM", {"clip": 0.3, "given": "BHCP"}),
        ("LSTM", {"outputs": ["", "", "Y_c"]}),
        ("LSTM", {"outputs": ["Y"], "steps": 1}),
        ("GRU", {"outputs": ["", "Y_h"]}),
        ("GRU", {"linear_before_reset": 1, "given": "BLH", "direction": "bidirectional", "clip": 0.5}),
        ("GRU", {"linear_before_reset": 1, "given": ""}),
        ("RNN", {"activations": ["Relu", "Tanh"]}),
        ("LSTM", {"activations": ["HardSigmoid", "Softsign", "Elu"]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"activations": ["Softplus", "ThresholdedRelu"], "activation_alpha": [0.2]}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "Affine", "ScaledTanh"],
                "activation_alpha": [0.5, 1.5],
                "activation_beta": [0.1, 0.7],
            },
        ),
    ],
)
def test_attributes(kind, options):
    assert_unrolls(*layer(kind, **options))


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_layout(kind):
    options = {"given": "BLHC", "direction": "bidirectional"}
    model, inputs = layer(kind, layout=1, **options)
    time_first, its_inputs = layer(kind, **options)  # onnxruntime runs no other layout.
    sequence, *states = run(time_first, *its_inputs)
    expected = [sequence.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for found, wanted in zip(run(legalize(model, unroll=True), *inputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_layers_in_branches_and_functions():
    text = """
    main (float[4,3,2] x, bool which) => (float[1,3,5] y) {
        y = If(which) <
            then_branch = a () => (float[1,3,5] h) { y0, h = GRU<hidden_size=5>(x, W, R) },
            else_branch = b () => (float[1,3,5] h) { h = local.last(x, W, R) }>
    }
    <domain: "local", opset_import: ["": 17]>
    last (x, W, R) => (h) { y, h = GRU<hidden_size=5, direction="reverse">(x, W, R) }
    """
    model = parse_as_is(text, W=uniform(1, 15, 2), R=uniform(1, 15, 5))
    result = legalize(model, unroll=True)
    del result.functions[:]
    assert "GRU" not in op_types(result)
    for which in (True, False):
        assert_equivalent(result, model, uniform(4, 3, 2), which)


def test_one_kind_only():
    model, _ = layer("GRU")
    assert "GRU" in op_types(legalize(model, unroll_lstm=True))
    assert "GRU" not in op_types(legalize(model, unroll_gru=True))


def test_unknown_length_names_the_flag():
    model, inputs = layer("LSTM")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "time"
    with pytest.raises(ConversionError, match=r"LSTM node 'Y'.*sequence length is unknown.*--input-shape"):
        legalize(model, unroll=True)
    assert_unrolls(model, inputs, input_shapes={"X": [4, BATCH, FEATURES]})


def test_length_that_onnx_cannot_infer():
    text = """
    main (float[N,3,2] x) => (float[1,3,5] h) {
        steps = Shape<end=1>(x)
        long = Greater(steps, two)
        part = If(long) <
            then_branch = a () => (p) { half = Div(steps, two)  p = Slice(x, zero, half) },
            else_branch = b () => (p) { p = Identity(x) }>
        y, h = RNN<hidden_size=5>(part, W, R)
    }"""
    model = parse_as_is(text, W=uniform(1, 5, 2), R=uniform(1, 5, 5), two=[2], zero=[0])
    assert_unrolls(model, [uniform(6, 3, 2)], input_shapes={"x": [6, 3, 2]})


def test_branch_that_the_shapes_rule_out_still_fails():
    text = """
    main (float[N,3,2] x, bool which) => (float[1,3,5] y) {
        y = If(which) <
            then_branch = a () => (float[1,3,5] h) { all, h = RNN<hidden_size=5>(x, W, R) },
            else_branch = b () => (float[1,3,5] k) { r = Reshape(x, fives)  t = Neg(r)  k = Slice(t, zero, one) }>
    }"""
    model = parse_as_is(text, W=uniform(1, 5, 2), R=uniform(1, 5, 5), fives=[-1, 3, 5], zero=[0], one=[1])
    result = legalize(model, unroll=True, input_shapes={"x": [4, 3, 2]})
    assert not {"If", "RNN"}.intersection(op_types(result))
    assert_equivalent(result, model, uniform(4, 3, 2), True)
    for failing in (model, result):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(failing, uniform(4, 3, 2), False)


def test_size_is_linear_and_weights_are_stored_once():
    short, long = (legalize(layer("LSTM", steps=steps, hidden=64)[0], unroll=True) for steps in (20, 200))
    assert len(long.graph.node) < 10 * len(short.graph.node)
    assert op_types(long).count("MatMul") == 1
    assert long.graph.initializer == short.graph.initializer
    assert max(node.ByteSize() for node in long.graph.node if node.op_type == "Constant") < 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 10_001}, "10,001 steps"),
        ({"activations": ["Sine"]}, "RNN node 'Y': unknown activation 'Sine'"),
        ({"direction": "sideways"}, "direction"),
        ({"clip": "much"}, "clip"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ConversionError, match=message):
        legalize(layer("RNN", **options)[0], unroll=True)
