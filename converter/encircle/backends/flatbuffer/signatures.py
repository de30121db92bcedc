"""The signatures of a finished file."""

import copy
from collections.abc import Sequence

from encircle.backends.flatbuffer.blobs import Blob
from encircle.backends.flatbuffer.fields import text
from encircle.backends.flatbuffer.schema import Schema, Table


def signatures_of(model: Table) -> dict[str, Table]:
    return {text(each.signatureKey): each for each in getattr(model, "signatureDefs", None) or ()}


def subgraph_of(signature: Table | None) -> int:
    """The first in a file without signatures, and in older schemas."""
    return int(getattr(signature, "subgraphIndex", 0))


def alone(schema: Schema, model: Table, buffers: Sequence[Blob | None], entry: int) -> tuple[Table, list[Blob | None]]:
    """The model with the subgraph `entry` first, and without the graphs and weights that only other signatures have.

    Those leave empty subgraphs behind. No operator calls the subgraph of a signature, so no index has to change.
    """
    entries = set(map(subgraph_of, signatures_of(model).values()))
    empty = schema.new("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
    graphs = [empty if place in entries else graph for place, graph in enumerate(model.subgraphs)]
    graphs[0] = model.subgraphs[entry]
    unused = weight_buffers(model.subgraphs) - weight_buffers(graphs)
    model = copy.copy(model)
    model.subgraphs, model.signatureDefs = graphs, None
    return model, [None if place in unused else blob for place, blob in enumerate(buffers)]


def weight_buffers(graphs: Sequence[Table]) -> set[int]:
    return {tensor.buffer for graph in graphs for tensor in graph.tensors or () if tensor.buffer}
