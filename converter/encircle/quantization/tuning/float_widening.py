"""Widens operators of a plan to float on int8 weights, for a CPU or a GPU, where int16 is slower than float."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from encircle.analysis.reach import producers_of, users_of
from encircle.ir import Graph, Op, Value
from encircle.ir.compact_weights import Codes
from encircle.quantization import heuristics
from encircle.quantization.calibration.scales import PlannedQParams
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.qparams import CHANNEL_AXES, float_inputs
from encircle.quantization.tuning.float_layers import multiply_adds, static_product
from encircle.quantization.weights.rounding import to_channels


class FloatWidening:
    """Derives plans from the calibration's own, in which some of its integer kernels compute in float."""

    def __init__(self, graph: Graph, calib: Calibration) -> None:
        self.base, self.planned = calib.plan, PlannedQParams(graph, calib.plan, calib)
        self.weights: dict[Op, Codes | None] = {}

    def plan(self, ops: Iterable[Op]) -> Plan:
        """Return the plan that widens these operators, and all others that would then be slower in int8."""
        plan = self.base.copy()
        narrow = _worth_converting_for(list(plan.types), set(plan.types).difference(ops))
        for op in self.base.types:
            if op not in narrow:
                if op not in self.weights:
                    self.weights[op] = self._rounded_weights(op)
                plan.widened[op] = self.weights[op]
                del plan.types[op]
        return plan

    def _rounded_weights(self, op: Op) -> Codes | None:
        """Return the int8 weights of a layer or a lookup, in the form that leaves a layer's input as it is."""
        codes = None
        if op.kind in CHANNEL_AXES and op.inputs[1].is_constant:
            codes = self.planned.weights(op)
        elif op.kind == "GATHER" and (table := op.inputs[0].constant) and op.inputs[0].is_constant:
            is_embedding = static_product(*table.shape) >= heuristics.MIN_TABLE_SIZE
            codes = to_channels(table, op.attrs["axis"]) if is_embedding else None
        return codes and replace(codes, rounds_input=False)


def hybrid_candidates(calib: Calibration, plan: Plan) -> list[Op]:
    """Return the widened layers that a hybrid kernel would speed up, those with the most even input channels first.

    Such a kernel rounds each row of its input to 8 bits, so one huge channel leaves nothing of the others.
    """

    def is_faster(op: Op) -> bool:
        has_few_rows = op.output.is_static and static_product(*op.output.shape[:-1]) <= heuristics.MAX_HYBRID_ROWS
        return op.kind == "FULLY_CONNECTED" and has_few_rows and bool(calib.target.weight_forms(op.kind))

    def unevenness(op: Op) -> float:
        x = op.inputs[0]
        while x not in calib.observations.extremes and x.producer:  # A rearrangement has no statistics of its own.
            x = x.producer.inputs[0]
        if not (extremes := calib.observations.extremes.get(x)):
            return np.inf
        widths = extremes.high - extremes.low
        return float(widths.max()) / (float(np.median(widths)) or 1e-30)

    return sorted((op for op, codes in plan.widened.items() if codes and is_faster(op)), key=unevenness)


def with_hybrid_kernels(plan: Plan, layers: Iterable[Op]) -> Plan:
    plan = plan.copy()
    for layer in layers:
        codes = plan.widened[layer]
        plan.widened[layer] = codes and replace(codes, rounds_input=True)
    return plan


def _worth_converting_for(in_order: list[Op], narrow: set[Op]) -> set[Op]:
    """Return those of the `narrow` operators that save more time in int8 than the conversions around them take."""

    def drop_if_slower(group: Collection[Op]) -> bool:
        tensors = {x for op in group for x in _activations(op)}
        before = _conversion_cost(tensors, narrow)
        narrow.difference_update(group)
        added = before - _conversion_cost(tensors, narrow)
        if before and added >= sum(map(_saving, group)):
            return True
        narrow.update(group)
        return False

    pending = list(in_order)
    while pending:
        op = pending.pop()
        if op in narrow and drop_if_slower([op]):
            pending += _neighbours(op)
    for group in list(_connected_groups(in_order, narrow)):
        drop_if_slower(group)
    return narrow


def _saving(op: Op) -> float:
    """Estimate the time that int8 saves an operator, in float multiply-adds. Only layers gain."""
    if op.kind not in CHANNEL_AXES:
        return 0
    weights_read = static_product(*op.inputs[1].shape) if op.output.is_static else 0
    return (
        heuristics.INT8_SAVING_PER_MULTIPLY_ADD * multiply_adds(op) + heuristics.INT8_SAVING_PER_WEIGHT * weights_read
    )


def _conversion_cost(tensors: Iterable[Value], narrow: Collection[Op]) -> float:
    """Estimate the time to convert those tensors that both an int8 and a float operator touch, in multiply-adds."""
    elements = 0.0
    for x in tensors:
        ops = [op for op in (x.producer, *x.users) if op and op.outputs and op.kind != "SHAPE"]
        if len({op in narrow for op in ops}) > 1:
            elements += static_product(*x.shape)
    return heuristics.CONVERSION_COST * elements


def _activations(op: Op) -> list[Value]:
    return [x for x in (*float_inputs(op), *op.outputs) if not x.constant]


def _neighbours(op: Op) -> list[Op]:
    return [*producers_of(_activations(op)), *users_of(_activations(op))]


def _connected_groups(in_order: list[Op], ops: Collection[Op]) -> Iterator[list[Op]]:
    left = set(ops)
    for first in in_order:
        if first in left:
            left.remove(first)
            group = [first]
            for op in group:
                found = left.intersection(_neighbours(op))
                left -= found
                group += found
            yield group
