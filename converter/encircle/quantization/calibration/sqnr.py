"""Measures the SQNR that a plan gives the outputs on real integer kernels, and reports that of the chosen plan."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from encircle.errors import first_few
from encircle.ir import INT8, Array, Graph, Value, is_float
from encircle.ir.copying import GraphCopy
from encircle.quantization.calibration.fake_quantization import insert_qdq
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.heuristics import MIN_SQNR
from encircle.quantization.kernels.choose_kernels import use_integer_kernels
from encircle.quantization.measuring.statistics import Arrays

_OUTPUTS_SHOWN = 6
_EXACT = 100.0
"""An average counts an exact output as this many dB."""


def measure_sqnr(graph: Graph, calib: Calibration) -> None:
    """Record the SQNR of the current plan. This also shows that its integer kernels run."""
    calib.sqnr = sqnr_of_plan(graph, calib, calib.plan, calib.runner.first_few)


def sqnr_of_plan(graph: Graph, calib: Calibration, plan: Plan, subset: range) -> dict[str, float]:
    """Return the dB of each float output by name, except those that are empty or all 0. `graph` is not changed."""
    references, copy = reference_outputs(graph, calib, subset), GraphCopy(graph)
    insert_qdq(copy.graph, calib, plan.for_copy(copy))
    quantized = GraphCopy(copy.graph).graph
    use_integer_kernels(quantized, calib.target, per_tensor=calib.per_tensor)
    names = [name for name, y in zip(quantized.output_names, quantized.outputs, strict=True) if is_float(y.dtype)]
    outputs = calib.runner.measure(quantized, output_probes(quantized, subset), subset)
    sqnr = {
        name: _sqnr(output.arrays, reference, calib.standard_errors)
        for name, output, reference in zip(names, outputs, references, strict=True)
    }
    return {name: value for name, value in sqnr.items() if value is not None}


def output_probes(graph: Graph, subset: range) -> list[tuple[Value, Arrays]]:
    """Return probes that record the float outputs on `subset`, in a run that starts with those samples."""
    return [(y, Arrays(len(subset))) for y in graph.outputs if is_float(y.dtype)]


def reference_outputs(graph: Graph, calib: Calibration, subset: range) -> list[list[Array]]:
    """Return the float graph's outputs. They are computed once, since its rewrites do not change them."""
    if subset not in calib.references:
        outputs = calib.runner.measure(graph, output_probes(graph, subset), subset)
        calib.references[subset] = [output.arrays for output in outputs]
    return calib.references[subset]


def _sqnr(results: Sequence[Array], references: Sequence[Array], standard_errors: float) -> float | None:
    """Return the SQNR over all samples but those on which the shapes differ, as a detector's may."""
    signal, noises = 0.0, []
    for result, reference in zip(results, references, strict=True):
        if result.shape == reference.shape:
            finite = np.isfinite(reference)
            expected = reference[finite].astype(np.float64)
            signal += float(np.square(expected).sum())
            noises.append(float(np.square(result[finite] - expected).sum()))
    if not signal:
        return None
    if not math.isfinite(sum(noises)):
        return -math.inf
    noise = sum(noises) + standard_errors * float(np.std(noises)) * math.sqrt(len(noises))
    return 10 * math.log10(signal / noise) if noise else math.inf


def overall_sqnr(sqnr: Mapping[str, float]) -> float:
    """Return the SQNR of all outputs together, each scaled to the same power, so that the worst counts most."""
    noises = [10 ** (-max(min(value, _EXACT), -_EXACT) / 10) for value in sqnr.values()]
    return -10 * math.log10(sum(noises) / len(noises)) if noises else _EXACT


def note_accuracy(graph: Graph, calib: Calibration) -> None:
    """Note the SQNR of each output, and warn of a low one."""
    if calib.sqnr:
        graph.note(f"SQNR on calibration data: {list_sqnr(calib.sqnr)}")
    if too_low := {name: value for name, value in calib.sqnr.items() if value < MIN_SQNR}:
        modes = "mixed, int16x8 or dynamic-int8" if calib.dtype == INT8 else "dynamic-int8"
        graph.note(
            f"warning: quantization leaves a low SQNR in {list_sqnr(too_low)}; try --quantize {modes}, "
            "or give --keep-float the layers that --verify finds noisiest"
        )


def list_sqnr(sqnr: Mapping[str, float]) -> str:
    """Return a text that lists the worst outputs, worst first."""
    worst = sorted(sqnr, key=sqnr.__getitem__)
    return first_few([f"'{name}' {_format(sqnr[name])}" for name in worst], _OUTPUTS_SHOWN)


def _format(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"
