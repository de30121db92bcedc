"""Measures how far the source differs from itself under rounding, which no file can be asked to beat."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from onnx import TensorProto, numpy_helper

from encircle.frontend.onnx.editing import constants
from encircle.frontend.onnx.walk import used_names
from encircle.ir import Array
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Feeds
from encircle.verification.difference import Difference, measure
from encircle.verification.source_model import KEEPS_VALUES, SIZES_ONLY, Source

_FACTOR = 4  # This is a margin, since a spread is itself one draw of noise.
_FACTOR_IN_DB = 12
_NUDGE = 2.0**-22
_NUDGED_SIZES = range(16, 2**16)  # Smaller tensors act as attributes, and larger ones cost a copy.

Spreads = dict[str, list[Difference]]
"""This lists for each tensor what each disturbance did to it."""


def spreads_of(
    source: Source, runs: Callable[[], Iterable[Feeds]], names: Sequence[str], tolerance: float
) -> Iterator[Spreads]:
    """Yield for each sample the effect of onnxruntime's optimizations and of a rounding-sized change of numbers."""
    plain = source.run(runs(), names)
    exact = _only_shifted(source)
    nudged = ({name: array if name in exact else _nudged(array) for name, array in feeds.items()} for feeds in runs())
    disturbed = [source.run(runs(), names, optimizes=True), _with_nudged_weights(source, exact).run(nudged, names)]
    while wanted := dict(zip(names, plain, strict=False)):
        spreads: Spreads = {name: [] for name in names}
        for results in disturbed:
            try:
                for name, got in zip(names, islice(results, len(names)), strict=False):
                    spreads[name].append(measure(got, wanted[name], tolerance))
            except RunError:  # Then this disturbance excuses nothing.
                continue
        yield spreads


def is_within(difference: Difference, spreads: Iterable[Difference]) -> bool:
    return difference.agrees or is_covered(difference, spreads)


def is_covered(difference: Difference, spreads: Iterable[Difference]) -> bool:
    """Tell whether a spread explains both the error and the SQNR, so that one value does not excuse the others."""

    def covers(spread: Difference) -> bool:
        if not (difference.is_numeric and spread.is_numeric):
            return not (difference.has_right_shape or spread.has_right_shape)
        return difference.error <= _FACTOR * spread.error and difference.sqnr >= spread.sqnr - _FACTOR_IN_DB

    return any(map(covers, spreads))


def _only_shifted(source: Source) -> set[str]:
    """Return the tensors that only take part in shifts by a constant, as an input and its mean do.

    The difference of two near numbers is exact, so the source loses nothing there, and neither may the file.
    """
    shifted: set[str] = set()
    otherwise_used: set[str] = set()
    stored = {name for name, _ in constants(source.model.proto.graph)}
    for node in reversed(source.all_nodes):
        if node.op_type in SIZES_ONLY:
            continue
        is_shift = node.op_type == "Scaler" or (node.op_type in ("Add", "Sub") and not stored.isdisjoint(node.input))
        is_move = node.op_type in (*KEEPS_VALUES, "ArrayFeatureExtractor", "Concat") and node.input[0] not in stored
        leads_to_shifts = is_move and node.output[0] in shifted and node.output[0] not in otherwise_used
        if is_shift or leads_to_shifts:
            shifted.update(used_names(node))
        else:
            otherwise_used.update(used_names(node))
    return shifted - otherwise_used


def _with_nudged_weights(source: Source, exact: set[str]) -> Source:
    """Return the source with its weights nudged, since a model of tokens has no input to nudge."""
    model = source.model.edit()
    for tensor in model.proto.graph.initializer:
        if (
            tensor.data_type == TensorProto.FLOAT
            and math.prod(tensor.dims) in _NUDGED_SIZES
            and tensor.name not in exact
        ):
            tensor.CopyFrom(numpy_helper.from_array(_nudged(model.array(tensor)), tensor.name))
    return Source(model)


@np.errstate(all="ignore")
def _nudged(array: Array) -> Array:
    """Move each float by two units of rounding. Round numbers stay, as a mask, a count or a half is meant exactly."""
    if array.dtype.kind != "f":
        return array
    moved = array * np.random.default_rng(0).choice([1 - _NUDGE, 1 + _NUDGE], array.shape)
    is_round = (array.astype(np.float16) == array) | (np.rint(array) == array)
    return np.where(is_round, array, moved).astype(array.dtype)
