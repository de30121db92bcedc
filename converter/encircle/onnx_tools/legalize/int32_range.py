"""Decides whether the int64 constants of a model can become int32 without changing a result."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from encircle.errors import UnsupportedError
from encircle.onnx_tools.graph.constants import constants
from encircle.onnx_tools.graph.walk import all_graphs, is_op
from encircle.onnx_tools.model import Model

INT32 = np.iinfo(np.int32)
SMALL_ELEMENTS = 1024
# Operators that only move the elements of their first input; Concat moves those of all.
MOVERS = ("Identity", "Unsqueeze", "Squeeze", "Reshape", "Flatten", "Expand", "Gather", "Slice", "Split", "Concat")
# The inputs at which a value too high, or too low, for int32 means "no bound".
NO_UPPER_BOUND = {"Slice": (1, 2, 4), "Loop": (0,), "Clip": (2,), "Min": (0, 1)}
NO_LOWER_BOUND = {"Slice": (1, 2, 4), "Clip": (1,), "Max": (0, 1)}
ARITHMETIC: dict[str, Callable[..., NDArray[Any]]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Pow": np.power,
    "Neg": np.negative,
    "Cast": np.positive,
    "Identity": np.positive,
}


class Range:
    """Narrows the values of one model, whose names are unique. `integers` are the names of its int64 tensors."""

    def __init__(self, model: Model, integers: Collection[str]) -> None:
        self._model = model
        self._integers = integers
        self._graphs = all_graphs(model.proto.graph)
        self._outputs = {value.name for graph in self._graphs for value in graph.output}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for graph in self._graphs:
            for node in graph.node:
                for position, name in enumerate(node.input):
                    self._readers[name].append((node, position))

    def narrow(self, name: str, values: NDArray[Any]) -> NDArray[np.int32]:
        """The values of tensor `name` as int32. One that does not fit is clamped only if it serves as a bound."""
        highest, lowest = values.max(initial=0), values.min(initial=0)
        if highest > INT32.max and not self._is_only_bound(name, NO_UPPER_BOUND):
            raise _too_wide(name, highest)
        if lowest < INT32.min and not self._is_only_bound(name, NO_LOWER_BOUND):
            raise _too_wide(name, lowest)
        return np.asarray(values.clip(INT32.min, INT32.max), np.int32)

    @np.errstate(all="ignore")
    def check_arithmetic(self) -> None:
        """Refuse constants that each fit in int32, but whose sum, product or cast does not."""
        known: dict[str, NDArray[Any]] = {}
        for graph in self._graphs:
            for name, stored in constants(graph):
                if isinstance(stored, TensorProto) and math.prod(stored.dims) <= SMALL_ELEMENTS:
                    values = self._model.array(stored)
                    if values.dtype.kind in "iuf":
                        known[name] = values.astype(np.float64)
            for node in graph.node:
                if is_op(node, *ARITHMETIC) and all(name in known for name in node.input):
                    self._compute(node, known)

    def _compute(self, node: NodeProto, known: dict[str, NDArray[Any]]) -> None:
        name, operands = node.output[0], [known[name] for name in node.input]
        if name not in self._integers or len({operand.shape for operand in operands if operand.size != 1}) > 1:
            return
        known[name] = result = np.nan_to_num(np.trunc(ARITHMETIC[node.op_type](*operands)))
        is_copy = len(operands) == 1 and node.op_type != "Neg" and node.input[0] in self._integers
        if not is_copy and (result.max(initial=0) > INT32.max or result.min(initial=0) < INT32.min):
            raise _too_wide(name, max(result.flat, key=abs))

    def _is_only_bound(self, name: str, bounds: dict[str, tuple[int, ...]]) -> bool:
        pending, seen = [name], {name}
        while pending:
            current = pending.pop()
            if current in self._outputs:
                return False
            for node, position in self._readers[current]:
                if is_op(node, "Shape", "Size") or (is_op(node, *bounds) and position in bounds[node.op_type]):
                    continue
                if not self._moves(node, position):
                    return False
                pending += [output for output in node.output if output not in seen]
                seen.update(node.output)
        return True

    def _moves(self, node: NodeProto, position: int) -> bool:
        if is_op(node, "Cast"):
            return node.output[0] in self._integers
        if is_op(node, "Where"):
            return position > 0
        return is_op(node, *MOVERS) and (position == 0 or node.op_type == "Concat")


def _too_wide(name: str, value: float) -> UnsupportedError:
    return UnsupportedError(f"--int32: tensor '{name}' holds {int(value)}, which does not fit in int32")
