"""Lets a float32 constant remember the float16 numbers or quantized values that it was made of.

Lowerings and passes treat such a constant as any other. Moving its elements keeps the memory, and arithmetic drops it.
`quantization/weights/` then stores the parts instead of the floats, in a form that the target takes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT16, FLOAT32, Array
from encircle.ir.graph import Value
from encircle.ir.operators import MOVES
from encircle.ir.operators.movement import axis_after_reshape

if TYPE_CHECKING:
    from encircle.ir.builder import Builder

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Halves:
    """Holds weights that the source stores as float16."""

    numbers: Constant

    def widened(self) -> Constant:
        constant = Constant.derived(FLOAT32, self.numbers.shape, _as_float32, self.numbers)
        constant.compact = self
        return constant


@dataclass(frozen=True)
class Codes:
    """Holds quantized weights: real = scales * (codes - zero_points). One scale serves a block of the shape `block`."""

    codes: Constant
    """The quantized values are int8, within the signed range of `bits`."""
    scales: Constant
    """The scales are float32 of either sign, with the rank of the codes. An axis may end in a short block."""
    zero_points: Constant | None
    """The zero points have the shape of the scales."""
    block: Ints
    bits: int
    rounds_input: bool
    """The source or a flag allows the noise of 8 bits: in a layer's input, or from quantizing these again."""

    def widened(self) -> Constant:
        parts = self.codes, self.scales, self.zero_points, self.block
        constant = Constant.derived(FLOAT32, self.codes.shape, _decoded, *parts, tag=self.rounds_input)
        constant.compact = self
        return constant

    @property
    def axes(self) -> Ints:
        """The scales vary along these axes."""
        return tuple(axis for axis, count in enumerate(self.scales.shape) if count > 1)


def compact_of(value: Value) -> Halves | Codes | None:
    return value.constant.compact if value.constant else None


def spread(parameters: Array, block: Ints, shape: Ints) -> Array:
    """Repeat per-block scales or zero points until they broadcast to the quantized values of this `shape`."""
    for axis, length in enumerate(block):
        if length > 1 and parameters.shape[axis] > 1:
            parameters = parameters.take(np.arange(shape[axis]) // length, axis)
    return parameters


def _as_float32(numbers: Array) -> Array:
    return numbers.astype(FLOAT32)


def _decoded(codes: Array, scales: Array, zero_points: Array | None, block: Ints) -> Array:
    numbers = codes.astype(FLOAT32)
    if zero_points is not None:
        numbers -= spread(zero_points, block, codes.shape)
    with np.errstate(all="ignore"):
        numbers *= spread(scales, block, codes.shape)
    return numbers


def follow_fold(
    b: Builder, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any], results: Sequence[Constant]
) -> None:
    """Give the results of a folded move the compact form of its inputs, moved in the same way."""
    if kind == "CAST" and inputs[0].constant and (inputs[0].dtype, results[0].dtype) == (FLOAT16, FLOAT32):
        results[0].compact = None if results[0].small else Halves(inputs[0].constant)
    if not any(map(compact_of, inputs)) or kind not in MOVES:
        return

    def moved(*operands: Value) -> list[Constant | None]:
        return [value.constant for value in b.emit_all(kind, *operands, **attrs)]

    halves = list(map(_as_halves, inputs))
    if all(x.dtype != FLOAT32 for x in halves):
        for result, numbers in zip(results, moved(*halves), strict=True):
            result.compact = result.compact or (Halves(numbers) if numbers else None)
    elif len(inputs) == 1 and isinstance(given := compact_of(inputs[0]), Codes):
        for position, (result, codes) in enumerate(zip(results, moved(Value.holding(given.codes)), strict=True)):
            if codes and not result.compact:
                result.compact = _with_moved_scales(b, kind, attrs, given, codes, position)


def _as_halves(x: Value) -> Value:
    compact = compact_of(x)
    return Value.holding(compact.numbers) if isinstance(compact, Halves) else x


def _with_moved_scales(
    b: Builder, kind: str, attrs: Mapping[str, Any], given: Codes, codes: Constant, position: int
) -> Codes | None:
    """Return the compact form of one result of a move, whose quantized values are `codes`.

    Return None where the move cuts through blocks or mixes their axes.
    """
    counts, block, changes = given.scales.shape, given.block, {}
    if not given.axes or kind == "RESHAPE":
        old_axes = {axis_after_reshape(given.codes.shape, codes.shape, axis): axis for axis in given.axes}
        if None in old_axes:
            return None
        sizes = list(enumerate(codes.shape))
        block = tuple(block[old_axes[axis]] if axis in old_axes else size for axis, size in sizes)
        shape = tuple(counts[old_axes[axis]] if axis in old_axes else 1 for axis, _ in sizes)
        kind, position, attrs = "RESHAPE", 0, {"shape": shape}
        if given.zero_points and not given.axes and codes.nbytes > given.codes.nbytes:
            return None  # This is padding, whose quantized value would not be the zero point.
    elif kind == "TRANSPOSE":
        block = tuple(block[axis] for axis in attrs["perm"])
    elif kind in ("STRIDED_SLICE", "SPLIT", "SPLIT_V"):
        cut = [axis for axis in given.axes if codes.shape[axis] != given.codes.shape[axis]]
        if any(block[axis] > 1 for axis in cut):
            return None
        if not cut:
            return replace(given, codes=codes)
        if kind == "STRIDED_SLICE":
            whole = {"begin": (0,) * len(counts), "end": counts, "strides": (1,) * len(counts)}
            changes = {
                name: tuple(attrs[name][axis] if axis in cut else rest for axis, rest in enumerate(entries))
                for name, entries in whole.items()
            }
    elif kind == "REVERSE_V2" and set(given.axes).isdisjoint(attrs["axes"]):
        return replace(given, codes=codes)
    else:
        return None
    scales, zero_points = (
        part and b.emit_all(kind, Value.holding(part), **{**attrs, **changes})[position].constant
        for part in (given.scales, given.zero_points)
    )
    if not scales or (given.zero_points and not zero_points):
        return None
    return replace(given, codes=codes, scales=scales, zero_points=zero_points, block=block)
