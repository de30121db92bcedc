"""An emitter that writes ONNX nodes, spelled as the model's own opset wants them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from encircle.onnx_tools.graph.edit import Names, constant_node
from encircle.onnx_tools.recurrent.emitter import Attribute

# The opset from which these attributes are inputs.
BECAME_INPUTS = {
    "Clip": (11, ("min", "max")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}


class NodeWriter:
    """Collects nodes whose tensors are named after `scope`. `dtype` is that of the floats they work on."""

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
        if self._opset < 9 and op_type == "Less":  # takes only floats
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
            if self._opset < 9 and value.dtype.kind == "i":  # Constant holds only floats
                name = self(
                    "Cast", self.constant(value.astype(np.float64)), to=helper.np_dtype_to_tensor_dtype(value.dtype)
                )
            else:
                name = self._names.fresh(f"{self._scope}/Constant")
                self._nodes.append(constant_node(name, value))
            self._constants[key] = name
        return self._constants[key]

    def finish(self, outputs: Mapping[str, str]) -> list[NodeProto]:
        """The nodes, with the tensors that are keys of `outputs`, which no node reads, under their final names."""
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
        """Computes what ONNX's Where does, with arithmetic only."""
        mask = self("Cast", condition, to=helper.np_dtype_to_tensor_dtype(self._dtype))
        inverse = self("Sub", self.constant(np.array(1, self._dtype)), mask)
        return self("Add", self("Mul", chosen, mask), self("Mul", inverse, other))
