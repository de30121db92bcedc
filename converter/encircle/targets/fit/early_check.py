"""Refuses, before the slow part of a quantization, what the target would refuse whatever the scales are."""

from collections.abc import Callable
from contextlib import suppress

from encircle.errors import UnsupportedError
from encircle.ir import FLOAT32, INT8, INT16, UINT8, Graph, Op
from encircle.ir.copying import GraphCopy
from encircle.ir.graph import Findings
from encircle.ir.operators import OPERATORS, Axes
from encircle.targets.fit.final_check import check_inputs_and_outputs
from encircle.targets.spec.target import Target

_UNSETTLED = (FLOAT32, INT8, UINT8, INT16)
"""Quantization may give a tensor of these types another one."""


def refuse_before_calibration(graph: Graph, target: Target, fit: Callable[[Graph], None]) -> None:
    """Check the inputs and outputs, and `fit` a copy if the target lacks an operator that no scale would help."""
    check_inputs_and_outputs(graph, target, unsettled=_UNSETTLED)
    if graph.findings and graph.findings.refusals:
        return
    host = target.host.for_graph(graph)
    lacking = {op.origin for op in graph.all_ops() if _stays_as_it_is(op, target) and not host.takes(op)}
    if not lacking:
        return
    copy = GraphCopy(graph).graph
    copy.findings = findings = Findings()
    with suppress(UnsupportedError):  # Only a refusal that names its node is known to hold for integers too.
        fit(copy)
    for error in findings.refusals:
        if not lacking.isdisjoint(error.nodes):
            graph.refuse(error)


def _stays_as_it_is(op: Op, target: Target) -> bool:
    """Return whether quantization leaves `op` alone. An elementwise one may become a table, although it is lacking."""
    if op.graphs or not any(x.dtype in _UNSETTLED for x in op.inputs):
        return True
    has_kernel = op.kind in target.operators or op.kind in target.host.operators
    return not has_kernel and OPERATORS[op.kind].axes not in (Axes.ELEMENTWISE, Axes.SCALED)
