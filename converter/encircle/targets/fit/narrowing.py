"""Takes int64 out of a graph wherever that provably changes no result."""

from encircle.analysis.intervals import EXACT_IN_FLOAT16, interval_of
from encircle.errors import Cure
from encircle.ir import INT32, INT64, Builder, DType, Graph, Op, Value
from encircle.ir.graph import Narrowing
from encircle.ir.operators import Effect, Role
from encircle.ir.roles import data_operands, effect_of, is_quantized, results_with
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.decompositions.casts import convert
from encircle.targets.fit.retyping import in_type, is_exact_in, redo_with
from encircle.targets.spec.target import Target

_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")


def decide_narrowing(graph: Graph, *, is_allowed: bool) -> None:
    """Record where `fit` may give up int64 without a proof: everywhere if it `is_allowed`, else where values fit."""
    narrowing = Narrowing(is_allowed)
    if not is_allowed and any(value.dtype == INT64 for op in graph.all_ops() for value in (*op.inputs, *op.outputs)):
        from encircle.analysis.int32_fit import Int32Fit

        narrowing = Narrowing(fitting_nodes=Int32Fit(graph).nodes)
    for each in graph.walk():
        each.narrowing = narrowing


def refuse_integer_products(graph: Graph, target: Target) -> None:
    """Refuse products of 8-bit integers whose sums float16 would round. They are lowered to products of floats."""
    for op in graph.all_ops():
        is_result = op.kind == "CAST" and op.output.dtype == INT32
        if is_result and op.origin.op_type in _INTEGER_PRODUCTS and interval_of(op.output).magnitude > EXACT_IN_FLOAT16:
            raise target.refusal(
                op.origin,
                "exact form of it, as its floats may be float16",
                hint=Cure("--int32 allows that loss", int32=True),
            )


def narrow(graph: Graph) -> None:
    """Take an operator out of int64 if its numbers fit int32, or if its users only cast its result to another type."""
    wanted = {op: dtype for each in graph.walk() for op, dtype in _wanted_types(each).items()}
    stand_ins: dict[Value, Value] = {}

    def enter(b: Builder, value: Value, dtype: DType) -> Value:
        return stand_ins.get(value) or convert(b, value, dtype)

    def leave(b: Builder, result: Value) -> Value:
        placeholder = b.emit("CAST", result, dtype=INT64)
        stand_ins[placeholder] = result
        return placeholder

    def rule(b: Builder, op: Op) -> Replacement:
        if op.kind == "CAST" and op.inputs[0] in stand_ins:
            return stand_ins[op.inputs[0]]
        if op in wanted:
            return redo_with(b, op, lambda x: enter(b, x, wanted[op]), lambda y: leave(b, y))
        return in_type(b, op, INT32) if _computes_in_int64(op) and is_exact_in(op, INT32) else None

    rewrite(graph, rule)


def _computes_in_int64(op: Op) -> bool:
    if not (op.outputs and any(value.dtype == INT64 for value in op.inputs)) or effect_of(op) is Effect.OPAQUE:
        return False
    return data_operands(op)[0].dtype == INT64 and not is_quantized(op)


def _wanted_types(graph: Graph) -> dict[Op, DType]:
    """Find the int64 operators whose users all cast to one type, and which give the same if computed in that type."""
    wanted: dict[Op, DType] = {}

    def wish(user: Op, value: Value) -> DType | None:
        if user.kind == "CAST":
            return user.output.dtype
        if user.outputs and value not in data_operands(user):
            return INT32  # It is read as indices.
        return wanted.get(user)

    for op in reversed(graph.ops):
        if effect_of(op) in (Effect.MOVES, Effect.MODULAR) and _computes_in_int64(op):
            wishes = {wish(user, value) for value in results_with(op, Role.DATA) for user in value.users}
            dtype = wishes.pop() if len(wishes) == 1 else None
            if dtype is not None and _commutes(op, dtype):
                wanted[op] = dtype
    return wanted


def _commutes(op: Op, dtype: DType) -> bool:
    if any(value.constant and not interval_of(value).fits(INT32) for value in data_operands(op)):
        return False
    return dtype == INT32 or (effect_of(op) is Effect.MOVES and dtype.name in ("float32", "bool"))
