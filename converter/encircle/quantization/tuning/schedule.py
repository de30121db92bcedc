"""The order in which the ways to more accuracy are tried."""

import math

from encircle.ir.graph import Graph
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.sqnr import noted_part
from encircle.quantization.tuning.activations import equalize_through_gates, keep_steps
from encircle.quantization.tuning.attention_centering import centre_attention
from encircle.quantization.tuning.equalization import equalize_channels
from encircle.quantization.tuning.float_layers import has_one_scale, is_editable
from encircle.quantization.tuning.gptq_layers import round_for_inputs
from encircle.quantization.tuning.layer_norms import sum_squares_in_products
from encircle.quantization.tuning.rotation import rotate_streams
from encircle.quantization.tuning.sensitivity import try_in_float
from encircle.quantization.tuning.trials import Attempts, overall

_GOOD = 24.0
"""Decibels. The later attempts take several times as long as calibration, so they end once a model keeps this much."""
_FREE, _ADDING = -0.5, 0.5
"""The decibels that a change must gain on the few samples that it is tried on: more if it adds operators."""
_DROWNED = 10.0
"""Noise that is this many decibels below the rest costs less than half a decibel."""


def improve_accuracy(graph: Graph, job: Job, *, unfold_batch_matmul: bool) -> None:
    attempts = Attempts(graph, job)

    def is_good() -> bool:
        return overall(job.figures) >= max(_GOOD, job.min_decibels or 0)

    if is_good():
        if any(is_editable(op, job) and has_one_scale(op, job) for op in job.plan.types):
            attempts.rewrite(equalize_channels, least_gain=0)
        return
    # Ranges from percentiles or least squares were tried here. They cost both OCR networks more than they gave.
    for_gates = _ADDING if job.min_decibels is None else -math.inf  # only as a product can hard-swish be widened
    if not attempts.rewrite(equalize_through_gates, least_gain=for_gates):
        attempts.rewrite(equalize_channels, least_gain=_FREE)
    # Each of these alone gains next to nothing on a transformer, since the others' faults still ruin it.
    together = [rotate_streams, *([] if unfold_batch_matmul else [sum_squares_in_products]), centre_attention]
    while together and not is_good() and not attempts.rewrite(*together, least_gain=_ADDING, observe_again=True):
        del together[0]
    if not is_good():
        attempts.replan(keep_steps, least_gain=_FREE)
    if not is_good() and _weights_matter(graph, job):
        attempts.replan(round_for_inputs, least_gain=_FREE)


def _weights_matter(graph: Graph, job: Job) -> bool:
    """Rounding them with care is the slowest attempt, and it can only take away their own share of the noise."""
    if not any(is_editable(op, job) for op in job.plan.types):
        return False
    alone = overall(try_in_float(graph, job, job.plan, job.plan.types, noted_part(job)))
    return alone < max(overall(job.figures), job.min_decibels or -math.inf) + _DROWNED
