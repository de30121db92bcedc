"""Turns the model that was read into the one that was asked for: functions inlined, cut, inputs fixed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike
from onnx import GraphProto, ValueInfoProto, helper

from encircle.errors import OptionError
from encircle.frontend.onnx.editing import Names, assign, keep, prune
from encircle.frontend.onnx.fixed_inputs import Shapes, fix_shape, fix_sizes, fix_values, named_sizes
from encircle.frontend.onnx.functions import inline_functions
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import Annotator, declared_types, dims_of, forget_sizes, inferred, is_static
from encircle.frontend.onnx.walk import captured_names, defined_names, real_inputs, require_name, used_names
from encircle.options import Definition


def prepare(
    model: Model,
    *,
    input_shapes: Shapes | None = None,
    sizes: Mapping[str, int] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    definitions: Sequence[Definition] = (),
    keep_custom: Sequence[str] = (),
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    annotate: Annotator | None = None,
) -> Model:
    """Return the model that the options ask for, which is `model` itself if they ask for nothing.

    `input_shapes` may name inputs of the whole model and of the cut.
    """
    shapes = dict(input_shapes or {})
    if not (model.proto.functions or shapes or sizes or constants or definitions or keep_custom or inputs or outputs):
        return model
    model = model.edit()
    if definitions:
        from encircle.frontend.onnx.custom_operators import add_definitions

        add_definitions(model.proto, definitions)
    if model.proto.functions:
        inline_functions(model.proto, spared=keep_custom)

    graph = model.proto.graph
    declared = {value.name: value for value in real_inputs(graph)}
    before = {name: dims_of(value.type) for name, value in declared.items()}
    for name in shapes:
        require_name(name, [*declared, *(inputs or ())], "--input-shape", "input")
    fix_sizes(graph, sizes or {})
    for name in filter(declared.__contains__, shapes):
        fix_shape(declared[name], shapes[name])
    if keep_custom:
        from encircle.frontend.onnx.custom_operators import mark_custom

        mark_custom(model, keep_custom, named_sizes(before, declared))
    if sizes or constants or declared.keys() & shapes.keys():
        forget_sizes(model.proto)
    fix_values(graph, constants or {})
    if inputs or outputs:
        inner = {name: shape for name, shape in shapes.items() if name not in declared}
        _cut(model, inputs or (), outputs or [value.name for value in graph.output], inner, annotate)
    return model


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
        annotated = _ending_at(model, [*inputs, *outputs])
        annotate(annotated)
        types |= declared_types(inferred(annotated).graph)
    for name in (*inputs, *outputs):
        if name not in types:
            raise OptionError(f"cannot cut at '{name}': its element type is unknown")
    new_inputs = [ValueInfoProto(name=name, type=types[name]) for name in inputs]
    for value in new_inputs:
        if value.name in shapes:
            fix_shape(value, shapes[value.name])
        elif value.type.HasField("tensor_type") and dims_of(value.type) is None:
            raise OptionError(f"cannot cut at '{value.name}': its shape is unknown", hint="give it with --input-shape")

    _feed(graph, new_inputs)
    assign(graph.output, [ValueInfoProto(name=name, type=types[name]) for name in outputs])
    prune(graph)
    # An input of the whole model stays only if the part needs it.
    needed = {name for node in graph.node for name in used_names(node)}.union(inputs, outputs)
    keep(graph.input, lambda value: value.name in needed)
    if shapes:
        forget_sizes(model.proto)


def _ending_at(model: Model, names: Sequence[str]) -> Model:
    """Return a copy that identities just after `names`, since what follows them may be impossible to convert."""
    part = model.edit()
    graph, fresh = part.proto.graph, Names(part.proto).fresh
    identities = [helper.make_node("Identity", [name], [fresh(name)]) for name in names]
    graph.node.extend(identities)
    assign(graph.output, [ValueInfoProto(name=node.output[0]) for node in identities])
    prune(graph)
    return part


def _feed(graph: GraphProto, values: list[ValueInfoProto]) -> None:
    """Make `values` the first inputs, in place of whatever gave them before."""
    names = {value.name for value in values}
    taken = defined_names(graph).union(captured_names(graph))
    for node in graph.node:
        for position, name in enumerate(node.output):
            if name in names:  # The node may still be needed for another of its outputs.
                while node.output[position] in taken:
                    node.output[position] += "_unused"
                taken.add(node.output[position])
    keep(graph.initializer, lambda tensor: tensor.name not in names)
    keep(graph.sparse_initializer, lambda sparse: sparse.values.name not in names)
    assign(graph.input, [*values, *(value for value in graph.input if value.name not in names)])
