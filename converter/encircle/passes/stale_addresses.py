"""A fault of XNNPACK's that loses part of a CONCATENATION or a SPLIT when an interpreter's inputs have grown.

It copies each part by itself, and drops a copy whose two addresses are equal. After a resize it compares the old
addresses at the new offsets, so a part that lay just behind the whole can be dropped: a cache that grows by a step
meets this every time. Only the tensors that XNNPACK shares with LiteRT have old addresses, so one side is kept inside.
"""

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.copies import copy_of

_ALWAYS_DELEGATED = ("ADD", "SUB", "MUL", "TRANSPOSE")


def avoid_stale_addresses(graph: Graph) -> None:
    ops, graph.ops = graph.ops, []
    for op in ops:
        b, lone = Builder(graph, op.origin), _lone_operand(op)
        exposed = _is_exposed(op)
        if exposed and lone and not lone.made_only_by(*_ALWAYS_DELEGATED):
            copy = copy_of(b, lone)
            op.set_inputs([copy if value is lone else value for value in op.inputs])
        graph.ops.append(op)
        if exposed and not lone:
            _copy_result(b, op)


def _is_exposed(op: Op) -> bool:
    """Whether XNNPACK runs `op`, and copies a part at an offset that depends on the sizes."""
    if op.kind not in ("CONCATENATION", "SPLIT") or not (op.output.dtype == FLOAT32 or op.output.quantization):
        return False
    parts = op.inputs if op.kind == "CONCATENATION" else op.outputs
    # The graph's inputs lie before all other tensors, and constants elsewhere.
    last = max((place for place, part in enumerate(parts) if part.producer), default=0)
    return not all(dims.is_static(part.shape[op.attrs["axis"] :]) for part in parts[:last])


def _lone_operand(op: Op) -> Value | None:
    """The one operand that `op` waits for. XNNPACK runs its producer together with `op`, if it runs both."""
    awaited = {value for value in op.inputs if value.producer} or set(op.inputs)
    return awaited.pop() if len(awaited) == 1 else None


def _copy_result(b: Builder, op: Op) -> None:
    result, users = op.output, list(op.output.users)
    copy = copy_of(b, result)
    for user in users:
        user.set_inputs([copy if value is result else value for value in user.inputs])
