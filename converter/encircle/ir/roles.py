"""Selects an operator's inputs and results by their roles in its row, and states the types that its kernel needs."""

from encircle.ir.dtypes import DType
from encircle.ir.graph import Op, Value
from encircle.ir.operators import OPERATORS, Effect, Role

CONTROL_FLOW = ("IF", "WHILE")


def _positions(role: Role, roles: tuple[Role, ...], count: int) -> list[int]:
    if not roles:
        return list(range(count)) if role is Role.DATA else []
    all_roles = roles + (Role.DATA,) * (count - len(roles))
    return [position for position in range(count) if all_roles[position] is role]


def input_positions(op: Op, role: Role) -> list[int]:
    """Return the positions of the inputs with this role. Computed attributes among the inputs have none."""
    return _positions(role, OPERATORS[op.kind].inputs, len(op.inputs) - len(op.computed))


def results_with(op: Op, role: Role) -> list[Value]:
    return [op.outputs[position] for position in _positions(role, OPERATORS[op.kind].results, len(op.outputs))]


def effect_of(op: Op) -> Effect:
    return OPERATORS[op.kind].effect


def index_operands(op: Op) -> list[Value]:
    return [op.inputs[position] for position in input_positions(op, Role.INDICES)]


def data_operands(op: Op) -> list[Value]:
    return [op.inputs[position] for position in input_positions(op, Role.DATA)]


def data_types(op: Op) -> list[DType]:
    """Return the types that the operator's kernel must have."""
    if effect_of(op) is Effect.OPAQUE:
        return [value.dtype for value in (*data_operands(op), *op.outputs)]
    return [value.dtype for value in data_operands(op)[:1]]


def rank_of(op: Op) -> int:
    return max([len(value.shape) for value in op.inputs + op.outputs])


def is_quantized(op: Op) -> bool:
    """Return whether `op` meets quantized tensors. It was then chosen for the target, and is left as it is."""
    return op.kind in ("QUANTIZE", "DEQUANTIZE") or any(value.quantization for value in op.inputs + op.outputs)
