"""Arithmetic that few targets have in integers, as the products that all have. Floats would round otherwise."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.graph import Op
from encircle.passes.rewriting import Replacement, Rules
from encircle.quantization.native.integers import known_floats

rules = Rules()


@rules.on("NEG")
def negate(b: Builder, op: Op) -> Replacement:
    return b.mul(op.inputs[0], -1)


@rules.on("SQUARE", "POW")
def square(b: Builder, op: Op) -> Replacement:
    x, *exponent = (known_floats(b, each) or each for each in op.inputs)
    return b.mul(x, x) if x.shape == op.output.shape and all(each.scalar == 2 for each in exponent) else None


@rules.on("DIV")
def divide(b: Builder, op: Op) -> Replacement:
    """By a constant, or by a root, as a normalization does."""
    x, divisor = op.inputs
    if root := divisor.made_by("SQRT"):
        inverse = b.emit("RSQRT", *root.inputs)
    elif constant := known_floats(b, divisor):
        inverse = b.div(1, constant)
        if not inverse.is_constant or not np.isfinite(inverse.array).all():
            return None
    else:
        return None
    is_reciprocal = x.scalar == 1 and inverse.shape == op.output.shape and not op.attrs.get("activation")
    return inverse if is_reciprocal else b.emit("MUL", x, inverse, **op.attrs)
