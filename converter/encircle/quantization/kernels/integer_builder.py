"""Emits operators on quantized tensors, which are those whose `Value.quantization` is set."""

from collections.abc import Sequence
from dataclasses import dataclass

from encircle.ir import FLOAT32, INT8, INT16, UINT8, Builder, DType, Op, Value
from encircle.ir.quantize_in_float import from_quantized, to_quantized
from encircle.quantization.kernels.availability import leaves_to_fallback
from encircle.quantization.qparams import QParams, quantized_constant, upstream_qparams
from encircle.targets.spec.target import Target


@dataclass(frozen=True)
class IntegerBuilder:
    """Emits integer kernels between float tensors, so that the graph is valid after each rewrite.

    A DEQUANTIZE between two kernels loses its readers, and is pruned.
    """

    b: Builder
    target: Target
    per_tensor: bool = False

    def has_kernel(self, kind: str, dtype: DType, *all_qparams: QParams) -> bool:
        """Return whether the target has this kernel for these parameters, and can convert to and from its type."""
        if any(qparams.dtype.itemsize != dtype.itemsize for qparams in all_qparams):
            return False
        if dtype.itemsize > 1 and any(qparams.zero_point for qparams in all_qparams):
            return False
        can_quantize = self._takes("QUANTIZE", dtype) or (dtype == INT8 and self._takes("QUANTIZE", UINT8))
        return can_quantize and self._takes("DEQUANTIZE", dtype) and (kind == "QUANTIZE" or self._takes(kind, dtype))

    def _takes(self, kind: str, dtype: DType) -> bool:
        fallback = self.target.fallback if leaves_to_fallback(self.target, kind) else None
        return any(each.takes_quantized(kind, dtype) for each in (self.target, fallback) if each)

    def kernel_type(self, op: Op, *all_qparams: QParams) -> DType | None:
        """Return a type in which `op` has a kernel: that of a quantized input if possible, else the signed one."""
        stored = [source.dtype for source in map(quantized_source, op.inputs) if source]
        candidates = (*stored, self.target.stored_type(all_qparams[0].dtype))
        return next((dtype for dtype in candidates if self.has_kernel(op.kind, dtype, *all_qparams)), None)

    def quantize(self, x: Value, qparams: QParams, dtype: DType) -> Value:
        """Return the float tensor `x` as a quantized tensor of `dtype`, or of the target's own type of that size."""
        dtype = self.target.stored_type(dtype)
        quantization = qparams.stored_as(dtype)
        given = x.made_by("DEQUANTIZE")
        if given and given.inputs[0].is_constant and (given.inputs[0].dtype, QParams.of(given)) == (dtype, qparams):
            return quantized_constant(given.inputs[0].constant, quantization)
        if (constant := as_float_constant(self.b, x)) is not None:
            integers = to_quantized(self.b, constant, qparams.scale, quantization.zero_points[0], dtype)
            return quantized_constant(self.b.cast(integers, dtype).constant, quantization)
        source = quantized_source(x)
        if source and (source.dtype, source.quantization) == (dtype, quantization):
            return source
        result = self.b.emit("QUANTIZE", self._to_quantize(x, qparams, dtype), dtype=dtype, quantization=quantization)
        result.quantization = quantization
        return result

    def _to_quantize(self, x: Value, qparams: QParams, dtype: DType) -> Value:
        """Return the tensor from which one QUANTIZE of the target makes `x` in `dtype`."""
        if not self._takes("QUANTIZE", self.target.stored_type(qparams.dtype)):
            # onert makes uint8 only from floats, and int8 only from uint8.
            return _before_fake_quantization(x, qparams) if dtype == UINT8 else self.quantize(x, qparams, UINT8)
        if source := quantized_source(x):
            # No kernel of TFLite's converts int16 to uint8.
            needs_int8 = (source.dtype, dtype) == (INT16, UINT8) and not self.target.conventions
            return self.quantize(x, qparams, INT8) if needs_int8 else source
        own = upstream_qparams(x)
        if own and own != qparams:
            return self.quantize(x, own, dtype if own.dtype == qparams.dtype else own.dtype)
        return _before_fake_quantization(x, qparams)

    def quantize_inputs(self, op: Op, dtype: DType, shared: QParams | None = None) -> list[Value]:
        """Return the inputs of `op` with the floats quantized: with `shared`, or else with their own parameters."""
        inputs = []
        for x in op.inputs:
            qparams = (shared or upstream_qparams(x)) if x.dtype == FLOAT32 else None
            inputs.append(self.quantize(x, qparams, dtype) if qparams else x)
        return inputs

    def compute(self, op: Op, inputs: Sequence[Value], qparams: QParams, **changes: object) -> list[Value]:
        """Emit `op` on quantized inputs, give its results `qparams`, and return them dequantized."""
        return [self.dequantize(result, qparams) for result in self.b.redo(op, *inputs, **changes)]

    def dequantize(self, integers: Value, qparams: QParams) -> Value:
        """Annotate an integer tensor with `qparams`, and return its DEQUANTIZE."""
        integers.quantization = qparams.stored_as(integers.dtype)
        return self.b.emit("DEQUANTIZE", integers, quantization=integers.quantization)


def quantized_source(x: Value) -> Value | None:
    """Return the quantized tensor of which `x` is the DEQUANTIZE."""
    dequantize = x.made_by("DEQUANTIZE")
    return dequantize.inputs[0] if dequantize and dequantize.inputs[0].quantization else None


def _before_fake_quantization(x: Value, qparams: QParams) -> Value:
    """Return the tensor from which a QUANTIZE and a DEQUANTIZE with `qparams` make `x`, or else `x` itself."""
    dequantize = x.made_by("DEQUANTIZE")
    quantize = dequantize and dequantize.inputs[0].made_by("QUANTIZE")
    if quantize and not quantized_source(x) and QParams.of(quantize) == QParams.of(dequantize) == qparams:
        return quantize.inputs[0]
    return x


def as_float_constant(b: Builder, x: Value) -> Value | None:
    """Return `x` as a float constant, if it is one or the DEQUANTIZE of a constant."""
    if (dequantize := x.made_by("DEQUANTIZE")) and dequantize.inputs[0].is_constant:
        return dequantize_in_float(b, dequantize)
    return x if x.is_constant else None


def dequantize_in_float(b: Builder, op: Op) -> Value:
    """Emit the DEQUANTIZE `op` as a cast, a subtraction and a product."""
    integers, quantization = op.inputs[0], op.attrs["quantization"]
    plain = Value.holding(integers.constant) if integers.constant else integers
    shape: tuple[int, ...] = ()
    if quantization.axis is not None:
        shape = (len(quantization.scales), *[1] * (integers.rank - quantization.axis - 1))
    scale = b.reshape(b.constant(quantization.scales, FLOAT32), shape)
    zero_point = b.reshape(b.constant(quantization.zero_points, FLOAT32), shape)
    return from_quantized(b, plain, scale, zero_point)
