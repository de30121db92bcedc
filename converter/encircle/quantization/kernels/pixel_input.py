"""An input of 8-bit integers that is only ever cast to float is a quantized tensor of scale 1."""

from collections.abc import Iterator

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8, UINT8, Array, DType
from encircle.ir.graph import Graph, Op, Origin, Quantization, Value
from encircle.passes.patterns import is_per_channel, with_constant
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.kernels.integer_builder import Integers
from encircle.quantization.kernels.qparams import SELECTIONS, Grid, bound_for, middle
from encircle.targets.spec.target import Target

_WEIGHT = 127
_ARITHMETIC = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}


def read_pixels_as_steps(graph: Graph, target: Target, image_type: DType, *, calibrates: bool) -> None:
    """In an integer model this leaves no float operator at that edge. The image input gets `image_type`."""
    is_integer_model = calibrates or any(op.kind == "QUANTIZE" for op in graph.ops)
    ops, graph.ops, reals = graph.ops, [], []
    for place, x in enumerate(graph.inputs):
        if x.dtype not in (UINT8, INT8) or not _is_only_cast(x):
            continue
        is_image = graph.edge.image is not None and graph.edge.image.name == x.name
        q, grid = Integers(Builder(graph, Origin("", "", x.name or "")), target), Grid(INT8, 1.0, -middle(x.dtype))
        dtype = image_type if is_image else x.dtype
        if (is_integer_model or dtype != x.dtype) and q.has("QUANTIZE", dtype, grid):
            entry = graph.inputs[place] = Value(dtype, x.shape, graph)
            entry.name, entry.order, x.name = x.name, x.order, None
            reals.append(q.real(q.stored(q.real(entry, grid), grid, INT8), grid))
            _skip_casts(x, reals[-1])
        elif is_image and dtype not in target.tensors.inputs:
            raise target.refusal(f"input '{x.name}'", f"{dtype} images; try --input-type int8 or float32")
    graph.ops += ops
    graph.prune()
    if reals:
        rewrite(graph, lambda b, op: _normalization_as_layer(b, op, reals))


def _is_move(op: Op, x: Value) -> bool:
    return op.kind in SELECTIONS and (op.inputs == [x] or (op.kind == "GATHER" and op.inputs[1] is not x))


def _is_only_cast(x: Value) -> bool:
    return bool(x.users) and all(
        op.output.dtype == FLOAT32 if op.kind == "CAST" else _is_move(op, x) and all(map(_is_only_cast, op.outputs))
        for op in x.users
    )


def _skip_casts(x: Value, real: Value) -> None:
    """The moves on the way to the casts work on `real` and its floats."""
    users = list(x.users)
    x.replace_with(real)
    for op in users:
        if op.kind == "CAST":
            op.output.replace_with(real)
            continue
        for result in op.outputs:
            result.dtype, result.name = FLOAT32, None
            _skip_casts(result, result)


def _normalization_as_layer(b: Builder, last: Op, reals: list[Value]) -> Replacement:
    """A quantized source has no scales between the pixels and its first QUANTIZE, so one layer takes all steps."""
    steps = list(_steps_to(last))[::-1]
    if not steps or (x := steps[0][1]) not in reals or x.rank != 4 or not bound_for(last.outputs):
        return None
    channels = x.shape[-1]
    if not isinstance(channels, int) or channels > 4:
        return None
    # The affine map is known by where it takes 0 and each unit vector.
    points: Array = np.eye(channels + 1, channels, -1)
    for op, _ in steps:
        points = points[:, ::-1] if op.kind == "REVERSE_V2" else _applied(op, points)
    bias, matrix = points[0], (points[1:] - points[0]).T
    scales = np.abs(matrix).max(1) / _WEIGHT
    if not (np.isfinite(points).all() and scales.all()):
        return None
    stored = b.constant(np.rint(matrix / scales[:, None]).reshape(channels, 1, 1, channels), INT8)
    quantization = Quantization(tuple(scales.astype(FLOAT32).tolist()), (0,) * channels, 0 if channels > 1 else None)
    weights = b.emit("DEQUANTIZE", stored, quantization=quantization)
    return b.emit("CONV_2D", x, weights, b.constant(bias, FLOAT32), padding="VALID", strides=(1, 1), dilations=(1, 1))


def _steps_to(op: Op | None) -> Iterator[tuple[Op, Value]]:
    """Going back from `op`: each operator that treats all pixels alike and linearly, with the tensor that it reads."""
    while op and not op.attrs.get("activation"):
        if op.kind == "REVERSE_V2" and op.attrs["axes"] == (3,):
            x = op.inputs[0]
        elif op.kind in _ARITHMETIC and (found := with_constant(op)) and is_per_channel(found[1]):
            x = found[0]
        else:
            return
        if x.shape != op.output.shape:
            return
        yield op, x
        op = x.producer


def _applied(op: Op, points: Array) -> Array:
    with np.errstate(all="ignore"):
        result: Array = _ARITHMETIC[op.kind](*(x.array.ravel() if x.constant else points for x in op.inputs))
    return result
