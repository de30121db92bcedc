"""Recognizes activations that exporters spell out, and fuses clamps into the operator before them."""

import functools
import itertools
import math

import numpy as np

from encircle.analysis.patterns import with_scalar
from encircle.ir import FLOAT32, Array, Builder, Op, Value
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.rewriting import Replacement, Rules

recognize = Rules()
fuse = Rules()

_FUSING = [kind for kind, row in OPERATORS.items() if row.fuses_clamp]
_DEPTH = 8
"""No spelling of an activation nests deeper."""
_ROOT = math.sqrt(2 / math.pi)
_GATED = {
    "ERF": (1, (0, math.sqrt(0.5)), 1 / 2, "GELU", {"approximate": False}),
    "TANH": (1, (0, _ROOT, 0, 0.044715 * _ROOT), 1 / 2, "GELU", {"approximate": True}),
    "RELU6": (0, (3, 1), 1 / 6, "HARD_SWISH", {}),
    "RELU_0_TO_1": (0, (1 / 2, 1 / 6), 1, "HARD_SWISH", {}),
}
"""Each gate forms an activation `x * (offset + gate(polynomial of x)) * factor`.

The entries are the offset, the polynomial, the factor, and the activation's kind and attributes.
"""


@recognize.on("MAXIMUM", "MINIMUM")
def clamp(b: Builder, op: Op) -> Replacement:
    """Replace a MAXIMUM or MINIMUM with a constant, or two in a row, by the RELU variant with the same limits."""
    if op.output.dtype != FLOAT32:
        return None
    outer = _limits(op)
    inner = outer and _limits(outer[0].producer)
    both = outer and inner and (inner[0], max(inner[1], outer[1]), min(inner[2], outer[2]))
    for x, *span in filter(None, (both, outer)):
        for kind, limits in CLAMPS.items():
            if limits == tuple(span):
                return b.emit(kind, x)
    return None


def _limits(op: Op | None) -> tuple[Value, float, float] | None:
    """Return the operand of a clamp, and its lower and upper limit."""
    if op and op.kind in CLAMPS:
        return op.inputs[0], *CLAMPS[op.kind]
    if op and op.kind in ("MAXIMUM", "MINIMUM") and (found := with_scalar(op)):
        return (*found, math.inf) if op.kind == "MAXIMUM" else (found[0], -math.inf, found[1])
    return None


@recognize.on("MUL", "DIV")
def gated(b: Builder, op: Op) -> Replacement:
    """Recognize GELU and hard-swish, with their factors in any order. A leftover constant factor may cancel later."""
    if op.output.dtype != FLOAT32:
        return None
    scale, factors = _factors(op, _DEPTH)
    if len(factors) == 1 and factors[0].made_by("GELU", "HARD_SWISH") and _close([scale], [1]):
        return factors[0]
    if len(factors) != 2:
        return None
    for x, other in (factors, factors[::-1]):
        gate = _gate_under(other)
        if gate is None or x.shape != op.output.shape:
            continue
        offset, argument, factor, kind, attrs = _GATED[gate.kind]
        outer, inner = _polynomial(other, gate.output, _DEPTH), _polynomial(gate.inputs[0], x, _DEPTH)
        if outer is None or inner is None:
            continue
        if _close(inner, argument) and _close(outer, (offset * outer[-1], outer[-1])):
            rest = scale * outer[-1] / factor
            return b.mul(b.emit(kind, x, **attrs), 1 if _close([rest], [1]) else rest)
    return None


def _factors(op: Op, depth: int) -> tuple[float, list[Value]]:
    """Split a product into a number and its other factors, looking into those that nothing else uses."""
    if found := with_scalar(op):
        x, number = found
        scale = number if op.kind == "MUL" else 1 / (number or math.nan)
        parts = [x]
    elif op.kind == "MUL" and not op.activation:
        scale, parts = 1, op.inputs
    else:
        return 1, [op.output]
    factors = []
    for part in parts:
        inner = part.made_only_by("MUL", "DIV") if depth and parts.count(part) == 1 else None
        inner_scale, inner_factors = _factors(inner, depth - 1) if inner else (1, [part])
        scale *= inner_scale
        factors += inner_factors
    return scale, factors


def _gate_under(value: Value) -> Op | None:
    for _ in range(_DEPTH):
        if not (found := with_scalar(value.made_by("ADD", "MUL"))):
            break
        value = found[0]
    return value.made_by(*_GATED)


def _polynomial(value: Value, x: Value, depth: int) -> Array | None:
    """Return the coefficients of `value` as a polynomial in `x`, lowest first, or None if it is none."""
    if value is x or value.scalar is not None:
        return np.array([0.0, 1.0] if value is x else [value.scalar])
    op = value.made_by("ADD", "MUL", "DIV", "POW", "SQUARE", unfused=True)
    if op is None or not depth:
        return None
    first, second = (_polynomial(part, x, depth - 1) for part in (op.inputs[0], op.inputs[-1]))
    if first is None or second is None:
        return None
    if op.kind in ("DIV", "POW"):
        number = op.inputs[1].scalar
        if op.kind == "DIV":
            return first / number if number else None
        return functools.reduce(np.convolve, [first] * int(number)) if number in (2, 3) else None
    if op.kind == "ADD":
        return np.array([a + b for a, b in itertools.zip_longest(first, second, fillvalue=0)])
    return np.convolve(first, second)


def _close(found: Array | list[float], wanted: tuple[float, ...] | list[float]) -> bool:
    """Return whether the numbers are equal within float32's rounding and the seven digits that exporters print."""
    return len(found) == len(wanted) and all(
        math.isclose(a, b, rel_tol=3e-6) for a, b in zip(found, wanted, strict=True)
    )


@fuse.on("RELU_0_TO_1")
def split_for_fusing(b: Builder, op: Op) -> Replacement:
    """Split RELU_0_TO_1, which cannot be fused and which XNNPACK lacks, into a fusable RELU and a MINIMUM."""
    quantized = any(user.kind == "QUANTIZE" for user in op.output.users)
    return b.minimum(b.emit("RELU", *op.inputs), 1) if _fusing_producer(op) and not quantized else None


@fuse.on("RELU", "RELU6", "RELU_N1_TO_1")
def into_producer(b: Builder, op: Op) -> Replacement:
    producer = _fusing_producer(op)
    if producer is None:
        return None
    b.origin = producer.origin
    return b.redo(producer, *producer.inputs, activation=op.kind)


def _fusing_producer(op: Op) -> Op | None:
    return op.inputs[0].made_only_by(*_FUSING, unfused=True) if op.output.dtype == FLOAT32 else None
