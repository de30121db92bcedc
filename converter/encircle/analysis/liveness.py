"""Says when each computed tensor needs its memory, as tflite-micro counts it."""

import math
from dataclasses import dataclass
from itertools import accumulate

from encircle.ir import Graph, Op, Value
from encircle.ir.dims import stored_size

ALIGNMENT = 16
"""tflite-micro starts every tensor at a multiple of this."""


def bytes_of(value: Value) -> int:
    """Return the bytes that a tensor takes in the arena. A constant stays in flash, and takes none."""
    size = 0 if value.constant else math.prod(map(stored_size, value.shape)) * value.dtype.itemsize
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Lifetime:
    """Stands for `size` bytes that are in use from the step `first` to the step `last`."""

    size: int
    first: int
    last: int


class Liveness:
    """Holds the steps of a run, and the lifetime of each tensor.

    The steps of a subgraph follow the operator that runs it. The result of a RESHAPE shares the lifetime, and so the
    memory, of its input, since that kernel copies nothing then. So does that of a SOFTMAX behind a DEQUANTIZE.
    """

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Op | None] = []
        """A step without an operator is the one at which a graph gets its inputs."""
        self.of: dict[Value, Lifetime] = {}
        self._follow(graph)
        self.lifetimes = list(dict.fromkeys(self.of.values()))

    def live_bytes(self) -> list[int]:
        """Return the bytes that are in use at each step."""
        changes = [0] * (len(self.steps) + 1)
        for lifetime in self.lifetimes:
            changes[lifetime.first] += lifetime.size
            changes[lifetime.last + 1] -= lifetime.size
        return list(accumulate(changes[:-1]))

    def by_operator(self) -> dict[Op, int]:
        """Return the bytes that are in use while each operator runs."""
        return {op: size for op, size in zip(self.steps, self.live_bytes(), strict=True) if op}

    def _follow(self, graph: Graph) -> None:
        self.steps.append(None)
        self._use(graph.inputs)
        for op in graph.ops:
            self.steps.append(op)
            if _works_in_place(op) and op.inputs[0] in self.of:
                self.of[op.output] = self.of[op.inputs[0]]
            self._use(op.outputs)
            for inner in op.graphs:
                self._follow(inner)
            self._use([*op.inputs, *op.outputs])
        self._use(graph.outputs)

    def _use(self, values: list[Value]) -> None:
        step = len(self.steps) - 1
        for value in values:
            if value in self.of:
                self.of[value].last = step
            elif size := bytes_of(value):
                self.of[value] = Lifetime(size, step, step)


def _works_in_place(op: Op) -> bool:
    """Return whether the result may lie where the input does. A float SOFTMAX reads each element before writing it."""
    return op.kind == "RESHAPE" or (op.kind == "SOFTMAX" and op.inputs[0].made_only_by("DEQUANTIZE") is not None)
