"""Replaces Circle's INSTANCE_NORM and RMS_NORM in a finished file by TFLite's builtins, so that LiteRT can run it."""

import copy
from collections.abc import Collection, Sequence

from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.encode import append_graph, tensor_type
from encircle.backends.flatbuffer.schema import Schema, Table, dimensions, operator_code, operator_names, text, vector
from encircle.errors import unsupported_unless
from encircle.ir import FLOAT32, Builder, Graph, Origin, dims
from encircle.targets.decompositions.reductions import instance_norm, rms_norm

_NORMS = ("INSTANCE_NORM", "RMS_NORM")


def spell_out_norms(
    model: Table, buffers: Sequence[Blob | None], schema: Schema, known: Collection[str] = ()
) -> tuple[Table, list[Blob | None]]:
    """Return a model and its buffers without the norms that are not `known`. Tensors keep their indices."""
    names = operator_names(schema, model)
    lacking = {name for name in _NORMS if name in names and name not in known}
    if not lacking:
        return model, list(buffers)
    model, buffers = copy.copy(model), list(buffers or [None])
    codes = zip(names, model.operatorCodes, strict=True)
    model.operatorCodes = [operator_code(schema, "MUL") if name in lacking else code for name, code in codes]
    model.subgraphs = list(map(copy.copy, model.subgraphs))
    for graph in model.subgraphs:
        operators, graph.operators, graph.tensors = graph.operators or (), [], list(graph.tensors or ())
        for operator in operators:
            if (name := names[operator.opcodeIndex]) in lacking:
                _append_decomposed(operator, name, schema, model, graph, buffers)
            else:
                graph.operators.append(operator)
    return model, buffers


def _append_decomposed(
    norm: Table, kind: str, schema: Schema, model: Table, subgraph: Table, buffers: list[Blob | None]
) -> None:
    """Append the operators that a conversion writes for a target without this norm."""
    operands, [output] = vector(norm.inputs), vector(norm.outputs)
    result, options = subgraph.tensors[output], norm.builtinOptions
    shapes = [dimensions(subgraph.tensors[index]) for index in operands if index >= 0]
    is_whole = len(shapes) == (3 if kind == "INSTANCE_NORM" else 2) and all(-1 not in shape for shape in shapes[1:])
    is_known = is_whole and options and result.type == tensor_type(schema, FLOAT32) and len(shapes[0]) in (3, 4)
    unsupported_unless(is_known, f"this form of {kind}, at {text(result.name)!r}, exists only in Circle")

    graph = Graph()
    for shape in shapes:
        graph.add_input(FLOAT32, tuple(dims.symbol() if size < 0 else size for size in shape))
    builder = Builder(graph, Origin("", "", "spelled_norm"))
    if kind == "RMS_NORM":
        normalized = rms_norm(builder, *graph.inputs, epsilon=options.epsilon)
    else:
        normalized = instance_norm(builder, *graph.inputs, epsilon=options.epsilon)
    indices = dict(zip([*graph.inputs, normalized], [*operands, output], strict=True))
    append_graph(graph, indices, schema, model, subgraph, buffers)
    subgraph.operators[-1].builtinOptions.fusedActivationFunction = getattr(options, "fusedActivationFunction", 0)
