"""Lowers Cast and CastLike."""

from encircle.errors import unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.ir import BOOL, Builder, DType, Value

LIMITS = "not to strings, nor to types of under 8 bits or floats of 8"


def convert(b: Builder, x: Value, dtype: DType) -> Value:
    """Cast `x` to `dtype` as ONNX does, and return the result in the working type of `dtype`."""
    has_kernel = dtype.name == "bfloat16" or (dtype.kind in "biuf" and not dtype.name.startswith("float8"))
    unsupported_unless(
        has_kernel or x.dtype == dtype, f"TFLite cannot cast to {'string' if dtype.kind == 'O' else dtype}"
    )
    if dtype == BOOL and x.dtype != BOOL:
        return b.binary("NOT_EQUAL", x, 0)
    working = working_type(dtype)
    result = b.cast(x, working)
    return b.cast(b.cast(result, dtype), working) if dtype.itemsize < working.itemsize and x.dtype != BOOL else result


@lowering("Cast", since=6, limits=LIMITS)
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """Lower Cast. `saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return convert(b, x, declared_type(to))


@lowering("CastLike", limits=f"{LIMITS}; a float16 result keeps float32's precision inside the graph")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(b, x, like.dtype)
