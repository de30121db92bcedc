"""Defines per-tensor quantization parameters, and finds those that a QDQ graph gives to a float tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from encircle.ir import FLOAT32, Array, Constant, DType, Op, Quantization, Value
from encircle.ir.operators import OPERATORS, Scales, kinds_with
from encircle.ir.operators.value_rules import CLAMPS
from encircle.ir.quantize_in_float import limits

CHANNEL_AXES = {kind: row.channel_axis for kind, row in OPERATORS.items() if row.channel_axis is not None}
"""Maps each kind of layer with weights to the axis of the weights that indexes its output channels."""
SELECTIONS = kinds_with(Scales.SHARED)
"""These operators only pick elements of their inputs (or 0), so quantizing before or after them gives the same."""
REARRANGEMENTS = ("RESHAPE", "TRANSPOSE")
"""The result of these operators has exactly the elements of their input."""
_MAX_SEARCH = 64
"""A search for the nearest QUANTIZE or DEQUANTIZE gives up after this many operators."""


class QParams(NamedTuple):
    """Says that real = scale * (quantized - zero_point), for quantized values of the signed type `dtype`.

    An unsigned tensor is described by the signed parameters that give the same real numbers.
    """

    dtype: DType
    scale: float
    zero_point: int

    @classmethod
    def of(cls, op: Op | None) -> QParams | None:
        """Return the parameters of a per-tensor QUANTIZE or DEQUANTIZE."""
        quantization = op and op.attrs.get("quantization")
        if not op or not quantization or quantization.axis is not None:
            return None
        return cls._from(quantization, op.attrs.get("dtype", op.inputs[0].dtype))

    @classmethod
    def of_tensor(cls, x: Value) -> QParams | None:
        """Return the parameters of a tensor that is quantized with one scale."""
        return cls._from(x.quantization, x.dtype) if x.quantization else None

    @classmethod
    def _from(cls, quantization: Quantization, stored: DType) -> QParams:
        return cls(signed(stored), quantization.scales[0], quantization.zero_points[0] - symmetric_zero_point(stored))

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType) -> QParams:
        """Return the finest parameters for a range that includes 0. They are symmetric for int16, as kernels need."""
        least, greatest = limits(dtype)
        is_symmetric = dtype.itemsize > 1
        exact = max(-low, high) / greatest if is_symmetric else (high - low) / (greatest - least)
        scale = np.float32(exact)
        if float(scale) > exact:  # Rounding down keeps a clamp's result within its limits, so the clamp can go.
            scale = np.nextafter(scale, np.float32(0))
        return cls(dtype, float(scale), 0 if is_symmetric else least - round(low / exact))

    def stored_as(self, dtype: DType) -> Quantization:
        """Return the annotation for a tensor of `dtype`, which may be the unsigned type of the same size."""
        return Quantization((self.scale,), (self.zero_point + symmetric_zero_point(dtype),))

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest real number that can be represented."""
        low, high = limits(self.dtype)
        return self.scale * (low - self.zero_point), self.scale * (high - self.zero_point)

    def covers(self, low: float, high: float) -> bool:
        """Return whether the range exceeds the bounds by at most one scale at each end."""
        return self.bounds[0] - self.scale <= low and high <= self.bounds[1] + self.scale


def signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def symmetric_zero_point(dtype: DType) -> int:
    return limits(dtype)[1] // 2 + 1 if dtype.kind == "u" else 0


def symmetric_quantization(scales: Array, axis: int) -> Quantization:
    """Return the annotation for signed integers with one scale, or with one for each index of `axis`."""
    return Quantization(tuple(scales.ravel().tolist()), (0,) * scales.size, axis if scales.size > 1 else None)


def quantized_constant(constant: Constant | None, quantization: Quantization) -> Value:
    """Return a new annotated tensor for these integers, since other readers may give them other parameters."""
    assert constant
    value = Value.holding(constant)
    value.quantization = quantization
    return value


def along_axis(vector: Array, axis: int, rank: int) -> Array:
    """Reshape a vector so that it broadcasts along `axis` of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - axis - 1))


def channels_of(x: Value) -> int:
    """Return the size of the last axis, or 0 for a scalar or a dynamic dimension."""
    return x.shape[-1] if x.rank and isinstance(x.shape[-1], int) else 0


def is_layer(op: Op) -> bool:
    """Return whether `op` sums products. An outer product, as of positions and frequencies, does not count."""
    if op.kind in ("BATCH_MATMUL", "FULLY_CONNECTED"):
        return op.inputs[0].shape[-2 if op.attrs.get("adj_x") else -1] != 1
    return op.kind in CHANNEL_AXES


def float_inputs(op: Op) -> list[Value]:
    return [x for x in op.inputs if x.dtype == FLOAT32]


def meets_floats(op: Op) -> bool:
    """Return whether `op` reads or gives a float32 tensor."""
    return bool(op.outputs) and any(x.dtype == FLOAT32 for x in (*op.inputs, *op.outputs))


def upstream_qparams(x: Value) -> QParams | None:
    """Return the parameters of the DEQUANTIZE that `x` comes from, directly or through selections."""
    for _ in range(_MAX_SEARCH):
        selection = x.made_by(*SELECTIONS)
        if not selection or len(float_inputs(selection)) != 1 or selection.activation:
            break
        x = float_inputs(selection)[0]
    return QParams.of(x.made_by("DEQUANTIZE"))


def downstream_qparams(values: Iterable[Value]) -> QParams | None:
    """Return the parameters with which every path quantizes these values, after only selections and clamps.

    The values may then as well be quantized at once.
    """
    found, pending = set(), list(values)
    visited: set[Op] = set()
    while pending:
        for user in pending.pop().users:
            if user in visited:
                continue
            visited.add(user)
            if user.kind == "QUANTIZE":
                found.add(QParams.of(user))
            elif (user.kind in SELECTIONS or user.kind in CLAMPS) and len(visited) < _MAX_SEARCH:
                pending += user.outputs
            else:
                return None
    return found.pop() if len(found) == 1 else None
