"""Multiplications that change no digit."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.targets.gpu_forms import HALF_EXPONENT


def times_power_of_two(b: Builder, x: Value, exponent: int) -> Value:
    """In steps that float16 holds. A GPU delegate computes them all in the shader that makes `x`."""
    while exponent:
        step = exponent if x.constant else max(min(exponent, HALF_EXPONENT), -HALF_EXPONENT)
        x, exponent = b.mul(x, 2.0**step), exponent - step
    return x
