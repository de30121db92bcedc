"""ONNX's element types and stored tensors, as the IR sees them."""

import onnx

from encircle.errors import InvalidModelError
from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT32, Array, DType
from encircle.ir.graph import Value
from encircle.onnx_tools import storage
from encircle.onnx_tools.model import Model


def declared_type(code: int) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise InvalidModelError(f"{code} is not an element type") from None


def working_type(dtype: DType) -> DType:
    """Inside the graph every float of 16 bits or more is a float32. The declared type is kept at the model's edge."""
    return FLOAT32 if dtype != FLOAT32 and dtype.name in ("float16", "bfloat16", "float64") else dtype


def stored_value(model: Model, tensor: onnx.TensorProto) -> Value:
    dtype = working_type(declared_type(tensor.data_type))
    constant = Constant(dtype, tuple(tensor.dims), lambda: Constant.of(model.array(tensor), dtype).load())
    constant.ends = lambda: _ends(model, tensor)
    return Value.holding(constant)


def _ends(model: Model, tensor: onnx.TensorProto) -> bytes:
    if not storage.on_disk(tensor):
        return model.array(tensor).flat[[0, -1]].tobytes()
    span, width = model.span(tensor), declared_type(tensor.data_type).itemsize
    starts = (span.offset, span.offset + span.length - width)
    return b"".join(storage.Span(span.path, start, width).read().tobytes() for start in starts)


def array_value(array: Array) -> Value:
    return Value.holding(Constant.of(array, working_type(array.dtype)))
