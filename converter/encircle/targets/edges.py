"""Refusals of what no rewrite can change: a model's inputs and outputs, and its constants."""

from encircle.errors import UnsupportedError
from encircle.ir.dtypes import INT64
from encircle.ir.graph import Graph, Value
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
            raise UnsupportedError(f"{role} '{name}': target '{target.name}' has no {lacking}")


def check_constants(graph: Graph, target: Target) -> None:
    for op in [op for each in graph.walk() for op in (*each.ops, each.sink)]:
        for value in op.inputs:
            if value.constant and value.dtype not in target.tensors.constants:
                raise UnsupportedError(f"{_named(value)}: target '{target.name}' has no {value.dtype} constants")
        if not target.tensors.open_sizes and not all(value.is_static for value in op.outputs):
            raise UnsupportedError(f"{op.origin}: target '{target.name}' has no sizes that depend on the data")


def _named(constant: Value) -> str:
    user = next(iter(constant.users))
    return (
        f"constant '{constant.name}'"
        if constant.name
        else f"a constant of {user.origin if user.outputs else 'an output'}"
    )
