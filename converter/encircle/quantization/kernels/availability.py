"""Says for which float operators a target has an integer kernel, in the form and at the rank that they have."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from encircle.ir import FLOAT32, INT8, INT32, Constant, DType, Op, Value
from encircle.ir.operators import OPERATORS
from encircle.quantization.qparams import CHANNEL_AXES, quantized_constant, symmetric_quantization
from encircle.targets.spec.target import Target


class IntegerSupport:
    """Holds views of a target that take an operator in float exactly where the target takes it in one of `dtypes`.

    With them, `fit`'s rewrites can lead to integer kernels before there are any scales. `native` is the view of the
    target itself, and `views` has that of its fallback too.
    """

    def __init__(self, target: Target, *dtypes: DType) -> None:
        if target.conventions:
            target, dtypes = target.with_binding_preferences(), tuple(map(target.stored_type, dtypes))
        self.native = _view(target, dtypes, OPERATORS)
        self.views = [self.native]
        if target.fallback:
            left_over = {kind for kind in OPERATORS if leaves_to_fallback(target, kind)}
            self.views.append(_view(target.fallback, dtypes, left_over))

    def takes(self, op: Op) -> bool:
        return any(view.takes(op) for view in self.views)


def is_quantizable(target: Target, kind: str) -> bool:
    """Return whether there is a rule for the scales of `kind`. A target with its own conventions needs none."""
    return bool(OPERATORS[kind].scales or target.conventions)


def leaves_to_fallback(target: Target, kind: str) -> bool:
    """Return whether the fallback's integer kernel may be used. A delegate's own float kernel is faster."""
    return kind not in target.operators or FLOAT32 not in target.operators[kind].types


def _view(target: Target, dtypes: Collection[DType], kinds: Collection[str]) -> Target:
    operators = {}
    for kind, kernel in target.operators.items():
        types = tuple(dtype for dtype in kernel.types if dtype != FLOAT32)
        has_kernel = kind in kinds and is_quantizable(target, kind) and not set(dtypes).isdisjoint(kernel.quantized)
        operators[kind] = replace(kernel, types=(*types, FLOAT32) if has_kernel else types)
    return replace(target, operators=operators, fallback=None)


def has_channel_scales(target: Target, kind: str, dtype: DType, per_tensor: bool) -> bool:
    """Return whether the target's conventions give the constants of `kind` a scale for each channel.

    --per-tensor holds only for 8 bits there.
    """
    if not target.conventions or (per_tensor and dtype.itemsize == 1):
        return False
    return kind in CHANNEL_AXES or kind in target.conventions.channel_scales


def takes_per_channel(target: Target, layer: Op, dtype: DType) -> bool:
    """Return whether the integer kernel of this float layer may have a scale for each channel of its weights."""
    if target.conventions:
        return True
    axis, shape = CHANNEL_AXES[layer.kind], cast(tuple[int, ...], layer.inputs[1].shape)

    def kernel(scale_count: int) -> Op:
        x, y = Value(dtype, layer.inputs[0].shape), Value(dtype, layer.output.shape)
        x.quantization = y.quantization = symmetric_quantization(np.ones(1), 0)
        zeros = Constant(INT8, shape, partial(np.zeros, shape, INT8))
        weights = quantized_constant(zeros, symmetric_quantization(np.ones(scale_count), axis))
        biases = [Value(INT32, bias.shape) for bias in layer.inputs[2:]]
        op = Op(layer.kind, [x, weights, *biases], layer.attrs, layer.origin)
        op.outputs = [y]
        return op

    consumer = target if target.takes(kernel(1)) else target.host
    if consumer.runtime == "micro" and consumer.gets_wrong(kernel(shape[axis])):  # Its cure keeps the scales.
        return True
    return consumer.takes(kernel(shape[axis])) or not consumer.takes(kernel(1))
