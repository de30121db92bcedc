"""The order of the passes that make a graph lean. The graph is correct without any of them."""

from encircle.ir.graph import Graph
from encircle.passes import activations, attention, cheaper, padding, reshapes, simplify, weights
from encircle.passes.duplicates import merge_duplicates
from encircle.passes.layout.sweep import choose_layouts
from encircle.passes.rewriting import Rules, rewrite
from encircle.passes.subgraphs import prune_subgraphs


def optimize(graph: Graph) -> None:
    prune_subgraphs(graph)
    # Spelled-out activations are recognized first, before weights take their constants.
    rewrite(graph, Rules(simplify.rules, cheaper.rules, activations.recognize))
    merge_duplicates(graph)
    rewrite(graph, attention.rules)
    choose_layouts(graph)
    rewrite(graph, Rules(simplify.rules, reshapes.rules, padding.rules, weights.after))
    rewrite(graph, Rules(simplify.rules, weights.before, activations.fuse))
    merge_duplicates(graph)
