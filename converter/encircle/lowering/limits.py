"""Bounds on the work that control flow can make of a small file. docs/dynamic-shapes.md states them."""

from encircle.lowering.arguments import require
from encircle.onnx_tools.recurrent import MAX_UNROLLED_STEPS

MAX_NESTING = 48
"""Subgraphs inside one another. An If whose branches differ in rank nests the rest of its graph."""
MAX_SUBGRAPH_NODES = 300_000
"""Nodes of subgraphs and of unrolled layers, each counted as often as it is lowered."""


class Budget:
    """What one conversion has used of `MAX_SUBGRAPH_NODES`."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, nodes: int) -> None:
        self.foresee(nodes)
        self.spent += nodes

    def foresee(self, nodes: int) -> None:
        """Refuse now what would be refused after so many more nodes."""
        complaint = f"unrolled and nested control flow passes the limit of {MAX_SUBGRAPH_NODES} nodes"
        require(self.spent + nodes <= MAX_SUBGRAPH_NODES, complaint)


def limit_steps(steps: int) -> None:
    require(steps <= MAX_UNROLLED_STEPS, f"it takes more than {MAX_UNROLLED_STEPS} steps, the limit for unrolling")
