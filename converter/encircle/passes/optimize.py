"""The order of the passes that make a graph lean. The graph is correct without any of them."""

from encircle.ir.graph import Graph


def optimize(graph: Graph) -> None:
    graph.prune()
