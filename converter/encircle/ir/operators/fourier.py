"""Declares the fast Fourier transform, and the operators that take its complex result apart."""

from encircle.ir.dims import Shape
from encircle.ir.dtypes import COMPLEX64, FLOAT32
from encircle.ir.graph import Value
from encircle.ir.operators.table import Axes, Effect, Result, operator


@operator("RFFT2D", Axes.FIXED, Effect.COMPUTES, operands=(0, "lengths"))
def real_fourier_transform(x: Value, *, lengths: Shape) -> Result:
    """It transforms the last two axes, whose `lengths` are powers of two, and keeps the bins up to the middle."""
    return COMPLEX64, (*x.shape[:-2], lengths[0], lengths[1] // 2 + 1)


@operator("REAL", Axes.FIXED, Effect.COMPUTES)
@operator("IMAG", Axes.FIXED, Effect.COMPUTES)
def complex_part(x: Value) -> Result:
    return FLOAT32, x.shape
