"""Measures what a plan keeps of each part of the outputs, on real integer kernels, and reports the chosen plan's."""

import math
from collections.abc import Mapping, Sequence

from encircle.errors import OptionError
from encircle.fidelity.meanings import meanings_of
from encircle.fidelity.outputs import Outputs, all_parts, measure_outputs
from encircle.ir import Array, Graph, Value
from encircle.ir.copying import GraphCopy
from encircle.ir.interface import Interface
from encircle.quantization.calibration.fake_quantization import insert_qdq
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.kernels.choose_kernels import keep_fake_quantization, use_integer_kernels
from encircle.quantization.measuring.statistics import Arrays

_EXACT = 100.0
"""An average counts an exact output as this many dB."""


def read_meanings(graph: Graph, calib: Calibration) -> None:
    """Record what the outputs mean, before any rewrite for integers hides the structure that shows it."""
    calib.meanings, calib.interface = meanings_of(graph), graph.interface


def measure_sqnr(graph: Graph, calib: Calibration) -> None:
    """Record the SQNR of the current plan. This also shows that its integer kernels run."""
    calib.sqnr = sqnr_of_plan(graph, calib, calib.plan, calib.runner.first_few)


def sqnr_of_plan(graph: Graph, calib: Calibration, plan: Plan, subset: range) -> dict[str, float]:
    """Return the dB of each part of each output by its label, unless it is empty or all 0. `graph` is not changed."""
    return all_parts(measure_outputs(*_compared(graph, calib, plan, subset), calib.meanings, calib.standard_errors))


def metric_of_plan(graph: Graph, calib: Calibration, plan: Plan) -> float:
    """Return the user's metric. It gets all samples, since the figure of a task is coarse on a few."""
    assert calib.metric
    return calib.metric.measure(*_compared(graph, calib, plan, range(len(calib.runner.samples))))


def _compared(graph: Graph, calib: Calibration, plan: Plan, subset: range) -> tuple[Outputs, Outputs]:
    """Return the outputs of the plan, and those of the float graph."""
    references, copy = reference_outputs(graph, calib, subset), GraphCopy(graph)
    insert_qdq(copy.graph, calib, plan.for_copy(copy))
    quantized = GraphCopy(copy.graph).graph
    if calib.target.conventions:  # LiteRT has no kernels for them.
        keep_fake_quantization(quantized)
    else:
        use_integer_kernels(quantized, calib.target, per_tensor=calib.per_tensor)
    results = [each.arrays for each in calib.runner.measure(quantized, output_probes(quantized, subset), subset)]
    names = graph.output_names
    return by_name(names, results, calib.interface), by_name(names, references, calib.interface)


def by_name(names: Sequence[str], outputs: Sequence[list[Array]], interface: Interface) -> Outputs:
    """Return the outputs as the source has them: without the rows of padding, and without the counts of rows."""
    found = dict(zip(names, outputs, strict=True))
    for name, axes in interface.counts.items():
        for axis, count in axes.items():
            pairs = list(zip(found[name], found[count], strict=True))
            if any(rows.item() > array.shape[axis] for array, rows in pairs):
                raise OptionError(f"output '{name}' has no room for a calibration sample", hint="raise --max-length")
            found[name] = [array.take(range(rows.item()), axis) for array, rows in pairs]
    counts = {count for axes in interface.counts.values() for count in axes.values()}
    return {name: arrays for name, arrays in found.items() if name not in counts}


def output_probes(graph: Graph, subset: range) -> list[tuple[Value, Arrays]]:
    """Return probes that record the outputs on `subset`, in a run that starts with those samples."""
    return [(y, Arrays(len(subset))) for y in graph.outputs]


def reference_outputs(graph: Graph, calib: Calibration, subset: range) -> list[list[Array]]:
    """Return the float graph's outputs. They are computed once, since its rewrites do not change them."""
    if subset not in calib.references:
        outputs = calib.runner.measure(graph, output_probes(graph, subset), subset)
        calib.references[subset] = [output.arrays for output in outputs]
    return calib.references[subset]


def overall_sqnr(sqnr: Mapping[str, float]) -> float:
    """Return the SQNR of all parts together, each scaled to the same power, so that the worst counts most."""
    noises = [10 ** (-max(min(value, _EXACT), -_EXACT) / 10) for value in sqnr.values()]
    return -10 * math.log10(sum(noises) / len(noises)) if noises else _EXACT
