"""A network damps the noise of some layers and amplifies that of others, which their own tensors do not show."""

import math
from collections.abc import Iterator
from itertools import pairwise

from encircle.ir.graph import Graph
from encircle.quantization.accuracy.attempts import overall
from encircle.quantization.accuracy.harm import Rounding
from encircle.quantization.accuracy.partial import try_only
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.noise import noted_part

_CUTS = (0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)
"""Shares of the roundings, in their order. The first few are often amplified far more than the next."""


def with_measured_gains(graph: Graph, job: Job, found: list[Rounding]) -> Iterator[Rounding]:
    """Each stretch of the graph is rounded by itself, and its harms are scaled to the noise that the outputs get."""
    for start, end in pairwise(math.ceil(cut * len(found)) for cut in _CUTS):
        stretch, gain = found[start:end], 1.0
        if expected := sum(rounding.harm for rounding in stretch):
            ops = {op for rounding in stretch for op in rounding.ops}
            gain = 10 ** (-overall(try_only(graph, job, job.plan, ops, noted_part(job))) / 10) / expected
        yield from (rounding._replace(harm=rounding.harm * gain) for rounding in stretch)
