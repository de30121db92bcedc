"""Lists a model for `encircle inspect`, with a row for each input, initializer, node, result and output."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.editing import Stored, constant_value, elements
from encircle.frontend.onnx.functions import FunctionId, bind_attributes, callee, check_calls, functions_of
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import declared_types, dims_of, inferred
from encircle.frontend.onnx.walk import all_tensors, node_name, real_inputs

Row = dict[str, Any]
COLUMNS = (
    "kind",
    "name",
    "level",
    "graph",
    "type",
    "shape",
    "op_type",
    "domain",
    "inputs",
    "outputs",
    "bytes",
    "external",
)


def type_name(declared: TypeProto) -> str | None:
    """Return the type in NumPy's spelling, such as `float32` or `sequence(int64)`."""
    match kind := declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            return element_name(getattr(declared, kind).elem_type)
        case "sequence_type" | "optional_type":
            return f"{kind.removesuffix('_type')}({type_name(getattr(declared, kind).elem_type)})"
        case "map_type":
            return f"map({element_name(declared.map_type.key_type)}, {type_name(declared.map_type.value_type)})"
    return None


def element_name(data_type: int) -> str | None:
    if data_type == TensorProto.STRING:
        return "string"
    return helper.tensor_dtype_to_np_dtype(data_type).name if data_type in tensor_storage.BITS else None


def describe_tensor(stored: Stored) -> Row:
    """Return the cells that describe a stored tensor. `external` is the name of its data file, if it has one."""
    parts = [stored] if isinstance(stored, TensorProto) else [stored.values, stored.indices]
    return {
        "type": element_name(elements(stored).data_type),
        "shape": list(stored.dims),
        "bytes": sum(map(tensor_storage.byte_size, parts)),
        "external": tensor_storage.external_location(elements(stored)),
    }


def stored_tensors(model: ModelProto) -> list[Row]:
    return [{"name": name, **describe_tensor(tensor)} for name, tensor in all_tensors(model)]


def rows(model: Model) -> list[Row]:
    """Return the model's rows. A function is listed after its first call, and again for each call with other types."""
    check_calls(model.proto)
    return list(_Table(model).all_rows())


class _Table:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._functions = functions_of(model.proto)
        self._listed: set[tuple[FunctionId, tuple[bytes, ...]]] = set()

    def all_rows(self) -> Iterator[Row]:
        yield from self._root(self._model, "main", 0)
        called = {key for key, _ in self._listed}
        for key, function in self._functions.items():
            if key not in called:
                yield from self._function(function, NodeProto(), {}, 1)

    def _root(self, model: Model, path: str, level: int) -> Iterator[Row]:
        yield from self._graph(inferred(model, need_data=False).graph, ChainMap(), path, level)

    def _graph(self, graph: GraphProto, outer: ChainMap[str, TypeProto], path: str, level: int) -> Iterator[Row]:
        types = outer.new_child(declared_types(graph))

        def row(kind: str, name: str, **cells: object) -> Row:
            return dict.fromkeys(COLUMNS) | {"kind": kind, "name": name, "level": level, "graph": path, **cells}

        def value_row(kind: str, name: str) -> Row:
            declared = types.get(name, TypeProto())
            return row(kind, name, type=type_name(declared), shape=dims_of(declared))

        yield from (value_row("input", value.name) for value in real_inputs(graph))
        yield from (row("initializer", tensor.name, **describe_tensor(tensor)) for tensor in graph.initializer)
        for sparse in graph.sparse_initializer:
            yield row("sparse_initializer", sparse.values.name, **describe_tensor(sparse))
        outputs = {value.name for value in graph.output}
        for node in graph.node:
            stored = constant_value(node)
            wiring = {
                "op_type": node.op_type,
                "domain": node.domain,
                "inputs": [*node.input],
                "outputs": [*node.output],
            }
            yield row("node", node.name, **wiring, **({} if stored is None else describe_tensor(stored)))
            for attribute in node.attribute:
                for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    yield from self._graph(inner, types, f"{path}/{node_name(node)}/{attribute.name}", level + 1)
            yield from self._call(node, types, level + 1)
            yield from (value_row("result", name) for name in node.output if name and name not in outputs)
        yield from (value_row("output", value.name) for value in graph.output)

    def _call(self, node: NodeProto, types: Mapping[str, TypeProto], level: int) -> Iterator[Row]:
        if function := self._functions.get(callee(node)):
            signature = callee(node), tuple(types.get(name, TypeProto()).SerializeToString() for name in node.input)
            if signature not in self._listed:
                self._listed.add(signature)
                yield from self._function(function, node, types, level)

    def _function(
        self, function: FunctionProto, call: NodeProto, types: Mapping[str, TypeProto], level: int
    ) -> Iterator[Row]:
        """Yield the rows of `function`, with the shapes that it has when `call` runs it."""
        actual = dict(zip(function.input, call.input, strict=False))
        inputs = [ValueInfoProto(name=name, type=types.get(actual.get(name, ""))) for name in function.input]
        outputs = [ValueInfoProto(name=name) for name in function.output]
        graph = helper.make_graph(function.node, function.name, inputs, outputs, value_info=function.value_info)
        bind_attributes(graph, function, call)
        proto = helper.make_model(graph, opset_imports=function.opset_import, functions=self._model.proto.functions)
        yield from self._root(Model(proto, self._model.path), f"function {function.domain}.{function.name}", level)
