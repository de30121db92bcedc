"""Fits a file to a microcontroller: it gets a memory plan, and loses what tflite-micro never reads.

The file stays one that LiteRT loads. So each channel keeps its zero point, but equal vectors are stored once.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from encircle.analysis.liveness import Liveness
from encircle.analysis.memory_plan import plan_memory
from encircle.backends.flatbuffer.metadata import MEMORY_PLAN
from encircle.backends.flatbuffer.schema import Schema, Table, operator_names
from encircle.ir import Graph
from encircle.ir.dims import INT32_MAX
from encircle.ir.operators import LAYERS

_PLAN_VERSION = 1
_PLANNED_AT_RUN_TIME = -1


def memory_plan_entry(graph: Graph, tensors: Sequence[Hashable]) -> dict[str, bytes]:
    """Return the metadata entry with an offset for each of `tensors`, which are those of all subgraphs in order."""
    plan = plan_memory(Liveness(graph))
    if plan is None or plan.size > INT32_MAX:
        return {}
    known: Mapping[Any, int] = plan.offsets
    offsets = [known.get(tensor, _PLANNED_AT_RUN_TIME) for tensor in tensors]
    return {MEMORY_PLAN: np.array([_PLAN_VERSION, 0, len(offsets), *offsets], "<i4").tobytes()}


def strip(schema: Schema, model: Table, kept: Collection[str] = ()) -> None:
    """Drop what the runtime never reads, and store what is equal once. Inputs, outputs and `kept` keep their names."""
    _drop_names(model, kept)
    for subgraph in model.subgraphs:
        _drop_bias_scales(subgraph, operator_names(schema, model))
    _share(model)


def _drop_names(model: Table, kept: Collection[str]) -> None:
    entries = {0, *(signature.subgraphIndex for signature in model.signatureDefs or ())}
    for index, subgraph in enumerate(model.subgraphs):
        subgraph.name = None
        named = {*subgraph.inputs, *subgraph.outputs} if index in entries else set()
        for position, tensor in enumerate(subgraph.tensors):
            if position not in named and tensor.name not in kept:
                tensor.name = None


def _drop_bias_scales(subgraph: Table, kinds: Sequence[str]) -> None:
    """Drop the scales of a bias that has one for each channel. The kernels work them out from the weights'.

    A single scale stays, since FULLY_CONNECTED checks it.
    """
    biases, others = set(), set(subgraph.outputs)
    for operator in subgraph.operators:
        inputs = list(operator.inputs)
        if kinds[operator.opcodeIndex] in LAYERS:
            biases.add(inputs.pop())
        others.update(inputs)
    for index in biases - others - {-1}:
        tensor = subgraph.tensors[index]
        if tensor.quantization and len(tensor.quantization.scale) > 1:
            tensor.quantization = None


class _Shared:
    """A stand-in for a table that is packed once, however many others point to it."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.offsets: dict[object, int] = {}

    def Pack(self, builder: Any) -> int:
        if builder not in self.offsets:
            self.offsets[builder] = self.table.Pack(builder)
        return self.offsets[builder]


def _share(model: Table) -> None:
    """Make equal tables one. Shapes become arrays, which the builder shares by itself."""
    tables: dict[Hashable, _Shared] = {}

    def shared(table: Table) -> _Shared:
        fields = (field.tobytes() if isinstance(field, np.ndarray) else repr(field) for field in vars(table).values())
        return tables.setdefault((type(table).__name__, *fields), _Shared(table))

    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            tensor.shape = np.array(tensor.shape, np.int32)
            tensor.quantization = tensor.quantization and shared(tensor.quantization)
        for operator in subgraph.operators:
            operator.builtinOptions = operator.builtinOptions and shared(operator.builtinOptions)
