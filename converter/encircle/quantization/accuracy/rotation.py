"""Turns the residual stream of a transformer, so that its few huge channels are spread over all (QuaRot, 2024).

A rotation keeps each row's length, and this one keeps its mean too, so layer norms do not notice it.
"""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import is_per_channel, with_constant
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.accuracy.layers import bias_of, set_weights
from encircle.quantization.accuracy.norms import reduces_rows, squared_rows
from encircle.quantization.accuracy.streams import (
    Stream,
    diagonal_layer,
    enclose,
    is_dense,
    is_statistic,
    map_entries,
    row_operands,
)
from encircle.quantization.calibrated.job import Job
from encircle.quantization.native.layers import channels_of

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
