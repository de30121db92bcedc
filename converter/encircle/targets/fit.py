"""Rewrites what a target lacks into what it has, or refuses."""

from encircle.ir.graph import Graph
from encircle.targets.target import Target


def fit(graph: Graph, target: Target, *, int32: bool = False, unfold_batch_matmul: bool = False) -> None:
    pass
