"""Reads from a graph's structure what its outputs mean, which decides how each is compared."""

from collections.abc import Collection
from typing import NamedTuple, cast

import numpy as np

from encircle.analysis.reach import downstream, looking_through, producers_of, upstream
from encircle.ir import BOOL, Array, Graph, Op, Value, dims, is_float

PROBABILITIES, INDICES = -1, -2
"""These number the pieces that are not plain values."""
_Sizes = tuple[int, ...]
_DECIDING = ("ARG_MAX", "ARG_MIN", "TOPK_V2", "NON_MAX_SUPPRESSION_V4", "WHERE")
_KEEPING = ("RESHAPE", "TRANSPOSE", "CAST", "QUANTIZE", "DEQUANTIZE")
_PICKING = ("GATHER", "GATHER_ND", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "TOPK_V2", "REDUCE_MAX")
_MIN_CLASSES = 1000
"""A last layer with this many results is taken to score classes or tokens, whatever its output is named."""
_MAX_DEPTH = 12
"""Pieces are traced back through this many operators."""


class Meaning(NamedTuple):
    """Says what is known of one output. By default that is nothing, and it counts as plain values."""

    pieces: Array | None = None
    """Elements that were joined from different tensors have different numbers here. It broadcasts to the output."""
    are_decisions: bool = False
    """It holds indices or truth values, of which one that is off by one is as wrong as any other."""
    are_logits: bool = False
    """A softmax along the last axis is what users read."""
    row_axis: int | None = None
    """TopK, suppression or a threshold picks the rows along this axis, so noise may reorder them."""
    has_rounded_length: bool = False
    """Its size comes from rounding floats, as that of synthesized speech does."""

    @property
    def are_probabilities(self) -> bool:
        return self.pieces is not None and bool((self.pieces == PROBABILITIES).all())

    @property
    def needs_all_samples(self) -> bool:
        """Whether a good model can miss the source by far on one sample, as on an image without an object."""
        return self.are_probabilities or self.row_axis is not None or self.has_rounded_length


def meanings_of(graph: Graph) -> dict[str, Meaning]:
    """Return the meaning of each output of a float graph, by name."""
    ops = list(graph.all_ops())
    row_axes = _row_axes(graph, ops)
    rounded = downstream(op.output for op in ops if _rounds_to_integers(op))
    return {
        name: Meaning(
            pieces=_pieces(y, {}, _MAX_DEPTH) if is_float(y.dtype) else None,
            are_decisions=_holds_decisions(y),
            are_logits=_holds_logits(name, y),
            row_axis=row_axes.get(y),
            has_rounded_length=y in rounded and bool(_axes_sized_by_data(y, graph)),
        )
        for name, y in zip(graph.output_names, graph.outputs, strict=True)
    }


def _rounds_to_integers(op: Op) -> bool:
    return op.kind == "CAST" and is_float(op.inputs[0].dtype) and op.output.dtype.kind in "iu"


def _axes_sized_by_data(y: Value, graph: Graph) -> list[int]:
    """Return the axes whose sizes do not follow from those of the inputs."""
    known = {symbol for x in graph.inputs for size in x.shape for symbol in dims.symbols(size)}
    return [axis for axis, size in enumerate(y.shape) if not known.issuperset(dims.symbols(size))]


def _holds_decisions(y: Value) -> bool:
    if is_float(y.dtype):
        return False
    integers = upstream([y], only=lambda x: not is_float(x.dtype))
    return y.dtype == BOOL or any(op.kind in _DECIDING for op in producers_of(integers))


def _holds_logits(name: str, y: Value) -> bool:
    classes = y.shape[-1] if 0 < y.rank <= 3 else 0
    if not is_float(y.dtype) or classes in (0, 1) or looking_through(y, *_KEEPING).made_by("SOFTMAX"):
        return False
    layer = looking_through(y, *_KEEPING).made_by("FULLY_CONNECTED", unfused=True)
    is_wide = layer and isinstance(classes, int) and layer.output.shape[-1] == classes >= _MIN_CLASSES
    return bool(is_wide) or "logits" in name.lower()


def _row_axes(graph: Graph, ops: list[Op]) -> dict[Value, int]:
    """Find the outputs whose rows the data picks, each with the axis of those rows."""
    axes: dict[Value, int] = {}
    for op in ops:
        if op.kind == "TOPK_V2" and (count := op.output.shape[-1]) not in (1, op.inputs[0].shape[-1]):
            picked = _with_rows_of(op)
            axes |= {y: y.shape.index(count) for y in graph.outputs if y in picked}
    suppressed = downstream(y for op in ops if op.kind == "NON_MAX_SUPPRESSION_V4" for y in op.outputs)
    found = downstream(op.output for op in ops if op.kind == "WHERE")
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        dynamic = _axes_sized_by_data(y, graph)
        longer = [axis for axis, size in enumerate(y.shape) if size != 1]
        if padded := graph.interface.counts.get(name):
            axes[y] = max(padded)
        elif dynamic and (y in suppressed or y in found):
            axes[y] = dynamic[0]
        elif longer and y in suppressed:
            axes.setdefault(y, longer[0])
    return axes


def _with_rows_of(top_k: Op) -> Collection[Value]:
    """Return the tensors that still have the rows of a TOPK_V2. The sum over a mixture's experts, say, has not."""
    count = top_k.output.shape[-1]

    def may_have_rows(x: Value) -> bool:
        return count in x.shape or not is_float(x.dtype) or x.rank < 3  # Indices and flat lists are reshaped later.

    return {x for x in downstream(top_k.outputs, only=may_have_rows) if count in x.shape}


def _pieces(y: Value, numbers: dict[Value, int], depth: int) -> Array:
    """Return the piece of each element of `y`, with a size of 1 on each axis along which that does not change."""
    op = y.producer
    if op and depth and (traced := _pieces_of_result(op, y, numbers, depth - 1)) is not None:
        for axis in range(traced.ndim):
            first = traced.take([0], axis)
            traced = first if (traced == first).all() else traced
        return traced
    return np.full((1,) * y.rank, numbers.setdefault(y, len(numbers)), np.int16)


def _pieces_of_result(op: Op, y: Value, numbers: dict[Value, int], depth: int) -> Array | None:
    if op.kind in ("LOGISTIC", "SOFTMAX"):
        return np.full((1,) * y.rank, PROBABILITIES, np.int16)
    if 0 in y.shape or not op.inputs:
        return None
    x = op.inputs[0]
    if op.kind == "CAST" and not is_float(x.dtype):
        return np.full((1,) * y.rank, INDICES, np.int16) if _holds_decisions(x) else None
    if op.kind == "CONCATENATION":
        return _joined(op, [_pieces(each, numbers, depth) for each in op.inputs])
    if op.kind not in _KEEPING + _PICKING:
        return None
    pieces = _pieces(x, numbers, depth)
    if pieces.size == 1:
        return pieces.reshape((1,) * y.rank)
    if op.kind == "TRANSPOSE":
        return pieces.transpose(op.attrs["perm"])
    if op.kind == "RESHAPE" and x.is_static and y.is_static:
        return np.broadcast_to(pieces, cast(_Sizes, x.shape)).reshape(cast(_Sizes, y.shape))
    if op.kind == "GATHER" and pieces.shape[op.attrs["axis"]] == 1 and y.rank == x.rank:
        return pieces
    return pieces if op.kind in _KEEPING and x.shape == y.shape else None


def _joined(op: Op, pieces: list[Array]) -> Array | None:
    axis, widened = op.attrs["axis"], []
    shape = [max(sizes) for sizes in zip(*(each.shape for each in pieces), strict=True)]
    for x, each in zip(op.inputs, pieces, strict=True):
        if not isinstance(size := x.shape[axis], int):
            return None
        widened.append(np.broadcast_to(each, [*shape[:axis], size, *shape[axis + 1 :]]))
    return np.concatenate(widened, axis)
