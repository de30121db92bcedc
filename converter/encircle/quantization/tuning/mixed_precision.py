"""Gives 16 bits to the activations that need them, until each output keeps the decibels that were asked for."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from encircle.ir.dtypes import INT16
from encircle.ir.graph import Graph
from encircle.quantization.calibration.job import Job, Plan
from encircle.quantization.calibration.kept_in_float import LAYERS
from encircle.quantization.calibration.plan_evaluation import measure_noise, try_plan
from encircle.quantization.calibration.sqnr import noted_part
from encircle.quantization.kernels.float_notes import shortfall_note, widening_note
from encircle.quantization.tuning.sensitivity import (
    Rounding,
    multiply_adds,
    nodes_at_fault,
    roundings,
    try_in_float,
    with_measured_gains,
)

logger = logging.getLogger("encircle")

_LEAST_COST = 0.001
"""Of all multiply-adds: what any widening is counted as."""
_LEAST_STEP = 3.0
"""The decibels that a step is meant to gain, at least."""
_RESERVE = 2.0
"""Decibels above the figure, since the samples that were set aside resemble the rest more than new ones will."""
_CAUTION = 1.0
"""Standard errors. Where a few samples get most of the noise, as at a close call, a trial is easily lucky."""
_HALVINGS = 3
_NEGLIGIBLE = 0.5


def widen_activations(graph: Graph, job: Job) -> None:
    assert job.min_decibels is not None
    search = _Search(graph, replace(job, caution=_CAUTION), job.min_decibels)
    count = 0 if search.holds(0) else search.fewest()
    job.plan = search.plan(count)
    if count:
        measure_noise(graph, job)
    kept = try_plan(graph, job, job.plan, job.bench.aside)
    work = {op: multiply_adds(op) for op in job.plan.types}
    wide = [op for op, dtype in job.plan.types.items() if dtype == INT16]
    share = sum(work[op] for op in wide) / (sum(work.values()) or 1)
    aside = len(job.bench.samples) - job.bench.learned
    graph.notes[widening_note(len({op.origin for op in wide}), share, kept, aside)] = None
    if min(_least(kept), _least(job.figures)) < job.min_decibels:
        graph.notes[shortfall_note(job.min_decibels, nodes_at_fault(graph, job, search.all))] = None


@dataclass
class _Search:
    """Over how many of the `ranked` roundings are widened. Each trial runs the model, so there are few."""

    graph: Graph
    job: Job
    asked: float
    all: list[Rounding] = field(default_factory=list)
    ranked: list[Rounding] = field(default_factory=list)
    tried: dict[int, float] = field(default_factory=dict)

    def plan(self, count: int) -> Plan:
        plan = self.job.plan.copy()
        plan.types |= {op: INT16 for rounding in self.ranked[:count] for op in rounding.ops}
        return plan

    def figure(self, count: int) -> float:
        """Of the worst output. On the samples that were set aside or on those of the summary, whichever is less."""
        if count not in self.tried:
            figures = [self._try(count, part) for part in (self.job.bench.aside, noted_part(self.job))]
            logger.debug("%d roundings widened: %s, %s", count, *figures)
            self.tried[count] = min(map(_least, figures))
        return self.tried[count]

    def holds(self, count: int) -> bool:
        return self.figure(count) >= self.asked + _RESERVE

    def fewest(self) -> int:
        """That hold. If none do, the fewest that are about as good as the best."""
        self._rank()
        left = np.cumsum([0, *(rounding.harm for rounding in reversed(self.ranked))])[::-1]
        low = high = 0
        while not self.holds(high) and high < len(self.ranked):
            step = max(self.asked + _RESERVE - self.figure(high), _LEAST_STEP) * math.sqrt(len(self.tried))
            low, high = high, max(int(np.argmax(left <= left[high] * 10 ** (-step / 10))), high + 1)
        if not self.holds(high):
            best = max(map(self.figure, self.tried))
            enough = max(best - _NEGLIGIBLE, self.asked if best >= self.asked else -math.inf)
            return min(count for count in self.tried if self.figure(count) >= enough)
        for _ in range(_HALVINGS):
            if self.figure(high) > self.asked + _RESERVE + 1:
                middle = (low + high) // 2
                low, high = (low, middle) if self.holds(middle) else (middle, high)
        return high

    def _try(self, count: int, part: slice) -> dict[str, float]:
        """Layers in int16 run in float here, on their rounded weights: that gives the same, tens of times sooner."""
        plan = self.plan(count)
        wide = [op for op, dtype in plan.types.items() if dtype == INT16 and op.kind in LAYERS]
        return try_in_float(self.graph, self.job, plan, wide, part)

    def _rank(self) -> None:
        """By harm for each multiply-add that would get 16 bits."""
        total = sum(map(multiply_adds, self.job.plan.types)) or 1
        self.all = roundings(self.graph, self.job)
        weighed = with_measured_gains(self.graph, self.job, self.all)
        self.ranked = sorted(
            (rounding for rounding in weighed if rounding.harm and not rounding.obstacle),
            key=lambda rounding: -rounding.harm / (_LEAST_COST + sum(map(multiply_adds, rounding.ops)) / total),
        )


def _least(figures: Mapping[str, float]) -> float:
    return min(figures.values(), default=math.inf)
