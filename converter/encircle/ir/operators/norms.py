"""Normalizations that Circle has as one operator. `gamma` and `beta` are vectors with an entry for each channel."""

from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, operator
from encircle.ir.operators.traits import Axes, Effect


@operator("INSTANCE_NORM", Axes.FIXED, Effect.COMPUTES, options="InstanceNorm")
def instance_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Result:
    """`x` is [batch, height, width, channels], or [batch, channels, length]."""
    return x.dtype, x.shape


@operator("RMS_NORM", Axes.LAST, Effect.COMPUTES, options="RmsNorm")
def rms_norm(x: Value, gamma: Value, *, epsilon: float) -> Result:
    return x.dtype, x.shape
