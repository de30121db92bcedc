"""Tries the ways to more accuracy in turn on copies of the float graph, and keeps those that raise the SQNR."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from encircle.errors import StageError
from encircle.fidelity.bar import list_sqnr, ruined_parts
from encircle.fidelity.outputs import distribution_label
from encircle.ir import Graph
from encircle.ir.copying import GraphCopy
from encircle.quantization import heuristics
from encircle.quantization.calibration.operator_selection import choose_operators
from encircle.quantization.calibration.ranges import choose_ranges, observe
from encircle.quantization.calibration.sqnr import metric_of_plan, overall_sqnr, sqnr_of_plan
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.kernels.availability import IntegerSupport
from encircle.quantization.qparams import float_inputs
from encircle.quantization.tuning.activations import equalize_through_hard_swish, reuse_input_scales
from encircle.quantization.tuning.attention_centering import center_attention
from encircle.quantization.tuning.bias_correction import gptq_with_bias_correction
from encircle.quantization.tuning.equalization import equalize_channels
from encircle.quantization.tuning.float_layers import has_one_scale, is_editable
from encircle.quantization.tuning.layer_norms import fuse_rms_norms, has_fused_norm, variances_as_matmuls
from encircle.quantization.tuning.outlier_channels import separate_outlier_channels
from encircle.quantization.tuning.rotation import rotate_streams
from encircle.quantization.tuning.sensitivity import sqnr_with_float_ops

logger = logging.getLogger("encircle")

Change = Callable[[Graph, Calibration], bool]
"""It returns whether it changed anything."""


def improve_accuracy(graph: Graph, calib: Calibration, *, unfold_batch_matmul: bool) -> None:
    trials = _Trials(graph, calib)
    logger.debug("before any trial: %s", list_sqnr(calib.sqnr))

    def is_good() -> bool:
        if calib.metric:
            return trials.metric >= calib.metric.minimum
        # A distribution's figure is far lower than that of its logits, so it only has to meet the bar.
        distributions = set(map(distribution_label, calib.meanings))
        of_values = {label: sqnr for label, sqnr in calib.sqnr.items() if label not in distributions}
        meets_bar = not ruined_parts(calib.sqnr, calib.min_decibels)
        return meets_bar and overall_sqnr(of_values) >= max(heuristics.GOOD_SQNR, calib.sqnr_target or 0)

    if is_good():
        if any(is_editable(op, calib) and has_one_scale(op, calib) for op in calib.plan.types):
            trials.rewrite(equalize_channels, min_gain=0)
        return
    # The mode `mixed` always splits hard-swish, which has no int16 kernel of its own.
    gain_of_split = heuristics.MIN_GAIN_OF_ADDED_OPERATORS if calib.sqnr_target is None else -math.inf
    if not trials.rewrite(equalize_through_hard_swish, min_gain=gain_of_split):
        trials.rewrite(equalize_channels, min_gain=heuristics.MIN_GAIN_OF_FREE_CHANGE)
    for changes in _for_transformers(calib, unfold_batch_matmul):
        if is_good() or trials.rewrite(*changes, min_gain=heuristics.MIN_GAIN_OF_ADDED_OPERATORS, observe_again=True):
            break
    if not is_good():
        trials.rewrite(separate_outlier_channels, min_gain=heuristics.MIN_GAIN_OF_ADDED_OPERATORS, observe_again=True)
    if not is_good():
        trials.replan(reuse_input_scales)
    if not is_good() and _weights_matter(graph, calib):
        trials.replan(gptq_with_bias_correction)


def _for_transformers(calib: Calibration, unfold_batch_matmul: bool) -> list[list[Change]]:
    """Return the sets of changes to try, the largest first. One alone gains nothing while the others' faults remain."""
    for_norms: list[list[Change]] = [[fuse_rms_norms]] if has_fused_norm(calib) else []
    if not unfold_batch_matmul:
        for_norms.append([variances_as_matmuls])
    rotated = [[rotate_streams, *each, center_attention] for each in for_norms or [[]]]
    return [*rotated, *([*each, center_attention] for each in for_norms), [center_attention]]


def _weights_matter(graph: Graph, calib: Calibration) -> bool:
    """Return whether rounding the weights causes enough of the noise to be worth GPTQ, the slowest trial."""
    if not any(is_editable(op, calib) for op in calib.plan.types):
        return False
    of_weights = overall_sqnr(sqnr_with_float_ops(graph, calib, calib.plan, calib.plan.types, calib.runner.first_few))
    return of_weights < max(overall_sqnr(calib.sqnr), calib.sqnr_target or -math.inf) + heuristics.NEGLIGIBLE_NOISE


class _Trials:
    """Tries changes, and keeps `graph` and `calib` at the best result so far."""

    def __init__(self, graph: Graph, calib: Calibration) -> None:
        self.graph, self.calib = graph, calib
        self.metric = _metric(graph, calib)

    def rewrite(self, first: Change, *others: Change, min_gain: float, observe_again: bool = False) -> bool:
        """Keep all of these rewrites or none, and return which. They must be exact in float, and the first must apply.

        `observe_again` is for rewrites that do not keep the observations up to date.
        """
        copy = GraphCopy(self.graph)
        graph, calib = copy.graph, replace(self.calib, plan=Plan(), observations=self.calib.observations.for_copy(copy))
        if not first(graph, calib):
            return False
        for change in others:
            change(graph, calib)
        if _adds_float_operators(self.graph, graph, calib):
            return False
        if observe_again:
            observe(graph, calib)
        choose_ranges(graph, calib)
        choose_operators(graph, calib)
        reuse_input_scales(graph, calib)  # Without it, a split hard-swish gains too little to be told from chance.
        if not self._accept(first, graph, calib, min_gain):
            return False
        self._adopt(graph)
        self.calib.observations, self.calib.observed_ranges = calib.observations, calib.observed_ranges
        return True

    def replan(self, change: Change) -> None:
        """Try a change of the plan alone."""
        calib = replace(self.calib, plan=self.calib.plan.copy())
        if change(self.graph, calib):
            self._accept(change, self.graph, calib, heuristics.MIN_GAIN_OF_FREE_CHANGE)

    def _accept(self, change: Change, graph: Graph, calib: Calibration, min_gain: float) -> bool:
        """Take over the plan of `calib` if it gains `min_gain` dB, and return whether it does."""
        try:
            sqnr = sqnr_of_plan(graph, calib, calib.plan, calib.runner.first_few)
            metric = _metric(graph, calib)
        except StageError as error:  # A kernel refuses its new scales, but the plan so far is known to run.
            logger.debug("%s: dropped, since %s", change.__name__, error)
            return False
        before, after = overall_sqnr(self.calib.sqnr), overall_sqnr(sqnr)
        is_better = after >= before + min_gain and sqnr.keys() == self.calib.sqnr.keys()
        if metric != self.metric:  # The user's metric decides, and the SQNR only breaks its ties.
            is_better = metric > self.metric
        logger.debug("%s: from %.1f to %.1f dB, %s", change.__name__, before, after, "kept" if is_better else "dropped")
        if is_better:
            self.calib.plan, self.calib.sqnr, self.metric = calib.plan, sqnr, metric
        return is_better

    def _adopt(self, copy: Graph) -> None:
        graph = self.graph
        graph.inputs, graph.ops, graph.sink = copy.inputs, copy.ops, copy.sink
        for x in (*graph.inputs, *(y for op in graph.ops for y in op.outputs)):
            x.graph = graph
        for inner in graph.walk():
            inner.notes, inner.allowance = graph.notes, graph.allowance


def _metric(graph: Graph, calib: Calibration) -> float:
    return metric_of_plan(graph, calib, calib.plan) if calib.metric else 0


def _adds_float_operators(before: Graph, after: Graph, calib: Calibration) -> bool:
    """Return whether a rewrite leaves more to an NPU's host, or brings floats into a model that needed none."""
    count = _count_without_kernel(before, calib)
    return (not count or calib.target.fallback is not None) and _count_without_kernel(after, calib) > count


def _count_without_kernel(graph: Graph, calib: Calibration) -> int:
    """Count the float operators that the target cannot run in integers."""
    native = IntegerSupport(calib.target.for_graph(graph), calib.dtype).native
    return sum(1 for op in graph.ops if float_inputs(op) and op.outputs and not native.takes(op))
