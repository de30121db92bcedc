"""Says which sums can overflow the accumulator of their integer kernel, for some input within its range."""

import numpy as np

from encircle.analysis.weight_sums import weights_exceed
from encircle.ir import INT8, INT16, Array, Constant, DType, Op, dims
from encircle.ir.dims import INT32_MAX, Dim

_LARGEST_TERM = {INT8: 255, INT16: 2**15}
"""A quantized value lies at most this far from its zero point."""
_LAYER_ACCUMULATORS = {INT8: INT32_MAX, INT16: 2**39 - 1}
"""An int16 layer sums in 64 bits on a CPU, but in 40 on an Ethos-U."""


def terms_of(op: Op) -> Dim:
    """Return how many terms a reduction, an average pool or a matrix product adds up, and 1 for any other operator."""
    if op.kind in ("MEAN", "SUM"):
        return dims.product(op.inputs[0].shape[axis] for axis in op.attrs["axes"])
    if op.kind == "AVERAGE_POOL_2D":
        return dims.product(op.attrs["window"])
    return op.inputs[0].shape[-2 if op.attrs["adj_x"] else -1] if op.kind == "BATCH_MATMUL" else 1


def most_terms(kind: str, dtype: DType) -> int:
    """Return how many terms the accumulator of a kernel without weights holds. `dtype` is the signed type."""
    if kind != "BATCH_MATMUL":
        return INT32_MAX // _LARGEST_TERM[dtype]
    return (INT32_MAX if dtype == INT8 else 2**47 - 1) // _LARGEST_TERM[dtype] ** 2


def sum_can_overflow(op: Op, dtype: DType) -> bool:
    """Return whether a kernel without weights can overflow.

    A dynamic length counts as too long only for an int16 reduction, which an image of 256 x 256 pixels overflows.
    """
    terms = terms_of(op)
    if isinstance(terms, int):
        return terms > most_terms(op.kind, dtype)
    return dtype == INT16 and op.kind != "BATCH_MATMUL"


def weight_budget(dtype: DType) -> float:
    """Return the most that the magnitudes of a channel's quantized weights may add up to in a layer without a bias."""
    return _LAYER_ACCUMULATORS[dtype] / _LARGEST_TERM[dtype]


def layer_can_overflow(weights: Constant, zero_point: int | Array, axis: int, bias: Array, dtype: DType) -> bool:
    """Return whether a layer with these quantized weights and this quantized bias can overflow in some channel."""
    return weights_exceed(weights, zero_point, axis, weight_budget(dtype) - np.abs(bias) / _LARGEST_TERM[dtype])


def needs_wide_bias(weights: Constant) -> bool:
    """Return whether an int16 FULLY_CONNECTED can overflow 32 bits, in which it sums unless it has an int64 bias."""
    return weights_exceed(weights, 0, 0, np.array(INT32_MAX / _LARGEST_TERM[INT16]))
