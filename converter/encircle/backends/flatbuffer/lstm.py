"""The tensors that TFLite's LSTM has beyond those of the IR."""

from encircle.ir.dtypes import FLOAT32, INT16
from encircle.ir.graph import Op, Quantization, Value
from encircle.ir.operators.recurrent import GATES

_ABSENT = -1
_MOST_CELL_BITS = 6
"""Before the binary point. LiteRT's integer kernel takes no more."""


def states(op: Op) -> list[Value]:
    """The last output and the cell, which are variables. A step adds less than 1 to the cell."""
    steps, *shape = op.output.shape
    hidden, cell = (Value(op.output.dtype, tuple(shape)) for _ in range(2))
    if op.output.quantization:
        bits = min(steps.bit_length(), _MOST_CELL_BITS) if isinstance(steps, int) else _MOST_CELL_BITS
        hidden.quantization = op.output.quantization
        cell.dtype, cell.quantization = INT16, Quantization((2.0 ** (bits - 15),), (0,))
    return [hidden, cell]


def intermediates(op: Op) -> list[Value]:
    """Empty tensors that carry scales. Only the last is read, since no gate is normalized."""
    if not op.output.quantization:
        return []
    hidden = Value(op.output.dtype, (0,))
    hidden.quantization = op.output.quantization
    return [*(Value(FLOAT32, (0,)) for _ in range(GATES)), hidden]


def all_inputs(own: list[int], variables: list[int]) -> list[int]:
    """The places of all 24 inputs. Peepholes, a projection and the gates' normalization are absent."""
    return [*own[:-GATES], *[_ABSENT] * 3, *own[-GATES:], *[_ABSENT] * 2, *variables, *[_ABSENT] * GATES]
