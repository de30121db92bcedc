"""Lowers the experimental operators that ONNX removed, as onnxruntime still runs them."""

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering, refuse
from encircle.frontend.lowering.families.activations import softplus
from encircle.frontend.lowering.families.slicing import slice_
from encircle.frontend.lowering.helpers.arguments import shaped
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.ir import FLOAT32, Builder, Shape, Value, dims

refuse("GRUUnit", because="it was removed from ONNX, and no runtime defines it")


@lowering("ImageScaler")
def image_scaler(b: Builder, x: Value, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> Value:
    y = b.mul(shaped(b, x, "the input", None, len(bias) or None, None, None), scale)
    return b.add(y, np.reshape(bias, (-1, 1, 1))) if bias else y


@lowering("Affine")
def affine(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.add(b.mul(x, alpha), beta)


@lowering("Scale")
def scale(b: Builder, x: Value, *, scale: float = 1.0) -> Value:
    return b.mul(x, scale)


@lowering("ScaledTanh")
def scaled_tanh(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.mul(b.emit("TANH", b.mul(x, beta)), alpha)


@lowering("ParametricSoftplus")
def parametric_softplus(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.mul(softplus(b, b.mul(x, beta)), alpha)


@lowering("Crop")
def crop(b: Builder, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """Crop an image. `border` is left, top, right, bottom, and `scale` is the height and width of the result."""
    invalid_unless(x.rank == len(border) == 4 and len(scale) in (0, 2), "it needs an image, 4 borders and 0 or 2 sizes")
    for axis, before, after in ((2, border[1], border[3]), (3, border[0], border[2])):
        end = before + scale[axis - 2] if scale else x.shape[axis] - after
        is_outside = before < 0 or dims.at_least(before - 1, end) or dims.at_least(end - 1, x.shape[axis])
        invalid_unless(not is_outside, "the crop lies outside {}", x)
        x = b.slice(x, axis, before, end)
    return x


@lowering("DynamicSlice", limits="constant axes")
def dynamic_slice(b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    invalid_unless(starts.shape == ends.shape == (axes or starts).shape, "starts, ends and axes differ in length")
    return slice_(b, x, starts, ends, axes)


@lowering("GivenTensorFill", limits="the shape is an attribute")
def given_tensor_fill(b: Builder, *, values: tuple[float, ...], shape: Ints = ()) -> Value:
    return b.reshape(b.constant(values, FLOAT32), shape)


@lowering("ConstantFill")
def constant_fill(
    b: Builder,
    x: Value | None = None,
    *,
    dtype: int = 1,
    extra_shape: Ints = (),
    input_as_shape: int = 0,
    shape: Ints = (),
    value: float = 0.0,
) -> Value:
    unsupported_unless(not (x and shape), "a shape from both an input and an attribute is not supported")
    sizes: Shape = shape
    if x:
        sizes = b.as_dims(x) if input_as_shape else x.shape
    return b.full((*sizes, *extra_shape), value, working_type(declared_type(dtype)))
