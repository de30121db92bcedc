"""Makes the random operators of both sides draw one fixed number, so that what follows them can be compared."""

import copy
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper

from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.encode import tensor_type
from encircle.backends.flatbuffer.schema import Schema, Table, new_operator, operator_names, vector
from encircle.frontend.onnx.editing import keep
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_nodes, is_op
from encircle.ir import FLOAT32, Constant

_DRAW = 0.375
"""This stands for a standard normal or uniform draw. It is the mean of neither, so that a wrong scale shows."""
_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")
_BUILTINS = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")


def is_random(node: NodeProto) -> bool:
    return is_op(node, "Bernoulli", "Multinomial") or can_be_fixed(node)


def can_be_fixed(node: NodeProto) -> bool:
    return is_op(node, *_NORMAL, *_UNIFORM) and _start_and_width(node)[1] != 0


def source_with_fixed_draws(model: Model) -> Model:
    model = model.edit()
    for node in filter(can_be_fixed, all_nodes(model.proto.graph)):
        start, width = _start_and_width(node)
        drawn = start + width * _DRAW
        node.op_type = node.op_type.replace("Normal", "Uniform")  # onnxruntime aborts on a scale of 0.
        keep(node.attribute, lambda attribute: attribute.name not in ("mean", "scale", "low", "high"))
        node.attribute.extend(helper.make_attribute(name, drawn) for name in ("low", "high"))
    return model


def file_with_fixed_draws(
    model: Table, buffers: Sequence[Blob | None], schema: Schema
) -> tuple[Table, list[Blob | None]]:
    """Return a copy in which each random operator is a FILL of its shape. Tensors keep their indices."""
    names, model = operator_names(schema, model), copy.copy(model)
    model.subgraphs = list(map(copy.copy, model.subgraphs))
    number = schema.new("Tensor", name="draw", type=tensor_type(schema, FLOAT32), shape=[], buffer=len(buffers))
    for graph in model.subgraphs:
        graph.tensors, graph.operators = [*(graph.tensors or ()), number], list(graph.operators or ())
        for position, old in enumerate(graph.operators):
            if names[old.opcodeIndex] in _BUILTINS:
                inputs = [*vector(old.inputs), len(graph.tensors) - 1]
                graph.operators[position] = new_operator(schema, model, "FILL", inputs, int(old.outputs[0]))
    return model, [*buffers, Constant.of(np.array(_DRAW, FLOAT32))]


def _start_and_width(node: NodeProto) -> tuple[float, float]:
    """Return the shift and the scale that the node applies to a standard draw."""
    given = {attribute.name: attribute.f for attribute in node.attribute}
    if node.op_type in _NORMAL:
        return given.get("mean", 0), given.get("scale", 1)
    return given.get("low", 0), given.get("high", 1) - given.get("low", 0)
