"""Turns a file in ONE's quantization conventions, for which LiteRT has no kernels, into an equivalent that it runs.

Each operator computes in float between a DEQUANTIZE and a QUANTIZE, so each tensor is rounded as the file says.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.encode import tensor_type
from encircle.backends.flatbuffer.schema import TFLITE, Schema, Table, new_operator, operator_names, vector
from encircle.ir import FLOAT32, Array, DType
from encircle.ir.operators import LAYERS
from encircle.ir.roles import CONTROL_FLOW

_ONES_TYPES = {"UINT8", "INT16"}
_BIAS_TYPES = {"INT32", "INT64"}


def has_scales(tensor: Table) -> bool:
    quantization = getattr(tensor, "quantization", None)  # A vendor's schema may lack this field.
    return bool(quantization and quantization.scale is not None and len(quantization.scale))


def follows_ones_conventions(model: Table, schema: Schema) -> bool:
    """Return whether a Circle file computes quantized tensors, and has them only in ONE's types. Those lack int8."""
    types, computes_quantized = set(), False
    for graph in model.subgraphs:
        tensors = graph.tensors or ()
        types |= {schema.name("TensorType", tensor.type) for tensor in tensors if has_scales(tensor)}
        results = (index for operator in graph.operators or () for index in vector(operator.outputs) if index >= 0)
        computes_quantized |= any(has_scales(tensors[index]) for index in results)
    return schema.identifier != TFLITE.identifier and computes_quantized and types <= _ONES_TYPES | _BIAS_TYPES


def misread_by_tflite(model: Table, schema: Schema) -> str | None:
    """Return the first operator to which ONE's conventions give another meaning than TFLite's kernels do."""
    if not follows_ones_conventions(model, schema):
        return None
    names = operator_names(schema, model)
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            name, indices = names[operator.opcodeIndex], vector(operator.inputs) + vector(operator.outputs)
            tensors = [graph.tensors[index] for index in indices if index >= 0]
            if name == "CAST" and any(map(has_scales, tensors)):
                return "CAST of quantized tensors"
            if name in (*LAYERS, "PRELU") and has_scales(weights := tensors[1]):
                type_name = schema.name("TensorType", weights.type).lower()
                if type_name == "int16" or len(weights.quantization.scale) > 1:
                    return f"{name} with {type_name} weights and a scale for each channel"
    return None


def fake_quantized(model: Table, buffers: Sequence[Blob | None], schema: Schema) -> tuple[Table, list[Blob | None]]:
    """Return the equivalent model and its buffers. Tensors keep their indices, types and parameters."""
    model, buffers = copy.copy(model), list(buffers or [None])
    model.subgraphs = list(map(copy.copy, model.subgraphs))
    for graph in model.subgraphs:
        _Rewriter(schema, model, graph, buffers).run()
    return model, buffers


class _RealNumbers(NamedTuple):
    """A buffer that holds what a quantized constant stands for."""

    codes: Blob
    dtype: DType
    tensor: Table

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes // self.dtype.itemsize * FLOAT32.itemsize

    def load(self) -> Array:
        shape, given = vector(self.tensor.shape), self.tensor.quantization
        codes = np.ascontiguousarray(self.codes.load()).reshape(-1).view(self.dtype).reshape(shape)
        spread = (-1,) + (1,) * (len(shape) - given.quantizedDimension - 1) if len(given.scale) > 1 else ()
        scales = np.array(given.scale, FLOAT32).reshape(spread)
        zero_points = np.resize(np.array(vector(given.zeroPoint), FLOAT32), scales.shape)
        return np.asarray((codes.astype(FLOAT32) - zero_points) * scales)


class _Rewriter:
    def __init__(self, schema: Schema, model: Table, graph: Table, buffers: list[Blob | None]) -> None:
        self.schema, self.model, self.graph, self.buffers = schema, model, graph, buffers
        self.dequantized: dict[int, int] = {}

    def run(self) -> None:
        graph, names = self.graph, operator_names(self.schema, self.model)
        operators, graph.operators, graph.tensors = graph.operators or (), [], list(graph.tensors or ())
        for original in operators:
            operator, name = copy.copy(original), names[original.opcodeIndex]
            if name not in ("DEQUANTIZE", *CONTROL_FLOW):
                operator.inputs = [self._real(index) for index in vector(original.inputs)]
            graph.operators.append(operator)
            if name not in ("QUANTIZE", *CONTROL_FLOW):
                operator.outputs = [self._before_rounding(index) for index in vector(original.outputs)]

    def _real(self, index: int) -> int:
        """Return the tensor with the real numbers of an operand."""
        if index < 0 or not has_scales(tensor := self.graph.tensors[index]):
            return index
        if index not in self.dequantized:
            real = self.dequantized[index] = self._float_like(tensor)
            if (codes := self.buffers[tensor.buffer]) is not None and codes.nbytes:
                dtype = np.dtype(self.schema.name("TensorType", tensor.type).lower())
                self.graph.tensors[real].buffer = len(self.buffers)
                self.buffers.append(_RealNumbers(codes, dtype, tensor))
            else:
                self.graph.operators.append(new_operator(self.schema, self.model, "DEQUANTIZE", [index], real))
        return self.dequantized[index]

    def _before_rounding(self, index: int) -> int:
        """Return the tensor that an operator writes in place of a result, and append the QUANTIZE that rounds it."""
        if index < 0 or not has_scales(tensor := self.graph.tensors[index]):
            return index
        real = self._float_like(tensor)
        self.graph.operators.append(new_operator(self.schema, self.model, "QUANTIZE", [real], index))
        return real

    def _float_like(self, tensor: Table) -> int:
        real = copy.copy(tensor)
        real.name, real.type, real.quantization, real.buffer = None, tensor_type(self.schema, FLOAT32), None, 0
        self.graph.tensors.append(real)
        return len(self.graph.tensors) - 1
