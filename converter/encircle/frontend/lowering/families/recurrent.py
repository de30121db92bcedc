"""Lowers RNN, GRU and LSTM through the cells of `onnx/recurrent.py`, or an LSTM to one fused operator."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from encircle.analysis.reach import looking_through
from encircle.errors import Caution, invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node, Scope
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.tensors import array_value
from encircle.frontend.onnx.recurrent import CELLS, EMITTER_OPSET, REVERSED, Attribute, Cell, Layer
from encircle.frontend.onnx.walk import all_nodes
from encircle.frontend.onnx.work_limits import limit_steps
from encircle.ir import FLOAT32, Array, Builder, Shape, Value, dims
from encircle.ir.control_flow import Turn, iterate
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM

_GATE_ORDER = (0, 2, 3, 1)
"""ONNX stores the input, forget, cell and output gates at these indices."""
_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_NODES_PER_STEP = 12  # An LSTM takes about this many.


def fused_lstm(
    b: Builder, node: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[Value, Value, Value] | None:
    """Lower an LSTM to one UNIDIRECTIONAL_SEQUENCE_LSTM for each direction, or note why not and return None.

    The results are Y, Y_h, and a stand-in for Y_c, which nothing reads.
    """
    if obstacle := _obstacle(node, [*inputs, *[None] * 8][:8], attributes):
        b.note(Caution(f"{b.origin} is not fused, since {obstacle}"))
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
        gates = [b.slice(each, 0, at * hidden, (at + 1) * hidden) for each in own for at in _GATE_ORDER]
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
        "its shape is dynamic": not x.is_static or 0 in x.shape,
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
    if x is None:
        return True
    source = looking_through(x, "RESHAPE", "BROADCAST_TO", "TILE", "STRIDED_SLICE")
    return source.is_constant and not source.array.any()


class _Emitter(NamedTuple):
    """Emits the ONNX operators of a cell by lowering each at once."""

    b: Builder
    scope: Scope

    def __call__(self, op_type: str, *inputs: Value, **attributes: Attribute) -> Value:
        result: Value = Node(op_type, ("result",), self.scope).lower(self.b, list(inputs), attributes)[0]
        return result

    def split(self, tensor: Value, parts: int | Sequence[int], axis: int) -> Sequence[Value]:
        return self.b.split(tensor, axis, [tensor.shape[axis] // parts] * parts if isinstance(parts, int) else parts)

    def constant(self, value: Array) -> Value:
        return array_value(value)


@lowering("RNN", "GRU", "LSTM", limits="the hidden size must be known, and for unrolling the sequence length")
def recurrent(
    b: Builder, x: Value, weights: Value, recurrence: Value, *optional: Value | None, node: Node, **attributes: Any
) -> tuple[Value | None, ...]:
    """Lower a recurrent layer. `Layer` checks the attributes."""
    attributes.setdefault("hidden_size", *fixed(recurrence.shape[-1:], "the hidden size"))
    inputs = _shaped(b, node.op_type, x, [x, weights, recurrence, *optional], attributes)
    steps = x.shape[1 if attributes.get("layout") else 0]
    scope = node.scope.at_opset(EMITTER_OPSET)
    layer = Layer(_Emitter(b, scope), node.op_type, inputs, x.dtype, **attributes)
    wanted = [bool(name) for name in node.outputs]

    if node.op_type == "LSTM" and scope.fuses_lstm and (results := fused_lstm(b, node, inputs, attributes)):
        return results
    if steps == 1 or (steps != 0 and node.op_type in scope.unrolled):
        (count,) = fixed([steps], "to unroll the layer, its sequence length")
        limit_steps(count)
        scope.budget.spend(count * len(layer.cells) * _NODES_PER_STEP)
        return tuple(layer.unrolled(count, wanted))

    def run(cell: Cell[Value], keep_rows: bool) -> tuple[Value | None, Sequence[Value]]:
        def step(body: Builder, time: Value, state: Sequence[Value]) -> Turn:
            output, state = cell.step(_Emitter(body, scope), body.gather(cell.projected, time, 0), time, state)
            return Turn(state, [output] if keep_rows else [])

        last, stacks = iterate(b, steps, cell.initial, step, reverse=cell.reverse)
        return stacks[0] if keep_rows else None, last

    return tuple(layer.outputs(run, wanted))


def _shaped(
    b: Builder, op_type: str, x: Value, inputs: Sequence[Value | None], attributes: dict[str, Any]
) -> list[Value | None]:
    """Return the inputs with the dynamic dimensions of `x`, so that the state provably keeps its shape.

    A wrong shape is refused here, as the cell would broadcast some.
    """
    invalid_unless(x.rank == 3, "X is {}, but must have three axes", x)
    hidden, batch_first = attributes["hidden_size"], attributes.get("layout")
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    batch, width = x.shape[0 if batch_first else 1], CELLS[op_type].gates * hidden
    state = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    weights = [(directions, width, x.shape[2]), (directions, width, hidden), (directions, 2 * width)]
    shapes = [x.shape, *weights, (batch,), state, state, (directions, 3 * hidden)]

    def shaped(name: str, value: Value, shape: Shape) -> Value:
        fits = value.rank == len(shape) and not any(map(dims.differ, value.shape, shape))
        invalid_unless(fits, "{} is {}, but must have shape {}", name, value, list(shape))
        return value if name == "W" else b.reshape(value, shape)

    return [value and shaped(name, value, shape) for name, value, shape in zip(_INPUTS, inputs, shapes, strict=False)]
