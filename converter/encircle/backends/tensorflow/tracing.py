"""Turns the subgraphs of a flatbuffer model into TensorFlow operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf

from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.schema import Schema, Table, builtin_name, dimensions, text, vector
from encircle.backends.tensorflow.exporters import EXPORTERS, Subgraph, Tensor, TracedOperator
from encircle.errors import UnsupportedError


@dataclass(frozen=True)
class Tracer:
    schema: Schema
    model: Table
    buffers: Sequence[Blob | None]

    def subgraph(self, index: int) -> Subgraph:
        graph = self.model.subgraphs[index]
        return Subgraph(partial(self._trace, graph), [shape_of(graph.tensors[each]) for each in vector(graph.inputs)])

    def dtype_of(self, tensor: Table) -> tf.DType:
        return tf.as_dtype(self.schema.name("TensorType", tensor.type).lower())

    def _trace(self, graph: Table, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(vector(graph.inputs), inputs, strict=True))

        def stored(index: int) -> Tensor:
            if index not in values:
                values[index] = self._constant(graph.tensors[index])
            return values[index]

        for operator in graph.operators or ():
            operands = [
                _dequantized(stored(index), graph.tensors[index]) if index >= 0 else None
                for index in vector(operator.inputs)
            ]
            outputs = vector(operator.outputs)
            results = self._apply(operator, operands, [graph.tensors[index] for index in outputs])
            values.update(zip(outputs, results, strict=True))
        return [stored(index) for index in vector(graph.outputs)]

    def _apply(self, operator: Table, operands: list[Tensor], outputs: list[Table]) -> list[Tensor]:
        name = builtin_name(self.schema, self.model.operatorCodes[operator.opcodeIndex])
        if name not in EXPORTERS:
            raise UnsupportedError(f"{name}, which computes {text(outputs[0].name)!r}, has no form in a SavedModel")
        types = [tf.float32 if _is_quantized(tensor) else self.dtype_of(tensor) for tensor in outputs]
        described = TracedOperator(self.schema, operator.builtinOptions, types, self.subgraph)
        results = tf.nest.flatten(EXPORTERS[name](described, *operands))

        if fused := getattr(operator.builtinOptions, "fusedActivationFunction", 0):
            results = [EXPORTERS[self.schema.name("ActivationFunctionType", fused)](described, *results)]
        for result, tensor in zip(results, outputs, strict=True):
            result.set_shape(shape_of(tensor))
        return [
            _quantized(result, tensor, self.dtype_of(tensor)) for result, tensor in zip(results, outputs, strict=True)
        ]

    def _constant(self, tensor: Table) -> Tensor:
        blob, dtype = self.buffers[tensor.buffer], self.dtype_of(tensor)
        data = blob.load() if blob else np.empty(0, np.uint8)
        return tf.constant(data.view(dtype.as_numpy_dtype).reshape(vector(tensor.shape)))


def shape_of(tensor: Table) -> tf.TensorShape:
    return tf.TensorShape([None if size < 0 else size for size in dimensions(tensor)])


def _is_quantized(tensor: Table) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale is not None


def _scale_and_zero_point(tensor: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantization parameters, shaped so that they broadcast along the quantized axis."""
    quantization = tensor.quantization
    later_axes = len(vector(tensor.shape)) - 1 - quantization.quantizedDimension
    shape = [-1, *[1] * later_axes] if len(quantization.scale) > 1 else []
    return quantization.scale.reshape(shape), quantization.zeroPoint.astype(np.float32).reshape(shape)


def _dequantized(x: Tensor, tensor: Table) -> Tensor:
    if not _is_quantized(tensor):
        return x
    scale, zero_point = _scale_and_zero_point(tensor)
    return (tf.cast(x, tf.float32) - zero_point) * scale


def _quantized(x: Tensor, tensor: Table, dtype: tf.DType) -> Tensor:
    if not _is_quantized(tensor):
        return x
    scale, zero_point = _scale_and_zero_point(tensor)
    quantized = tf.round(x / scale) + zero_point
    return tf.cast(tf.maximum(tf.minimum(quantized, float(dtype.max)), float(dtype.min)), dtype)
