"""The operators of a converted file, and the ONNX nodes whose work they do."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import NodeProto

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.fields import builtin_name, text, vector
from encircle.backends.flatbuffer.schema import TFLITE, Table
from encircle.errors import OptionError
from encircle.ir.graph import Op

_SMALLEST_TABLE = 16384
Place = tuple[int, int]
"""A subgraph's number and a tensor's index in it. The quantizer only adds tensors, so a place outlasts it."""


@dataclass(frozen=True)
class StoredOperator:
    kind: str
    subgraph: int
    places: list[Place]
    inputs: list[Table]
    results: list[Table]

    @property
    def computes_floats(self) -> bool:
        return any(map(_is_float, self.inputs)) and any(map(_is_float, self.results))

    @property
    def has_float_weights(self) -> bool:
        """Small tables hold coordinates and the like, rather than what was learned."""
        weights = self.inputs[0 if self.kind == "GATHER" else 1 :][:1]
        least = _SMALLEST_TABLE if self.kind == "GATHER" else 1
        return any(_is_float(each) and each.buffer and math.prod(vector(each.shape)) >= least for each in weights)

    def label(self, ops: Mapping[Place, Op]) -> str:
        """What --keep-float takes. The TensorFlow routes have no `ops`, and so only the names of tensors."""
        op = ops.get(self.places[0])
        return (op.origin.name or op.origin.output) if op else text(self.results[0].name)


def _is_float(tensor: Table) -> bool:
    return TFLITE.name("TensorType", tensor.type) == "FLOAT32"


def operators_of(path: Path) -> list[StoredOperator]:
    schema, model, _ = container.read(path)
    return [
        StoredOperator(
            builtin_name(schema, model.operatorCodes[operator.opcodeIndex]),
            number,
            [(number, index) for index in vector(operator.outputs)],
            [graph.tensors[index] for index in vector(operator.inputs) if index >= 0],
            [graph.tensors[index] for index in vector(operator.outputs)],
        )
        for number, graph in enumerate(model.subgraphs)
        for operator in graph.operators or ()
    ]


def places_named(patterns: Iterable[str], ops: Mapping[Place, Op], nodes: Sequence[NodeProto]) -> set[Place]:
    """The results of all that does the work of the nodes with these names or outputs. `*` stands for any text."""
    named = [node for pattern in patterns for node in _matches(pattern, nodes)]
    origins = {name for node in named for name in node.output}
    present = {op.origin.output for op in ops.values()}
    surviving = {result.name for op in ops.values() for result in op.outputs}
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
        place
        for place, op in ops.items()
        if op.origin.output in origins or any(result.name in reached for result in op.outputs)
    }


def _matches(pattern: str, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    wanted = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    found = [node for node in nodes if any(map(wanted.fullmatch, filter(None, (node.name, *node.output))))]
    if not found:
        raise OptionError(f"--keep-float: the model has no node or tensor '{pattern}'")
    return found
