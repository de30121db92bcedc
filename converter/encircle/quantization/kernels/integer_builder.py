"""Emitting operators on quantized tensors: those whose `Value.quantization` is set."""

from collections.abc import Sequence
from dataclasses import dataclass

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8, INT16, UINT8, DType
from encircle.ir.graph import Op, Quantization, Value
from encircle.ir.quantize_in_float import from_steps, to_steps
from encircle.quantization.kernels.availability import leaves_to_fallback
from encircle.quantization.kernels.qparams import Grid, grid_of
from encircle.targets.spec.target import Target


def quantized_source(x: Value) -> Value | None:
    """The quantized tensor that `x` is the DEQUANTIZE of."""
    dequantize = x.made_by("DEQUANTIZE")
    return dequantize.inputs[0] if dequantize and dequantize.inputs[0].quantization else None


def annotated(constant: Value, quantization: Quantization) -> Value:
    """A copy, since others may read the same integers in another way."""
    assert constant.constant
    copy = Value.holding(constant.constant)
    copy.quantization = quantization
    return copy


def _unrounded(x: Value, grid: Grid) -> Value:
    """What `x` was before a QUANTIZE and a DEQUANTIZE rounded it to `grid`, if they did."""
    dequantize = x.made_by("DEQUANTIZE")
    rounding = dequantize and dequantize.inputs[0].made_by("QUANTIZE")
    is_pair = rounding and not quantized_source(x) and Grid.of(rounding) == Grid.of(dequantize) == grid
    return rounding.inputs[0] if rounding and is_pair else x


@dataclass(frozen=True)
class Integers:
    """Takes and gives float values, so that the graph is whole after each step. What nothing reads then goes away."""

    b: Builder
    target: Target
    per_tensor: bool = False

    def has(self, kind: str, dtype: DType, *grids: Grid) -> bool:
        """Whether the target has this kernel for these grids, and a way into and out of its type."""
        usable = all(grid.dtype.itemsize == dtype.itemsize for grid in grids)
        symmetric_if_wide = dtype.itemsize == 1 or not any(grid.zero_point for grid in grids)
        takes = self._takes
        way_in = takes("QUANTIZE", dtype) or (dtype == INT8 and takes("QUANTIZE", UINT8))
        kernels = way_in and takes("DEQUANTIZE", dtype) and (kind == "QUANTIZE" or takes(kind, dtype))
        return usable and symmetric_if_wide and kernels

    def _takes(self, kind: str, dtype: DType) -> bool:
        fallback = self.target.fallback if leaves_to_fallback(self.target, kind) else None
        return any(each.takes_quantized(kind, dtype) for each in (self.target, fallback) if each)

    def type_for(self, op: Op, *grids: Grid) -> DType | None:
        """The type that an input is stored in already, else the signed one. None if there is no kernel."""
        stored = [source.dtype for source in map(quantized_source, op.inputs) if source]
        return next((dtype for dtype in (*stored, grids[0].dtype) if self.has(op.kind, dtype, *grids)), None)

    def stored(self, x: Value, grid: Grid, dtype: DType) -> Value:
        """`x` rounded to `grid`, as a quantized tensor of `dtype`."""
        quantization = grid.stored_as(dtype)
        given = x.made_by("DEQUANTIZE")
        if given and given.inputs[0].is_constant and (given.inputs[0].dtype, Grid.of(given)) == (dtype, grid):
            return annotated(given.inputs[0], quantization)
        if (constant := known_floats(self.b, x)) is not None:
            steps = to_steps(self.b, constant, grid.scale, quantization.zero_points[0], dtype)
            return annotated(self.b.cast(steps, dtype), quantization)
        source = quantized_source(x)
        if source and (source.dtype, source.quantization) == (dtype, quantization):
            return source
        own = grid_of(x)
        if not self._takes("QUANTIZE", grid.dtype):
            # onert makes uint8 only of floats, and int8 only of uint8.
            source = _unrounded(x, grid) if dtype == UINT8 else self.stored(x, grid, UINT8)
        elif source and (source.dtype, dtype) == (INT16, UINT8):  # for which there is no kernel
            source = self.stored(x, grid, INT8)
        elif not source:
            source = (
                self.stored(x, own, own.dtype if own.dtype != grid.dtype else dtype)
                if own and own != grid
                else _unrounded(x, grid)
            )
        result = self.b.emit("QUANTIZE", source, dtype=dtype, quantization=quantization)
        result.quantization = quantization
        return result

    def operands(self, op: Op, dtype: DType, grid: Grid | None = None) -> list[Value]:
        """The inputs with the floats among them quantized: to `grid`, or else each to its own."""
        grids = [grid or grid_of(x) if x.dtype == FLOAT32 else None for x in op.inputs]
        return [self.stored(x, own, dtype) if own else x for x, own in zip(op.inputs, grids, strict=True)]

    def compute(self, op: Op, operands: Sequence[Value], grid: Grid, **changes: object) -> list[Value]:
        """`op` on quantized operands, with its results on `grid`."""
        return [self.real(result, grid) for result in self.b.redo(op, *operands, **changes)]

    def real(self, result: Value, grid: Grid) -> Value:
        result.quantization = grid.stored_as(result.dtype)
        return self.b.emit("DEQUANTIZE", result, quantization=result.quantization)


def known_floats(b: Builder, x: Value) -> Value | None:
    """`x` as a float constant, if it is one or the DEQUANTIZE of one."""
    if (dequantize := x.made_by("DEQUANTIZE")) and dequantize.inputs[0].is_constant:
        return dequantized_by_arithmetic(b, dequantize)
    return x if x.is_constant else None


def dequantized_by_arithmetic(b: Builder, op: Op) -> Value:
    stored, quantization = op.inputs[0], op.attrs["quantization"]
    plain = Value.holding(stored.constant) if stored.constant else stored
    shape = (
        () if quantization.axis is None else (len(quantization.scales), *[1] * (stored.rank - quantization.axis - 1))
    )
    scale, zero_point = (
        b.reshape(b.constant(numbers, FLOAT32), shape) for numbers in (quantization.scales, quantization.zero_points)
    )
    return from_steps(b, plain, scale, zero_point)
