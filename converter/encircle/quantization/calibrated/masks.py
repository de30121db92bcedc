"""Gives masks a form whose ranges an integer can hold, with the samples as the proof that the scores are small."""

from encircle.ir.graph import Graph, Value
from encircle.passes.masks.finite import make_masks_finite
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.statistics import Extremes


def shrink_masks(graph: Graph, job: Job) -> None:
    def magnitudes(tensors: list[Value]) -> list[float]:
        extremes = job.bench.measure(graph, [(x, Extremes()) for x in tensors])
        return [float(max(-each.low[0], each.high[0])) for each in extremes]

    make_masks_finite(graph, magnitudes)
