"""Turns ONNX's element types and stored tensors into the IR's types and constants."""

import functools

import numpy as np
import onnx

from encircle.errors import InvalidModelError, UnsupportedError
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.model import Model
from encircle.ir import FLOAT16, FLOAT32, FLOAT64, Array, Constant, DType, Value
from encircle.ir.compact_weights import Halves
from encircle.ir.dtypes import name_of


def declared_type(code: int) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise InvalidModelError(f"{code} is not an element type") from None


def working_type(dtype: DType) -> DType:
    """Return the type in which `dtype` is computed: float32 for floats of 16 bits or more, else `dtype` itself."""
    return FLOAT32 if name_of(dtype) in ("float16", "bfloat16", "float64") else dtype


def stored_value(model: Model, tensor: onnx.TensorProto) -> Value:
    dtype = working_type(declared_type(tensor.data_type))
    read = functools.partial(model.array, tensor, briefly=True)
    constant = Constant(dtype, tuple(tensor.dims[:]), lambda: _working_array(read(), tensor.name))
    constant.ends = lambda: _ends(model, tensor)
    if tensor.data_type == onnx.TensorProto.FLOAT16 and not constant.small:
        halves = Constant(FLOAT16, constant.shape, read)
        halves.ends, constant.compact = constant.ends, Halves(halves)
    return Value.holding(constant)


def stored_float64(model: Model, tensor: onnx.TensorProto) -> Value:
    """Return a float64 tensor with all its digits, which only constant folding may read."""
    return Value.holding(Constant(FLOAT64, tuple(tensor.dims[:]), functools.partial(model.array, tensor, briefly=True)))


def rounded_value(value: Value, name: str) -> Value:
    """Return a constant in its working type."""
    if value.constant is None or value.dtype != FLOAT64:
        return value
    return Value.holding(Constant.derived(FLOAT32, value.constant.shape, _narrowed, value.constant, name))


def _ends(model: Model, tensor: onnx.TensorProto) -> bytes:
    if not tensor_storage.on_disk(tensor):
        return model.array(tensor).flat[[0, -1]].tobytes()
    span, width = model.span(tensor), declared_type(tensor.data_type).itemsize
    starts = (span.offset, span.offset + span.length - width)
    return b"".join(tensor_storage.Span(span.path, start, width).read().tobytes() for start in starts)


def array_value(array: Array, name: str = "") -> Value:
    return Value.holding(Constant.of(_working_array(array, name)))


def _working_array(array: Array, name: str) -> Array:
    return _narrowed(array, name) if array.dtype == FLOAT64 else array.astype(working_type(array.dtype), copy=False)


def _narrowed(array: Array, name: str) -> Array:
    """Cast float64 to float32. The largest float64, as in masks, saturates; other overflow or underflow is refused."""
    single, sizes = np.finfo(FLOAT32), np.abs(array)
    sentinel = sizes == np.finfo(FLOAT64).max
    largest = sizes.max(initial=0, where=np.isfinite(array) & ~sentinel)
    if largest > single.max or 0 < largest < single.tiny:
        subject = f"tensor '{name}'" if name else "a constant"
        raise UnsupportedError(f"{subject} reaches {largest:.3g}, outside the float32 in which float64 is computed")
    return np.where(sentinel, np.copysign(single.max, array), array).astype(FLOAT32)
