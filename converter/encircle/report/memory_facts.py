"""Gathers what a report says of the memory and the work of a model for a microcontroller."""

from encircle.analysis.edge_savings import saved_bytes
from encircle.analysis.liveness import Liveness
from encircle.analysis.work import total_multiply_adds
from encircle.ir import Graph
from encircle.report.facts import Facts


def of_memory(graph: Graph) -> Facts:
    """Return more keys for the report's `result`."""
    layout, types = saved_bytes(graph, channels_last=True), saved_bytes(graph, integer_io=True)
    both = None if layout is None or types is None else saved_bytes(graph, channels_last=True, integer_io=True)
    live = Liveness(graph).by_operator()
    return {
        "multiply_adds": total_multiply_adds(graph),
        "live_memory": [{"node": str(op.origin), "operator": op.kind, "bytes": size} for op, size in live.items()],
        "arena_savings": {"channels_last": layout, "integer_io": types, "both": both},
    }
