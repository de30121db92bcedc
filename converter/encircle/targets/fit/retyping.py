"""Computes an operator in another type, with the same result."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from encircle.analysis.intervals import interval_of, unwrapped_interval
from encircle.errors import UnsupportedError
from encircle.ir import FLOAT32, INT32, INT64, Builder, DType, Op, Value, is_float, is_integer
from encircle.ir.dtypes import UINT32, UINT64, highest, holds, lowest
from encircle.ir.operators import OPERATORS, Effect, Role
from encircle.ir.operators.elementwise import COMPARISONS
from encircle.ir.roles import data_operands, effect_of, index_operands, input_positions, results_with
from encircle.passes.rewriting import Replacement, Rule
from encircle.targets.decompositions.casts import INT32_HINT, MAY_NOT_FIT, bitcast, convert, may_narrow
from encircle.targets.spec.target import Target

Change = Callable[[Value], Value]
_DIGIT_BITS = 21


def redo_with(b: Builder, op: Op, enter: Change, leave: Change) -> list[Value]:
    """Emit `op` again, with `enter` applied to its data operands and `leave` to its data results."""
    positions, results = set(input_positions(op, Role.DATA)), results_with(op, Role.DATA)
    inputs = [enter(value) if position in positions else value for position, value in enumerate(op.inputs)]
    return [leave(new) if old in results else new for old, new in zip(op.outputs, b.redo(op, *inputs), strict=True)]


def with_int32_indices(b: Builder, op: Op) -> Replacement:
    """Emit `op` with int32 indices. That loses nothing, since an index beyond int32 would be outside any tensor."""
    [indices], data = index_operands(op), input_positions(op, Role.DATA)
    return b.redo(op, *(x if position in data else convert(b, indices, INT32) for position, x in enumerate(op.inputs)))


def in_type(b: Builder, op: Op, dtype: DType) -> list[Value]:
    """Compute `op` in `dtype`. The cast back to its own type wraps around, as ONNX's arithmetic does."""
    own = data_operands(op)[0].dtype

    def leave(result: Value) -> Value:
        if op.kind == "UNSORTED_SEGMENT_MAX" and holds(dtype, own):
            result = b.clip(result, lowest(own), highest(own))  # An empty segment holds the type's lowest number.
        return b.cast(b.cast(result, INT32) if is_float(dtype) and is_integer(own) else result, own)

    return redo_with(b, op, lambda value: convert(b, value, dtype), leave)


def is_exact_in(op: Op, dtype: DType) -> bool:
    operands = data_operands(op)
    if is_float(operands[0].dtype):  # float16 and float64 occur only at the model's inputs and outputs.
        return dtype == FLOAT32 and effect_of(op) is Effect.MOVES
    if is_integer(dtype) and holds(dtype, operands[0].dtype):
        return True
    if not all(interval_of(value).fits(dtype) for value in operands):
        return False
    return op.kind == "WHERE" or (unwrapped_interval(op).fits(dtype) and not (is_float(dtype) and op.kind == "MEAN"))


def exact_retypings(op: Op, target: Target, among: Sequence[DType] = (INT32, FLOAT32, INT64)) -> Iterator[Rule]:
    """Yield a rule for each type that the target's kernel has and in which `op` is exact."""
    own = data_operands(op)[0].dtype
    if effect_of(op) is Effect.OPAQUE or own == FLOAT32:
        return
    for dtype in among:
        if dtype in target.operators[op.kind].types and dtype in target.tensors.types and is_exact_in(op, dtype):
            yield functools.partial(in_type, dtype=dtype)
    if own == UINT64:
        yield as_signed


def widened(b: Builder, op: Op) -> Replacement:
    """Compute uint32 in int64. The kernel may lack that too, but the decompositions can work with it."""
    if effect_of(op) is Effect.OPAQUE or data_operands(op)[0].dtype != UINT32:
        return None
    return in_type(b, op, INT64)


def as_signed(b: Builder, op: Op) -> Replacement:
    """Compute uint64 on the same bits as int64. Flipping the top bit makes the two sort alike."""
    if effect_of(op) not in (Effect.MOVES, Effect.MODULAR, Effect.ORDERS) and op.kind not in ("POW", "WHERE"):
        return None

    def flip(x: Value) -> Value:
        return b.add(x, lowest(INT64)) if effect_of(op) is Effect.ORDERS else x

    return redo_with(b, op, lambda x: flip(bitcast(b, x, INT64)), lambda y: bitcast(b, flip(y), UINT64))


def in_digits(b: Builder, op: Op) -> Replacement:
    """Move wide integers in two or three parts, each of which float32 holds exactly."""
    dtype = data_operands(op)[0].dtype if effect_of(op) is Effect.MOVES else None
    if dtype is None or dtype not in (INT32, INT64):
        return None
    rests = {value: value for value in data_operands(op)}
    totals: list[Value] = []
    for shift in reversed(range(0, 8 * dtype.itemsize - 1, _DIGIT_BITS)):
        unit = 1 << shift
        digits = {value: b.cast(b.mul(b.cast(rest, FLOAT32), 1 / unit), dtype) for value, rest in rests.items()}
        rests = {value: b.sub(rest, b.mul(digits[value], unit)) for value, rest in rests.items()}
        floats = {value: b.cast(digit, FLOAT32) for value, digit in digits.items()}
        parts = [b.mul(part, unit) for part in redo_with(b, op, floats.__getitem__, lambda y: b.cast(y, dtype))]
        totals = list(map(b.add, totals, parts)) if totals else parts
    return totals


def in_halves(b: Builder, op: Op) -> Replacement:
    """Move int64 as two int32, for a target that has no kernel to move it and must not use floats."""
    if effect_of(op) is not Effect.MOVES or data_operands(op)[0].dtype != INT64:
        return None
    lows = {value: b.cast(value, INT32) for value in data_operands(op)}

    def high(value: Value) -> Value:
        # No division is needed: h * 2**32 equals -h modulo 2**32 + 1.
        negated = b.binary("FLOOR_MOD", b.sub(value, b.cast(lows[value], INT64)), 2**32 + 1)
        return b.cast(b.sub(b.binary("FLOOR_MOD", b.sub(2**31, negated), 2**32 + 1), 2**31), INT32)

    moved = (redo_with(b, op, half, lambda y: b.cast(y, INT64)) for half in (lows.__getitem__, high))
    return [b.add(lower, b.mul(upper, 2**32)) for lower, upper in zip(*moved, strict=True)]


def narrowed(b: Builder, op: Op, *, exact: bool) -> Replacement:
    """Compute int64 in int32. Without a proof that it fits, `Graph.narrowing` must allow it, and `exact` be false."""
    operands = data_operands(op)
    if effect_of(op) is Effect.OPAQUE or operands[0].dtype != INT64:
        return None
    wide = [value for value in operands if not interval_of(value).fits(INT32)]
    constants = [value for value in wide if value.constant]
    if constants and wide == constants and (saturated := _saturated(b, op, constants[0])):
        return saturated
    if not is_exact_in(op, INT32) and (exact or not may_narrow(b, op.origin)):
        return None
    if not constants:
        return in_type(b, op, INT32)
    if (saturated := _saturated(b, op, constants[0])) is None:
        raise UnsupportedError(_beyond_int32(constants[0]), node=op.origin)
    return saturated


def _beyond_int32(constant: Value) -> str:
    name = f"constant '{constant.name}'" if constant.name else "a constant"
    return f"{name} holds {max(interval_of(constant), key=abs)}, which does not fit int32"


def _saturated(b: Builder, op: Op, constant: Value) -> Replacement:
    """Compute in int32 although a constant does not fit, if that constant is only a limit or is only compared with."""
    if not constant.is_constant or op.kind not in (*COMPARISONS, "MINIMUM", "MAXIMUM"):
        return None
    limited = np.clip(constant.array, lowest(INT32), highest(INT32))
    inputs = [b.constant(limited, INT32) if value is constant else convert(b, value, INT32) for value in op.inputs]
    if op.kind in COMPARISONS:
        compare = OPERATORS[op.kind].evaluate
        assert compare
        answers = compare(*(constant.array if value is constant else 0 for value in op.inputs))
        is_beyond = limited != constant.array
        compared = b.binary("LOGICAL_AND", b.redo(op, *inputs)[0], ~is_beyond)
        return b.binary("LOGICAL_OR", compared, is_beyond & answers)
    only_bounds = constant.array >= limited if op.kind == "MINIMUM" else constant.array <= limited
    return b.cast(b.redo(op, *inputs)[0], INT64) if only_bounds.all() else None


def retype_control_flow(b: Builder, op: Op, target: Target) -> Replacement:
    """Pass integers of a type that the target lacks into and out of the subgraphs as int32."""
    kernel = target.operators.get(op.kind)

    def carrier(dtype: DType) -> DType:
        is_lacking = kernel and not (dtype in kernel.types and dtype in target.tensors.types)
        return INT32 if is_lacking and is_integer(dtype) and (dtype == INT64 or holds(INT32, dtype)) else dtype

    def carried(builder: Builder, value: Value) -> Value:
        if value.dtype == INT64 != carrier(INT64) and not interval_of(value).fits(INT32):
            if value.constant:
                raise UnsupportedError(_beyond_int32(value), node=op.origin)
            if not may_narrow(b, op.origin):
                raise target.refusal(op.origin, f"{op.kind} for int64{MAY_NOT_FIT}", hint=INT32_HINT)
        return convert(builder, value, carrier(value.dtype))

    if all(carrier(value.dtype) == value.dtype for value in op.inputs + op.outputs):
        return None
    for graph in op.graphs:
        inner = Builder(graph, op.origin)
        with graph.inserting():
            for position, old in enumerate(graph.inputs):
                if carrier(old.dtype) != old.dtype:
                    graph.inputs[position] = Value(INT32, old.shape, graph)
                    old.replace_with(inner.cast(graph.inputs[position], old.dtype))
        graph.sink.set_inputs([carried(inner, value) for value in graph.outputs])
        graph.prune()
    forms = [(carrier(value.dtype), value.shape) for value in op.outputs]
    results = b.redo(op, *(carried(b, value) for value in op.inputs), results=forms)
    op.graphs = ()  # They have a new owner, and must not be erased with this one.
    return [b.cast(new, old.dtype) for old, new in zip(op.outputs, results, strict=True)]
