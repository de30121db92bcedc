"""Lowers QONNX's operators, with which Brevitas and QKeras export fake quantization to any number of bits."""

from collections.abc import Callable

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.families.quantize import dequantize
from encircle.frontend.lowering.helpers.arguments import known
from encircle.ir import FLOAT32, INT8, Builder, Value

_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_BUILTINS = {"ROUND": "ROUND", "HALF_EVEN": "ROUND", "CEIL": "CEIL", "FLOOR": "FLOOR"}
_OF_MAGNITUDE: dict[str, Callable[[Builder, Value], Value]] = {
    "UP": lambda b, size: b.emit("CEIL", size),
    "DOWN": lambda b, size: b.emit("FLOOR", size),
    "HALF_UP": lambda b, size: b.emit("FLOOR", b.add(size, 0.5)),
    "HALF_DOWN": lambda b, size: b.emit("CEIL", b.sub(size, 0.5)),
}


@lowering(*(f"{domain}::{name}" for domain in _DOMAINS for name in ("Quant", "IntQuant")), limits="one constant width")
def quant(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value,
    bit_width: Value,
    *,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
    signed: int = 1,
) -> Value:
    widths = np.unique(known(bit_width, "the bit width"))
    unsupported_unless(widths.size == 1, "it has more than one bit width")
    bits, zero_point = float(widths[0]), b.cast(zero_point, FLOAT32)
    invalid_unless(1 <= bits <= 64, "{} is no bit width", bits)
    scaled = b.add(b.div(x, scale), zero_point)
    if signed and bits == 1:
        codes = _sign(b, scaled)
    else:
        low, high = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)
        codes = _rounded(b, b.clip(scaled, low, high), rounding_mode.upper())
    return _scaled(b, b.sub(codes, zero_point), scale)


@lowering(*(f"{domain}::BipolarQuant" for domain in _DOMAINS))
def bipolar_quant(b: Builder, x: Value, scale: Value) -> Value:
    return _scaled(b, _sign(b, x), scale)


def _sign(b: Builder, x: Value) -> Value:
    return b.select(b.binary("GREATER_EQUAL", x, 0), b.constant(1, FLOAT32), -1)


def _rounded(b: Builder, x: Value, mode: str) -> Value:
    if mode in _BUILTINS:
        return b.emit(_BUILTINS[mode], x)
    invalid_unless(mode in _OF_MAGNITUDE, "'{}' is no rounding_mode", mode)
    return b.mul(_OF_MAGNITUDE[mode](b, b.emit("ABS", x)), _sign(b, x))


def _scaled(b: Builder, codes: Value, scale: Value) -> Value:
    """Return `codes * scale`. Constant weights are stored as int8 where that is exact."""
    varying = [axis for axis, size in enumerate(scale.shape, codes.rank - scale.rank) if size != 1]
    is_weight = codes.is_constant and scale.is_constant and codes.rank > 1 and len(varying) < 2
    if is_weight and np.array_equal(codes.array, np.clip(np.round(codes.array), -128, 127)):
        return dequantize(b, b.cast(codes, INT8), b.reshape(scale, [scale.size]), axis=max(varying, default=0))
    return b.mul(codes, scale)
