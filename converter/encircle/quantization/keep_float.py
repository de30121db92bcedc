"""Finds the nodes that --quantize leaves alone: those that --keep-float names, tables and spectrograms."""

import re
from collections.abc import Iterable, Sequence

from onnx import NodeProto

from encircle.analysis.spectrograms import spectrogram_nodes
from encircle.errors import OptionError
from encircle.ir import Graph, Op, Origin


def nodes_never_rounded(graph: Graph) -> set[Origin]:
    """Return the nodes that compute a spectrogram, or that read a table which the converter has made."""

    def reads_table(op: Op) -> bool:
        return "position_table" in op.tags or any(x.constant and x.constant.is_table for x in op.inputs)

    return spectrogram_nodes(graph) | {op.origin for op in graph.all_ops() if reads_table(op)}


def nodes_named(patterns: Iterable[str], graph: Graph, nodes: Sequence[NodeProto]) -> set[Origin]:
    """Return the origins of all operators that do the work of the nodes with these names or outputs."""
    ops = list(graph.all_ops())
    named = [node for pattern in patterns for node in _matches(pattern, nodes)]
    origins = {name for node in named for name in node.output}
    present = {op.origin.output for op in ops}
    surviving = {result.name for op in ops for result in op.outputs}
    readers: dict[str, list[NodeProto]] = {}
    for node in nodes:
        for name in node.input:
            readers.setdefault(name, []).append(node)

    # A node without an operator of its own was fused into the one that makes the next surviving tensor.
    pending = [name for node in named if present.isdisjoint(node.output) for name in node.output]
    reached = set(pending)
    while pending:
        name = pending.pop()
        if name and name not in surviving:
            following = {result for reader in readers.get(name, ()) for result in reader.output} - reached
            reached |= following
            pending += following
    return {
        op.origin for op in ops if op.origin.output in origins or any(result.name in reached for result in op.outputs)
    }


def _matches(pattern: str, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the nodes with a name or an output that fits the pattern, in which `*` stands for any text."""
    regex = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    found = [node for node in nodes if any(name and regex.fullmatch(name) for name in (node.name, *node.output))]
    if not found:
        raise OptionError(f"--keep-float: the model has no node or tensor '{pattern}'")
    return found
