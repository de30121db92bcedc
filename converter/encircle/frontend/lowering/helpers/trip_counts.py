"""Counts the steps of a loop whose condition follows from constants and counters, as in TensorFlow's exports."""

from collections.abc import Mapping, Sequence

import numpy as np

from encircle.analysis.reach import upstream
from encircle.errors import ConversionError
from encircle.ir import Builder, Dim, Graph, Op, Value, dims
from encircle.ir.control_flow import Turn

_MOST_OPERATORS = 20_000
"""A loop that needs more to be followed to its end is left to the run."""


class _UnknownError(Exception):
    """The condition depends on something that only a run knows."""


def count_steps(index: Value, first: Sequence[Value], before: Sequence[Value], turn: Turn, most: Dim) -> int | None:
    """Return how many steps a loop of up to `most` takes, or None if that is not known before it runs.

    `turn` is one step, which was lowered with this `index` from the state `before`. `first` is the initial state.
    """
    if not (turn.proceed and isinstance(most, int) and most and index.constant and index.constant.symbolic):
        return None
    following = dict(zip(before, turn.state, strict=True))
    needed = upstream([turn.proceed], subgraphs=False)
    while missing := [after for value, after in following.items() if value in needed and after not in needed]:
        needed = upstream([*needed, *missing], subgraphs=False)
    state = {value: initial for value, initial in zip(before, first, strict=True) if value in needed}
    graph = turn.proceed.graph
    ops = [op for op in (graph.ops if graph else ()) if any(value in needed for value in op.outputs)]
    [counter] = dims.symbols(index.array.item())
    try:
        for step in range(min(most, _MOST_OPERATORS // max(len(ops), 1))):
            known = _Step({counter: step}, state, ops)
            if not known.value(turn.proceed).array.item() or step + 1 == most:
                return step + 1
            state = {value: known.value(following[value]) for value in state}
    except (_UnknownError, ConversionError):
        pass
    return None


class _Step:
    """Folds the operators of one step."""

    def __init__(self, sizes: Mapping[dims.Atom, int], state: Mapping[Value, Value], ops: Sequence[Op]) -> None:
        self._b, self._sizes, self._values = Builder(Graph()), sizes, dict(state)
        for op in ops:
            if op.graphs or not all(value.is_static for value in (*op.inputs, *op.outputs)):
                raise _UnknownError
            self._values.update(zip(op.outputs, self._b.redo(op, *map(self.value, op.inputs)), strict=True))

    def value(self, value: Value) -> Value:
        """Return the constant that `value` is in this step."""
        value = self._values.get(value, value)
        if not (value.constant and value.constant.small):
            raise _UnknownError
        if value.is_constant:
            return value
        numbers = [dims.evaluate(dim, dict(self._sizes)) for dim in value.array.flat]
        if None in numbers:
            raise _UnknownError
        return self._b.constant(np.array(numbers, object).reshape(value.array.shape), value.dtype)
