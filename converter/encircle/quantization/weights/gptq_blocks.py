"""--quantize int4 with --calibration: rounds each matrix for the inputs that it meets."""

from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from encircle.ir.compact_weights import Codes, compact_of, spread
from encircle.ir.constants import Constant
from encircle.ir.dtypes import INT8, Array
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.quantization.calibration.measuring import Bench
from encircle.quantization.calibration.statistics import Moments, Window
from encircle.quantization.weights.gptq import round_with_feedback
from encircle.quantization.weights.rounding import BLOCK, slabs, to_blocks

_MOST_INPUTS = 8192
"""A covariance grows with the square of this."""
_AT_ONCE = 2**26
"""The elements of all covariances that one run over the samples gathers."""
_ROWS_PER_SAMPLE = 4096
_SLAB = 2**24


def round_blocks_for_inputs(graph: Graph, bench: Bench, kept: Container[Origin]) -> None:
    """Shared weights are left out: what suits one reader would harm the other."""
    readers: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if op.kind == "FULLY_CONNECTED" and op.origin not in kept and _is_own_matrix(op.inputs[1]):
            readers.setdefault(op.inputs[0], []).append(op)
    for probes in _batches(readers):
        for (x, _), moments in zip(probes, bench.measure(graph, probes), strict=True):
            # No bias takes the mean error here, so the mean counts like any other direction.
            if moments.count and np.isfinite(squares := (moments.covariance + moments.mean.mT * moments.mean)[0]).all():
                for layer in readers[x]:
                    _round(layer, squares)


def _is_own_matrix(weights: Value) -> bool:
    is_float = weights.constant and not isinstance(compact_of(weights), Codes)
    return bool(is_float and len(weights.users) == 1 and weights.size and BLOCK <= _depth(weights) <= _MOST_INPUTS)


def _depth(weights: Value) -> int:
    assert weights.constant
    return weights.constant.shape[1]


def _batches(readers: dict[Value, list[Op]]) -> Iterator[list[tuple[Value, Moments]]]:
    batch: list[tuple[Value, Moments]] = []
    elements = 0
    for x, layers in readers.items():
        batch.append((x, Moments(Window(), _ROWS_PER_SAMPLE, with_covariance=True)))
        elements += _depth(layers[0].inputs[1]) ** 2
        if elements > _AT_ONCE:
            yield batch
            batch, elements = [], 0
    yield batch


def _round(layer: Op, squares: Array) -> None:
    weights = layer.inputs[1]
    if weights.constant and (nearest := to_blocks(weights.constant)):
        numbers, scales = weights.array, nearest.scales.load()
        codes = np.concatenate([_codes(numbers[rows], scales[rows], squares) for rows in slabs(numbers, _SLAB)])
        layer.replace_input(weights, Value.holding(replace(nearest, codes=Constant.of(codes)).widened()))


def _codes(numbers: Array, scales: Array, squares: Array) -> Array:
    by_block = np.ascontiguousarray(scales.T)

    def nearest(column: Array, place: int) -> Array:
        steps = by_block[place // BLOCK]
        on_grid: Array = np.rint(column / steps).clip(-8, 7) * steps
        return on_grid

    rounded = round_with_feedback(numbers, squares, nearest)
    codes: Array = np.rint(rounded / spread(scales, (1, BLOCK), numbers.shape)).astype(INT8)
    return codes
