"""Spells out the fused normalizations and the fused LSTM."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM
from encircle.targets.decompositions.registry import decomposes

# Circle's normalizations, spelled out.


def _inverse_root_mean_square(b: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    return b.emit("RSQRT", b.add(b.reduce("MEAN", b.mul(x, x), axes), epsilon))


@decomposes("RMS_NORM")
def rms_norm(b: Builder, x: Value, gamma: Value, *, epsilon: float) -> Value:
    normalized = b.mul(x, _inverse_root_mean_square(b, x, [-1], epsilon))
    return normalized if gamma.scalar == 1 else b.mul(normalized, gamma)


@decomposes("INSTANCE_NORM")
def instance_norm(b: Builder, x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Value:
    axes = [1, 2] if x.rank == 4 else [2]
    if x.rank == 3:
        gamma, beta = b.unsqueeze(gamma, 1), b.unsqueeze(beta, 1)
    deviations = b.sub(x, b.reduce("MEAN", x, axes))
    return b.add(b.mul(deviations, b.mul(_inverse_root_mean_square(b, deviations, axes, epsilon), gamma)), beta)


# A fused LSTM, step by step.

_MOST_STEPS = 1000


@decomposes(SEQUENCE_LSTM)
def unrolled_lstm(b: Builder, x: Value, *parameters: Value) -> Value | None:
    steps, batch, features = x.shape
    if not isinstance(steps, int) or steps > _MOST_STEPS:
        return None
    weights, recurrence, bias = (b.concat(parameters[at : at + GATES], 0) for at in range(0, len(parameters), GATES))
    projected = b.emit("FULLY_CONNECTED", b.reshape(x, (steps * batch, features)), weights, bias)
    rows: list[Value] = []
    cell = None
    for sums in b.split(projected, 0, [batch] * steps):
        gates = b.add(sums, b.emit("FULLY_CONNECTED", rows[-1], recurrence)) if rows else sums
        entry, forget, new, exit_ = b.split(gates, 1, [recurrence.shape[1]] * GATES)
        added = b.mul(b.emit("LOGISTIC", entry), b.emit("TANH", new))
        cell = b.add(b.mul(b.emit("LOGISTIC", forget), cell), added) if cell else added
        rows.append(b.mul(b.emit("LOGISTIC", exit_), b.emit("TANH", cell)))
    return b.reshape(b.concat(rows, 0), (steps, batch, recurrence.shape[1]))
