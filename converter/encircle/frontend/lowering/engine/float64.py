"""Follows the source's float64 tensors through the lowering, which holds them in float32.

Nodes that read only constants are folded in float64. Every other node must pass the rules of `float64_rules.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from encircle.errors import Caution, ConversionError, Cure, UnsupportedError
from encircle.frontend.lowering.engine import float64_rules as rules
from encircle.frontend.lowering.engine.branch_joining import Item
from encircle.frontend.lowering.engine.float64_rules import EXACT, ROUNDED, Precision
from encircle.frontend.lowering.tensors import declared_type, rounded_value, stored_float64
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import subgraphs
from encircle.ir import BOOL, FLOAT32, FLOAT64, Builder, Value, is_integer
from encircle.ir.control_flow import discard

Lower = Callable[[Builder, list[Item], dict[str, Any]], Sequence[Any]]
"""Such a function lowers the current node with the given inputs and attributes."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")
_CASTS = ("Cast", "CastLike")
_ROUNDS_SECOND_UP = {"Less": True, "GreaterOrEqual": True, "Greater": False, "LessOrEqual": False}
"""A comparison with a constant stays exact if the constant is rounded in the right direction."""


class _Double(NamedTuple):
    item: Item
    """The item stands for the tensor in the graph."""
    known: Precision | Value
    """A value is the tensor itself, as a float64 constant."""

    @property
    def precision(self) -> Precision:
        return rules.precision_of_constant(self.known.array) if isinstance(self.known, Value) else self.known


class Float64Tensors:
    """Tracks float64 tensors by name, since a cast gives one value two types. If `may_lose`, no node is refused."""

    def __init__(self, model: Model, *, may_lose: bool) -> None:
        self._model, self._may_lose = model, may_lose
        self._doubles: dict[str, _Double] = {}

    def add(self, name: str, item: Item, stored: TensorProto | None = None) -> None:
        """Record a float64 input of a graph, or with `stored` a float64 constant."""
        self._doubles[name] = _Double(item, ROUNDED if stored is None else stored_float64(self._model, stored))

    def lower(
        self, b: Builder, node: NodeProto, inputs: list[Item], attributes: dict[str, Any], lower: Lower
    ) -> Sequence[Any]:
        """Return the node's results, and record those that are float64."""
        if not (self._doubles or attributes):
            return lower(b, inputs, attributes)
        doubles = [self._find(name, item) for name, item in zip(node.input, inputs, strict=True)]
        if node.op_type == "ATen" and not any(doubles[:1]):  # PyTorch gives arguments such as eps as float64 scalars.
            doubles = [None if double and _is_scalar_constant(double.item) else double for double in doubles]
        stored = _float64_attribute(node) if node.op_type in ("Constant", "ConstantOfShape") else None
        if stored is not None or any(doubles) or _requested_type(attributes) == TensorProto.DOUBLE:
            results, known = self._lower_float64(b, node, inputs, doubles, stored, attributes, lower)
        else:
            results, known = lower(b, inputs, attributes), []
        if self._doubles or known:
            self.record(node, results, known)
        return results

    def _find(self, name: str, item: Item) -> _Double | None:
        """Return the record of `name` if it belongs to `item`.

        Sibling graphs may use one name for different tensors.
        """
        double = self._doubles.get(name)
        return double if double and double.item is item else None

    def record(self, node: NodeProto, results: Sequence[Any], known: Sequence[Precision | Value | None] = ()) -> None:
        """Record the results of which something is `known`, and those that a subgraph gives as float64."""
        found = dict(zip(node.output, known, strict=False))
        for graph in subgraphs(node):  # A loop's body first gives its condition, so the lists agree at their ends.
            for name, inner in zip(node.output[::-1], graph.output[::-1], strict=False):
                if double := self._doubles.get(inner.name):
                    found[name] = double.known if any(double.item is item for item in results) else ROUNDED
        for name, item in zip(node.output, results, strict=False):
            if (precision := found.get(name)) is not None:
                self._doubles[name] = _Double(item, precision)
            else:
                self._doubles.pop(name, None)

    def _lower_float64(
        self,
        b: Builder,
        node: NodeProto,
        inputs: list[Item],
        doubles: list[_Double | None],
        stored: TensorProto | None,
        attributes: dict[str, Any],
        lower: Lower,
    ) -> tuple[Sequence[Any], list[Precision | Value | None]]:
        fill = None if stored is None else stored_float64(self._model, stored)
        if node.op_type == "Constant":
            return lower(b, inputs, attributes), [fill]
        if node.op_type in _CASTS:
            return self._cast(b, node, inputs, doubles, attributes, lower)
        wide = [double.known if double else item for double, item in zip(doubles, inputs, strict=True)]
        is_foldable = _requested_type(attributes) is None and not subgraphs(node)
        if is_foldable and (folded := _folded(b, wide, attributes | {"value": fill} if fill else attributes, lower)):
            rounded = [rounded_value(x, name) for x, name in zip(folded, node.output, strict=False)]
            return rounded, [x if x.dtype == FLOAT64 else None for x in folded]
        operands = [double.precision for double in doubles if double]
        operands += [rules.precision_of_constant(fill.array)] if fill else []
        if node.op_type in _ROUNDS_SECOND_UP and len(operands) == len(inputs):
            inputs, operands = _with_exact_limits(b, node.op_type, inputs, wide, operands)
        results = lower(b, inputs, attributes)
        if operands:
            precision = self._judged(b, rules.precision_of_result(node.op_type, operands, inputs, attributes))
        else:
            precision = EXACT if node.op_type == "EyeLike" else ROUNDED
        is_double = _requested_type(attributes) in (None, TensorProto.DOUBLE) and (node.op_type != "Pow" or doubles[0])
        return results, [precision if is_double and _holds_floats(item) else None for item in results]

    def _cast(
        self,
        b: Builder,
        node: NodeProto,
        inputs: list[Item],
        doubles: list[_Double | None],
        attributes: dict[str, Any],
        lower: Lower,
    ) -> tuple[Sequence[Any], list[Precision | Value | None]]:
        x, like, source = inputs[0], inputs[-1], doubles[0]
        assert isinstance(x, Value) and isinstance(like, Value)
        like_type = FLOAT64 if doubles[-1] else like.dtype
        dtype = declared_type(attributes["to"]) if node.op_type == "Cast" else like_type
        if source is None:
            widened = b.cast(x, FLOAT64) if x.is_constant else None
            known = widened if widened and widened.constant else rules.precision_of_cast(x)
            return lower(b, inputs, attributes), [known]
        if dtype == FLOAT64:
            return [x], [source.known]
        if is_integer(dtype) or dtype == BOOL:
            if isinstance(source.known, Value) and (whole := b.cast(source.known, dtype)).constant:
                return [whole], [None]
            precision = source.precision
            self._judged(b, EXACT if precision.is_exact or precision.keeps_whole_part else None)
        return lower(b, inputs, attributes), [None]

    def _judged(self, b: Builder, precision: Precision | None) -> Precision:
        if precision is None:
            if not self._may_lose:
                reason = "it computes in float64, and in float32 its result could differ by more than rounding"
                raise UnsupportedError(reason, hint=Cure("--float32 allows that", float32=True))
            b.note(Caution("float64 is computed in float32", "narrowed", is_asked=True))
        return precision or ROUNDED


def _requested_type(attributes: dict[str, Any]) -> int | None:
    return next((attributes[name] for name in _TYPE_ATTRIBUTES if name in attributes), None)


def _float64_attribute(node: NodeProto) -> TensorProto | None:
    return next((each.t for each in node.attribute if each.t.data_type == TensorProto.DOUBLE), None)


def _is_scalar_constant(item: Item) -> bool:
    return isinstance(item, Value) and item.is_constant and item.rank == 0


def _holds_floats(item: object) -> bool:
    return isinstance(item, list) or (isinstance(item, Value) and item.dtype == FLOAT32)


def _folded(b: Builder, inputs: list[Any], attributes: dict[str, Any], lower: Lower) -> Sequence[Value] | None:
    """Return the node's results if its lowering folds them from these inputs, of which some are float64."""
    if not all(item is None or (isinstance(item, Value) and item.is_constant) for item in inputs):
        return None
    scratch = b.nested()
    try:
        results = lower(scratch, inputs, attributes)
    except ConversionError:  # The lowering may insist on float32. If the node is at fault, it fails again.
        return None
    finally:
        discard(scratch)
    return results if all(isinstance(item, Value) and item.is_constant for item in results) else None


def _with_exact_limits(
    b: Builder, op_type: str, inputs: list[Item], wide: Sequence[object], operands: list[Precision]
) -> tuple[list[Item], list[Precision]]:
    """Replace a constant that is compared with exact values by the float32 that gives the same answers."""
    inputs, operands = list(inputs), list(operands)
    for index, limit in enumerate(wide):
        if isinstance(limit, Value) and operands[1 - index].is_exact and not operands[index].is_exact:
            rounds_up = _ROUNDS_SECOND_UP[op_type] == (index == 1)
            with np.errstate(over="ignore"):
                nearest = limit.array.astype(FLOAT32)
                neighbour = np.nextafter(nearest, np.float32(np.inf if rounds_up else -np.inf))
            is_wrong_side = nearest < limit.array if rounds_up else nearest > limit.array
            inputs[index], operands[index] = b.constant(np.where(is_wrong_side, neighbour, nearest), FLOAT32), EXACT
    return inputs, operands
