"""RNN, GRU and LSTM, from the cells that the legalizer uses too."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Shape
from encircle.ir.dtypes import Array
from encircle.ir.graph import Value
from encircle.ir.iteration import Turn, iterate
from encircle.lowering.arguments import fixed
from encircle.lowering.limits import limit_steps
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Node, Scope
from encircle.lowering.tensors import array_value
from encircle.onnx_tools.recurrent.cells import CELLS, Cell
from encircle.onnx_tools.recurrent.emitter import EMITTER_OPSET, Attribute
from encircle.onnx_tools.recurrent.layer import Layer

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_NODES_PER_STEP = 12  # about what an LSTM takes


@dataclasses.dataclass(frozen=True)
class _Emitter:
    """Lowers each operator of a cell as it is named."""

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
    """The attributes are passed on to `Layer`, which checks them."""
    attributes.setdefault("hidden_size", *fixed(recurrence.shape[-1:], "the hidden size"))
    inputs = _shaped(b, node.op_type, x, [x, weights, recurrence, *optional], attributes)
    steps = x.shape[1 if attributes.get("layout") else 0]
    scope = dataclasses.replace(node.scope, opset=EMITTER_OPSET)
    layer = Layer(_Emitter(b, scope), node.op_type, inputs, x.dtype, **attributes)
    wanted = [bool(name) for name in node.outputs]

    if node.op_type == "LSTM" and scope.fuses_lstm:
        from encircle.lowering.fused_lstm import fused_lstm

        if results := fused_lstm(b, node, inputs, attributes):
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
    """The inputs with their open sizes in terms of those of `x`, so that the state provably keeps its shape.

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
