"""Integer inputs and outputs, on the grids that the graph rounds them to anyway."""

from collections.abc import Iterator

import numpy as np

from encircle.errors import OptionError
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, DType
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.quantization.native.grids import Grid, bound_for, grid_of, signed
from encircle.quantization.native.integers import Integers
from encircle.targets.target import Target


def make_inputs_integer(graph: Graph, target: Target, wanted: str) -> None:
    """Before kernels are chosen, so that the moves between an input and its QUANTIZE become kernels too."""
    ops, graph.ops = graph.ops, []
    for place, x in enumerate(graph.inputs):
        if x.dtype != FLOAT32 or not x.users:
            continue
        q = Integers(Builder(graph, Origin("", "", x.name or "")), target)
        inner = bound_for([x])
        grid, dtype = _in_type(q, inner, wanted, f"input '{x.name}'")
        entry = graph.inputs[place] = Value(dtype, x.shape, graph)
        entry.name, entry.order, x.name = x.name, x.order, None
        real = q.real(entry, grid)
        # Kernels take the type that they are given, and more of them take the signed one.
        is_read_as_it_is = any(op.attrs["dtype"] == dtype for op in _roundings(x))
        if inner and not is_read_as_it_is:
            real = q.real(q.stored(real, inner, inner.dtype), inner)
        x.replace_with(real)
    graph.ops += ops


def make_outputs_integer(graph: Graph, target: Target, wanted: str) -> None:
    """After kernels are chosen, while each output is still the DEQUANTIZE of something."""
    outputs = []
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        q = Integers(Builder(graph, Origin("", "", name)), target)
        outputs.append(q.stored(y, *_in_type(q, grid_of(y), wanted, f"output '{name}'")) if y.dtype == FLOAT32 else y)
    graph.sink.set_inputs(outputs)
    graph.prune()


def _in_type(q: Integers, grid: Grid | None, wanted: str, edge: str) -> tuple[Grid, DType]:
    """`wanted` is the name of a type, or "integer" for the signed one of the grid."""
    if grid is None:
        raise OptionError(
            f"{edge} has no scale, so it cannot be {wanted}: --quantize int8 with --calibration measures one"
        )
    dtype = grid.dtype if wanted == "integer" else np.dtype(wanted)
    if grid.dtype != signed(dtype) or (dtype.itemsize > 1 and grid.zero_point):
        grid = Grid.covering(*grid.span, signed(dtype))
    if not q.has("QUANTIZE", dtype, grid):
        raise q.target.refusal(edge, f"quantized {dtype}")
    return grid, dtype


def _roundings(x: Value) -> Iterator[Op]:
    """The QUANTIZE operators that `x` gets to, as `bound_for` found them."""
    for user in x.users:
        if user.kind == "QUANTIZE":
            yield user
        else:
            for result in user.outputs:
                yield from _roundings(result)
