"""Finds the layers that give a logit for each word of a vocabulary.

No later layer averages their noise away, so 4 bits there cost a decoder more than in all its other layers together.
"""

from encircle.analysis.reach import producers_of, upstream
from encircle.ir import Graph, Op
from encircle.quantization.heuristics import MIN_WORDS_PER_INPUT


def output_layers(graph: Graph) -> list[Op]:
    """Return the layers whose results reach no other layer, and that have as many rows as a table, or very many."""
    lookups = [op for op in graph.all_ops() if is_lookup(op) and "position_table" not in op.tags]
    table_lengths = {op.inputs[0].shape[0] for op in lookups}
    layers = [op for op in graph.ops if op.kind == "FULLY_CONNECTED" and op.inputs[1].is_constant]
    inner = producers_of(upstream(layer.inputs[0] for layer in layers))

    def scores_words(layer: Op) -> bool:
        assert layer.inputs[1].constant
        words, inputs = layer.inputs[1].constant.shape
        return words in table_lengths or words >= MIN_WORDS_PER_INPUT * inputs

    return [layer for layer in layers if layer not in inner and scores_words(layer)]


def is_lookup(op: Op) -> bool:
    """Return whether `op` picks rows of a constant matrix."""
    return op.kind == "GATHER" and op.attrs["axis"] == 0 and op.inputs[0].is_constant and op.inputs[0].rank == 2
