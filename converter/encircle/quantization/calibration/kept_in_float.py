"""Finds the nodes that stay in float: those that `--keep-float` names, and arithmetic that rounding would break."""

import re
from collections.abc import Iterable, Sequence

from onnx import NodeProto

from encircle.errors import OptionError
from encircle.ir.dtypes import FLOAT32, is_integer
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.ir.operators import Axes, kinds_with
from encircle.quantization.kernels.qparams import reals
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES

# Float arithmetic that rounding to a calibrated scale would not blur, but break.

LAYERS = (*CHANNEL_AXES, "BATCH_MATMUL")
ELEMENTWISE = kinds_with(Axes.ELEMENTWISE)
_KINDS_IN_A_FORMULA = 4
_JUMPING = ("SIN", "COS", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD", "EQUAL", "NOT_EQUAL")
"""A small step of their operand can change the result altogether."""


def delicate_nodes(ops: Sequence[Op]) -> set[Origin]:
    by_node: dict[Origin, list[Op]] = {}
    for op in ops:
        by_node.setdefault(op.origin, []).append(op)
    return (
        _computing_integers(ops) | _computing_places(ops) | {node for node, own in by_node.items() if is_formula(own)}
    )


def _computing_integers(ops: Iterable[Op]) -> set[Origin]:
    """The nodes between the last layer and a cast to integers: they work out indices, coordinates and sizes."""
    pending = [op for op in ops if op.kind == "CAST" and is_integer(op.output.dtype) and op.inputs[0].dtype == FLOAT32]
    return _back_to_layers(pending)


def _computing_places(ops: Sequence[Op]) -> set[Origin]:
    """The nodes that work out angles, thresholds and the like from the inputs alone, as a position embedding does."""
    learned: set[Value] = set()
    for op in ops:
        if is_layer(op) or not learned.isdisjoint(op.inputs):
            learned.update(op.outputs)
    return _back_to_layers([op for op in ops if op.kind in _JUMPING and reals(op) and op.output not in learned])


def is_layer(op: Op) -> bool:
    """A product over one element is none: exporters multiply positions by frequencies in that way."""
    if op.kind in ("BATCH_MATMUL", "FULLY_CONNECTED"):
        return op.inputs[0].shape[-2 if op.attrs.get("adj_x") else -1] != 1
    return op.kind in LAYERS


def _back_to_layers(pending: list[Op]) -> set[Origin]:
    seen = set(pending)
    while pending:
        for x in pending.pop().inputs:
            if x.dtype == FLOAT32 and x.producer and x.producer not in seen and not is_layer(x.producer):
                seen.add(x.producer)
                pending.append(x.producer)
    return {op.origin for op in seen}


def is_formula(ops: Iterable[Op]) -> bool:
    """Whether they spell out a function, such as Erf, in terms that are far larger or smaller than its value."""
    kinds = {op.kind for op in ops if not op.erased} - {"RESHAPE", "TRANSPOSE"}
    return len(kinds) >= _KINDS_IN_A_FORMULA and kinds <= ELEMENTWISE


# The operators that --keep-float means.


def nodes_named(patterns: Iterable[str], graph: Graph, nodes: Sequence[NodeProto]) -> set[Origin]:
    """The origins of all that does the work of the nodes with these names or outputs. `*` stands for any text."""
    ops = list(graph.all_ops())
    named = [node for pattern in patterns for node in _matches(pattern, nodes)]
    origins = {name for node in named for name in node.output}
    present = {op.origin.output for op in ops}
    surviving = {result.name for op in ops for result in op.outputs}
    readers: dict[str, list[NodeProto]] = {}
    for node in nodes:
        for name in node.input:
            readers.setdefault(name, []).append(node)

    # A node without an operator of its own was fused into the one that makes the next tensor which is left.
    pending = [name for node in named if present.isdisjoint(node.output) for name in node.output]
    reached = set(pending)
    while pending:
        if (name := pending.pop()) and name not in surviving:
            following = {result for reader in readers.get(name, ()) for result in reader.output} - reached
            reached |= following
            pending += following
    return {
        op.origin for op in ops if op.origin.output in origins or any(result.name in reached for result in op.outputs)
    }


def _matches(pattern: str, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    wanted = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    found = [node for node in nodes if any(map(wanted.fullmatch, filter(None, (node.name, *node.output))))]
    if not found:
        raise OptionError(f"--keep-float: the model has no node or tensor '{pattern}'")
    return found
