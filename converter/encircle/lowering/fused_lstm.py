"""An LSTM as one UNIDIRECTIONAL_SEQUENCE_LSTM for each direction, where the user asks for that."""

from collections.abc import Mapping, Sequence
from typing import Any

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Value
from encircle.ir.operators.recurrent import GATES, SEQUENCE_LSTM
from encircle.lowering.scope import Node
from encircle.onnx_tools.graph.walk import all_nodes
from encircle.onnx_tools.recurrent.layer import REVERSED

_ONNX_PLACES = (0, 2, 3, 1)
"""Of the input, forget, cell and output gates."""
_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


def fused_lstm(
    b: Builder, node: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[Value, Value, Value] | None:
    """Y and Y_h, and a stand-in for Y_c, which nothing reads. If the kernel cannot do it, a note says why."""
    if obstacle := _obstacle(node, [*inputs, *[None] * 8][:8], attributes):
        b.note(f"{b.origin} is not fused, since {obstacle}")
        return None
    x, weights, recurrence, bias = [*inputs, None][:4]
    assert x and weights and recurrence
    batch_first, hidden = attributes.get("layout", 0), attributes["hidden_size"]
    x = b.move_axis(x, batch_first, 0)
    steps = x.shape[0]
    bias = b.add(*b.split(bias, 1, [GATES * hidden] * 2)) if bias else b.full(weights.shape[:2], 0, FLOAT32)

    sequences, lasts = [], []
    for direction, is_reversed in enumerate(REVERSED[attributes.get("direction", "forward")]):
        own = [b.gather(stack, direction, 0) for stack in (weights, recurrence, bias)]
        gates = [b.slice(each, 0, at * hidden, (at + 1) * hidden) for each in own for at in _ONNX_PLACES]
        rows = b.emit(SEQUENCE_LSTM, b.reverse(x, 0) if is_reversed else x, *gates)
        sequences.append(b.reverse(rows, 0) if is_reversed else rows)
        lasts.append(b.slice(rows, 0, steps - 1, steps))
    y, last = b.stack(sequences, 1), b.concat(lasts, 0)
    y, last = (b.move_axis(y, 2, 0), b.move_axis(last, 1, 0)) if batch_first else (y, last)
    return y, last, b.full(last.shape, 0, FLOAT32)


def _obstacle(node: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> str | None:
    x, weights, recurrence, bias, lengths, initial_h, initial_c, peepholes = inputs
    assert x
    names = [name.lower() for name in attributes.get("activations", ())]
    source = node.scope.model.proto.graph
    read = {name for each in all_nodes(source) for name in each.input} | {y.name for y in source.output}
    obstacles = {
        "it lies in a loop or a branch": node.scope.depth > 1,
        "its sizes are not known": not x.is_static or 0 in x.shape,
        "its weights are not constant": any(each and not each.is_constant for each in (weights, recurrence, bias)),
        "its sequences may differ in length": lengths and lengths.scalar != x.shape[attributes.get("layout", 0)],
        "its state does not start at zero": not (_is_zero(initial_h) and _is_zero(initial_c)),
        "its last cell state is read": any(name and name in read for name in node.outputs[2:]),
        "it has peepholes": not _is_zero(peepholes),
        "it clips or couples its gates": attributes.get("clip") is not None or attributes.get("input_forget"),
        "it has other activations": names != _ACTIVATIONS * (len(names) // len(_ACTIVATIONS)),
    }
    return next((text for text, holds in obstacles.items() if holds), None)


def _is_zero(x: Value | None) -> bool:
    while x and (move := x.made_by("RESHAPE", "BROADCAST_TO", "TILE", "STRIDED_SLICE")):
        x = move.inputs[0]
    return x is None or (x.is_constant and not x.array.any())
