"""XNNPACK takes no slice with a stride. All their phases joined again, as in Swin and YOLOv5, are a TRANSPOSE."""

import itertools
from typing import NamedTuple

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Shape
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.target import Target

_MAX_RANK = 6


class _Phase(NamedTuple):
    whole: Value
    strides: Shape
    begin: Shape


def apply(graph: Graph, target: Target) -> None:
    if any(op.kind == "STRIDED_SLICE" and set(op.attrs["strides"]) != {1} for op in graph.all_ops()):
        rewrite(graph, _transposed)


def _transposed(b: Builder, op: Op) -> Replacement:
    if op.kind != "CONCATENATION" or op.output.quantization or not op.output.is_static:
        return None
    phases, joined = [_phase_of(part) for part in op.inputs], op.attrs["axis"]
    (x, strides, _), part = phases[0], op.inputs[0].shape
    if any(phase[:2] != (x, strides) for phase in phases) or any(each.shape != part for each in op.inputs):
        return None
    strided = [axis for axis, stride in enumerate(strides) if stride != 1]
    is_covered = x.shape == tuple(size * stride for size, stride in zip(part, strides, strict=True))
    if not strided or not is_covered or not x.is_static or x.rank + len(strided) > _MAX_RANK:
        return None
    for order in itertools.permutations(strided):
        wanted = itertools.product(*(range(dims.bounds(strides[axis])[1]) for axis in order))
        if [tuple(phase.begin[axis] for axis in order) for phase in phases] == list(wanted):
            # Each axis is split into its place in a part and its phase. The phases go before the joined axis.
            split = [(axis, is_phase) for axis in range(x.rank) for is_phase in range(1 + (axis in strided))]
            places = [(axis, 0) for axis in range(x.rank)]
            places[joined:joined] = [(axis, 1) for axis in order]
            spread = b.reshape(x, [(part, strides)[is_phase][axis] for axis, is_phase in split])
            return b.reshape(b.transpose(spread, [*map(split.index, places)]), op.output.shape)
    return None


def _phase_of(part: Value) -> _Phase:
    cut = part.made_by("STRIDED_SLICE")
    if cut is None or set(cut.attrs["strides"]) == {1}:
        return _Phase(part, (1,) * part.rank, (0,) * part.rank)
    whole, strides, begin = _phase_of(cut.inputs[0])
    return _Phase(
        whole,
        tuple(outer * inner for outer, inner in zip(strides, cut.attrs["strides"], strict=True)),
        tuple(first + outer * inner for first, outer, inner in zip(begin, strides, cut.attrs["begin"], strict=True)),
    )
