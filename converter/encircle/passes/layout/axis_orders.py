"""Chooses the axis order in which each tensor is stored.

A backward sweep notes for each value its wishes: the orders that its users could take for free. A forward sweep then
runs each operator in the order that moves the fewest elements. A TRANSPOSE only changes how a stored tensor is read,
and real ones appear where an operator needs an order that is not at hand. An operator without plans gets ONNX's order,
so a missing plan costs speed, never correctness.
"""

import itertools
import math
from collections.abc import Collection, Iterable

from encircle.analysis.patterns import is_weight
from encircle.ir import Builder, Graph, Op, Value
from encircle.ir.builder import inverse
from encircle.passes.layout.plans import Order, Plan, as_it_stands, broadcasts, essence, identity, pick, planner_of

_DYNAMIC_SIZE = 32
"""A dynamic dimension counts as this size in costs."""
_CALL_COST = 64
"""Running an operator costs as much as moving this many elements."""
_MOST_WISHES = 4
_MOST_COPIES = 8
"""This many stored copies of one tensor are considered. The time grows with the square of it."""


def choose_layouts(graph: Graph) -> None:
    for each in graph.walk():
        if any(op.kind == "TRANSPOSE" for op in each.ops):
            _Sweep(each).run()


def _wishes(graph: Graph) -> dict[Value, list[Order]]:
    wishes: dict[Value, list[Order]] = {}
    for op in (graph.sink, *reversed(graph.ops)):
        wished = [order for value in op.outputs for order in wishes.get(value, ())]
        if op.kind == "TRANSPOSE":
            choices = [[pick(op.attrs["perm"], order)] for order in wished]
        else:
            planner = planner_of(op)
            plans = list(planner(op, (), wished)) if planner else []
            indifferent = planner and op.kind not in ("RESHAPE", "FULLY_CONNECTED", "SOFTMAX")
            choices = [list(plan.inputs) for plan in plans or ([] if indifferent else [as_it_stands(op)])]
        for orders in choices:
            for value, order in zip(op.inputs, orders, strict=True):
                known = wishes.setdefault(value, [])
                if order not in known and len(known) < _MOST_WISHES:
                    known.append(order)
    return wishes


def _size(value: Value) -> int:
    return math.prod(size if isinstance(size, int) else _DYNAMIC_SIZE for size in value.shape) + _CALL_COST


class _Sweep:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.b, self.wishes = graph, Builder(graph), _wishes(graph)
        self.views: dict[Value, tuple[Value, Order]] = {}
        """This maps the result of a TRANSPOSE to the start of its chain of transposes, and their joint order."""
        self.copies: dict[Value, dict[Order, Value]] = {}
        """This maps other values to the stored tensors that hold them. By default a value holds itself."""

    def run(self) -> None:
        ops, self.graph.ops, replaced = self.graph.ops, [], []
        for op in ops:
            self.b.origin = op.origin
            if op.kind == "TRANSPOSE":
                self._view(op)
            elif self._emit_cheapest(op):
                continue
            replaced.append(op)
        self.graph.sink.set_inputs([self._fetch(value, identity(value.rank)) for value in self.graph.outputs])
        for op in reversed(replaced):
            op.erase()
        self.graph.prune()

    def _view(self, op: Op) -> None:
        root, perm = self._root(op.inputs[0])
        self.views[op.output] = root, pick(perm, op.attrs["perm"])
        for order, stored in self._held(op.output).items():
            _label(stored, op.output, order)

    def _emit_cheapest(self, op: Op) -> bool:
        """Run `op` by its cheapest plan, and return whether it stays as it is."""
        plain = plan = as_it_stands(op)
        if planner := planner_of(op):
            held = list({order: None for x in op.inputs if not is_weight(x) for order in self._held(x)})
            wished = list({order: None for value in op.outputs for order in self.wishes.get(value, ())})
            if held and (op.kind == "BATCH_MATMUL" or any(order != identity(len(order)) for order in held + wished)):
                plan = self._cheapest(op, itertools.chain(planner(op, held, wished), [plain]))
        inputs = [self._fetch(*pair) for pair in zip(op.inputs, plan.inputs, strict=True)]
        if list(plan.inputs) == plain.inputs and plan.result == plain.result:
            op.set_inputs(inputs)
            self.graph.ops.append(op)
            return True
        if broadcasts(op):
            inputs = [self._aligned(x, plan.result) for x in inputs]
        for value, stored in zip(op.outputs, self.b.redo(op, *inputs, **plan.changes), strict=True):
            self.copies[value] = {plan.result: stored}
            _label(stored, value, plan.result)
        return False

    def _aligned(self, x: Value, order: Order) -> Value:
        """Give an operand with fewer axes than the result those axes of size 1 that are no longer in front."""
        missing = [position for position, axis in enumerate(order) if axis < len(order) - x.rank]
        shape = list(x.shape)
        for position in missing:
            shape.insert(position, 1)
        while len(shape) > max(x.rank, 1) and shape[0] == 1:
            del shape[0]
        return self.b.reshape(x, shape) if x.rank else x

    def _cheapest(self, op: Op, plans: Iterable[Plan]) -> Plan:
        costed = []
        for plan in plans:
            if (cost := self._cost(op, plan)) == (0, 0):
                return plan
            costed.append((cost, plan))
        return min(costed, key=lambda pair: pair[0])[1]

    def _cost(self, op: Op, plan: Plan) -> tuple[float, float]:
        """Count the elements moved in all, and those moved now. A result in an unwished order moves later."""
        needed = {(x, order) for x, order in zip(op.inputs, plan.inputs, strict=True) if not is_weight(x)}
        now = sum(_move_cost(x, order, self._held(x)) for x, order in needed)
        later = sum(_move_cost(y, plan.result, self.wishes[y]) for y in op.outputs if self.wishes.get(y))
        return now + later, now

    def _root(self, value: Value) -> tuple[Value, Order]:
        return self.views.get(value) or (value, identity(value.rank))

    def _held(self, value: Value) -> dict[Order, Value]:
        """Return the stored tensors that hold `value`, by their orders."""
        root, perm = self._root(value)
        copies = self.copies.get(root) or {identity(root.rank): root}
        if root is value and len(copies) <= _MOST_COPIES:
            return copies
        back = inverse(perm)
        return {pick(back, order): stored for order, stored in itertools.islice(copies.items(), _MOST_COPIES)}

    def _fetch(self, value: Value, order: Order) -> Value:
        """Return `value` stored in `order`, and emit a reshape or a transpose if no such tensor exists yet."""
        if value not in self.views and value not in self.copies and order == identity(value.rank):
            return value
        held = self._held(value)
        if order in held:
            return held[order]
        alike = [have for have in held if essence(have, value.shape) == essence(order, value.shape)]
        if alike:
            stored = self.b.reshape(held[alike[0]], pick(value.shape, order))
        else:
            have, first = next(iter(held.items()))
            stored = self.b.transpose(first, pick(inverse(have), order))
        root, perm = self._root(value)
        self.copies.setdefault(root, {identity(root.rank): root})[pick(perm, order)] = stored
        _label(stored, value, order)
        return stored


def _move_cost(value: Value, order: Order, others: Collection[Order]) -> float:
    if order in others:
        return 0
    alike = essence(order, value.shape) in [essence(other, value.shape) for other in others]
    return _CALL_COST / 2 if alike else _size(value)


def _label(stored: Value, value: Value, order: Order) -> None:
    if stored.name is None and value.name is not None:
        order = pick(value.order, order) if value.order else order
        stored.name, stored.order = value.name, None if order == identity(len(order)) else order
