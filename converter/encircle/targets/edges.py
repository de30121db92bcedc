"""Refusals of what no rewrite can change: a model's inputs and outputs, its constants and its sizes."""

from encircle.ir.dtypes import INT64
from encircle.ir.graph import Graph
from encircle.targets.target import Target


def open_inputs_hint(graph: Graph) -> str:
    flags = [f"--input-shape {value.name}=..." for value in graph.inputs if not value.is_static]
    return f"; fix the open sizes with {' '.join(flags)}" if flags else ""


def check_edges(graph: Graph, target: Target) -> None:
    limits = target.tensors
    edges = [("input", value.name, value, limits.inputs) for value in graph.inputs]
    edges += [("output", *named, limits.outputs) for named in zip(graph.output_names, graph.outputs, strict=True)]
    for role, name, value, types in edges:
        lacking = None
        if value.dtype not in types and not value.quantization:
            lacking = f"{value.dtype} {role}s" + ("; --int32 makes them int32" if value.dtype == INT64 else "")
        elif value.rank > limits.rank:
            lacking = f"tensors of {value.rank} axes"
        elif not (limits.open_sizes or value.is_static):
            lacking = f"open sizes{open_inputs_hint(graph)}"
        if lacking:
            raise target.refusal(f"{role} '{name}'", lacking)


def check_tensors(graph: Graph, target: Target) -> None:
    constants = [(f"output '{name}'", value) for name, value in zip(graph.output_names, graph.outputs, strict=True)]
    for op in graph.all_ops():
        if not target.tensors.open_sizes and not all(value.is_static for value in op.outputs):
            raise target.refusal(op.origin, "sizes that depend on the data")
        constants += [(str(op.origin), x) for x in op.inputs if x.constant and x.dtype not in target.tensors.constants]
    for place, value in constants:
        if value.constant and value.dtype not in target.tensors.constants:
            raise target.refusal(
                place, f"{value.dtype} constants" + (f", such as '{value.name}'" if value.name else "")
            )
