"""The inputs and results of an operator by the roles that its row gives them, and the types that its kernel needs."""

from encircle.ir.dtypes import DType
from encircle.ir.graph import Op, Value
from encircle.ir.operators import OPERATORS, Effect, Role

CONTROL_FLOW = ("IF", "WHILE")


def _places(role: Role, roles: tuple[Role, ...], count: int) -> list[int]:
    if not roles:
        return list(range(count)) if role is Role.DATA else []
    return [place for place in range(count) if (roles[place] if place < len(roles) else Role.DATA) is role]


def input_places(op: Op, role: Role) -> list[int]:
    """Settings that the last pass has computed and appended have no role."""
    return _places(role, OPERATORS[op.kind].inputs, len(op.inputs) - len(op.computed))


def results_with(op: Op, role: Role) -> list[Value]:
    return [op.outputs[place] for place in _places(role, OPERATORS[op.kind].results, len(op.outputs))]


def effect_of(op: Op) -> Effect:
    return OPERATORS[op.kind].effect


def index_operands(op: Op) -> list[Value]:
    return [op.inputs[place] for place in input_places(op, Role.INDICES)]


def data_operands(op: Op) -> list[Value]:
    return [op.inputs[place] for place in input_places(op, Role.DATA)]


def data_types(op: Op) -> list[DType]:
    """The types that the kernel must have."""
    if effect_of(op) is Effect.OPAQUE:
        return [value.dtype for value in (*data_operands(op), *op.outputs)]
    return [value.dtype for value in data_operands(op)[:1]]


def rank_of(op: Op) -> int:
    return max([len(value.shape) for value in op.inputs + op.outputs])


def is_quantized(op: Op) -> bool:
    """Such operators were chosen for the target by the quantization pass, and are left as they are."""
    return op.kind in ("QUANTIZE", "DEQUANTIZE") or any(value.quantization for value in op.inputs + op.outputs)
