"""The regions that a model's own constants suggest for its inputs: a mean of 1,013 means inputs near 1,013.

Each node near an input says what it expects, which is standard normal values unless its constants give a hint. That
is carried back to the input through shifts, scales, moves and at most one layer with weights.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from encircle.frontend.onnx.walk import used_names
from encircle.verification.hints import hints
from encircle.verification.operands import Operands
from encircle.verification.regions import STANDARD, Kind, Region, is_same, joined, region
from encircle.verification.seeded_inputs import Shapes
from encircle.verification.source_model import SIZES_ONLY, Source
from encircle.verification.ways_back import LAYERS, WayBack, way_back

_MOST_REGIONS = 64
_FAR_BELOW_ZERO = region(-3e4, 1e3, Kind.LIMIT)
_SET_BY_ANY_INPUT = ("ConstantOfShape", "Loop", "OneHot", "OneHotEncoder", "Range", "Scan")
_SET_BY_LATER_INPUTS = ("NonMaxSuppression", "Resize", "RoiAlign", "Upsample")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ARITHMETIC = (*_COMPARISONS, "Add", "Clip", "Concat", "Div", "MatMul", "Max", "Min", "Mod", "Mul", "Sub", "Where")
_BOUNDED = (*_COMPARISONS, *SIZES_ONLY, "ArgMax", "ArgMin", "NonZero")
"""Operators whose results do not grow with their inputs' values."""


@np.errstate(all="ignore")
def suggested_regions(source: Source, shapes: Shapes, *, on_gpu: bool) -> dict[str, list[Region]]:
    """For the inputs that `shapes` names, the regions that ordinary seeded values miss."""
    operands = Operands(source)
    wanted: dict[str, list[Region]] = defaultdict(list, {name: [STANDARD] for name in source.outputs})
    for node, place, ways in reversed(list(_uses_near_inputs(source, shapes, operands))):
        found = list(hints(node, place, operands))
        if on_gpu and node.op_type == "MaxPool":  # a shader starts its maximum from a finite number
            found.append(_FAR_BELOW_ZERO)
        if not ways:
            found.append(STANDARD)
        for result, back in ways.items():
            found += [before for each in wanted[result] for before in back(each)]
        known = wanted[node.input[place]]
        for each in found:
            if len(known) < _MOST_REGIONS and not any(is_same(each, other) for other in known):
                known.append(each)
    new = {name: regions for name, shape in shapes.items() if (regions := joined(wanted[name], shape))}
    settings = _settings(source, operands) if new else set()
    return {name: regions for name, regions in new.items() if name not in settings}


def _uses_near_inputs(
    source: Source, shapes: Shapes, operands: Operands
) -> Iterator[tuple[NodeProto, int, dict[str, WayBack]]]:
    """Each node and place that reads a tensor from which a way leads back to an input, and the ways through it."""
    is_behind_layer = dict.fromkeys(shapes, False)
    for node in source.nodes:
        for place, name in enumerate(node.input):
            if name not in is_behind_layer or node.op_type in SIZES_ONLY:
                continue
            is_layer, ways = node.op_type in LAYERS, {}
            for result in () if is_layer and is_behind_layer[name] else filter(None, node.output):
                if back := way_back(node, place, result, operands):
                    ways[result] = back
                    is_behind_layer[result] = is_layer or is_behind_layer[name] or is_behind_layer.get(result, False)
            yield node, place, ways


def _settings(source: Source, operands: Operands) -> set[str]:
    """The tensors that an index, a size or a count is computed from. Large values would be invalid there."""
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
