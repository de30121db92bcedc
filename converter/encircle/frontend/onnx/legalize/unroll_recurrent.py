"""Replaces RNN, GRU and LSTM nodes by one copy of their cell for each step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from encircle.errors import InvalidModelError, OptionError, UnsupportedError
from encircle.frontend.onnx.editing import Names, assign, constant_node, keep
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.recurrent import CELLS, Attribute, Layer
from encircle.frontend.onnx.shape_inference import Annotator, all_types, dims_of, inferred, onnx_rules
from encircle.frontend.onnx.walk import all_graphs, all_nodes, is_op, label
from encircle.frontend.onnx.work_limits import MAX_UNROLLED_STEPS

# From these opsets on, these attributes are inputs.
BECAME_INPUTS = {
    "Clip": (11, ("min", "max")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}
FIRST_OPSET = 7  # The cells need the broadcasting of this opset.
MAX_STEPS_IN_ALL = 25_000  # This makes about as many nodes as a conversion unrolls.
Types = Mapping[str, TypeProto]


class NodeWriter:
    """Emits ONNX nodes as `opset` spells them, named after `scope`. `dtype` is that of the floats they work on."""

    def __init__(self, opset: int, names: Names, scope: str, dtype: np.dtype[Any]) -> None:
        self._nodes: list[NodeProto] = []
        self._opset = opset
        self._names = names
        self._scope = scope
        self._dtype = dtype
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def __call__(self, op_type: str, *inputs: str, **attributes: Attribute) -> str:
        if self._opset < 9 and op_type == "Where":
            return self._blend(*inputs)
        if self._opset < 9 and op_type == "Less":  # Before opset 9, Less takes only floats.
            inputs = tuple(self("Cast", name, to=TensorProto.FLOAT) for name in inputs)
        return self._add(op_type, inputs, attributes)[0]

    def split(self, tensor: str, parts: int | Sequence[int], axis: int) -> list[str]:
        if not isinstance(parts, int):
            return self._add("Split", [tensor], {"axis": axis, "split": parts}, len(parts))
        count = {"num_outputs": parts} if self._opset >= 18 else {}
        return self._add("Split", [tensor], {"axis": axis, **count}, parts)

    def constant(self, value: NDArray[Any]) -> str:
        key = (value.dtype.name, value.shape, value.tobytes())
        if key not in self._constants:
            if self._opset < 9 and value.dtype.kind == "i":  # Before opset 9, a Constant holds only floats.
                name = self(
                    "Cast", self.constant(value.astype(np.float64)), to=helper.np_dtype_to_tensor_dtype(value.dtype)
                )
            else:
                name = self._names.fresh(f"{self._scope}/Constant")
                self._nodes.append(constant_node(name, value))
            self._constants[key] = name
        return self._constants[key]

    def finish(self, outputs: Mapping[str, str]) -> list[NodeProto]:
        """Return the nodes, after renaming the tensors that are keys of `outputs`. No node may read those tensors."""
        for node in self._nodes:
            if node.output[0] in outputs:
                node.output[0] = outputs[node.output[0]]
        return self._nodes

    def _add(self, op_type: str, inputs: Sequence[str], attributes: dict[str, Attribute], count: int = 1) -> list[str]:
        since, moved = BECAME_INPUTS.get(op_type, (0, ()))
        if self._opset >= since:
            dtype = self._dtype if op_type == "Clip" else np.dtype(np.int64)
            values = [np.array(attributes.pop(name), dtype) for name in moved if name in attributes]
            inputs = [*inputs, *map(self.constant, values)]
        outputs = [self._names.fresh(f"{self._scope}/{op_type}") for _ in range(count)]
        node = NodeProto(op_type=op_type, name=outputs[0], input=inputs, output=outputs)
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        self._nodes.append(node)
        return outputs

    def _blend(self, condition: str, chosen: str, other: str) -> str:
        """Compute ONNX's Where with arithmetic only."""
        mask = self("Cast", condition, to=helper.np_dtype_to_tensor_dtype(self._dtype))
        inverse = self("Sub", self.constant(np.array(1, self._dtype)), mask)
        return self("Add", self("Mul", chosen, mask), self("Mul", inverse, other))


def unroll_layers(model: Model, op_types: Collection[str], annotate: Annotator | None = None) -> None:
    """Unroll the recurrent layers among `op_types`, in a model whose names are unique."""
    op_types = CELLS.keys() & op_types

    def layers() -> list[NodeProto]:
        return [node for node in all_nodes(model.proto.graph) if is_op(node, *op_types)]

    if not layers():
        return
    types = all_types(model)
    if annotate and any(_steps(node, types) is None for node in layers()):
        annotate(model)
        types = all_types(model)

    if sum(min(_steps(node, types) or 0, MAX_UNROLLED_STEPS) for node in layers()) > MAX_STEPS_IN_ALL:
        raise UnsupportedError(f"the layers to unroll have more than {MAX_STEPS_IN_ALL:,} steps in all")
    if model.opset < FIRST_OPSET:
        _raise_opset(model)
    names = Names(model.proto)
    for graph in reversed(all_graphs(model.proto.graph)):
        nodes: list[NodeProto] = []
        for node in graph.node:
            nodes += _unroll(node, types, model.opset, names) if is_op(node, *op_types) else [node]
        assign(graph.node, nodes)


def _raise_opset(model: Model) -> None:
    """Raise the model to `FIRST_OPSET`. ONNX's converter fails on recurrent layers, so they hide in another domain."""
    from onnx import version_converter

    def move_layers(proto: ModelProto, old: str, new: str) -> None:
        for node in all_nodes(proto.graph):
            if node.op_type in CELLS and node.domain == old:
                node.domain = new
                keep(node.attribute, lambda attribute: attribute.name != "output_sequence")

    hidden = model.edit().proto
    assign(hidden.graph.value_info, inferred(model).graph.value_info)
    move_layers(hidden, "", "encircle.hidden")
    hidden.opset_import.add(domain="encircle.hidden", version=1)
    with onnx_rules():
        converted = version_converter.convert_version(hidden, FIRST_OPSET)
    move_layers(converted, "encircle.hidden", "")
    model.proto.graph.CopyFrom(converted.graph)
    for entry in model.proto.opset_import:
        if not entry.domain:
            entry.version = FIRST_OPSET


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if "direction" in values:
        values["direction"] = values["direction"].decode(errors="replace")
    values["activations"] = [name.decode(errors="replace") for name in values.get("activations", ())]
    return values


def _size(name: str, axis: int, types: Types) -> int | None:
    dims = dims_of(types.get(name, TypeProto())) or []
    size = dims[axis] if len(dims) == 3 else None
    return size if isinstance(size, int) else None


def _steps(node: NodeProto, types: Types) -> int | None:
    return _size(node.input[0], 1 if _attributes(node).get("layout") else 0, types)


def _unroll(node: NodeProto, types: Types, opset: int, names: Names) -> list[NodeProto]:
    steps = _steps(node, types)
    if steps is None:
        raise OptionError(
            f"cannot unroll {label(node)}: its sequence length is unknown", hint="fix it with --input-shape"
        )
    if not 0 < steps <= MAX_UNROLLED_STEPS:
        raise UnsupportedError(f"cannot unroll {label(node)}: it has {steps:,} steps, not 1 to {MAX_UNROLLED_STEPS:,}")

    attributes = _attributes(node)
    attributes.setdefault("hidden_size", _size(node.input[2], 2, types) or 0)
    dtype = helper.tensor_dtype_to_np_dtype(types[node.input[0]].tensor_type.elem_type)
    writer = NodeWriter(opset, names, node.name or node.op_type, dtype)
    try:
        layer = Layer(writer, node.op_type, [name or None for name in node.input], dtype, **attributes)
    except InvalidModelError as error:
        error.nodes.insert(0, label(node))
        raise
    results = layer.unrolled(steps, [bool(name) for name in node.output])
    return writer.finish({result: name for result, name in zip(results, node.output, strict=True) if result})
