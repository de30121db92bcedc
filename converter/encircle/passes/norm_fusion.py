"""Recognizes instance and RMS normalization however they are spelled, for targets that have them as one operator.

Layer normalization stays spelled out, although its second half is an RMS normalization.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from encircle.analysis.norms import match_root
from encircle.analysis.patterns import with_constant
from encircle.ir import FLOAT32, Array, Builder, Graph, Op, Value, dims
from encircle.passes.rewriting import Replacement, rewrite

_DEPTH = 4
"""This many constant factors and terms may follow a normalization."""


class _Norm(NamedTuple):
    """Describes `(x - mean) / sqrt(variance + epsilon) * gamma + beta`. Unless it is `centred`, the mean is 0."""

    x: Value
    axes: tuple[int, ...]
    centred: bool
    epsilon: float
    gamma: Array = np.ones((), FLOAT32)
    beta: Array = np.zeros((), FLOAT32)

    @property
    def kind(self) -> str:
        return "INSTANCE_NORM" if self.centred else "RMS_NORM"

    @property
    def channel_axis(self) -> int:
        last = self.x.rank - 1
        return min(1, last) if self.centred and 1 not in self.axes else last


def fuse_norms(graph: Graph, kinds: Collection[str]) -> None:
    rewrite(graph, partial(_fused, kinds=kinds))


def _fused(b: Builder, op: Op, kinds: Collection[str]) -> Replacement:
    norm = _fusable(op)
    if norm is None or norm.kind not in kinds:
        return None
    if len(op.output.users) == 1 and any(map(_fusable, op.output.users)):  # That user's fusion includes this operator.
        return None
    x, count = norm.x, norm.x.shape[norm.channel_axis]
    gamma, beta = (b.broadcast_to(b.constant(each.ravel(), FLOAT32), [count]) for each in (norm.gamma, norm.beta))
    if not norm.centred:
        rows = x if x.rank in (3, 4) else b.reshape(x, (1, dims.product(x.shape[:-1]), count))
        return b.reshape(b.emit("RMS_NORM", rows, gamma, epsilon=norm.epsilon), x.shape)

    def normalized(x: Value) -> Value:
        return b.emit("INSTANCE_NORM", x, gamma, beta, epsilon=norm.epsilon)

    pixels = dims.product(x.shape[axis] for axis in norm.axes)
    if norm.channel_axis != 1:
        return b.reshape(normalized(x if x.rank == 4 else b.reshape(x, (x.shape[0], 1, pixels, count))), x.shape)
    if x.rank == 4 and not x.made_by("RESHAPE"):  # The transposes of an image cancel with its neighbours'.
        return b.move_axis(normalized(b.move_axis(x, 1, 3)), 3, 1)
    return b.reshape(normalized(b.reshape(x, (x.shape[0], count, pixels))), x.shape)


def _fusable(op: Op) -> _Norm | None:
    norm = _with_affine(op, _DEPTH)
    if norm is None or norm.x.dtype != FLOAT32 or norm.x.shape != op.output.shape:
        return None
    if not norm.x.is_static or 0 in norm.x.shape:  # No consumer of the fused operators takes dynamic dimensions.
        return None
    rank, channels = norm.x.rank, norm.channel_axis
    shapes = [(1,) * (rank - each.ndim) + each.shape for each in (norm.gamma, norm.beta)]
    varying = {axis for shape in shapes for axis, size in enumerate(shape) if size > 1}
    if varying - {channels}:
        return None
    if not norm.centred:
        return norm if norm.axes == (rank - 1,) and not norm.beta.any() else None
    # Along a single axis it may as well be a layer normalization, whose scale follows that axis.
    is_certain = len(norm.axes) > 1 or varying or op.origin.op_type == "InstanceNormalization"
    return norm if is_certain and set(norm.axes) == set(range(1, rank)) - {channels} else None


def _with_affine(op: Op | None, depth: int) -> _Norm | None:
    if op is None or op.kind not in ("MUL", "ADD") or op.activation or not depth:
        return None
    if found := with_constant(op):
        norm = _with_affine(found[0].made_only_by("MUL", "ADD"), depth - 1)
        if norm is None or found[1].size not in (1, norm.x.shape[norm.channel_axis]):
            return None
        constant = found[1].array
        if op.kind == "ADD":
            return norm._replace(beta=norm.beta + constant)
        return norm._replace(gamma=norm.gamma * constant, beta=norm.beta * constant)
    match = _as_product if op.kind == "MUL" else _as_scale_and_shift
    return match(*op.inputs) or match(*op.inputs[::-1])


def _as_product(deviations: Value, factor: Value) -> _Norm | None:
    """Match `deviations * (rsqrt(mean(deviations ** 2) + epsilon) * gamma)`, where gamma may be missing."""
    scaled = _operands(factor, "MUL")
    root, gamma = scaled if scaled and scaled[1].is_constant else (factor, None)
    found = match_root(deviations, root, -0.5)
    if found is None or found.reduction.kind != "MEAN" or not found.epsilon:
        return None
    norm = _Norm(found.uncentred or deviations, found.reduction.attrs["axes"], bool(found.uncentred), found.epsilon)
    return norm._replace(gamma=gamma.array) if gamma else norm


def _as_scale_and_shift(scaled: Value, shift: Value) -> _Norm | None:
    """Match `x * factor + (beta - mean * factor)`, as TensorFlow writes a normalization."""
    product, difference = _operands(scaled, "MUL"), _operands(shift, "SUB")
    moved = _operands(difference[1], "MUL") if difference and difference[0].is_constant else None
    if not (product and difference and moved) or product[1] is not moved[1]:
        return None
    (x, factor), mean = product, moved[0]
    for user in mean.users:
        if user.kind == "SUB" and user.inputs == [x, mean] and (norm := _as_product(user.output, factor)):
            return norm._replace(beta=difference[0].array) if norm.centred else None
    return None


def _operands(value: Value, kind: str) -> tuple[Value, Value] | None:
    op = value.made_by(kind, unfused=True)
    return (op.inputs[0], op.inputs[1]) if op else None
