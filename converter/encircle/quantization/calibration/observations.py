"""Runs the float graph over the samples, and gathers all that ranges and equalization are chosen from."""

from typing import Any

from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Value
from encircle.passes.patterns import is_weight
from encircle.quantization.calibration.job import Job, Observed
from encircle.quantization.calibration.sqnr import exact_probes, noted_part, remember_exact
from encircle.quantization.calibration.statistics import Extremes, LeastOfOctaves, LeastRowMaximum
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES, channels_of

KEEPING_ALL = ("RESHAPE", "TRANSPOSE")
"""Their results are not observed, since they hold what their operands hold."""


def observe(graph: Graph, job: Job) -> None:
    tensors = [x for x in (*graph.inputs, *(y for op in graph.ops for y in op.outputs)) if x.dtype == FLOAT32]
    kinds: tuple[dict[Value, Any], ...] = (
        {x: Extremes(channels_of(x) or 1) for x in tensors if not x.made_by(*KEEPING_ALL) and not is_layer_weight(x)},
        {op.inputs[0]: LeastRowMaximum() for op in graph.ops if op.kind == "SOFTMAX"},
        {op.inputs[0]: LeastOfOctaves() for op in graph.ops if op.kind == "RSQRT"},
    )
    probes = [probe for kind in kinds for probe in kind.items()]
    found = iter(job.bench.measure(graph, probes + exact_probes(graph, job, noted_part(job))))
    job.observed = Observed(*({x: next(found) for x in kind} for kind in kinds))
    remember_exact(job, noted_part(job), list(found))


def is_layer_weight(x: Value) -> bool:
    return is_weight(x) and all(user.kind in CHANNEL_AXES and x is not user.inputs[0] for user in x.users)
