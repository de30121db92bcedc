"""Widens the most sensitive activations to int16 or to float, until each output reaches the SQNR target."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from encircle.errors import Caution
from encircle.fidelity.bar import list_sqnr
from encircle.ir import INT16, Graph
from encircle.quantization import heuristics
from encircle.quantization.calibration.operator_selection import LAYERS
from encircle.quantization.calibration.sqnr import measure_sqnr, metric_of_plan, sqnr_of_plan
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.tuning.float_layers import multiply_adds
from encircle.quantization.tuning.float_widening import FloatWidening, hybrid_candidates, with_hybrid_kernels
from encircle.quantization.tuning.sensitivity import (
    Sensitivity,
    estimate_sensitivities,
    noisiest_nodes,
    scaled_to_outputs,
    sqnr_with_float_ops,
)

logger = logging.getLogger("encircle")


def widen_activations(graph: Graph, calib: Calibration) -> None:
    """Widen the plan where needed, and note how much was widened and what that gives."""
    target, runner, narrow = calib.sqnr_target, calib.runner, calib.plan
    assert target is not None
    if calib.widens_to_float:
        slow_kinds = calib.target.mixed.slow_in_int8
        slow = [op for op, dtype in narrow.types.items() if op.kind in slow_kinds or dtype == INT16]
        calib.plan = FloatWidening(graph, calib).plan(slow)
    search = _Search(graph, replace(calib, standard_errors=heuristics.SQNR_STANDARD_ERRORS), target)
    calib.plan = search.with_faster_layers(0 if search.suffices(0) else search.fewest())
    if calib.plan.types != narrow.types:
        measure_sqnr(graph, calib)
    held_out = sqnr_of_plan(graph, calib, calib.plan, runner.held_out)
    wide_type = calib.target.mixed.widen_to
    note = f"{wide_type} activations in {_widened_part(calib.plan)}"
    if held_out and runner.fitting_count < len(runner.samples):
        note += f"; SQNR on {len(runner.held_out)} held-out samples: {list_sqnr(held_out)}"
    graph.note(note)
    if not calib.metric and min(_worst(held_out), _worst(calib.sqnr)) < target:
        nodes = ", ".join(map(str, noisiest_nodes(graph, calib, search.estimates)))
        graph.note(
            Caution(
                f"warning: {target:g} dB is out of reach, and more {wide_type} would gain nothing; "
                f"most noise is left at {nodes}"
            )
        )


def _widened_part(plan: Plan) -> str:
    wide = [*plan.widened, *(op for op, dtype in plan.types.items() if dtype == INT16)]
    if not wide:
        return "no node"
    fraction = sum(map(multiply_adds, wide)) / (sum(map(multiply_adds, (*plan.types, *plan.widened))) or 1)
    return f"{len({op.origin for op in wide})} of the nodes, with {fraction:.0%} of the multiply-adds"


class _Search:
    """Searches for how many of the `ranked` tensors to widen. Each trial runs the model, so it makes few."""

    def __init__(self, graph: Graph, calib: Calibration, target: float) -> None:
        self.graph, self.calib, self.target = graph, calib, target
        self.aim = target + heuristics.SQNR_RESERVE
        self.estimates: list[Sensitivity] = []
        self.ranked: list[Sensitivity] = []
        self.trials: dict[int, float] = {}
        self.to_float = FloatWidening(graph, calib) if calib.widens_to_float else None

    def plan(self, count: int) -> Plan:
        ops = [op for tensor in self.ranked[:count] for op in tensor.ops]
        if self.to_float:
            return self.to_float.plan(ops)
        plan = self.calib.plan.copy()
        plan.types |= dict.fromkeys(ops, INT16)
        return plan

    def sqnr(self, count: int) -> float:
        if count not in self.trials:
            self.trials[count] = self._measure(self.plan(count))
            logger.debug("%d tensors widened: %.1f dB", count, self.trials[count])
        return self.trials[count]

    def _measure(self, plan: Plan) -> float:
        """Return the SQNR of the worst output, on the held-out samples or on the first few, whichever is lower."""
        graph, calib = self.graph, self.calib
        if calib.metric:  # It only says whether a plan suffices, so the search takes its shortest strides.
            is_met = metric_of_plan(graph, calib, plan) >= calib.metric.minimum
            return math.inf if is_met else self.aim - heuristics.MIN_SEARCH_STRIDE
        subsets = calib.runner.held_out, calib.runner.first_few
        if self.to_float:
            return min(_worst(sqnr_of_plan(graph, calib, plan, subset)) for subset in subsets)
        # int16 layers run in float on their rounded weights, which gives the same tens of times sooner.
        wide = [op for op, dtype in plan.types.items() if dtype == INT16 and op.kind in LAYERS]
        return min(_worst(sqnr_with_float_ops(graph, calib, plan, wide, subset)) for subset in subsets)

    def with_faster_layers(self, count: int) -> Plan:
        """Return the plan for `count`, with hybrid kernels for as many of its float layers as the aim allows."""
        plan = self.plan(count)
        layers = hybrid_candidates(self.calib, plan) if self.suffices(count) else []
        low, high, middle = 0, len(layers), len(layers)
        for _ in range(heuristics.MAX_BISECTIONS):
            if low < middle:
                sqnr = self._measure(with_hybrid_kernels(plan, layers[:middle]))
                logger.debug("%d hybrid layers: %.1f dB", middle, sqnr)
                low, high = (middle, high) if sqnr >= self.aim else (low, middle)
                middle = (low + high) // 2
        return with_hybrid_kernels(plan, layers[:low])

    def suffices(self, count: int) -> bool:
        return self.sqnr(count) >= self.aim

    def fewest(self) -> int:
        """Return about the fewest tensors to widen that meet the aim, or else the fewest that come near the best."""
        self._rank()
        noise_left = np.cumsum([0, *(tensor.noise for tensor in reversed(self.ranked))])[::-1]
        low = high = 0
        while not self.suffices(high) and high < len(self.ranked):
            # The estimates have been too hopeful so far, so each stride is longer than they call for.
            stride = max(self.aim - self.sqnr(high), heuristics.MIN_SEARCH_STRIDE) * math.sqrt(len(self.trials))
            estimate = int(np.argmax(noise_left <= noise_left[high] * 10 ** (-stride / 10)))
            low, high = high, max(estimate, high + 1)
        if not self.suffices(high):
            best = max(self.trials.values())
            enough = best - heuristics.SQNR_TOLERANCE
            if best >= self.target:
                enough = max(enough, self.target)
            return min(count for count, sqnr in self.trials.items() if sqnr >= enough)
        for _ in range(heuristics.MAX_BISECTIONS):
            if self.sqnr(high) > self.aim + heuristics.MAX_OVERSHOOT:
                middle = (low + high) // 2
                low, high = (low, middle) if self.suffices(middle) else (middle, high)
        return high

    def _rank(self) -> None:
        """Rank the tensors that can be widened by their noise for each multiply-add that would be widened."""
        total = sum(map(multiply_adds, self.calib.plan.types)) or 1

        def benefit(tensor: Sensitivity) -> float:
            return tensor.noise / (heuristics.MIN_WIDENING_COST + sum(map(multiply_adds, tensor.ops)) / total)

        self.estimates = estimate_sensitivities(self.graph, self.calib)
        measured = scaled_to_outputs(self.graph, self.calib, self.estimates)
        self.ranked = sorted((each for each in measured if each.noise and not each.obstacle), key=benefit, reverse=True)


def _worst(sqnr: Mapping[str, float]) -> float:
    return min(sqnr.values(), default=math.inf)
