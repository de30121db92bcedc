"""Finds the wide integers that fit int32 by nature, because they are indices, sizes or masks.

The uses of a value are followed backward, and what they say goes forward again through the interval analysis. Unlike
an interval, this is no proof for every input, so it only allows int32 where a target has no exact form.

A value fits if it is an index somewhere, since the table's size then bounds it everywhere; if it serves only as an
index or a size; if it is a mask or a loop's counter; or if it is computed from such values within int32. One that Mod,
Div or Clip reduces before it indexes does not fit: it may be a hash or a timestamp.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from encircle.analysis.intervals import UNBOUNDED, Interval, Intervals
from encircle.analysis.reach import looking_through
from encircle.ir import INT32, INT64, Graph, Op, Origin, Value, dims, is_integer
from encircle.ir.dims import INT32_MAX
from encircle.ir.dtypes import UINT32, UINT64, highest, lowest
from encircle.ir.operators import KEEPING_ALL, Effect
from encircle.ir.operators.elementwise import COMPARISONS
from encircle.ir.roles import data_operands, effect_of, index_operands

WIDE = (INT64, UINT32, UINT64)
_ANY_INT32 = Interval(-INT32_MAX - 1, INT32_MAX)
_BITS = Interval(0, 1)


class Int32Fit:
    """Analyses a graph as it was lowered, while each operator still belongs to one ONNX node."""

    def __init__(self, graph: Graph) -> None:
        self._uses = _Uses(graph)
        self._fitting: set[Value] = set()
        self._verdicts: dict[Origin, bool] = {}
        self._follow(graph, [_whole_type(value) for value in graph.inputs])

    def fits(self, value: Value) -> bool:
        if value.dtype not in WIDE:
            return True
        return self._uses.proven.of(value).fits(INT32) if value.constant else value in self._fitting

    @property
    def nodes(self) -> frozenset[Origin]:
        """These nodes have wide integers, and give the same results in int32."""
        return frozenset(origin for origin, fits in self._verdicts.items() if fits)

    def _follow(self, graph: Graph, given: Sequence[Interval]) -> list[Interval]:
        """Return the intervals of the graph's outputs, from those of its inputs."""
        intervals = Intervals()
        for value, interval in zip(graph.inputs, given, strict=True):
            self._settle(intervals, value, interval)
        for op in graph.ops:
            results = self._follow_subgraphs(op, intervals) if op.graphs else None
            for position, value in enumerate(op.outputs):
                if value.dtype in WIDE:
                    self._settle(intervals, value, results[position] if results else intervals.of(value))
            if any(value.dtype in WIDE for value in (*op.inputs, *op.outputs)):
                self._verdicts[op.origin] = self._verdicts.get(op.origin, True) and self._is_exact(op)
        return [intervals.of(value) if value.dtype in WIDE else _whole_type(value) for value in graph.outputs]

    def _settle(self, intervals: Intervals, value: Value, found: Interval) -> None:
        if is_integer(value.dtype):
            limits = _ANY_INT32 if value in self._uses.serving else found
            found = found.clamped(*self._uses.bounds.get(value, limits))
            intervals.assume(value, found)
            if found.fits(INT32):
                self._fitting.add(value)

    def _follow_subgraphs(self, op: Op, intervals: Intervals) -> list[Interval]:
        given = [intervals.of(value) if is_integer(value.dtype) else _whole_type(value) for value in op.inputs]
        if op.kind == "IF":
            branches = [self._follow(graph, given[1:]) for graph in op.graphs]
            return [Interval.around([*one, *other]) for one, other in zip(*branches, strict=True)]
        # The state fits by induction: it does at the start, and each step keeps it so.
        condition, body = op.graphs
        assumed = list(map(_assumed_state, given, body.inputs, body.outputs))
        self._follow(condition, assumed)
        stepped = self._follow(body, assumed)
        if all(after.fits(INT32) or not before.fits(INT32) for before, after in zip(assumed, stepped, strict=True)):
            return assumed
        self._verdicts |= {inner.origin: False for graph in op.graphs for inner in graph.all_ops()}
        self._verdicts[op.origin] = False
        return [_whole_type(value) for value in op.outputs]

    def _is_exact(self, op: Op) -> bool:
        """Return whether `op` gives the same results in int32. The operands of a modular one need not fit for that."""
        operands = [] if effect_of(op) in (Effect.MOVES, Effect.MODULAR) else data_operands(op)
        if effect_of(op) is Effect.ORDERS:  # A constant there is only a limit.
            operands = [value for value in operands if not value.constant]
        return all(map(self.fits, (*operands, *op.outputs)))


class _Uses:
    """Says what the uses of each integer tell about it."""

    def __init__(self, graph: Graph) -> None:
        self.proven = Intervals()
        self.bounds: dict[Value, Interval] = {}
        """These values are indices somewhere, or masks, so their bounds hold wherever else they are used."""
        self.serving: set[Value] = set()
        """These values serve only as indices or sizes."""
        loops = [op for op in graph.all_ops() if op.kind == "WHILE"]
        self._handed_on = {
            x for op in loops for position, x in enumerate(op.graphs[1].inputs) if _is_captured(op, position)
        }
        """A loop's body gives these inputs back only so that its next step can read them."""
        for each in reversed(list(graph.walk())):
            for value in (*(value for op in reversed(each.ops) for value in op.outputs), *each.inputs):
                if is_integer(value.dtype):
                    self._judge(value)
            self.bounds |= {x: _BITS for x in each.inputs if is_integer(x.dtype) and self._is_mask(x, each)}

    def _judge(self, value: Value) -> None:
        bounds = list(filter(None, (self._bound(value, user) for user in value.users)))
        if bounds:
            self.bounds[value] = min(bounds, key=lambda bound: bound.magnitude)
        uses = [user for user in self._readers(value) if not self._is_neutral(value, user)]
        if uses and all(self._serves(value, user) for user in uses):
            self.serving.add(value)

    def _bound(self, value: Value, user: Op) -> Interval | None:
        """Return the interval outside which `value` would make `user`, or an operator after it, fail."""
        if not user.outputs or user.graphs:
            return None
        if value in index_operands(user):
            size = user.inputs[0].shape[user.attrs["axis"]] if user.kind == "GATHER" else INT32_MAX
            return Interval.symmetric(min(dims.bounds(size)[1], INT32_MAX))
        after = self.bounds.get(user.output)
        if _is_cast_of_indices(user):
            wraps = [self.proven.of(op.inputs[1]) for op in user.output.users if _wraps_indices(op, user)]
            return Interval.symmetric(wraps[0].magnitude) if wraps else after or _ANY_INT32
        if after is None or (user.kind in KEEPING_ALL and value not in data_operands(user)):
            return None
        if user.kind in KEEPING_ALL or (user.kind == "CAST" and user.output.dtype.itemsize >= value.dtype.itemsize):
            return after
        if user.kind in ("ADD", "SUB"):
            other = user.inputs[1] if value is user.inputs[0] else user.inputs[0]
            bound = Interval.symmetric(after.magnitude + self.proven.of(other).magnitude)
            return bound if bound.fits(INT32) else None
        return None

    def _serves(self, value: Value, user: Op) -> bool:
        """Return whether `user` takes `value` as an index or a size, or makes one of it without dropping high bits."""
        if user.graphs:
            inner = [x for x in _passed_in(value, user) if x is None or self._readers(x)]
            return all(x is not None and self._is_index(x) for x in inner)
        if not user.outputs:
            return user.kind == "NAME_VALUES"
        if value not in data_operands(user):
            return True
        if user.kind in COMPARISONS:
            return any(_holds_positions(other) for other in user.inputs if other is not value)
        if user.kind == "CAST" and is_integer(user.output.dtype):
            return user.output.dtype.itemsize <= INT32.itemsize or self._is_index(user.output)
        passes_on = effect_of(user) in (Effect.MOVES, Effect.MODULAR) or user.kind == "REDUCE_MAX"
        return passes_on and all(self._is_index(result) for result in user.outputs if result.users)

    def _readers(self, value: Value) -> list[Op]:
        ignored = ("NAME_SHAPE", "RETURN") if value in self._handed_on else ("NAME_SHAPE",)
        return [user for user in value.users if user.kind not in ignored]

    def _is_index(self, value: Value) -> bool:
        return value in self.serving or value in self.bounds

    def _is_neutral(self, value: Value, user: Op) -> bool:
        """Return whether `user` only tests the sign or a special value such as the id of padding, as for indices."""
        if user.kind not in COMPARISONS:
            return False
        other = user.inputs[1] if value is user.inputs[0] else user.inputs[0]
        if other.scalar is None:
            return False
        return other.scalar == 0 or (user.kind in ("EQUAL", "NOT_EQUAL") and abs(other.scalar) <= INT32_MAX)

    def _is_mask(self, x: Value, graph: Graph) -> bool:
        """Return whether `x` is tested as a truth value, and otherwise only moved, cast, counted or multiplied in."""
        copies, is_tested = {x}, False
        for op in graph.ops:
            others = [value for value in op.inputs if value not in copies]
            if len(others) == len(op.inputs) or op.kind == "NAME_SHAPE":
                continue
            if op.graphs:
                inner = [y for value in copies.intersection(op.inputs) for y in _passed_in(value, op)]
                if any(y is None or (self._readers(y) and self.bounds.get(y) != _BITS) for y in inner):
                    return False
                is_tested = is_tested or any(y is not None and self._readers(y) for y in inner)
            elif self._tests_truth(op, others):
                is_tested = True
            elif op.kind == "CAST" or (op.kind == "MUL" and not others):
                copies.add(op.output)
            elif op.outputs and effect_of(op) is Effect.MOVES:
                copies.update(op.outputs if copies.intersection(data_operands(op)) else ())
            elif op.kind not in ("SUM", "CUMSUM") and (op.kind != "MUL" or others[0].scalar is not None):
                return False
        return is_tested and copies.isdisjoint(set(graph.outputs) - self._handed_on)

    def _tests_truth(self, op: Op, others: Sequence[Value]) -> bool:
        """Return whether `op` tests a mask.

        Exporters write `mask != 0`, `mask == 1`, `1 - mask`, `(mask - 1) * fill` and `causal + mask == 0`.
        """
        if len(others) != 1:
            return False
        if op.kind == "ADD":
            return all(user.kind == "EQUAL" and user.inputs[1].scalar == 0 for user in op.output.users)
        if op.kind == "SUB":
            is_scaled_up = all(user.kind == "MUL" and _has_large_factor(user) for user in op.output.users)
            return self.proven.of(others[0]) == (1, 1) and (others[0] is op.inputs[0] or is_scaled_up)
        return op.kind in ("EQUAL", "NOT_EQUAL") and self.proven.of(others[0]) in ((0, 0), (1, 1))


def _whole_type(value: Value) -> Interval:
    return Interval(lowest(value.dtype), highest(value.dtype)) if is_integer(value.dtype) else UNBOUNDED


def _has_large_factor(product: Op) -> bool:
    return any(abs(factor.scalar or 0) > 1 for factor in product.inputs)


def _is_cast_of_indices(op: Op) -> bool:
    """Return whether a lowering has cast ONNX's indices or sizes to int32. The source's own cast may drop bits."""
    narrows = op.kind == "CAST" and (op.inputs[0].dtype, op.output.dtype) == (INT64, INT32)
    return narrows and op.origin.op_type not in ("", "Cast", "CastLike", "Pow")


def _wraps_indices(op: Op, cast: Op) -> bool:
    """Return whether `op` is the remainder by which a lowering turns negative indices into positive ones."""
    return op.kind == "FLOOR_MOD" and op.origin == cast.origin and op.inputs[0] is cast.output


def _holds_positions(x: Value) -> bool:
    """Return whether `x` counts 0, 1, 2 and so on. What is compared with that is a length or an index."""
    x = looking_through(x, "BROADCAST_TO", "CAST", "RESHAPE", "TILE", "TRANSPOSE")
    if counted := x.made_by("RANGE"):
        return counted.inputs[0].scalar == 0 and counted.inputs[2].scalar == 1
    if not x.is_constant:
        return False
    numbers = np.unique(x.array)
    return numbers.size > 1 and np.array_equal(numbers, np.arange(numbers.size))


def _passed_in(value: Value, op: Op) -> Iterator[Value | None]:
    """Yield what stands for `value` in the subgraphs of `op`, and None where it starts a loop's changing state."""
    passed = op.inputs[1:] if op.kind == "IF" else op.inputs
    for position in (position for position, each in enumerate(passed) if each is value):
        if op.kind == "WHILE" and not _is_captured(op, position):
            yield None
        yield from (graph.inputs[position] for graph in op.graphs)


def _is_captured(loop: Op, position: int) -> bool:
    body = loop.graphs[1]
    return body.outputs[position] is body.inputs[position] and not loop.outputs[position].users


def _assumed_state(start: Interval, before: Value, after: Value) -> Interval:
    """Return the interval that a loop's state is assumed to keep. One that counts the steps stays within int32."""
    if after is before:
        return start
    if before.dtype not in WIDE or not start.fits(INT32):
        return _whole_type(before)
    step = after.made_by("ADD", "SUB")
    counts_steps = step and step.inputs[0] is before and step.inputs[1].scalar in (1, -1)
    return Interval.symmetric(INT32_MAX - 1) if counts_steps else _ANY_INT32
