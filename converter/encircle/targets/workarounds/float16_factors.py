"""In float16 a factor such as 1e-8 is zero and a divisor such as 65,535 is infinite, even where the result fits.

So a power of two is taken out of it, and applied in steps. That also keeps `0 * -1e9`, as in a mask, from being NaN.
"""

import math

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.gpu_forms import LARGEST_HALF, LEAST_HALF
from encircle.targets.target import Target
from encircle.targets.workarounds._powers import times_power_of_two


def apply(graph: Graph, target: Target) -> None:
    rewrite(graph, _in_steps)


def _in_steps(b: Builder, op: Op) -> Replacement:
    if op.kind not in ("DIV", "MUL") or op.output.dtype != FLOAT32 or not op.inputs[1].is_constant:
        return None
    x, factors = op.inputs
    sizes = np.abs(factors.array[np.isfinite(factors.array) & (factors.array != 0)])
    if not sizes.size or LEAST_HALF <= sizes.max() <= LARGEST_HALF or sizes.min() < sizes.max() * LEAST_HALF:
        return None
    exponent = math.frexp(sizes.max())[1] - (op.kind == "DIV")  # so that what is left of it makes nothing larger
    rest = b.binary(op.kind, x, np.ldexp(factors.array, -exponent))
    result = times_power_of_two(b, rest, exponent if op.kind == "MUL" else -exponent)
    return b.emit(op.attrs["activation"], result) if op.attrs.get("activation") else result
