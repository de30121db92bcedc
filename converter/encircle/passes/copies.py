"""An operator that changes nothing, for the passes that need a tensor in memory of its own."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Value


def copy_of(b: Builder, x: Value) -> Value:
    """By an operator that XNNPACK runs, if it runs this type. Some targets pad no more than four axes."""
    if not (x.rank and (x.dtype == FLOAT32 or x.quantization)):
        copy = b.emit("CAST", x, dtype=x.dtype)
    elif x.rank <= 4:
        copy = b.emit("PAD", x, paddings=((0, 0),) * x.rank)
    else:
        copy = b.emit("TRANSPOSE", x, perm=tuple(range(x.rank)))
    copy.quantization = x.quantization
    return copy
