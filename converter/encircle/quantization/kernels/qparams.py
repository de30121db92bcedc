"""The real numbers that a quantized tensor can hold, and which float values are known to lie on them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from encircle.ir.dtypes import FLOAT32, DType
from encircle.ir.graph import Op, Quantization, Value
from encircle.ir.operators import Scales, kinds_with
from encircle.ir.operators.value_rules import CLAMPS
from encircle.ir.quantize_in_float import limits

SELECTIONS = kinds_with(Scales.SHARED)
"""Each result is one of their inputs' elements (or 0), so rounding before or after them gives the same."""
_REACH = 64
"""How many operators are searched for the DEQUANTIZE that a value came from, or the QUANTIZE it is bound for."""


class Grid(NamedTuple):
    """scale * (integer - zero_point), for each integer of the signed type `dtype`.

    An unsigned type with a zero point that is higher by half its range holds the same numbers, and so the same grid.
    """

    dtype: DType
    scale: float
    zero_point: int

    @classmethod
    def of(cls, op: Op | None) -> Grid | None:
        """Of a QUANTIZE or DEQUANTIZE with one scale."""
        quantization = op and op.attrs.get("quantization")
        if not op or not quantization or quantization.axis is not None:
            return None
        return cls._from(quantization, op.attrs.get("dtype", op.inputs[0].dtype))

    @classmethod
    def holding(cls, x: Value) -> Grid | None:
        """Of a quantized tensor with one scale."""
        return cls._from(x.quantization, x.dtype) if x.quantization else None

    @classmethod
    def _from(cls, quantization: Quantization, stored: DType) -> Grid:
        return cls(signed(stored), quantization.scales[0], quantization.zero_points[0] - middle(stored))

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType) -> Grid:
        """The finest for a range that holds 0. Kernels take int16 only without a zero point."""
        least, greatest = limits(dtype)
        exact = max(-low, high) / greatest if dtype.itemsize > 1 else (high - low) / (greatest - least)
        scale = np.float32(exact)
        if float(scale) > exact:  # so that the grid of a clamp's result lies within its limits, and needs no clamp
            scale = np.nextafter(scale, np.float32(0))
        return cls(dtype, float(scale), 0 if dtype.itemsize > 1 else least - round(low / exact))

    def stored_as(self, dtype: DType) -> Quantization:
        return Quantization((self.scale,), (self.zero_point + middle(dtype),))

    @property
    def span(self) -> tuple[float, float]:
        low, high = limits(self.dtype)
        return self.scale * (low - self.zero_point), self.scale * (high - self.zero_point)

    def holds(self, low: float, high: float) -> bool:
        """To within a step."""
        return self.span[0] - self.scale <= low and high <= self.span[1] + self.scale


def signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def middle(dtype: DType) -> int:
    """What stands for 0 in a symmetric tensor of this type."""
    return limits(dtype)[1] // 2 + 1 if dtype.kind == "u" else 0


def grid_of(x: Value) -> Grid | None:
    """The grid that a dequantized value came from, even if it was moved in float since."""
    for _ in range(_REACH):
        move = x.made_by(*SELECTIONS)
        if not move or len(reals(move)) != 1 or move.attrs.get("activation"):
            break
        x = reals(move)[0]
    return Grid.of(x.made_by("DEQUANTIZE"))


def reals(op: Op) -> list[Value]:
    """The inputs that are data, rather than indices or conditions."""
    return [x for x in op.inputs if x.dtype == FLOAT32]


def destination(op: Op) -> Grid | None:
    return bound_for(op.outputs)


def bound_for(values: Iterable[Value]) -> Grid | None:
    """The grid that the values are rounded to on every path, so that they may as well be rounded at once."""
    found, pending = set(), list(values)
    seen: set[Op] = set()
    while pending:
        for user in [user for user in pending.pop().users if user not in seen]:
            seen.add(user)
            if user.kind == "QUANTIZE":
                found.add(Grid.of(user))
            elif (user.kind in SELECTIONS or user.kind in CLAMPS) and len(seen) < _REACH:
                pending += user.outputs
            else:
                return None
    return found.pop() if len(found) == 1 else None
