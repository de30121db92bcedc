"""What is known of a source's tensors without running it: constant values, types and shapes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, helper

from encircle.frontend.onnx.editing import constants
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir.dtypes import Array
from encircle.verification.source_model import Source

_MOST_VALUES = 2**22
_MOST_STEPS = 6
_CONSTANT_STEPS = (
    *("Add", "Cast", "Concat", "DequantizeLinear", "Div", "Identity", "Mul", "Neg", "Reciprocal", "Reshape", "Sqrt"),
    *("Squeeze", "Sub", "Transpose", "Unsqueeze"),
)


class Operands:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._stored = dict(constants(source.model.proto.graph))
        self._makers = {name: node for node in source.nodes for name in node.output}

    def constant(self, node: NodeProto, place: int) -> Array | None:
        """The value of a node's input, if it is stored or follows from stored ones in a few steps, and is not huge."""
        return self._value(node.input[place], _MOST_STEPS) if place < len(node.input) else None

    def shape(self, name: str) -> list[int] | None:
        """An open size counts as 1, since no constant can vary along it."""
        dims = dims_of(self.source.types.get(name, TypeProto()))
        return None if dims is None else [dim if isinstance(dim, int) else 1 for dim in dims]

    def is_float(self, name: str) -> bool:
        code = self.source.types.get(name, TypeProto()).tensor_type.elem_type
        return code in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

    def evaluate(self, node: NodeProto, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The node's results by ONNX's reference implementation, or none if that fails."""
        from onnx.reference import ReferenceEvaluator

        opsets = {entry.domain: entry.version for entry in self.source.model.proto.opset_import}
        inputs, outputs = (map(helper.make_empty_tensor_value_info, names) for names in (arrays, node.output))
        graph = helper.make_graph([node], "step", list(inputs), list(outputs))
        try:
            results = ReferenceEvaluator(graph, opsets=opsets).run(None, dict(arrays))
        except Exception:  # its operators raise errors of any class
            return {}
        return dict(zip(node.output, map(np.asarray, results), strict=False))

    def _value(self, name: str, steps: int) -> Array | None:
        if isinstance(stored := self._stored.get(name), TensorProto):
            is_wanted = 0 < math.prod(stored.dims) <= _MOST_VALUES and stored.data_type != TensorProto.STRING
            return self.source.model.array(stored) if is_wanted else None
        node = self._makers.get(name)
        if not (steps and node and node.op_type in _CONSTANT_STEPS) or name in self.source.live:
            return None
        arrays = {}
        for operand in filter(None, node.input):
            if (value := self._value(operand, steps - 1)) is None:
                return None
            arrays[operand] = value
        return self.evaluate(node, arrays).get(name)

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        """Tensors come as arrays, and `values_as_tensor` goes by the name `values`."""
        found = {}
        for attribute in node.attribute:
            value = helper.get_attribute_value(attribute)
            name = attribute.name.removesuffix("_as_tensor")
            found[name] = self.source.model.array(value) if isinstance(value, TensorProto) else value
        return found
