"""Weights that were rounded to few bits: float32 constants that remember what they are made of.

Lowerings and passes treat such a constant as any other. Moving its elements keeps the memory, and arithmetic drops it.
`quantization/small/` then stores the parts instead of the floats, in a form that the target takes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT16, FLOAT32, Array
from encircle.ir.graph import Value
from encircle.ir.operators import OPERATORS, Effect

if TYPE_CHECKING:
    from encircle.ir.emitter import Emitter

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Halves:
    numbers: Constant
    """float16."""

    def widened(self) -> Constant:
        constant = Constant.derived(FLOAT32, self.numbers.shape, _as_float32, self.numbers)
        constant.compact = self
        return constant


@dataclass(frozen=True)
class Codes:
    """real = scales * (codes - zero_points), where one scale serves a `block` with a length for each axis."""

    codes: Constant
    """int8, within the signed range of `bits`."""
    scales: Constant
    """float32 of either sign, with the rank of the codes. The last block of an axis may be a short one."""
    zero_points: Constant | None
    """Like the scales."""
    block: Ints
    bits: int
    rounds_input: bool
    """Whether the source or a flag allows the noise of 8 bits: in a layer's input, or from rounding these again."""

    def widened(self) -> Constant:
        parts = self.codes, self.scales, self.zero_points, self.block
        constant = Constant.derived(FLOAT32, self.codes.shape, _decoded, *parts, tag=self.rounds_input)
        constant.compact = self
        return constant

    @property
    def axes(self) -> Ints:
        """Those along which the scales vary."""
        return tuple(axis for axis, count in enumerate(self.scales.shape) if count > 1)


def compact_of(value: Value) -> Halves | Codes | None:
    return value.constant.compact if value.constant else None


def spread(parameters: Array, block: Ints, shape: Ints) -> Array:
    """The scale or zero point of each code, as far as broadcasting does not give it."""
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
    b: Emitter, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any], results: Sequence[Constant]
) -> None:
    """Gives the results of a fold the parts of its inputs, moved in the same way."""
    if kind == "CAST" and inputs[0].constant and (inputs[0].dtype, results[0].dtype) == (FLOAT16, FLOAT32):
        results[0].compact = None if results[0].small else Halves(inputs[0].constant)
    if not any(map(compact_of, inputs)) or OPERATORS[kind].effect is not Effect.MOVES:
        return

    def moved(*operands: Value) -> list[Constant | None]:
        return [value.constant for value in b.emit_all(kind, *operands, **attrs)]

    halves = [Value.holding(each.numbers) if isinstance(each := compact_of(x), Halves) else x for x in inputs]
    if all(x.dtype != FLOAT32 for x in halves):
        for result, numbers in zip(results, moved(*halves), strict=True):
            result.compact = result.compact or (Halves(numbers) if numbers else None)
    elif len(inputs) == 1 and isinstance(given := compact_of(inputs[0]), Codes):
        for place, (result, codes) in enumerate(zip(results, moved(Value.holding(given.codes)), strict=True)):
            if codes and not result.compact:
                result.compact = _with_moved_scales(b, kind, attrs, given, codes, place)


def _with_moved_scales(
    b: Emitter, kind: str, attrs: Mapping[str, Any], given: Codes, codes: Constant, place: int
) -> Codes | None:
    """`codes` are the result at `place` of that move. None where it cuts through blocks or mixes their axes."""
    counts, block, changes = given.scales.shape, given.block, {}
    if not given.axes or kind == "RESHAPE":
        homes = {_axis_after_reshape(given.codes.shape, codes.shape, axis): axis for axis in given.axes}
        if None in homes:
            return None
        sizes = list(enumerate(codes.shape))
        block = tuple(block[homes[axis]] if axis in homes else size for axis, size in sizes)
        kind, place, attrs = "RESHAPE", 0, {"shape": tuple(counts[homes[at]] if at in homes else 1 for at, _ in sizes)}
        if given.zero_points and not given.axes and codes.nbytes > given.codes.nbytes:
            return None  # padding, whose code would not be the zero point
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
                name: tuple(attrs[name][axis] if axis in cut else rest for axis, rest in enumerate(settings))
                for name, settings in whole.items()
            }
    elif kind == "REVERSE_V2" and set(given.axes).isdisjoint(attrs["axes"]):
        return replace(given, codes=codes)
    else:
        return None
    scales, zero_points = (
        part and b.emit_all(kind, Value.holding(part), **{**attrs, **changes})[place].constant
        for part in (given.scales, given.zero_points)
    )
    if not scales or (given.zero_points and not zero_points):
        return None
    return replace(given, codes=codes, scales=scales, zero_points=zero_points, block=block)


def _axis_after_reshape(old: Ints, new: Ints, axis: int) -> int | None:
    before = math.prod(old[:axis])
    return next((at for at, size in enumerate(new) if size == old[axis] and math.prod(new[:at]) == before), None)
