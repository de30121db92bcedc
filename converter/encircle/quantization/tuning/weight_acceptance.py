"""Measures what a model with small weights keeps of its outputs, and refuses one that is ruined."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from encircle.errors import StageError, UnsupportedError
from encircle.fidelity.bar import list_sqnr, refusal, refuse_if_ruined, ruined_parts
from encircle.fidelity.figures import sqnr_of_values
from encircle.fidelity.meanings import Meaning
from encircle.fidelity.metric import TaskMetric
from encircle.fidelity.outputs import Outputs, all_parts, measure_outputs
from encircle.ir import Array, Graph, Origin
from encircle.ir.compact_weights import Codes
from encircle.ir.copying import GraphCopy
from encircle.modes import MODES, Mode
from encircle.quantization.calibration.sqnr import by_name
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.measuring.statistics import Arrays
from encircle.quantization.weights.fitting import fit_weights, unplanned_layers
from encircle.quantization.weights.modes import Rounded, WeightPlan, plan_key, round_weights

_NODES_SHOWN = 3
_ROWS_PER_LAYER = 64


class WeightCheck(NamedTuple):
    """Compares the float `graph` with copies whose weights are rounded, on the runner's samples of `subset`."""

    graph: Graph
    runner: SampleRunner
    subset: range
    meanings: Mapping[str, Meaning]
    """Only these outputs are compared."""
    keep_float: Container[Origin]
    min_decibels: float | None
    metric: TaskMetric | None = None
    is_own_text: bool = False

    def accept_or_refuse(self, mode: Mode, plan: WeightPlan) -> str | None:
        """Return a note on what the plan keeps, or refuse it if that is below the bar."""
        references = self._outputs(self.graph)
        figures, is_enough = self._judge(mode, plan, references)
        if is_enough:
            samples = "the decoder's own text" if self.is_own_text else "calibration data"
            return f"{'metric' if self.metric else 'SQNR'} on {samples}: {self._in_words(figures)}" if figures else None
        nodes, advice = self._noisiest_layers(mode, plan), self._advice(mode, references)
        if self.metric:
            raise refusal(f"quantization loses too much: {self.metric.complaint(figures['metric'])}", nodes, advice)
        refuse_if_ruined(figures, self.min_decibels, nodes, advice)
        return None

    def _judge(self, mode: Mode, plan: WeightPlan, references: Outputs) -> tuple[dict[str, float], bool]:
        """Return the figures of a plan by their labels, and whether they meet the bar."""
        copy = GraphCopy(self.graph).graph
        round_weights(copy, mode, self.keep_float, plan)
        results = self._outputs(copy)
        if self.metric:
            figure = self.metric.measure(results, references)
            return {"metric": figure}, not self.metric.complaint(figure)
        figures = all_parts(measure_outputs(results, references, self.meanings))
        return figures, not ruined_parts(figures, self.min_decibels)

    def _in_words(self, figures: Mapping[str, float]) -> str:
        return f"{figures['metric']:.4g}" if self.metric else list_sqnr(figures)

    def _outputs(self, graph: Graph) -> Outputs:
        compared = {name: y for name, y in zip(graph.output_names, graph.outputs, strict=True) if name in self.meanings}
        found = self.runner.measure(graph, [(y, Arrays(len(self.subset))) for y in compared.values()], self.subset)
        return by_name(list(compared), [each.arrays for each in found], self.graph.interface)

    def _advice(self, mode: Mode, references: Outputs) -> list[str]:
        """Try the modes with wider weights, narrowest first, and name the first that meets the bar."""
        wider = [each for each in MODES.values() if not each.calibrates and each.weight_bits > mode.weight_bits]
        for other in sorted(wider, key=lambda each: each.weight_bits):
            plan: WeightPlan = {}
            try:
                if self.is_own_text and other.weight_bits < 16:  # These modes take no data.
                    fit_weights(self.graph, self.runner, other, self.keep_float, plan)
                figures, is_enough = self._judge(other, plan, references)
            except (StageError, UnsupportedError):  # A remedy that does not run is no advice.
                continue
            if is_enough:
                return [f"--quantize {other.name} gave {self._in_words(figures)} in a trial"]
        return []

    def _noisiest_layers(self, mode: Mode, plan: WeightPlan) -> list[Origin]:
        """Return the layers whose results lose the most on one sample, when each gets its exact input."""
        layers = unplanned_layers(self.graph, mode, self.keep_float, {})
        probes = [(layer.inputs[0], Arrays(1)) for layer in layers]
        sqnr: dict[Origin, float] = {}
        for layer, seen in zip(layers, self.runner.measure(self.graph, probes, self.subset[:1]), strict=True):
            weights, [x] = layer.inputs[1].constant, seen.arrays
            if weights and x.size and (rounded := plan.get(plan_key(weights, 0, mode))):
                rows = x.reshape(-1, x.shape[-1])[:_ROWS_PER_LAYER]
                figure = sqnr_of_values([_simulated(rows, rounded)], [rows @ weights.load().T])
                sqnr[layer.origin] = math.inf if figure is None else figure
        return sorted(sqnr, key=sqnr.__getitem__)[:_NODES_SHOWN]


@np.errstate(all="ignore")
def _simulated(rows: Array, rounded: Rounded) -> Array:
    """Return what a layer makes of these rows. With integer weights, its kernel rounds each row to 8 bits."""
    response: Array | float = 0.0
    if smoothed := rounded.smoothed:
        factors, mean = smoothed.smoothing
        rows = (rows - (mean.load() if mean else 0)) * factors.load()
        response = smoothed.response.load() if smoothed.response else 0.0
    if isinstance(rounded.weights.compact, Codes):
        steps = np.ptp(rows, axis=1, keepdims=True) / 255
        rows = np.where(steps > 0, np.rint(rows / steps) * steps, rows)
    results: Array = rows @ rounded.weights.load().T + response
    return results
