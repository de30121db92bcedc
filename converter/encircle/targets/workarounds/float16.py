"""Keeps epsilons, factors and logarithms within float16, in which GPUs compute."""

import math

import numpy as np

from encircle.analysis.patterns import with_scalar
from encircle.ir import FLOAT32, Builder, Graph, Op, Value
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.spec.gpu_forms import HALF_EXPONENT, LARGEST_HALF, LEAST_HALF
from encircle.targets.spec.target import Target


def float16_epsilons(graph: Graph, target: Target) -> None:
    """Select the result that a tiny epsilon gives for zero in a division or a logarithm.

    In float16 that epsilon is zero, so it no longer guards the operator.
    """
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind in ("DIV", "LOG") and (guarded := _guarded(Builder(each, op.origin), op)):
                op.output.replace_with(guarded)
        each.prune()


def _guarded(b: Builder, op: Op) -> Value | None:
    x, least = op.inputs[0], _least(op.inputs[-1])
    if not 0 < least < LEAST_HALF or (op.kind == "DIV" and x.is_constant):
        return None
    [result] = b.redo(op, *op.inputs)
    if op.kind == "LOG":
        return b.select(b.equal(x, least), math.log(least), result)
    return b.select(b.equal(x, 0), 0, result)


def _least(x: Value) -> float:
    """Return the value that an epsilon gives `x` where the rest is zero, or 0 if `x` has no epsilon."""
    if moved := x.made_by("RESHAPE", "BROADCAST_TO", "SQRT"):
        return _least(moved.inputs[0]) ** (0.5 if moved.kind == "SQRT" else 1)
    found = with_scalar(x.made_by("ADD", "MAXIMUM"))
    return max(found[1], 0) if found else 0


def float16_factors(graph: Graph, target: Target) -> None:
    """Take a power of two out of a factor or divisor beyond float16, and apply it in several multiplications.

    In float16 a factor such as 1e-8 is zero and a divisor such as 65,535 is infinite, even where the result fits. This
    also keeps `0 * -1e9`, as in a mask, from being NaN.
    """
    rewrite(graph, _in_steps)


def _in_steps(b: Builder, op: Op) -> Replacement:
    if op.kind not in ("DIV", "MUL") or op.output.dtype != FLOAT32 or not op.inputs[1].is_constant:
        return None
    x, factors = op.inputs
    sizes = np.abs(factors.array[np.isfinite(factors.array) & (factors.array != 0)])
    if not sizes.size or LEAST_HALF <= sizes.max() <= LARGEST_HALF or sizes.min() < sizes.max() * LEAST_HALF:
        return None
    exponent = math.frexp(sizes.max())[1]
    if op.kind == "DIV":  # What is left of the divisor must make nothing larger.
        exponent -= 1
    rest = b.binary(op.kind, x, np.ldexp(factors.array, -exponent))
    result = times_power_of_two(b, rest, exponent if op.kind == "MUL" else -exponent)
    return b.emit(op.attrs["activation"], result) if op.activation else result


def float16_logarithms(graph: Graph, target: Target) -> None:
    """Give a spelled-out Softplus, LogSigmoid or LogSoftmax a form whose exponentials stay near 1.

    In float16 an exponential overflows from 11 on and vanishes below -17, although its logarithm fits.
    """
    rewrite(graph, lambda b, op: _without_extremes(b, op) if op.kind == "LOG" else None)


def _without_extremes(b: Builder, op: Op) -> Replacement:
    x = op.inputs[0]
    if (softmax := x.made_by("SOFTMAX")) and softmax.attrs.get("beta", 1) == 1:
        return b.emit("LOG_SOFTMAX", *softmax.inputs)
    if sigmoid := x.made_by("LOGISTIC"):
        return b.sub(b.minimum(sigmoid.inputs[0], 0), _bend(b, sigmoid.inputs[0]))
    found = with_scalar(x.made_by("ADD"))
    power = found[0].made_by("EXP") if found and found[1] == 1 else None
    if power is None:
        return None
    negation = power.inputs[0].made_by("NEG")
    if negation and negation.inputs[0].made_by("ABS"):  # This is the safe form already.
        return None
    return b.add(b.emit("RELU", power.inputs[0]), _bend(b, power.inputs[0]))


def _bend(b: Builder, x: Value) -> Value:
    """Return log(1 + exp(-|x|)), which softplus adds to RELU."""
    return b.emit("LOG", b.add(b.emit("EXP", b.emit("NEG", b.emit("ABS", x))), 1))


def times_power_of_two(b: Builder, x: Value, exponent: int) -> Value:
    """Multiply by 2 ** `exponent`, in factors that float16 holds. A GPU computes them in the shader that makes `x`."""
    while exponent:
        step = exponent if x.constant else max(min(exponent, HALF_EXPONENT), -HALF_EXPONENT)
        x, exponent = b.mul(x, 2.0**step), exponent - step
    return x
