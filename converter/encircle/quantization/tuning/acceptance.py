"""Reports what the final plan keeps of the source, or refuses it with the advice that has helped in a trial."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace

from encircle.errors import StageError, UnsupportedError
from encircle.fidelity.bar import list_sqnr, refusal, refuse_if_ruined, ruined_parts, sqnr_in_words
from encircle.ir import INT8, Graph, Origin
from encircle.ir.copying import GraphCopy
from encircle.quantization.calibration.operator_selection import choose_operators
from encircle.quantization.calibration.ranges import choose_ranges
from encircle.quantization.calibration.sqnr import measure_sqnr, metric_of_plan
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.heuristics import DEFAULT_SQNR_TARGET
from encircle.quantization.tuning.mixed_precision import widen_activations
from encircle.quantization.tuning.sensitivity import estimate_sensitivities, noisiest_nodes


def accept_or_refuse(graph: Graph, calib: Calibration) -> None:
    """Note the SQNR of each part, or the user's metric, and refuse the plan if that is below the bar."""
    if calib.metric:
        figure = metric_of_plan(graph, calib, calib.plan)
        if complaint := calib.metric.complaint(figure):
            raise refusal(f"quantization loses too much: {complaint}", *_diagnose(graph, calib))
        graph.note(f"metric on calibration data: {figure:.4g}")
    elif ruined_parts(calib.sqnr, calib.min_decibels):
        refuse_if_ruined(calib.sqnr, calib.min_decibels, *_diagnose(graph, calib))
    elif calib.sqnr:
        graph.note(f"SQNR on calibration data: {list_sqnr(calib.sqnr)}")


def _diagnose(graph: Graph, calib: Calibration) -> tuple[list[Origin], list[str]]:
    """Return the nodes at fault, and the first remedy that meets the bar if there is one."""
    nodes = noisiest_nodes(graph, calib, estimate_sensitivities(graph, calib))
    for flags, changes in _remedies(calib, nodes):
        try:
            if figure := _figure_with(graph, changes):
                return nodes, [f"{flags} gave {figure} in a trial"]
        except (StageError, UnsupportedError):  # A remedy that does not run is no advice.
            continue
    return nodes, []


def _remedies(calib: Calibration, nodes: list[Origin]) -> Iterator[tuple[str, Calibration]]:
    """Yield flags that may help, each with the calibration that it leads to."""
    names = [node.name or node.output for node in nodes if node.op_type]
    if names and not any("," in name for name in names) and not calib.target.conventions:
        yield f"--keep-float {shlex.quote(','.join(names))}", replace(calib, keep_float={*calib.keep_float, *nodes})
    if calib.sqnr_target is None and calib.dtype == INT8:
        target = DEFAULT_SQNR_TARGET if calib.min_decibels is None else calib.min_decibels
        yield "--quantize mixed", replace(calib, sqnr_target=target)


def _figure_with(original: Graph, changed: Calibration) -> str | None:
    """Plan a copy of the graph anew, and return in words what it keeps if that meets the bar."""
    copy = GraphCopy(original)
    graph, calib = copy.graph, replace(changed, plan=Plan(), observations=changed.observations.for_copy(copy))
    choose_ranges(graph, calib)
    choose_operators(graph, calib)
    measure_sqnr(graph, calib)
    if calib.sqnr_target is not None:
        widen_activations(graph, calib)
    if calib.metric:
        figure = metric_of_plan(graph, calib, calib.plan)
        return None if calib.metric.complaint(figure) else f"{figure:.4g}"
    if ruined_parts(calib.sqnr, calib.min_decibels):
        return None
    return sqnr_in_words(min(calib.sqnr.values(), default=math.inf))
