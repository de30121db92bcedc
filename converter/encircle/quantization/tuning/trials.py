"""Tries changes on copies of the float graph, and keeps those that pay on the calibration data."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from encircle.errors import StageError
from encircle.ir.copying import GraphCopy
from encircle.ir.graph import Graph
from encircle.quantization.calibration.job import Job, Plan
from encircle.quantization.calibration.observations import observe
from encircle.quantization.calibration.operator_selection import choose_operators
from encircle.quantization.calibration.plan_evaluation import try_plan
from encircle.quantization.calibration.ranges import choose_ranges
from encircle.quantization.calibration.sqnr import noted_part
from encircle.quantization.kernels.availability import Offer
from encircle.quantization.kernels.qparams import reals
from encircle.quantization.tuning.activations import keep_steps

logger = logging.getLogger("encircle")

Change = Callable[[Graph, Job], bool]
"""Says whether it changed anything."""
_EXACT = 100.0


class Attempts:
    """`graph` and `job` are always the best so far, with its figures."""

    def __init__(self, graph: Graph, job: Job) -> None:
        self.graph, self.job = graph, job

    def rewrite(self, first: Change, *others: Change, least_gain: float, observe_again: bool = False) -> bool:
        """All or none of them. They are exact in float, and the first must apply.

        Unless they keep `job.observed` in step, the samples must be run again.
        """
        twin = GraphCopy(self.graph)
        graph, job = twin.graph, replace(self.job, plan=Plan(), observed=self.job.observed.on(twin))
        if not first(graph, job):
            return False
        for each in others:
            each(graph, job)
        if _lacking_kernels(graph, job) > _lacking_kernels(self.graph, job):
            return False
        if observe_again:
            observe(graph, job)
        choose_ranges(graph, job)
        choose_operators(graph, job)
        keep_steps(graph, job)  # without which the gates gain too little to be told from chance
        if not self._pays(first.__name__, graph, job, least_gain):
            return False
        self._adopt(graph)
        self.job.plan, self.job.observed, self.job.seen = job.plan, job.observed, job.seen
        return True

    def replan(self, change: Change, *, least_gain: float) -> None:
        job = replace(self.job, plan=self.job.plan.copy())
        if change(self.graph, job) and self._pays(change.__name__, self.graph, job, least_gain):
            self.job.plan = job.plan

    def _pays(self, name: str, graph: Graph, job: Job, least_gain: float) -> bool:
        try:
            figures = try_plan(graph, job, job.plan, noted_part(job))
        except StageError as error:  # a kernel refuses its new scales, and the plan so far is known to run
            logger.debug("%s: dropped, since %s", name, error)
            return False
        before, after = overall(self.job.figures), overall(figures)
        pays = after >= before + least_gain and figures.keys() == self.job.figures.keys()
        logger.debug("%s: from %.1f to %.1f dB, %s", name, before, after, "kept" if pays else "dropped")
        if pays:
            self.job.figures = figures
        return pays

    def _adopt(self, copy: Graph) -> None:
        graph = self.graph
        graph.inputs, graph.ops, graph.sink = copy.inputs, copy.ops, copy.sink
        for x in (*graph.inputs, *(y for op in graph.ops for y in op.outputs)):
            x.graph = graph
        for inner in graph.walk():
            inner.notes, inner.allowance = graph.notes, graph.allowance


def overall(figures: Mapping[str, float]) -> float:
    """The decibels of all outputs together, each scaled to the same power. The worst counts most."""
    noise = [10 ** (-max(min(figure, _EXACT), -_EXACT) / 10) for figure in figures.values()]
    return -10 * math.log10(sum(noise) / len(noise)) if noise else _EXACT


def _lacking_kernels(graph: Graph, job: Job) -> int:
    """The float operators that the target itself cannot run in integers, so that none is added for an NPU's host."""
    own = Offer(job.target.for_graph(graph), job.dtype).views[0]
    return sum(1 for op in graph.ops if reals(op) and op.outputs and not own.takes(op))
