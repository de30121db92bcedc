"""Lowers the nodes of one ONNX graph in order, each through its registered function."""

from __future__ import annotations

import copy
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx
from onnx import AttributeProto, NodeProto, TensorProto

from encircle.errors import UnsupportedError, invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.branch_joining import Fork, Outcome, settled
from encircle.frontend.lowering.engine.branch_joining import Item as Item
from encircle.frontend.lowering.engine.float64 import Float64Tensors
from encircle.frontend.lowering.engine.node_checks import blame, check_call, check_types, origin_of
from encircle.frontend.lowering.engine.registry import find
from encircle.frontend.lowering.tensors import array_value, stored_value
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.node_order import ordered_nodes
from encircle.frontend.onnx.walk import ATEN_NAMING, qualified_type, real_inputs, subgraphs
from encircle.frontend.onnx.work_limits import MAX_NESTING, Budget
from encircle.ir import Builder, Constant, Value, is_integer

Observer: TypeAlias = Callable[[str, Value], None]
"""An observer is called with the name and value of each ONNX tensor as it is made, in subgraphs too."""
_GRAPH_COST = 4  # Entering a graph takes about as long as lowering this many nodes.
_STANDARD_OPSET = 17
"""`lower_as` reads attributes as this opset defines them, unless it is given another."""


def _folding_key(node: NodeProto, inputs: Sequence[object]) -> Hashable | None:
    """Return a key that is equal for nodes that do the same to the same small integer constants, or None for others.

    Exporters repeat the same shape arithmetic in every layer, and each such node is lowered only once.
    """
    constants = _small_integers(inputs)
    if constants is None or subgraphs(node):
        return None
    attributes = [attribute.SerializeToString() for attribute in node.attribute[:]]
    return node.op_type, node.domain, tuple(map(bool, node.output[:])), *attributes, *[each.key for each in constants]


def _small_integers(items: Sequence[object]) -> list[Constant] | None:
    """Return the constants of `items` if all are small integer constants, else None."""
    constants = []
    for item in items:
        if not (isinstance(item, Value) and item.constant and item.constant.small and is_integer(item.dtype)):
            return None
        constants.append(item.constant)
    return constants


class Scope:
    """Holds what the nodes of a graph can see. `unrolled` names the operators that the user wants without loops."""

    def __init__(
        self, model: Model, unrolled: frozenset[str], observe: Observer | None, *, fuses_lstm: bool, float32: bool
    ) -> None:
        self.model, self.opset = model, model.opset
        self.unrolled, self.observe, self.fuses_lstm = unrolled, observe, fuses_lstm
        self.float64 = Float64Tensors(model, may_lose=float32)
        self.budget = Budget()
        self.items: ChainMap[str, Item] = ChainMap()
        self.shared: dict[Hashable, Any] = {}
        """A lowering may leave something here for later nodes."""
        self._stored: dict[int, tuple[object, Value]] = {}
        self._folded: dict[Hashable, list[Constant]] = {}

    @property
    def depth(self) -> int:
        """Return the nesting depth of the graph, which is 1 for the main graph."""
        return len(self.items.maps) - 1

    def enter(self, names: Mapping[str, Item]) -> Scope:
        unsupported_unless(self.depth <= MAX_NESTING, f"control flow is nested deeper than the limit of {MAX_NESTING}")
        inner = copy.copy(self)
        inner.items = self.items.new_child(dict(names))
        return inner

    def at_opset(self, opset: int) -> Scope:
        scope = copy.copy(self)
        scope.opset = opset
        return scope

    def lower_graph(self, b: Builder, graph: onnx.GraphProto, *inputs: Item) -> list[Item]:
        return settled(self.follow_graph(b, graph, *inputs))

    def follow_graph(self, b: Builder, graph: onnx.GraphProto, *inputs: Item) -> Outcome:
        given: dict[str, Item] = {tensor.name: self._constant(tensor) for tensor in graph.initializer}
        given |= {sparse.values.name: self._constant(sparse) for sparse in graph.sparse_initializer}
        declared = real_inputs(graph)
        invalid_unless(
            len(declared) == len(inputs), "graph '{}' takes {} inputs, not {}", graph.name, len(declared), len(inputs)
        )
        given |= {value.name: item for value, item in zip(declared, inputs, strict=True)}
        self._add_float64(graph, given)
        origin = b.origin
        outcome = self.enter(given)._follow(b, ordered_nodes(graph), [value.name for value in graph.output])
        b.origin = origin
        return outcome

    def _add_float64(self, graph: onnx.GraphProto, given: Mapping[str, Item]) -> None:
        names = [value.name for value in graph.input if value.type.tensor_type.elem_type == TensorProto.DOUBLE]
        names += [each.values.name for each in graph.sparse_initializer if each.values.data_type == TensorProto.DOUBLE]
        for name in names:
            self.float64.add(name, given[name])
        for tensor in graph.initializer:
            if tensor.data_type == TensorProto.DOUBLE:
                self.float64.add(tensor.name, given[tensor.name], tensor)

    def _follow(self, b: Builder, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> Outcome:
        if self.depth > 1:
            self.budget.spend(len(nodes) + _GRAPH_COST)
        for index, node in enumerate(nodes):
            if fork := self._lower_node(b, node):
                return fork.extended(b, functools.partial(self._resume, node, nodes[index + 1 :], outputs))
        return [self.items[name] for name in outputs]

    def _resume(
        self,
        node: onnx.NodeProto,
        rest: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        b: Builder,
        items: list[Item],
    ) -> Outcome:
        """Lower the rest of the graph on one path of a fork at `node`."""
        self.float64.record(node, items)
        return self.enter(dict(zip(node.output, items, strict=False)))._follow(b, rest, outputs)

    def _lower_node(self, b: Builder, proto: onnx.NodeProto) -> Fork | None:
        names = tuple(proto.output[:])
        inputs = [self.items[name] if name else None for name in proto.input[:]]
        try:
            results = self._results(b, proto, names, inputs)
            if results and isinstance(results[0], Fork):
                return results[0]
            for index, name in enumerate(names):
                if name:
                    item = self.items[name] = results[index]
                    if isinstance(item, Value):
                        item.name = item.name or name
                        if self.observe:
                            self.observe(name, item)
        except RecursionError:
            raise  # It is reported where the stack has room again.
        except Exception as error:
            raise blame(error, proto, self.opset, inputs, in_subgraph=self.depth > 1) from error
        return None

    def _results(self, b: Builder, proto: onnx.NodeProto, names: tuple[str, ...], inputs: list[Item]) -> Sequence[Any]:
        if (key := _folding_key(proto, inputs)) in self._folded:
            return [Value.holding(constant) for constant in self._folded[key]]
        b.origin, count = origin_of(proto), len(b.graph.ops)
        check_types(proto, self.opset, inputs)
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute[:]}
        results = self.float64.lower(b, proto, inputs, attributes, Node(qualified_type(proto), names, self).lower)
        if key and len(b.graph.ops) == count and (constants := _small_integers(results)):
            self._folded[key] = constants
        return results

    def _constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        """Return one value for each stored tensor, however often its graph is lowered, so that it is written once."""
        if id(tensor) not in self._stored:
            if isinstance(tensor, onnx.TensorProto):
                value = stored_value(self.model, tensor)
            else:
                value = array_value(self.model.dense(tensor), tensor.values.name)
            self._stored[id(tensor)] = tensor, value  # Holding the message stops Python from reusing its id.
        return self._stored[id(tensor)][1]

    def _attribute(self, attribute: AttributeProto) -> object:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._constant(value)
            case AttributeProto.GRAPH:
                return Body(value, self)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in value)
        return tuple(value) if isinstance(value, list) else value


class Body:
    """Stands for a graph attribute. Calling it lowers the graph anew into the builder, with the outer names visible."""

    def __init__(self, graph: onnx.GraphProto, scope: Scope) -> None:
        self.graph, self.scope = graph, scope

    def __call__(self, b: Builder, *inputs: Item) -> list[Item]:
        return self.scope.lower_graph(b, self.graph, *inputs)

    def follow(self, b: Builder) -> Outcome:
        """Lower a branch. A `Fork` that is still unresolved at its end is returned, for the outer graph to continue."""
        return self.scope.follow_graph(b, self.graph)


class Node(NamedTuple):
    """Tells a lowering about its node, beyond inputs and attributes. An omitted output has an empty name."""

    op_type: str
    outputs: tuple[str, ...]
    scope: Scope

    @property
    def opset(self) -> int:
        return self.scope.opset

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def lower(self, b: Builder, inputs: list[Item], attributes: dict[str, Any]) -> tuple[Any, ...]:
        """Call the node's lowering, and return its results or a single `Fork`."""
        lowering = find(self.op_type, self.opset)
        if lowering is None:
            raise UnsupportedError(f"{self.op_type} is not supported")
        inputs, attributes = list(inputs), dict(attributes)
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes.pop("consumed_inputs", None)  # Before opset 6, this was a hint about memory.
        if self.op_type.startswith("ATen::"):
            attributes = {name: attribute for name, attribute in attributes.items() if name not in ATEN_NAMING}
        if not lowering.takes_any and (unknown := attributes.keys() - lowering.parameters):
            raise UnsupportedError(f"attribute '{min(unknown)}' is not supported")
        if not onnx.defs.has(self.op_type):
            check_call(lowering.function, inputs, attributes)
        if "node" in lowering.parameters:
            attributes["node"] = self
        b.graph.allowance.admit_nodes(1)
        result = lowering.function(b, *inputs, **attributes)
        return result if isinstance(result, tuple) else (result,)


def lower_as(b: Builder, node: Node, op_type: str, *inputs: Value | None, **attributes: object) -> Value:
    """Lower a standard operator as part of `node`, and return its result.

    An attribute that is None takes its default.
    """
    given = {name: attribute for name, attribute in attributes.items() if attribute is not None}
    opset = given.pop("opset", _STANDARD_OPSET)
    assert isinstance(opset, int)
    result = Node(op_type, node.outputs, node.scope.at_opset(opset)).lower(b, list(inputs), given)[0]
    assert isinstance(result, Value)
    return result
