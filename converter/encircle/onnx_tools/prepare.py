"""Turns the model that was read into the one that was asked for: functions inlined, cut, input shapes fixed."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import onnx
from onnx import GraphProto, ValueInfoProto

from encircle.errors import OptionError
from encircle.onnx_tools.files.read import MAX_DIMENSION
from encircle.onnx_tools.graph.edit import assign, keep, prune
from encircle.onnx_tools.graph.functions import inline_functions
from encircle.onnx_tools.graph.infer import Annotator, declared_types, dims_of, forget_sizes, inferred, is_static
from encircle.onnx_tools.graph.walk import captured_names, defined_names, real_inputs, used_names
from encircle.onnx_tools.model import Model

Shapes = Mapping[str, Sequence[int]]


def prepare(
    model: Model,
    *,
    input_shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    annotate: Annotator | None = None,
) -> Model:
    """`model` itself if there is nothing to do. `input_shapes` may name inputs of the whole model and of the cut."""
    shapes = dict(input_shapes or {})
    if not (model.proto.functions or shapes or inputs or outputs):
        return model
    model = model.edit()
    if model.proto.functions:
        inline_functions(model.proto)

    graph = model.proto.graph
    declared = {value.name: value for value in real_inputs(graph)}
    for name in shapes:
        require_name(name, [*declared, *(inputs or ())], "--input-shape", "input")
    if declared.keys() & shapes.keys():
        forget_sizes(model.proto)
    for name in [name for name in shapes if name in declared]:
        _fix_shape(declared[name], shapes.pop(name))
    if inputs or outputs:
        _cut(model, inputs or (), outputs or [value.name for value in graph.output], shapes, annotate)
    return model


def require_name(name: str, known: Collection[str], flag: str, kind: str) -> None:
    """Refuse a name that is not among `known`, and offer the nearest that are."""
    if name not in known:
        nearest = ", ".join(f"'{match}'" for match in difflib.get_close_matches(name, sorted(set(known)), 3, cutoff=0))
        raise OptionError(f"{flag}: the model has no {kind} '{name}'" + (f"; nearest: {nearest}" if nearest else ""))


def _fix_shape(value: ValueInfoProto, shape: Sequence[int]) -> None:
    asked = f"--input-shape {value.name}={','.join(map(str, shape))}"
    if not all(isinstance(size, Integral) and 0 <= size <= MAX_DIMENSION for size in shape):
        raise OptionError(f"{asked}: each size must be a whole number from 0 to {MAX_DIMENSION}")
    if not value.type.HasField("tensor_type"):
        raise OptionError(f"{asked}: this input is not a tensor")
    dims = dims_of(value.type)
    if dims is not None:
        shown = f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"
        if len(dims) != len(shape):
            raise OptionError(f"{asked}: the input has {len(dims)} dimensions, {shown}")
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            if isinstance(dim, int) and dim != size:
                raise OptionError(f"{asked}: the model fixes dimension {axis} at {dim}, in {shown}")
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, list(map(int, shape))))


def _cut(
    model: Model, inputs: Sequence[str], outputs: Sequence[str], shapes: Shapes, annotate: Annotator | None
) -> None:
    graph = model.proto.graph
    known = defined_names(graph)
    for flag, names in (("--inputs", inputs), ("--outputs", outputs)):
        for name, count in Counter(names).items():
            require_name(name, known, flag, "tensor")
            if count > 1 and flag == "--inputs":
                raise OptionError(f"{flag} names '{name}' twice")

    types = declared_types(inferred(model).graph)
    unsettled = [name for name in inputs if name not in types or not (name in shapes or is_static(types[name]))]
    if annotate and (unsettled or not types.keys() >= set(outputs)):
        annotated = model.edit()
        annotate(annotated)
        types |= declared_types(inferred(annotated).graph)
    for name in (*inputs, *outputs):
        if name not in types:
            raise OptionError(f"cannot cut at '{name}': its element type is unknown")
    new_inputs = [ValueInfoProto(name=name, type=types[name]) for name in inputs]
    for value in new_inputs:
        if value.name in shapes:
            _fix_shape(value, shapes[value.name])
        elif value.type.HasField("tensor_type") and dims_of(value.type) is None:
            raise OptionError(f"cannot cut at '{value.name}': its shape is unknown; give it with --input-shape")

    _feed(graph, new_inputs)
    assign(graph.output, [ValueInfoProto(name=name, type=types[name]) for name in outputs])
    prune(graph)
    # An input of the whole model stays only if the part needs it.
    needed = {name for node in graph.node for name in used_names(node)}.union(inputs, outputs)
    keep(graph.input, lambda value: value.name in needed)
    if shapes:
        forget_sizes(model.proto)


def _feed(graph: GraphProto, values: list[ValueInfoProto]) -> None:
    """Make `values` the first inputs, in place of whatever gave them before."""
    names = {value.name for value in values}
    taken = defined_names(graph).union(captured_names(graph))
    for node in graph.node:
        for position, name in enumerate(node.output):
            if name in names:  # the node may still be needed for another of its outputs
                while node.output[position] in taken:
                    node.output[position] += "_unused"
                taken.add(node.output[position])
    keep(graph.initializer, lambda tensor: tensor.name not in names)
    keep(graph.sparse_initializer, lambda sparse: sparse.values.name not in names)
    assign(graph.input, [*values, *(value for value in graph.input if value.name not in names)])
