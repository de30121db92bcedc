"""Draws samples where a model's own constants suggest that its inputs lie: a mean of 1,013 means inputs near 1,013.

Each node near an input says what it expects, which is standard normal values unless its constants give a hint. That
is carried back to the input through shifts, scales, moves and at most one layer with weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from encircle.frontend.onnx.walk import used_names
from encircle.ir import Array
from encircle.runtimes.litert_gpu import Accelerator
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Feeds
from encircle.verification.io_matching import Binding
from encircle.verification.node_regions import LAYERS, Operands, WayBack, hints, way_back
from encircle.verification.regions import STANDARD, Kind, Region, is_same, joined, region
from encircle.verification.seeded_inputs import Shapes, is_mask
from encircle.verification.source_model import SIZES_ONLY, Source
from encircle.verification.trial import Feeding, Trial, expected_of

_MOST_OF_A_KIND = 4
_ENOUGH_VALUES = 256  # A smaller input is drawn several times, so that it falls on both sides of a limit.
_MOST_DRAWS = 8
_FINEST_COARSE_SPREAD = 2**-7  # This is a share of the centre, at which float16 leaves 24 dB.
_WIDEST = 6  # A draw lies within this many spreads of the centre.
_MOST_REGIONS = 64
_FAR_BELOW_ZERO = region(-3e4, 1e3, Kind.LIMIT)
_SET_BY_ANY_INPUT = ("ConstantOfShape", "Loop", "OneHot", "OneHotEncoder", "Range", "Scan")
_SET_BY_LATER_INPUTS = ("NonMaxSuppression", "Resize", "RoiAlign", "Upsample")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ARITHMETIC = (*_COMPARISONS, "Add", "Clip", "Concat", "Div", "MatMul", "Max", "Min", "Mod", "Mul", "Sub", "Where")
_BOUNDED = (*_COMPARISONS, *SIZES_ONLY, "ArgMax", "ArgMin", "NonZero")
"""The results of these operators do not grow with their inputs' values."""


@dataclass(frozen=True)
class Demands:
    """The facts that limit which suggested inputs a file has to get right."""

    is_noisy: bool
    """Rounded weights and float16 suit real data, so only typical inputs are fair."""
    is_half: bool
    """One side computes in float16, which has few digits and a small range."""
    narrows_float64: bool
    """The source has float64, and the user lets the file compute that in float32."""


def suggested_samples(feeding: Feeding, ordinary: Trial, demands: Demands) -> list[tuple[Feeds, Feeds]]:
    """Return each sample with the source's results. One that it refuses or overflows on is left out."""
    found: list[tuple[Feeds, Feeds]] = []
    for regions in _combinations(_regions(feeding, ordinary.feeds, demands)):
        size = max(min(ordinary.feeds[name].size for name in regions), 1)
        count = 1 if demands.is_noisy else min(max(_ENOUGH_VALUES // size, 1), _MOST_DRAWS)
        samples = [_drawn(ordinary.feeds, regions, number) for number in range(count)]
        with suppress(RunError):
            found += zip(samples, list(expected_of(feeding.source, samples)), strict=True)
    usual = _count_not_finite(ordinary.expected)
    return [(feeds, expected) for feeds, expected in found if _count_not_finite(expected) <= usual]


def _regions(feeding: Feeding, feeds: Feeds, demands: Demands) -> dict[str, list[Region]]:
    source, file = feeding.source, feeding.converted
    if file.has_calibrated_tensors() and not source.quantizes():
        return {}  # Its ranges come from the user's data, which knows better than the constants.
    free = [binding.name for binding in feeding.bindings if _is_free(binding, feeds[binding.name], feeding)]
    shapes = {name: feeds[name].shape for name in free}
    regions = suggested_regions(source, shapes, on_gpu=isinstance(file.runner, Accelerator))
    return {name: [each for each in own if _is_fair(each, feeds[name], demands)] for name, own in regions.items()}


def _is_free(binding: Binding, values: Array, feeding: Feeding) -> bool:
    """Tell whether an input may take any number. Masks, pixels, bytes and quantized inputs may not."""
    if binding.image or is_mask(binding.name) or feeding.converted.calibrated_range(binding.port):
        return False
    if values.dtype.kind in "iu":  # With --int32 the user vouches that all integers are small.
        return 1 < values.itemsize <= binding.port.dtype.itemsize
    return values.dtype.kind == "f"


def _is_fair(region: Region, values: Array, demands: Demands) -> bool:
    if (demands.is_noisy or demands.is_half) and region.kind is not Kind.TYPICAL:
        return False
    if values.dtype.kind != "f" and not (np.abs(region.centre) + region.spread > 2).any():
        return False  # Ordinary integers are as small as they can be.
    if demands.is_half and (np.abs(region.centre) + _WIDEST * region.spread > np.finfo(np.float16).max).any():
        return False
    is_coarse = demands.is_half or demands.narrows_float64
    return not (is_coarse and (region.spread < _FINEST_COARSE_SPREAD * np.abs(region.centre)).any())


def _combinations(regions: Mapping[str, list[Region]]) -> Iterator[dict[str, Region]]:
    """Combine the first regions of all inputs, then the second ones, and so on for each kind of region."""
    for kind in Kind:
        of_kind = {name: [each for each in own if each.kind is kind] for name, own in regions.items()}
        for position in range(_MOST_OF_A_KIND):
            if combination := {name: own[position] for name, own in of_kind.items() if position < len(own)}:
                yield combination


def _drawn(ordinary: Feeds, regions: Mapping[str, Region], number: int) -> Feeds:
    """Draw the sample of this number.

    An odd one mirrors the one before it, and inputs without a region stay ordinary.
    """
    rng, feeds = np.random.default_rng(number // 2), dict(ordinary)
    for name, wanted in regions.items():
        dtype = ordinary[name].dtype
        noise = rng.normal(size=ordinary[name].shape) * (-1) ** number
        values = wanted.centre + wanted.spread * noise
        if wanted.kind is Kind.ZERO:
            values = np.where(noise > 0, 0, ordinary[name])
        elif dtype.kind in "iu":
            limits = np.iinfo(dtype.name)
            values = np.clip(np.rint(values), limits.min, limits.max)
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds


def input_ranges(trial: Trial, ordinary: Trial) -> str:
    """Say in words the ranges of the first few inputs that are not the `ordinary` ones."""
    changed = [(name, array) for name, array in trial.feeds.items() if array is not ordinary.feeds[name] and array.size]
    return ", ".join(f"'{name}' from {array.min():.10g} to {array.max():.10g}" for name, array in changed[:3])


def _count_not_finite(arrays: Feeds) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(array))) for array in arrays.values())


@np.errstate(all="ignore")
def suggested_regions(source: Source, shapes: Shapes, *, on_gpu: bool) -> dict[str, list[Region]]:
    """Return the regions that ordinary seeded values miss, for the inputs that `shapes` names."""
    operands = Operands(source)
    wanted: dict[str, list[Region]] = defaultdict(list, {name: [STANDARD] for name in source.outputs})
    for node, position, ways in reversed(list(_uses_near_inputs(source, shapes, operands))):
        found = list(hints(node, position, operands))
        if on_gpu and node.op_type == "MaxPool":  # A shader starts its maximum from a finite number.
            found.append(_FAR_BELOW_ZERO)
        if not ways:
            found.append(STANDARD)
        for result, back in ways.items():
            found += [before for each in wanted[result] for before in back(each)]
        known = wanted[node.input[position]]
        for each in found:
            if len(known) < _MOST_REGIONS and not any(is_same(each, other) for other in known):
                known.append(each)
    new = {name: regions for name, shape in shapes.items() if (regions := joined(wanted[name], shape))}
    excluded = _index_sources(source, operands) if new else set()
    return {name: regions for name, regions in new.items() if name not in excluded}


def _uses_near_inputs(
    source: Source, shapes: Shapes, operands: Operands
) -> Iterator[tuple[NodeProto, int, dict[str, WayBack]]]:
    """Yield each node and position from which a way leads back to an input, with the ways through it."""
    is_behind_layer = dict.fromkeys(shapes, False)
    for node in source.nodes:
        for position, name in enumerate(node.input):
            if name not in is_behind_layer or node.op_type in SIZES_ONLY:
                continue
            is_layer, ways = node.op_type in LAYERS, {}
            is_second_layer = is_layer and is_behind_layer[name]
            results = [result for result in node.output if result and not is_second_layer]
            for result in results:
                if back := way_back(node, position, result, operands):
                    ways[result] = back
                    is_behind_layer[result] = is_layer or is_behind_layer[name] or is_behind_layer.get(result, False)
            yield node, position, ways


def _index_sources(source: Source, operands: Operands) -> set[str]:
    """Return the tensors that an index, a size or a count is computed from, where large values are invalid."""
    found: set[str] = set()
    for node in reversed(source.nodes):
        is_bounded = node.op_type in _BOUNDED or node.op_type.endswith("Classifier")
        is_bounded |= node.op_type == "Mod" and node.input[1] not in source.live
        if node.op_type in _SET_BY_ANY_INPUT or not (is_bounded or found.isdisjoint(node.output)):
            found.update(used_names(node))
        elif node.op_type == "If":
            found.update(name for name in used_names(node) if not operands.is_float(name))
        elif node.op_type in _SET_BY_LATER_INPUTS:
            found.update(node.input[1:])
        elif node.op_type not in _ARITHMETIC:
            found.update(name for name in node.input[1:] if not operands.is_float(name))
        found.discard("")
    return found
