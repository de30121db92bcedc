"""Rotates the residual stream of a transformer, so that its few huge channels spread over all (QuaRot, 2024).

A rotation keeps each row's length, and this one keeps its mean too, so layer norms do not notice it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from encircle.analysis.norms import base_of, match_centring
from encircle.analysis.patterns import is_per_channel, with_constant
from encircle.ir import Array, Builder, Graph, Op, Value
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import ROTATION_WIDTHS
from encircle.quantization.qparams import channels_of, float_inputs
from encircle.quantization.tuning.float_layers import (
    bias_of,
    float_constant,
    is_editable,
    linear_producer,
    mixes_all_channels,
    moves_rows,
    set_weights,
    unname,
)
from encircle.quantization.tuning.layer_norms import reduces_rows, squared_rows


@dataclass
class _Stream:
    """Holds the tensors that layers add to and that norms read. Their rows can be given another basis."""

    inner: dict[Op, None] = field(default_factory=dict)
    """These operators are linear in whole rows."""
    tensors: dict[Value, None] = field(default_factory=dict)
    """These are their inputs and results, without the constants."""

    @classmethod
    def around(cls, first: Value, is_inner: Callable[[Op], bool]) -> "_Stream":
        stream, pending = cls(), [first]
        while pending:
            x = pending.pop()
            if x.constant or x in stream.tensors:
                continue
            stream.tensors[x] = None
            for op in (x.producer, *x.users):
                rows = (*_row_inputs(op), *op.outputs) if op and is_inner(op) else ()
                if op and x in rows:
                    stream.inner[op] = None
                    pending += rows
        return stream

    @property
    def entries(self) -> list[Value]:
        return [x for x in self.tensors if x.producer not in self.inner]

    @property
    def exits(self) -> list[tuple[Value, Op]]:
        return [(x, user) for x in self.tensors for user in x.users if user not in self.inner]


def _row_inputs(op: Op) -> list[Value]:
    """Return the inputs in whose rows `op` is linear. It may also add or multiply by one number for each row."""
    if op.activation or not op.outputs or channels_of(op.output) < 2:
        return []
    whole = [x for x in float_inputs(op) if channels_of(x) == channels_of(op.output)]
    others = [x for x in float_inputs(op) if x not in whole]
    if op.kind in ("ADD", "SUB", "MUL"):
        is_linear = all(x.size == 1 or channels_of(x) == 1 for x in others) and (op.kind != "MUL" or len(whole) == 1)
        return whole if is_linear else []
    return whole if moves_rows(op) else []


def _is_statistic(op: Op) -> bool:
    """Return whether `op` serves only to take the mean or the length of each row."""
    if op.outputs and base_of(op.output, 2):
        return all(map(squared_rows, op.output.users))
    return reduces_rows(op)


def _is_dense(op: Op | None, calib: Calibration) -> bool:
    return op is not None and is_editable(op, calib) and mixes_all_channels(op)


def _transform(stream: _Stream, matrix: Array) -> None:
    """Turn every row of the stream into `matrix @ row`. All its entries must be layers without an activation."""
    for x in stream.entries:
        layer = x.producer
        assert layer
        set_weights(layer, np.tensordot(matrix, layer.inputs[1].array, 1), matrix @ bias_of(layer))
    for op in stream.inner:
        for constant in {x for x in _row_inputs(op) if x.constant}:
            op.replace_input(constant, float_constant(constant.array @ matrix.T))
    unname(*stream.tensors)


def _enclose(graph: Graph, calib: Calibration, streams: list[_Stream]) -> None:
    """Insert an identity layer at each entry and exit of a stream that has no layer to absorb a matrix."""
    entries = {x: each for each in streams for x in each.entries if not _has_dense_producer(x, calib)}
    exits = {(x, op) for each in streams for x, op in each.exits if not _is_dense(op, calib) and not _is_statistic(op)}
    b, copies = Builder(graph), dict[tuple[Value, bool], Value]()

    def copied(x: Value, *, is_entry: bool) -> Value:
        if (x, is_entry) not in copies:
            copies[x, is_entry] = _diagonal_layer(b, x, np.ones(channels_of(x)), np.zeros(channels_of(x)))
            if not is_entry:
                copies[x, is_entry].name, copies[x, is_entry].order = x.name, x.order
        return copies[x, is_entry]

    def reconnect(op: Op) -> None:
        b.origin = op.origin if op.outputs else b.origin
        for x in dict.fromkeys(op.inputs):
            if x in entries:
                if (x, op) not in exits and not _is_dense(op, calib):
                    op.replace_input(x, copied(x, is_entry=True))
            elif (x, op) in exits:
                op.replace_input(x, copied(x, is_entry=False))

    for op in reemitted(graph):
        reconnect(op)
    reconnect(graph.sink)


def _has_dense_producer(x: Value, calib: Calibration) -> bool:
    return _is_dense(linear_producer(x, calib), calib)


def _diagonal_layer(b: Builder, x: Value, scales: Array, shifts: Array) -> Value:
    return b.emit("FULLY_CONNECTED", x, float_constant(np.diag(scales)), float_constant(shifts))


def rotate_streams(graph: Graph, calib: Calibration) -> bool:
    if calib.widens_to_float or not _streams(graph, calib):
        return False
    _fold_norm_scales(graph, calib)
    _enclose(graph, calib, _streams(graph, calib))
    _fold_centring(graph, calib)
    for seed, stream in enumerate(_streams(graph, calib)):
        rotation = _rotation(channels_of(next(iter(stream.tensors))), seed)
        _transform(stream, rotation)
        for _, op in stream.exits:
            if not _is_statistic(op):
                set_weights(op, op.inputs[1].array @ rotation.T, bias_of(op))
            elif not reduces_rows(op):
                unname(op.output)
    return True


def _streams(graph: Graph, calib: Calibration) -> list[_Stream]:
    """Return the streams that a norm reads."""
    streams: list[_Stream] = []
    for x in filter(None, map(squared_rows, graph.ops)):
        if channels_of(x) in ROTATION_WIDTHS and not any(x in stream.tensors for stream in streams):
            streams.append(_Stream.around(x, lambda op: bool(_row_inputs(op)) and op.origin not in calib.keep_float))
    return streams


def _rotation(size: int, seed: int) -> Array:
    """Return an orthogonal matrix with entries of similar size: a Hartley transform after random signs.

    Each stream needs other signs. Else the layer between two would be near the identity, and lose its small entries.
    """
    angles = np.outer(np.arange(size), np.arange(size)) * (2 * np.pi / size)
    matrix = (np.cos(angles) + np.sin(angles)) / np.sqrt(size) * np.random.default_rng(seed).choice([-1, 1], size)
    # A reflection with this normal maps a row of ones back to itself, which keeps the mean.
    normal = matrix.sum(1) - 1
    mirrored: Array = matrix - np.outer(normal, normal @ matrix) * (2 / (normal @ normal))
    return mirrored.astype(np.float32)


def _fold_norm_scales(graph: Graph, calib: Calibration) -> None:
    """Fold a norm's scale and shift into the layers that read them. For other readers they become a layer."""
    tensors = {x for stream in _streams(graph, calib) for x in stream.tensors}

    def as_layer(b: Builder, op: Op) -> Replacement:
        scaling = _per_channel(op, "MUL", calib)
        if not scaling or scaling[0] not in tensors or _row_inputs(op):
            return None
        (x, scales), result, shifts = scaling, op.output, np.zeros(channels_of(op.output))
        users = list(result.users)
        if len(users) == 1 and (shifting := _per_channel(users[0], "ADD", calib)):
            result, shifts = users[0].output, shifting[1]
        for user in list(result.users):
            if _is_dense(user, calib) and user.kind == "FULLY_CONNECTED":
                weights = user.inputs[1].array
                user.replace_input(result, x)
                set_weights(user, weights * scales, bias_of(user) + weights @ shifts)
        result.replace_with(_diagonal_layer(b, x, scales, shifts))
        return None

    rewrite(graph, as_layer)
    graph.prune()


def _per_channel(op: Op, kind: str, calib: Calibration) -> tuple[Value, Array] | None:
    found = with_constant(op) if op.kind == kind and op.origin not in calib.keep_float else None
    if not found or not is_per_channel(found[1]):
        return None
    return found[0], np.broadcast_to(found[1].array.ravel(), channels_of(op.output))


def _fold_centring(graph: Graph, calib: Calibration) -> None:
    """Let the layers that write a stream subtract its mean, where every reader does that first."""
    visited: set[Op] = set()
    for first in [op for op in graph.ops if _is_centring(op) and channels_of(op.output) in ROTATION_WIDTHS]:
        if first in visited:
            continue
        stream = _Stream.around(first.inputs[0], lambda op: _keeps_zero_mean(op) and op.origin not in calib.keep_float)
        centrings = [op for _, op in stream.exits if _is_centring(op)]
        visited.update(centrings)
        readers = {reader for op in centrings for reader in (op, op.inputs[1].producer)}
        is_written = all(_has_dense_producer(x, calib) for x in stream.entries)
        if is_written and all(op in readers and op.origin not in calib.keep_float for _, op in stream.exits):
            size = channels_of(first.output)
            _transform(stream, np.eye(size, dtype=np.float32) - 1 / size)
            for op in centrings:
                op.output.replace_with(op.inputs[0])
    graph.prune()


def _is_centring(op: Op) -> bool:
    mean = match_centring(op)
    return mean is not None and reduces_rows(mean) and len(mean.output.users) == 1


def _keeps_zero_mean(op: Op) -> bool:
    """Return whether `op` keeps a mean of 0 in each row, which adding a number to a whole row does not."""
    rows = _row_inputs(op)
    return bool(rows) and (op.kind not in ("ADD", "SUB") or len(rows) == 2)
