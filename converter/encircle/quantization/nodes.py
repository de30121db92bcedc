"""The operators of a converted file, and the ONNX nodes whose work they do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.fields import builtin_name, text, vector
from encircle.backends.flatbuffer.schema import TFLITE, Table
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
