"""The SQNR of a quantized graph's outputs, measured on real integer kernels."""

import math
from collections.abc import Sequence

import numpy as np

from encircle.ir.copying import GraphCopy
from encircle.ir.dtypes import Array, is_float
from encircle.ir.graph import Graph, Value
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.statistics import Arrays
from encircle.quantization.kernels.choose_kernels import use_integer_kernels

_FEW, _MANY_STEPS = 8, 64
Outputs = list[list[Array]]
"""For each float output, its array on each sample."""


def noted_part(job: Job) -> slice:
    """The samples that the summary's figure is measured on. Noise in a state adds up from step to step."""
    return slice(min(_MANY_STEPS if job.bench.states else _FEW, job.bench.learned))


def exact_probes(graph: Graph, job: Job, part: slice) -> list[tuple[Value, Arrays]]:
    """To add to a run of the float graph that starts with `part`, unless its outputs there are known."""
    return [] if _key(job, part) in job.exact else _probes(graph, job, part)


def remember_exact(job: Job, part: slice, found: Sequence[Arrays]) -> None:
    job.exact.setdefault(_key(job, part), [each.arrays for each in found])


def exact_outputs(graph: Graph, job: Job, part: slice) -> Outputs:
    """Of the float graph. They are computed once, since its rewrites do not change them."""
    remember_exact(job, part, job.bench.measure(graph, exact_probes(graph, job, part), part))
    return job.exact[_key(job, part)]


def signal_to_noise(paired: Graph, job: Job, exact: Outputs, part: slice) -> dict[str, float]:
    """In decibels, by name, for the float outputs of a graph with pairs. One that is empty or all 0 has no figure."""
    graph = GraphCopy(paired).graph
    use_integer_kernels(graph, job.target, per_tensor=job.per_tensor)
    names = [name for name, y in zip(graph.output_names, graph.outputs, strict=True) if is_float(y.dtype)]
    found = job.bench.measure(graph, _probes(graph, job, part), part)
    pairs = zip(names, found, exact, strict=True)
    figures = {name: _decibels(got.arrays, want, job.caution) for name, got, want in pairs}
    return {name: figure for name, figure in figures.items() if figure is not None}


def _probes(graph: Graph, job: Job, part: slice) -> list[tuple[Value, Arrays]]:
    return [(y, Arrays(len(range(*_key(job, part))))) for y in graph.outputs if is_float(y.dtype)]


def _key(job: Job, part: slice) -> tuple[int, int, int]:
    return part.indices(len(job.bench.samples))


def _decibels(got: Sequence[Array], want: Sequence[Array], caution: float) -> float | None:
    """Samples on which the lengths differ, as a detector's may, cannot be compared."""
    signal, noises = 0.0, []
    for ours, exact in zip(got, want, strict=True):
        if ours.shape == exact.shape:
            finite = np.isfinite(exact)
            wanted = exact[finite].astype(np.float64)
            signal += float(np.square(wanted).sum())
            noises.append(float(np.square(ours[finite] - wanted).sum()))
    if not signal:
        return None
    if not math.isfinite(sum(noises)):
        return -math.inf
    noise = sum(noises) + caution * float(np.std(noises)) * math.sqrt(len(noises))
    return 10 * math.log10(signal / noise) if noise else math.inf
