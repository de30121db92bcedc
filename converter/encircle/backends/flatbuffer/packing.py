"""The bytes of weights that take less than a byte each, or that lie between their scales."""

import numpy as np

from encircle.backends.flatbuffer.schema import Schema
from encircle.ir.constants import Constant
from encircle.ir.dtypes import PACKED_BITS, UINT8, Array, name_of
from encircle.ir.graph import Value


def stored_constant(value: Value) -> Constant | None:
    """What the buffer of `value` holds."""
    constant, blocks = value.constant, value.quantization and value.quantization.blocks
    if constant is None:
        return None
    bits = PACKED_BITS.get(name_of(constant.dtype))
    count = -(-constant.nbytes * (bits or 8) // 8)
    if blocks and blocks.ggml:
        return Constant.derived(UINT8, (count + blocks.scales.nbytes,), _ggml_blocks, constant, blocks.scales, bits)
    return Constant.derived(UINT8, (count,), _packed, constant, bits) if bits else constant


def buffers_of(value: Value) -> list[Constant]:
    """Its own, and that of its blocks' scales if they have one."""
    blocks = value.quantization and value.quantization.blocks
    return [each for each in (stored_constant(value), blocks.scales if blocks and not blocks.ggml else None) if each]


def ggml_type(schema: Schema, value: Value) -> int | None:
    if not (value.quantization and value.quantization.blocks and value.quantization.blocks.ggml):
        return None
    return schema.number("TensorType", f"GGML_Q{PACKED_BITS.get(value.dtype.name, 8)}_0")


def _packed(codes: Array, bits: int) -> Array:
    """Elements share bytes, the first in the lowest bits."""
    per_byte, flat = 8 // bits, codes.ravel().view(UINT8)
    packed = np.zeros(-(-len(flat) // per_byte), UINT8)
    for place in range(per_byte):
        part = flat[place::per_byte]
        packed[: len(part)] |= (part & (2**bits - 1)) << (bits * place)
    return packed


def _ggml_blocks(codes: Array, scales: Array, bits: int | None) -> Array:
    """A float16 scale, then the codes. With 4 bits they are raised by 8, and the second half is in the high bits."""
    blocks = codes.view(UINT8).reshape(scales.size, -1)
    if bits:
        low, high = np.split(blocks, 2, axis=1)
        blocks = ((low & 15) | (high << 4)) ^ 0x88
    return np.concatenate([scales.reshape(-1, 1).view(UINT8), blocks], axis=1).ravel()
