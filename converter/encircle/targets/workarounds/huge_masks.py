"""Takes the huge numbers out of masks. ONE's quantizer refuses the lowest float, and -inf or -1e4 ruins its ranges."""

from encircle.ir.graph import Graph
from encircle.passes.masks.finite import make_masks_finite
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    make_masks_finite(graph)
