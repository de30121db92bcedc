"""Lowering the nodes of one ONNX graph in order, each through its registered function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto

from encircle.errors import ConversionError, InvalidModelError, UnsupportedError
from encircle.ir.builder import Builder
from encircle.ir.graph import Origin, Value
from encircle.lowering.registry import find, qualified_type
from encircle.lowering.tensors import array_value, stored_value
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.order import ordered_nodes
from encircle.onnx_tools.walk import real_inputs

Item: TypeAlias = Value | list[Value] | None
"""A tensor, a sequence, or an optional that is empty."""
Observer: TypeAlias = Callable[[str, Value], None]
"""Is shown each ONNX tensor as it is made, in subgraphs too."""
# What a lowering raises when a node breaks its operator's definition in a way that nothing checks.
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, MemoryError)


@dataclass(frozen=True)
class Scope:
    """What the nodes of a graph can see. `unrolled` are the operators that the user wants without loops."""

    model: Model
    opset: int
    unrolled: frozenset[str]
    observe: Observer | None = None
    items: ChainMap[str, Item] = field(default_factory=ChainMap)

    def enter(self, names: Mapping[str, Item]) -> Scope:
        return replace(self, items=self.items.new_child(dict(names)))

    def item(self, name: str) -> Item:
        try:
            return self.items[name]
        except KeyError:
            raise InvalidModelError(f"nothing produces tensor '{name}'") from None

    def lower_graph(self, b: Builder, graph: onnx.GraphProto, *inputs: Item) -> list[Item]:
        given: dict[str, Item] = {tensor.name: stored_value(self.model, tensor) for tensor in graph.initializer}
        given |= {sparse.values.name: array_value(self.model.dense(sparse)) for sparse in graph.sparse_initializer}
        given |= {declared.name: item for declared, item in zip(real_inputs(graph), inputs, strict=True)}
        scope, origin = self.enter(given), b.origin
        for node in ordered_nodes(graph):
            scope.lower_node(b, node)
        b.origin = origin
        return [scope.item(declared.name) for declared in graph.output]

    def lower_node(self, b: Builder, proto: onnx.NodeProto) -> None:
        names = tuple(proto.output)
        origin = b.origin = Origin(proto.op_type, proto.name, next(filter(None, names), ""))
        try:
            inputs = [self.item(name) if name else None for name in proto.input]
            attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
            results = Node(qualified_type(proto), names, self).lower(b, inputs, attributes)
            for place, name in enumerate(names):
                if name:
                    item = self.items[name] = results[place]
                    if isinstance(item, Value):
                        item.name = item.name or name
                        if self.observe:
                            self.observe(name, item)
        except ConversionError as error:
            raise type(error)(f"{origin}: {error}") from error
        except _MALFORMED as error:
            raise InvalidModelError(f"{origin}: its inputs or attributes do not fit the operator ({error})") from error

    def _attribute(self, attribute: AttributeProto) -> object:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.TENSOR:
                return stored_value(self.model, value)
            case AttributeProto.SPARSE_TENSOR:
                return array_value(self.model.dense(value))
            case AttributeProto.GRAPH:
                return Body(value, self)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in value)
        return tuple(value) if isinstance(value, list) else value


@dataclass(frozen=True)
class Body:
    """A graph attribute. Calling it lowers it anew into the builder, with the outer names in sight."""

    graph: onnx.GraphProto
    scope: Scope

    def __call__(self, b: Builder, *inputs: Item) -> list[Item]:
        return self.scope.lower_graph(b, self.graph, *inputs)


@dataclass(frozen=True)
class Node:
    """What a lowering may ask about its node, beyond inputs and attributes. An omitted output's name is empty."""

    op_type: str
    outputs: tuple[str, ...]
    scope: Scope

    @property
    def opset(self) -> int:
        return self.scope.opset

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def lower(self, b: Builder, inputs: list[Item], attributes: dict[str, Any]) -> tuple[Item, ...]:
        lowering = find(self.op_type, self.opset)
        if lowering is None:
            raise UnsupportedError(f"{self.op_type} is not supported")
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes.pop("consumed_inputs", None)  # a hint about memory, before opset 6
        if unknown := attributes.keys() - lowering.parameters:
            raise UnsupportedError(f"attribute '{min(unknown)}' is not supported")
        if "node" in lowering.parameters:
            attributes["node"] = self
        result = lowering.function(b, *inputs, **attributes)
        return result if isinstance(result, tuple) else (result,)
