"""Tells the ONNX tools what the lowering knows of shapes, since ONNX's own inference loses track in real exports."""

import logging
from typing import NamedTuple

from onnx import TensorProto, ValueInfoProto, helper

from encircle.errors import ConversionError
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.editing import assign, make_names_unique
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import all_types
from encircle.frontend.onnx.walk import all_graphs, all_nodes, is_op, nested_graphs
from encircle.ir import FLOAT32, DType, Value

logger = logging.getLogger("encircle")
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class Sighting(NamedTuple):
    """Holds what the lowering knew of a tensor. Of several lowerings of a node, only what always holds counts."""

    sizes: tuple[int | None, ...]
    truth: bool | None
    dtype: DType


Sightings = dict[str, set[Sighting]]


def annotate(model: Model) -> None:
    """Drop the branches of `model` that cannot run, and declare the shapes of its tensors."""
    make_names_unique(model.proto)
    sightings = _observe(model)
    certain = {name: next(iter(seen)) for name, seen in sightings.items() if len(seen) == 1}
    if sightings and any(nested_graphs(model.proto.graph)):
        from encircle.frontend.onnx.legalize.legalizer import take_branches

        conditions = {name: seen.truth for name, seen in certain.items() if seen.truth is not None}
        take_branches(model, conditions, _never_reached(model, sightings))

    types = all_types(model)
    # The lowering sees every float as float32, which is the tensor's own type only in a model without other floats.
    has_other_floats = any(declared.tensor_type.elem_type in _OTHER_FLOATS for declared in types.values())
    for name, seen in certain.items():
        if name not in types and not (has_other_floats and seen.dtype == FLOAT32):
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(seen.dtype), None)
        if name in types and types[name].HasField("tensor_type"):
            types[name] = helper.make_tensor_type_proto(types[name].tensor_type.elem_type, seen.sizes)
    for graph in all_graphs(model.proto.graph):
        outputs = {value.name for value in graph.output}
        names = [name for node in graph.node for name in node.output if name in types and name not in outputs]
        assign(graph.value_info, [ValueInfoProto(name=name, type=types[name]) for name in names])


def _observe(model: Model) -> Sightings:
    sightings: Sightings = {}

    def observe(name: str, value: Value) -> None:
        sizes = tuple(size if isinstance(size, int) else None for size in value.shape)
        truth = bool(value.scalar) if value.dtype.kind == "b" and value.scalar is not None else None
        sightings.setdefault(name, set()).add(Sighting(sizes, truth, value.dtype))

    try:
        lower(model, observe=observe)
    except ConversionError as error:
        logger.debug("the lowering stopped: %s", error)
        if any(nested_graphs(model.proto.graph)):
            return {}  # What it saw may hold for one path or turn only.
    return sightings


def _never_reached(model: Model, sightings: Sightings) -> set[str]:
    """Return the tensors that the lowering never made. It leaves a branch only at a node that is proven to fail."""
    tensors = {name for name, declared in all_types(model).items() if declared.HasField("tensor_type")}
    nodes = (node for node in all_nodes(model.proto.graph) if not is_op(node, "If"))
    return {name for node in nodes for name in node.output if name in tensors and name not in sightings}
