"""Rotates the residual stream of a transformer, so that its few huge channels spread over all (QuaRot, 2024)."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import is_per_channel, with_constant
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.quantization.calibration.job import Job
from encircle.quantization.kernels.qparams import reals
from encircle.quantization.kernels.weighted_layers import channels_of
from encircle.quantization.tuning.float_layers import (
    bias_of,
    floats,
    is_editable,
    mixes_all_channels,
    moves_rows,
    set_weights,
    unname,
)
from encircle.quantization.tuning.layer_norms import reduces_rows, squared_rows

# A residual stream: the tensors that layers add to and that norms read. Their rows can be given another basis.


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


# Turns the residual stream of a transformer, so that its few huge channels are spread over all (QuaRot, 2024).
#
# A rotation keeps each row's length, and this one keeps its mean too, so layer norms do not notice it.

_WIDTHS = range(16, 4097)
"""Fewer channels leave nothing to spread over, and the matrix grows with the square."""


def rotate_streams(graph: Graph, job: Job) -> bool:
    if not _streams(graph, job):
        return False
    _make_scales_layers(graph, job)
    enclose(graph, job, _streams(graph, job))
    _centre(graph, job)
    for seed, stream in enumerate(_streams(graph, job)):
        rotation = _rotation(channels_of(next(iter(stream.tensors))), seed)
        map_entries(stream, rotation)
        for _, op in stream.exits:
            if not is_statistic(op):
                set_weights(op, op.inputs[1].array @ rotation.T, bias_of(op))
            elif op.kind == "MUL":
                op.output.name = op.output.order = None
    return True


def _streams(graph: Graph, job: Job) -> list[Stream]:
    """Those that a norm reads."""
    streams: list[Stream] = []
    for x in filter(None, map(squared_rows, graph.ops)):
        if channels_of(x) in _WIDTHS and not any(x in stream.tensors for stream in streams):
            streams.append(Stream.around(x, lambda op: bool(row_operands(op)) and op.origin not in job.kept))
    return streams


def _rotation(size: int, seed: int) -> Array:
    """The Hartley transform, whose entries are all about equally large, after random signs.

    Each stream has other signs: from one to the next, a matrix near the identity would lose its small entries.
    """
    angles = np.outer(np.arange(size), np.arange(size)) * (2 * np.pi / size)
    matrix = (np.cos(angles) + np.sin(angles)) / np.sqrt(size) * np.random.default_rng(seed).choice([-1, 1], size)
    normal = matrix.sum(1) - 1  # of the mirror that brings a row of ones back to itself
    mirrored: Array = matrix - np.outer(normal, normal @ matrix) * (2 / (normal @ normal))
    return mirrored.astype(np.float32)


def _make_scales_layers(graph: Graph, job: Job) -> None:
    """A norm's scale and shift go into the layers that read them. For other readers they become a layer."""
    tensors = {x for stream in _streams(graph, job) for x in stream.tensors}

    def as_layer(b: Builder, op: Op) -> Replacement:
        scaling = _per_channel(op, "MUL", job)
        if not scaling or scaling[0] not in tensors or row_operands(op):
            return None
        (x, scales), result, shifts = scaling, op.output, np.zeros(channels_of(op.output))
        if len(result.users) == 1 and (shifting := _per_channel(shift := next(iter(result.users)), "ADD", job)):
            result, shifts = shift.output, shifting[1]
        for user in list(result.users):
            if is_dense(user, job) and user.kind == "FULLY_CONNECTED":
                weights = user.inputs[1].array
                user.replace_input(result, x)
                set_weights(user, weights * scales, bias_of(user) + weights @ shifts)
        result.replace_with(diagonal_layer(b, x, scales, shifts))
        return None

    rewrite(graph, as_layer)
    graph.prune()


def _per_channel(op: Op, kind: str, job: Job) -> tuple[Value, Array] | None:
    found = with_constant(op) if op.kind == kind and op.origin not in job.kept else None
    if not found or not is_per_channel(found[1]):
        return None
    return found[0], np.broadcast_to(found[1].array.ravel(), channels_of(op.output))


def _centre(graph: Graph, job: Job) -> None:
    """Where all that reads a stream takes the mean off first, the layers that write it can do that for free."""
    seen: set[Op] = set()
    for first in [op for op in graph.ops if _is_centring(op) and channels_of(op.output) in _WIDTHS]:
        if first in seen:
            continue
        stream = Stream.around(first.inputs[0], lambda op: _keeps_centre(op) and op.origin not in job.kept)
        centrings = [op for _, op in stream.exits if _is_centring(op)]
        seen.update(centrings)
        readers = {reader for op in centrings for reader in (op, op.inputs[1].producer)}
        writers = [x.producer for x in stream.entries]
        is_written = all(op and is_dense(op, job) and not op.attrs.get("activation") for op in writers)
        if is_written and all(op in readers and op.origin not in job.kept for _, op in stream.exits):
            size = channels_of(first.output)
            map_entries(stream, np.eye(size, dtype=np.float32) - 1 / size)
            for op in centrings:
                op.output.replace_with(op.inputs[0])
    graph.prune()


def _is_centring(op: Op) -> bool:
    mean = op.inputs[1].made_only_by("MEAN") if op.kind == "SUB" and not op.attrs.get("activation") else None
    return bool(mean and reduces_rows(mean) and mean.attrs["keep_dims"] and mean.inputs[0] is op.inputs[0])


def _keeps_centre(op: Op) -> bool:
    """Adding one number to a whole row does not."""
    rows = row_operands(op)
    return bool(rows) and (op.kind not in ("ADD", "SUB") or len(rows) == 2)
