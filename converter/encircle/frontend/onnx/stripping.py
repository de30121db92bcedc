"""Replaces a model's weights by filler, but keeps the constants that decide shapes and control flow."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from encircle.errors import OptionError, UnsupportedError
from encircle.frontend.onnx.editing import Names, Stored, assign, constant_node, constants, elements, keep
from encircle.frontend.onnx.functions import FunctionId, callee, functions_of, inline_functions
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import allowed_types, refuse_dangling_names, schema_of, tidy
from encircle.frontend.onnx.tensor_storage import BITS
from encircle.frontend.onnx.walk import (
    DEFAULT_DOMAINS,
    Body,
    all_bodies,
    all_nodes,
    default_opset,
    is_op,
    label,
    nested_graphs,
    real_inputs,
    subgraphs,
)

# A key is the function that holds a tensor, and the tensor's name.
Key = tuple[FunctionId | None, str]

INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}
# These inputs decide the model's structure, although ONNX allows them types other than indices.
DECISIVE_INPUTS = {
    "Compress": (1,),
    "If": (0,),
    "Loop": (1,),
    "NonZero": (0,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Split": (1,),
    "Unique": (0,),
    "Upsample": (1,),
}
# These give valid sizes and indices, or plain numbers, whatever values they get.
BARRIERS = ("Shape", "Size", "DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")
DISCRETE = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
THRESHOLD = 128
FIRST_OPSET = 9
# Filler for these inputs is 0: runtimes and converters take no other zero point for weights and biases.
ZERO_POINTS = {
    "QuantizeLinear": (2,),
    "DequantizeLinear": (2,),
    "QLinearConv": (2, 5, 7),
    "QLinearMatMul": (2, 5, 7),
    "ConvInteger": (2, 3),
    "MatMulInteger": (2, 3),
}


def scopes(model: ModelProto) -> Iterator[tuple[FunctionId | None, int, list[Body]]]:
    """Yield the id, the opset and the bodies, outer ones first, of the main graph and of each function."""
    yield None, default_opset(model), [model.graph, *nested_graphs(model.graph)]
    for key, function in functions_of(model).items():
        yield key, default_opset(function), [function, *nested_graphs(function)]


def decisive_constants(model: ModelProto) -> set[Key]:
    """Return the constants that decide shapes, indices or control flow, and so cannot be replaced by filler.

    Floats count only along constant tensors, so the weights before a NonZero or TopK do not.
    """
    functions = functions_of(model)
    sources: dict[Key, list[Key]] = defaultdict(list)
    decisive: list[Key] = []
    types: dict[Key, int] = {}
    for scope, opset, bodies in scopes(model):
        for body in bodies:
            types.update(((scope, name), elements(stored).data_type) for name, stored in constants(body))
            for node in body.node:
                function = functions.get(callee(node))
                for result, source in _call_flow(scope, node, function) if function else _flow(scope, node):
                    sources[result].append(source)
                if function is None:
                    decisive += [(scope, name) for name in _decisive_inputs(node, opset, scope, types)]

    readers: dict[Key, list[Key]] = defaultdict(list)
    for result, found in sources.items():
        for source in found:
            readers[source].append(result)
    varying = _reach([(None, value.name) for value in real_inputs(model.graph)], readers)
    exact = _reach([key for key in decisive if key not in varying], sources)
    return {key for key in _reach(decisive, sources) if key in exact or types.get(key) in DISCRETE}


def _decisive_inputs(node: NodeProto, opset: int, scope: FunctionId | None, types: dict[Key, int]) -> Iterator[str]:
    schema = schema_of(node, opset)
    for position, name in enumerate(node.input):
        if schema is None:
            decides = types.get((scope, name)) == TensorProto.INT64
        else:
            is_index = allowed_types(schema, position) <= INDEX_TYPES and node.op_type not in BARRIERS
            decides = is_index or position in DECISIVE_INPUTS.get(node.op_type, ())
        if decides and name:
            yield name


def _flow(scope: FunctionId | None, node: NodeProto) -> Iterator[tuple[Key, Key]]:
    """Yield pairs of a tensor and a source of its values. Routing all through the first result keeps them few."""
    if is_op(node, *BARRIERS):
        return
    graphs: list[GraphProto] = subgraphs(node)
    results = [*filter(None, node.output), *(value.name for graph in graphs for value in graph.input)]
    origins = [*filter(None, node.input), *(value.name for graph in graphs for value in graph.output)]
    for hub in results[:1]:
        yield from (((scope, result), (scope, hub)) for result in results[1:])
        yield from (((scope, hub), (scope, origin)) for origin in origins)


def _call_flow(scope: FunctionId | None, node: NodeProto, function: FunctionProto) -> Iterator[tuple[Key, Key]]:
    inner = callee(node)
    yield from (((inner, formal), (scope, actual)) for formal, actual in zip(function.input, node.input, strict=False))
    yield from (
        ((scope, actual), (inner, formal)) for formal, actual in zip(function.output, node.output, strict=False)
    )


def _reach(start: Iterable[Key], edges: dict[Key, list[Key]]) -> set[Key]:
    reached = set(start)
    pending = list(reached)
    while pending:
        new = set(edges.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached


@dataclass
class Stripped:
    model: Model
    replaced: int = 0
    # This describes each tensor above the threshold that keeps its real values.
    kept: list[str] = field(default_factory=list)


def stripped(source: Model, threshold: int = THRESHOLD, op_type: str = "ConstantOfShape", domain: str = "") -> Stripped:
    """Return a new model in which `op_type` replaces each constant of more than `threshold` elements."""
    if threshold < 0:
        raise OptionError(f"--threshold must be 0 or more, not {threshold}")
    if source.opset < FIRST_OPSET:
        raise UnsupportedError(
            f"cannot strip a model of opset {source.opset}: ConstantOfShape needs opset {FIRST_OPSET} or later"
        )
    refuse_dangling_names(source.proto.graph)
    model = source.edit()
    model.proto.ClearField("training_info")
    tidy(model.proto)
    if _passes_weights_to_functions(model, threshold):
        inline_functions(model.proto)

    result = Stripped(model)
    decisive = decisive_constants(model.proto)
    names = Names(model.proto)
    for scope, opset, bodies in scopes(model.proto):
        filler = _Filler(op_type, domain, opset, names, _zero_points(bodies[0]))
        for body in reversed(bodies):
            large = {name: stored for name, stored in constants(body) if math.prod(stored.dims) > threshold}
            result.kept += [f"tensor '{name}'" for name in large if (scope, name) in decisive]
            result.kept += [label(node) for node in body.node if _holds_weights(node, threshold)]
            weights = {name: stored for name, stored in large.items() if (scope, name) not in decisive}
            _replace(body, weights, filler)
            result.replaced += len(weights)

    if domain not in DEFAULT_DOMAINS:
        for imports in (model.proto.opset_import, *(function.opset_import for function in model.proto.functions)):
            if all(entry.domain != domain for entry in imports):
                imports.add(domain=domain, version=1)
    return result


@dataclass(frozen=True)
class _Filler:
    op_type: str
    domain: str
    opset: int
    names: Names
    zero_points: Collection[str]

    def nodes(self, name: str, stored: Stored) -> list[NodeProto]:
        data_type = elements(stored).data_type
        value = self._value(name, data_type)
        shape = constant_node(self.names.fresh(f"{name}_shape"), np.array(stored.dims, np.int64))
        fill = helper.make_node(self.op_type, shape.output, [name], domain=self.domain or None, value=value)
        schema = schema_of(fill, self.opset)
        type_name = TensorProto.DataType.Name(data_type).lower()
        if schema is None or (
            f"tensor({type_name})" in allowed_types(schema, 0, of_output=True) and BITS[data_type] >= 8
        ):
            return [shape, fill]
        if data_type in (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128):
            element = constant_node(self.names.fresh(f"{name}_element"), numpy_helper.to_array(value))
            return [shape, element, helper.make_node("Expand", [*element.output, *shape.output], [name])]
        # ConstantOfShape learned this type in a later opset, or it is packed, which onnxruntime cannot fill.
        fill.output[0] = self.names.fresh(f"{name}_float")
        fill.attribute[0].t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(value).astype(np.float32)))
        return [shape, fill, helper.make_node("Cast", fill.output, [name], to=data_type)]

    def _value(self, name: str, data_type: int) -> TensorProto:
        if data_type == TensorProto.STRING:
            return TensorProto(data_type=data_type, dims=[1], string_data=[b""])
        dtype = helper.tensor_dtype_to_np_dtype(data_type)
        is_float = "float" in dtype.name or "complex" in dtype.name
        filler = 0.5 if is_float else 1
        return numpy_helper.from_array(np.array([0 if name in self.zero_points else filler], dtype))


def _replace(body: Body, weights: dict[str, Stored], filler: _Filler) -> None:
    if not weights:
        return
    others = [node for node in body.node if not (is_op(node, "Constant") and node.output[0] in weights)]
    assign(body.node, [*(node for name, stored in weights.items() for node in filler.nodes(name, stored)), *others])
    if isinstance(body, GraphProto):
        keep(body.initializer, lambda tensor: tensor.name not in weights)
        keep(body.sparse_initializer, lambda sparse: sparse.values.name not in weights)
        keep(body.input, lambda value: value.name not in weights)


def _zero_points(root: Body) -> set[str]:
    candidates = ((node, ZERO_POINTS.get(node.op_type, ())) for node in all_nodes(root))
    return {name for node, positions in candidates for position, name in enumerate(node.input) if position in positions}


def _holds_weights(holder: NodeProto | FunctionProto, threshold: int) -> bool:
    """Return whether a function's defaults, or the attributes of a node that is no constant, hold many numbers."""
    if isinstance(holder, NodeProto) and is_op(holder, "Constant", "ConstantOfShape"):
        return False
    attributes = holder.attribute if isinstance(holder, NodeProto) else holder.attribute_proto
    tensors = (attribute.t for attribute in attributes if attribute.HasField("t"))
    sizes = [*(len(attribute.floats) for attribute in attributes), *(math.prod(tensor.dims) for tensor in tensors)]
    return max(sizes, default=0) > threshold


def _passes_weights_to_functions(model: Model, threshold: int) -> bool:
    """Return whether a call passes weights as attributes. Inlining makes them Constant nodes, which can be replaced."""
    functions = functions_of(model.proto)
    calls = [node for body in all_bodies(model.proto) for node in body.node if callee(node) in functions]
    holders: list[NodeProto | FunctionProto] = [*calls, *functions.values()]
    return any(_holds_weights(holder, threshold) for holder in holders)
