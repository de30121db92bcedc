"""Which sizes count a selection, such as detected regions, and so are often 0."""

from collections.abc import Callable

from encircle.ir import dims
from encircle.ir.graph import Graph, Value


def selection_test(graph: Graph) -> Callable[[dims.Dim], bool]:
    """A batch that the caller gives as a batch of images is no selection."""
    images = [x for x in graph.inputs if x.rank > 2]
    batches = [x for x in graph.inputs if x.rank == 2 and not _may_be_list(x, beside_images=bool(images))]
    given = {atom for x in images + batches for size in x.shape for atom in dims.atoms(size)}
    return lambda size: isinstance(size, dims.Expr) and not dims.at_least(size, 1) and not dims.symbols(size) <= given


def _may_be_list(x: Value, *, beside_images: bool) -> bool:
    """A matrix beside an image may list its boxes or points in any form. Alone, a wide one is a batch of features."""
    columns = x.shape[1]
    return isinstance(columns, int) and (beside_images or columns <= 5)
