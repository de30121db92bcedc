"""In float16 an exponential overflows from 11 on and vanishes below -17, although its logarithm fits.

Exporters spell Softplus, LogSigmoid and LogSoftmax that way. They get forms whose exponentials stay near 1.
"""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    rewrite(graph, lambda b, op: _without_extremes(b, op) if op.kind == "LOG" else None)


def _without_extremes(b: Builder, op: Op) -> Replacement:
    x = op.inputs[0]
    if (softmax := x.made_by("SOFTMAX")) and softmax.attrs.get("beta", 1) == 1:
        return b.emit("LOG_SOFTMAX", *softmax.inputs)
    if sigmoid := x.made_by("LOGISTIC"):
        return b.sub(b.minimum(sigmoid.inputs[0], 0), _bend(b, sigmoid.inputs[0]))
    found = with_scalar(x.made_by("ADD"))
    power = found[0].made_by("EXP") if found and found[1] == 1 else None
    if not power or ((negation := power.inputs[0].made_by("NEG")) and negation.inputs[0].made_by("ABS")):
        return None
    return b.add(b.emit("RELU", power.inputs[0]), _bend(b, power.inputs[0]))


def _bend(b: Builder, x: Value) -> Value:
    """What softplus adds to RELU."""
    return b.emit("LOG", b.add(b.emit("EXP", b.emit("NEG", b.emit("ABS", x))), 1))
