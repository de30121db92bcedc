"""Finds the operators that compute a spectrogram, whose quiet bins would be lost if anything were rounded."""

from collections.abc import Container

import numpy as np

from encircle.analysis.reach import downstream, producers_of, upstream
from encircle.ir import FLOAT32, FLOAT64, Array, Graph, Op, Origin, Value
from encircle.ir.operators import LAYERS, OPERATORS
from encircle.ir.operators.network import SEQUENCE_LSTM

_PRODUCTS = (*LAYERS, "BATCH_MATMUL", SEQUENCE_LSTM)
_COMPRESSIONS = ("LOG", "SQRT", "POW", "ATAN2")
"""These turn a spectrum into numbers of similar size: its logarithm, its magnitude or its phase."""
_FEWEST_BINS = 16
_IRREGULAR_BINS = 8
"""A basis may break its pattern where the sines follow the cosines, and where the first and last bins are scaled."""
_TOLERANCE = 4e-3
"""This share of the largest weight allows for a basis that was stored as float16."""


def spectrogram_nodes(graph: Graph) -> set[Origin]:
    """Return the nodes of each Fourier transform, and those that lead to it from an input and on to its logarithm.

    A filter bank on the way counts, as does a filter of the waveform. No other layer does.
    """
    ops = [op for op in graph.all_ops() if op.outputs]
    layers = [op for op in ops if _is_layer(op)]
    learned = downstream(op.output for op in layers)
    transforms = {op for op in ops if op.origin.op_type in ("DFT", "STFT")}
    transforms.update(op for op in layers if _has_fourier_basis(op, learned))
    if not transforms:
        return set()

    signals = [x for op in transforms for x in op.inputs if x not in learned]
    framing = upstream(signals, only=lambda x: x.dtype == FLOAT32)
    spectra = _spectra(ops, transforms, learned)
    compressed = [op.output for op in producers_of(spectra) if op.kind in _COMPRESSIONS]
    found = transforms.union(producers_of([*framing, *upstream(compressed, only=spectra.__contains__)]))
    # A transpose may carry the node of a layer that it serves.
    return {op.origin for op in found} - {op.origin for op in layers if op not in found}


def _spectra(ops: list[Op], transforms: set[Op], learned: Container[Value]) -> set[Value]:
    """Return what is computed from the transforms' results, up to a logarithm and without learned features."""
    spectra = {y for op in transforms for y in op.outputs}
    for op in ops:
        data = [x for x in op.inputs if x.dtype == FLOAT32 and (x in spectra or x in learned)]
        if not data or any(x not in spectra or x.made_by("LOG") for x in data):
            continue
        if not _is_layer(op) or _is_filter_bank(op):
            spectra.update(op.outputs)
    return spectra


def _is_layer(op: Op) -> bool:
    """Return whether `op` sums products or looks up an embedding. One filter on one channel does not count."""
    if op.kind == "GATHER":
        return op.inputs[0].is_constant and op.output.dtype == FLOAT32
    if op.kind == "CONV_2D" and op.inputs[0].shape[-1] == op.output.shape[-1] == 1:
        return False
    return op.kind in _PRODUCTS


def _is_filter_bank(op: Op) -> bool:
    """Return whether the layer only adds up bins, as mel filters do, since none of its weights is negative."""
    weights = [x for x in op.inputs[:2] if x.is_constant]
    return op.kind != "GATHER" and bool(weights) and bool((weights[0].array >= 0).all())


def _has_fourier_basis(op: Op, learned: Container[Value]) -> bool:
    """Return whether the layer is a Fourier transform. Only weights that may meet a waveform are read for that."""
    axis = OPERATORS[op.kind].channel_axis
    if axis is None or not op.inputs[1].is_constant or op.inputs[1].dtype != FLOAT32:
        return False
    x, weights = op.inputs[:2]
    if op.kind == "TRANSPOSE_CONV" and op.output.shape[-1] == 1:  # The inverse transform has the bins as its inputs.
        axis = weights.rank - 1
    elif x in learned and x.shape[-1] != 1:
        return False
    if weights.size == 0:
        return False
    rows = np.moveaxis(weights.array, axis, 0)
    rows = rows.reshape(len(rows), -1)
    return _is_fourier_basis(rows) or (_is_fourier_basis(rows[::2]) and _is_fourier_basis(rows[1::2]))


def _is_fourier_basis(rows: Array) -> bool:
    """Return whether the rows are sinusoids of evenly spaced frequencies, under any window.

    Column n then holds w[n] * cos(k * a[n] + phase) in row k, so the two neighbours of a row add up to that row
    times 2 * cos(a[n]). These factors are fitted to the first few rows, and must hold for the others.
    """
    if len(rows) < _FEWEST_BINS or not np.isfinite(rows).all():
        return False
    middle, neighbours = rows[1:-1].astype(FLOAT64), rows[:-2].astype(FLOAT64) + rows[2:]
    first = slice(1, max(len(rows) // 4, _FEWEST_BINS // 2 - 2))
    power, allowed = np.square(middle[first]).sum(0), _TOLERANCE * float(np.abs(rows).max())
    factors = (middle[first] * neighbours[first]).sum(0) / np.where(power > 0, power, 1)
    irregular = int(np.count_nonzero(np.abs(neighbours - factors * middle).max(1) > allowed))
    # Weights that are constant or smooth from row to row fit too, but with the same factor in every column.
    telling = factors[power > allowed**2]
    return irregular <= min(_IRREGULAR_BINS, len(rows) // 4) and telling.size > 0 and bool(np.ptp(telling) > 1)
