"""Removes operators that do nothing and merges neighbours of one kind. It is exact, and raises no rank."""

import dataclasses

from encircle.analysis.patterns import with_scalar
from encircle.ir import Builder, Graph, Op, Value, dims
from encircle.ir.dtypes import holds
from encircle.ir.operators import REORDERING
from encircle.ir.operators.movement import axis_after_reshape
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.rewriting import Replacement, Rules, rewrite

rules = Rules()


def simplify(graph: Graph) -> None:
    """Simplify a graph that has been fitted or quantized. Operators on quantized tensors are left as they are."""
    rewrite(graph, lambda b, op: None if any(v.quantization for v in op.inputs + op.outputs) else rules(b, op))
    merge_duplicates(graph)


@rules.on("RESHAPE")
def merge_reshapes(b: Builder, op: Op) -> Replacement:
    x = op.inputs[0]
    if inner := x.made_by("RESHAPE"):
        return b.reshape(inner.inputs[0], op.output.shape)
    return x if x.shape == op.output.shape else None


@rules.on("TRANSPOSE")
def merge_transposes(b: Builder, op: Op) -> Replacement:
    x, perm = op.inputs[0], op.attrs["perm"]
    if inner := x.made_by("TRANSPOSE"):
        return b.transpose(inner.inputs[0], [inner.attrs["perm"][axis] for axis in perm])
    moved = [axis for axis in perm if x.shape[axis] != 1]
    return b.reshape(x, op.output.shape) if moved == sorted(moved) else None


@rules.on("STRIDED_SLICE")
def merge_slices(b: Builder, op: Op) -> Replacement:
    inner = op.inputs[0].made_only_by("STRIDED_SLICE")
    if not inner or not dims.is_static(inner.attrs["strides"]):
        return None
    begin, end, strides = [], [], []
    for axis, (start, stop, step) in enumerate(zip(*map(inner.attrs.get, ("begin", "end", "strides")), strict=True)):
        whole = op.attrs["end"][axis] == inner.output.shape[axis]
        end.append(stop if whole else dims.minimum(start + op.attrs["end"][axis] * step, stop))
        begin.append(dims.minimum(start + op.attrs["begin"][axis] * step, end[-1]))
        strides.append(step * op.attrs["strides"][axis])
    merged = b.redo(op, inner.inputs[0], begin=tuple(begin), end=tuple(end), strides=tuple(strides))[0]
    return merged if merged.shape == op.output.shape else None


@rules.on("CONCATENATION")
def undo_split(b: Builder, op: Op) -> Replacement:
    split = op.inputs[0].made_by("SPLIT", "SPLIT_V")
    is_undone = split and split.outputs == op.inputs and split.attrs["axis"] == op.attrs["axis"]
    return split.inputs[0] if split and is_undone else None


@rules.on("CAST")
def merge_casts(b: Builder, op: Op) -> Replacement:
    """Remove a cast there and back. Merging other casts could need one that the target lacks."""
    inner = op.inputs[0].made_by("CAST")
    if inner and inner.inputs[0].dtype == op.output.dtype and holds(inner.output.dtype, op.output.dtype):
        return inner.inputs[0]
    return None


@rules.on("ADD", "MUL", "MAXIMUM", "MINIMUM")
def put_constant_second(b: Builder, op: Op) -> Replacement:
    x, y = op.inputs
    return b.redo(op, y, x) if x.is_constant and not y.constant else None


_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1, "POW": 1, "MAXIMUM": -float("inf"), "MINIMUM": float("inf")}


@rules.on(*_NEUTRAL)
def drop_neutral(b: Builder, op: Op) -> Replacement:
    found = with_scalar(op)
    return found[0] if found and found[1] == _NEUTRAL[op.kind] else None


@rules.on("LOGICAL_AND", "LOGICAL_OR")
def drop_neutral_truth(b: Builder, op: Op) -> Replacement:
    for x, other in (op.inputs, op.inputs[::-1]):
        if other.scalar == (op.kind == "LOGICAL_AND") and x.shape == op.output.shape:
            return x
    return None


@rules.on("LOGICAL_NOT", "NEG")
def cancel_negations(b: Builder, op: Op) -> Replacement:
    inner = op.inputs[0].made_by(op.kind)
    return inner.inputs[0] if inner else None


@rules.on("SELECT_V2")
def decide_select(b: Builder, op: Op) -> Replacement:
    condition, x, y = op.inputs
    if negation := condition.made_by("LOGICAL_NOT"):
        return b.select(negation.inputs[0], y, x)
    chosen = x if condition.scalar else y
    return chosen if condition.scalar is not None and chosen.shape == op.output.shape else None


@rules.on(*REORDERING)
def move_quantized_weights(b: Builder, op: Op) -> Replacement:
    """Move quantized weights before their DEQUANTIZE, where that folds. The axis of the scales follows."""
    dequantize = op.inputs[0].made_by("DEQUANTIZE")
    if not dequantize or not dequantize.inputs[0].is_constant or not op.output.is_static:
        return None
    stored, quantization = dequantize.inputs[0], dequantize.attrs.get("quantization")
    if quantization and quantization.axis is not None:
        axis = _axis_after(op, stored, quantization.axis)
        if axis is None:
            return None
        quantization = dataclasses.replace(quantization, axis=axis)
    assert stored.constant
    [moved] = b.redo(op, Value.holding(stored.constant))  # Plain integers fold.
    moved.quantization = stored.quantization and quantization
    return b.redo(dequantize, moved, quantization=quantization)


def _axis_after(op: Op, x: Value, axis: int) -> int | None:
    if op.kind == "TRANSPOSE":
        return int(op.attrs["perm"].index(axis))
    return axis_after_reshape(x.shape, op.output.shape, axis)
