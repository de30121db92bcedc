"""A residual stream: the tensors that layers add to and that norms read. Their rows can be given another basis."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.quantization.accuracy.layers import bias_of, floats, is_editable, mixes_all_channels, set_weights, unname
from encircle.quantization.accuracy.norms import reduces_rows, squared_rows
from encircle.quantization.accuracy.rows import moves_rows
from encircle.quantization.calibrated.job import Job
from encircle.quantization.native.grids import reals
from encircle.quantization.native.layers import channels_of


@dataclass
class Stream:
    inner: dict[Op, None] = field(default_factory=dict)
    """The operators that are linear in whole rows."""
    tensors: dict[Value, None] = field(default_factory=dict)
    """Their operands and results, without the constants."""

    @classmethod
    def around(cls, first: Value, is_inner: Callable[[Op], bool]) -> "Stream":
        stream, pending = cls(), [first]
        while pending:
            if (x := pending.pop()).constant or x in stream.tensors:
                continue
            stream.tensors[x] = None
            for op in (x.producer, *x.users):
                if op and is_inner(op) and x in (rows := (*row_operands(op), *op.outputs)):
                    stream.inner[op] = None
                    pending += rows
        return stream

    @property
    def entries(self) -> list[Value]:
        return [x for x in self.tensors if x.producer not in self.inner]

    @property
    def exits(self) -> list[tuple[Value, Op]]:
        return [(x, user) for x in self.tensors for user in x.users if user not in self.inner]


def row_operands(op: Op) -> list[Value]:
    """Those that `op` is linear in, row by row. It may also add or multiply by one number for each row."""
    if op.attrs.get("activation") or not op.outputs or channels_of(op.output) < 2:
        return []
    whole = [x for x in reals(op) if channels_of(x) == channels_of(op.output)]
    others = [x for x in reals(op) if x not in whole]
    if op.kind in ("ADD", "SUB", "MUL"):
        is_linear = all(x.size == 1 or channels_of(x) == 1 for x in others) and (op.kind != "MUL" or len(whole) == 1)
        return whole if is_linear else []
    return whole if moves_rows(op) else []


def is_statistic(op: Op) -> bool:
    """Whether it takes the mean or the length of each row, and no more."""
    if op.kind == "MUL" and op.inputs[0] is op.inputs[1]:
        return all(map(squared_rows, op.output.users))
    return reduces_rows(op)


def is_dense(op: Op | None, job: Job) -> bool:
    return op is not None and is_editable(op, job) and mixes_all_channels(op)


def map_entries(stream: Stream, matrix: Array) -> None:
    """Every row of the stream becomes `matrix @ row`. All entries are layers without an activation."""
    for x in stream.entries:
        layer = x.producer
        assert layer
        set_weights(layer, np.tensordot(matrix, layer.inputs[1].array, 1), matrix @ bias_of(layer))
    for op in stream.inner:
        for constant in {x for x in row_operands(op) if x.constant}:
            op.replace_input(constant, floats(constant.array @ matrix.T))
    for x in stream.tensors:
        unname(x)


def enclose(graph: Graph, job: Job, streams: list[Stream]) -> None:
    """Puts a layer that changes nothing at each entry and exit that lacks one which could take a matrix."""
    entries = {x: each for each in streams for x in each.entries if not _is_writer(x, job)}
    exits = {(x, op) for each in streams for x, op in each.exits if not is_dense(op, job) and not is_statistic(op)}
    b, copies = Builder(graph), dict[tuple[Value, bool], Value]()

    def copied(x: Value, is_entry: bool) -> Value:
        if (x, is_entry) not in copies:
            copies[x, is_entry] = diagonal_layer(b, x, np.ones(channels_of(x)), np.zeros(channels_of(x)))
            if not is_entry:
                copies[x, is_entry].name, copies[x, is_entry].order = x.name, x.order
        return copies[x, is_entry]

    def reconnect(op: Op) -> None:
        b.origin = op.origin if op.outputs else b.origin
        for x in dict.fromkeys(op.inputs):
            if x in entries:
                if (x, op) not in exits and not is_dense(op, job):
                    op.replace_input(x, copied(x, True))
            elif (x, op) in exits:
                op.replace_input(x, copied(x, False))

    for op in reemitted(graph):
        reconnect(op)
    reconnect(graph.sink)


def _is_writer(x: Value, job: Job) -> bool:
    return is_dense(x.producer, job) and x.producer is not None and not x.producer.attrs.get("activation")


def diagonal_layer(b: Builder, x: Value, scales: Array, shifts: Array) -> Value:
    return b.emit("FULLY_CONNECTED", x, floats(np.diag(scales)), floats(shifts))
