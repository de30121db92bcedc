"""Which sizes count a selection, such as detected regions, and so are often 0."""

from collections.abc import Callable

from encircle.ir import dims
from encircle.ir.graph import Graph, Value


def selection_test(graph: Graph) -> Callable[[dims.Dim], bool]:
    """A batch that the caller gives as a batch of images is no selection."""
    given = {atom for x in graph.inputs if x.rank > 1 for atom in _given_as_images(x)}
    return lambda size: isinstance(size, dims.Expr) and not dims.at_least(size, 1) and not dims.symbols(size) <= given


def _given_as_images(x: Value) -> set[dims.Atom]:
    """The open sizes of an input, except the count of a list of boxes or points."""
    is_list = x.rank == 2 and isinstance(x.shape[1], int) and x.shape[1] <= 5
    return set() if is_list else {atom for size in x.shape for atom in dims.atoms(size)}
