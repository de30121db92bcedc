"""A fused LSTM, step by step."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.ir.operators.recurrent import GATES, SEQUENCE_LSTM
from encircle.targets.decompositions.registry import decomposes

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
