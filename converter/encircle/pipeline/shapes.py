"""Lends the ONNX tools what the lowering knows: ONNX's own inference loses track in most real exports."""

import logging

from onnx import TypeProto, ValueInfoProto, helper

from encircle.errors import ConversionError
from encircle.ir.graph import Value
from encircle.lowering.driver import lower
from encircle.onnx_tools.branches import take_branches
from encircle.onnx_tools.edit import assign, make_names_unique
from encircle.onnx_tools.infer import all_types, onnx_rules
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.walk import all_graphs

logger = logging.getLogger("encircle")
Sizes = list[int | None]


def annotate(model: Model) -> None:
    """Drop the branches of `model` that cannot run, and declare the shapes of its tensors."""
    make_names_unique(model.proto)
    shapes: dict[str, list[Sizes]] = {}  # a loop's body may be lowered more than once
    conditions: dict[str, bool] = {}

    def observe(name: str, value: Value) -> None:
        shapes.setdefault(name, []).append([size if isinstance(size, int) else None for size in value.shape])
        if value.dtype.kind == "b" and value.scalar is not None:
            conditions[name] = bool(value.scalar)

    try:
        lower(model, observe=observe)
    except ConversionError as error:
        logger.debug("shapes are known only in part: %s", error)
    with onnx_rules():
        take_branches(model.proto.graph, conditions)

    types = all_types(model)
    for graph in all_graphs(model.proto.graph):
        outputs = {value.name for value in graph.output}
        names = [name for node in graph.node for name in node.output if name in types and name not in outputs]
        declared = [ValueInfoProto(name=name, type=_refined(types[name], shapes.get(name, []))) for name in names]
        assign(graph.value_info, declared)


def _refined(declared: TypeProto, seen: list[Sizes]) -> TypeProto:
    if not seen or any(sizes != seen[0] for sizes in seen) or not declared.HasField("tensor_type"):
        return declared
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, seen[0])
