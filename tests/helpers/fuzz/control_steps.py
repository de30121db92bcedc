"""Steps that become IF and WHILE. Their subgraphs read outer tensors, and their own results again."""

import numpy as np
from onnx import TensorProto, helper

from helpers.fuzz.steps import fixed, partner, some_axis, step


def _declared(name, kind=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def _body(g, sources, results, inputs=(), first=(), shape=None):
    """A graph of element-wise nodes on `sources`, which have one shape. The outputs of `first` lead its own."""
    nodes, made = [], []
    for _ in range(g.randint(results, 6)):
        op_type = g.choice(["Add", "Sub", "Mul", "Max", "Tanh", "Sin", "Neg", "Identity"])
        operands = g.choices([*sources, *made], k=2 if op_type in ("Add", "Sub", "Mul", "Max") else 1)
        made.append(f"inner{len(made)}")
        nodes.append(helper.make_node(op_type, operands, made[-1:]))
    leading = [_declared(node.output[0], TensorProto.BOOL, []) for node in first]
    outputs = [_declared(name, shape=shape) for name in g.sample(made, results)]
    return helper.make_graph([*first, *nodes], "body", inputs, [*leading, *outputs])


def _twin(g, x):
    return partner(g, x, lambda y: [*map(np.shape, y.values)] == [*map(np.shape, x.values)])


@step(3)
def branch(g, x):
    condition = g.add("Greater", g.add("ReduceSum", partner(g, x), keepdims=0), 0.0)
    count, sources = g.randint(1, 2), [x.name, _twin(g, x).name]
    g.add("If", condition, outputs=count, then_branch=_body(g, sources, count), else_branch=_body(g, sources, count))


@step(3, ranks=range(1, 6))
def loop(g, x):
    inputs = [_declared("i", TensorProto.INT64, []), _declared("go", TensorProto.BOOL, []), *map(_declared, "ab")]
    count, go_on = g.randint(2, 3), helper.make_node("Identity", ["go"], ["go_on"])
    body = _body(g, ["a", "b", _twin(g, x).name], count, inputs, [go_on])
    g.add("Loop", g.randint(1, 3), True, x, _twin(g, x), outputs=count, body=body)


@step(2, ranks=range(2, 6))
def scan(g, x):
    axis = some_axis(g, x)
    start = g.add("ReduceMax", x, [axis], keepdims=0)
    shape = [None] * start.rank  # onnxruntime asks for it
    body = _body(g, ["a", "row", start.name], 2, [_declared("a"), _declared("row")], shape=shape)
    directions = {"scan_input_directions": [g.randint(0, 1)], "scan_output_directions": [g.randint(0, 1)]}
    g.add("Scan", start, x, outputs=2, body=body, num_scan_inputs=1, scan_input_axes=[axis], **directions)


@step(8, ranks=(3,))
def recurrent(g, x):
    op_type, gates = g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, ways = g.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    hidden, lengths = g.randint(1, 4), None
    weights = [g.floats(ways, gates * hidden, width, spread=0.5) for width in (fixed(x.shape[2]), hidden)]
    if g.chance(0.4):
        positive = g.add("Cast", g.add("Greater", g.add("ReduceSum", x, [2], keepdims=0), 0.0), to=TensorProto.INT32)
        lengths = g.add("ReduceSum", positive, [0], keepdims=0)
    g.add(op_type, x, *weights, None, lengths, outputs=g.randint(1, 2), hidden_size=hidden, direction=direction)
