"""Avoids the faults of LiteRT's GPU delegates."""

import math

import numpy as np

from encircle.analysis.norms import match_norm
from encircle.analysis.reach import downstream, looking_through
from encircle.ir import BOOL, FLOAT32, INT8, INT32, UINT8, Builder, Dim, Graph, Op, Origin, Quantization, Value
from encircle.ir.compact_weights import Codes, compact_of
from encircle.ir.operators import ELEMENTWISE
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.fit.delegation import is_delegated, partitions_of
from encircle.targets.spec.gpu_forms import is_neutral_padding, is_stored
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of, times_one

_NEVER_MERGED = ("GATHER", "LOGISTIC", "SLICE", "SOFTMAX", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TANH", "TRANSPOSE")
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_PADDING_WITH_ZEROS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_TAKING_REPEATS = ("ADD", "CONCATENATION", "MUL")
_UNBOUNDED = ("EXP", "LOG", "POW", "RSQRT", "SQRT")
_DIVISIONS = ("ATAN2", "DIV", "FLOOR_DIV", "FLOOR_MOD")
_LAYERS = ("BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_SUMS = ("MEAN", "REDUCE_PROD", "SUM")


def gpu_channel_scales(graph: Graph, target: Target) -> None:
    """Dequantize per-channel weights with one scale, and then multiply by the rest of each channel's own.

    Some versions of the accelerator decline DEQUANTIZE with a scale for each channel, and others misread it.
    """
    rewrite(graph, lambda b, op: _with_one_scale(b, op) if op.kind == "DEQUANTIZE" else None)


def _with_one_scale(b: Builder, op: Op) -> Replacement:
    x, quantization = op.inputs[0], op.inputs[0].quantization
    if not (x.constant and quantization and len(quantization.scales) > 1 and x.dtype in (INT8, UINT8) and x.rank <= 4):
        return None
    unit = 2.0 ** math.frexp(max(quantization.scales))[1]  # A power of two changes no digit.
    codes = b.with_rank(Value.holding(x.constant), 4)
    codes.quantization = Quantization((unit,), quantization.zero_points[:1])
    spread = [-1 if axis == quantization.axis else 1 for axis in range(x.rank)]
    scales, zeros = (np.reshape(numbers, spread) for numbers in (quantization.scales, quantization.zero_points))
    real = b.emit("DEQUANTIZE", codes, quantization=codes.quantization)
    if (shifts := zeros - quantization.zero_points[0]).any():
        real = b.sub(real, b.with_rank(b.constant(shifts * unit, FLOAT32), 4))
    return b.reshape(b.mul(real, b.with_rank(b.constant(scales / unit, FLOAT32), 4)), x.shape)


def gpu_leaving_tensors(graph: Graph, target: Target) -> None:
    """Copy each tensor that is read both inside a GPU partition and outside it, and each input that is an output.

    A GPU delegate merges two operators even if the tensor between them is an output, or is read on the CPU. That tensor
    is then never written, unless the copy counts as a second reader. An input that is an output is not written either,
    since a tensor gets only one buffer.
    """
    passed = [x for x in graph.inputs if not target.is_optional or x.dtype in target.tensors.types]
    graph.sink.set_inputs([_passed_on(graph, x) if x in passed else x for x in graph.outputs])
    for each in graph.walk():
        partitions = partitions_of(each, target)
        for op in each.sweep():
            for x in op.outputs:
                outside = [user for user in x.users if partitions.get(user) != partitions[op] and user.kind != "SHAPE"]
                inside = [user for user in x.users if partitions.get(user) == partitions[op]]
                if partitions[op] % 2 and outside and inside and _may_be_merged_away(x, inside, target):
                    copy = times_one(Builder(each, op.origin), x)
                    for user in outside:
                        user.replace_input(x, copy)
                    copy.name, copy.order, x.name, x.order = x.name, x.order, None, None


def _may_be_merged_away(x: Value, readers: list[Op], target: Target) -> bool:
    """Return whether a delegate may never write `x`. Only the accelerator's rules are known well enough to say no."""
    if x.dtype != FLOAT32 or is_stored(x) or not x.producer:
        return False
    if not target.is_optional:
        return True
    return len(readers) == 1 and not (_is_never_merged(x.producer) or _is_never_merged(readers[0]))


def _is_never_merged(op: Op) -> bool:
    """Return whether `op` is never merged. With a constant, a product is a layer and a CONCATENATION is padding."""
    if op.kind in ("BATCH_MATMUL", "CONCATENATION"):
        return not any(map(is_stored, op.inputs))
    return op.kind in _NEVER_MERGED


def _passed_on(graph: Graph, x: Value) -> Value:
    b = Builder(graph, Origin("", "", x.name or ""))
    if not x.is_static:  # A RESHAPE would need the sizes, which have been computed already.
        return times_one(b, x) if x.dtype in (BOOL, FLOAT32, INT32) else x
    copy = b.emit("RESHAPE", x, shape=x.shape) if x.rank else b.emit("SQUEEZE", x)
    copy.quantization = x.quantization
    return copy


def gpu_merged_operators(graph: Graph, target: Target) -> None:
    """Put a multiplication by 1, which needs no shader of its own, between operators that GPU delegates merge wrongly.

    Padding is merged as if the next operator padded with the same number, but a pool ignores its own padding, and a
    convolution pads with zero. A CONCATENATION with zeros counts as padding. An ADD is merged into a maximum or minimum
    over its result. An operator that joins the results of one split is merged into that split.
    """
    for each in graph.walk():
        for op in reemitted(each):
            for x in dict.fromkeys(op.inputs):
                if _is_merged_wrongly(x, op) and target.takes(op):
                    op.replace_input(x, times_one(Builder(each, op.origin), x))


def _is_merged_wrongly(x: Value, reader: Op) -> bool:
    x = looking_through(x, "RESHAPE")  # The delegates first drop a RESHAPE that only adds axes.
    if split := x.made_by("SPLIT", "SPLIT_V"):
        return _is_merged_into_split(split, x, reader)
    if reader.kind in ("REDUCE_MAX", "REDUCE_MIN"):
        addition = x.made_only_by("ADD")
        return bool(addition and not x.quantization and not any(map(is_stored, addition.inputs)))
    padding = x.made_by("PAD", "PADV2", "CONCATENATION")
    if padding is None or x.quantization:  # In a quantized graph, the rounding stands between them.
        return False
    if is_neutral_padding(padding):
        return False
    if padding.kind == "PADV2":
        return reader.kind in (*_POOLS, *_PADDING_WITH_ZEROS, "ADD")
    return reader.kind in _POOLS and (padding.kind == "PAD" or any(map(is_stored, padding.inputs)))


def _is_merged_into_split(split: Op, x: Value, reader: Op) -> bool:
    """Return whether `reader` would be merged into `split`, although it reads the result `x` beside another.

    The accelerator computes elementwise operators on the first result in the shader of the split, which then reads `x`
    while it writes it. It also takes a CONCATENATION of nothing but these results for the inverse of the split.
    """
    if reader.kind == "CONCATENATION":
        return all(looking_through(each, "RESHAPE").producer is split for each in reader.inputs)
    if x is split.outputs[0] or reader.kind not in ELEMENTWISE:
        return False
    merged = downstream(split.outputs[:1], lambda op: op.kind == "RESHAPE" or op.kind in ELEMENTWISE)
    return not merged.isdisjoint(reader.inputs)


def gpu_layer_norms(graph: Graph, target: Target) -> None:
    """Subtract the mean from the input of each layer norm that the accelerator fuses.

    Its fused kernel computes in float32, but takes the variance as the mean of the squares less the square of the mean.
    That cancels where the mean is much larger than the deviations.
    """
    for each in graph.walk():
        centrings = set(map(layer_norm_centring, each.ops))
        for op in reemitted(each):
            if op in centrings:
                b = Builder(each, op.origin)
                [centred] = b.redo(op, *op.inputs)
                op.set_inputs([centred, b.reduce("MEAN", centred, [-1])])


def layer_norm_centring(product: Op) -> Op | None:
    """Return the SUB of the mean if `product` ends a float layer norm along the last of several axes.

    The delegates fuse such a norm if none of its steps has another reader.
    """
    norm = match_norm(product) if product.kind == "MUL" and product.output.dtype == FLOAT32 else None
    if norm is None or norm.uncentred is None or norm.reduction.kind != "MEAN" or norm.x.rank < 2:
        return None
    return norm.x.producer if norm.reduction.attrs["axes"] == (norm.x.rank - 1,) else None


def gpu_same_operands(graph: Graph, target: Target) -> None:
    """Copy a tensor that is two operands of one operator, or two results of one graph.

    A GPU delegate cannot read one tensor twice. The CPU cannot return one twice from a branch either, but
    `early_preparation` cures that with dynamic tensors, with which the delegate fails to load.
    """
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind not in _TAKING_REPEATS and len(set(op.inputs)) < len(op.inputs) and is_delegated(op, target):
                _copy_repeats(each, op, target)
        _copy_repeats(each, each.sink, target)


def _copy_repeats(graph: Graph, op: Op, target: Target) -> None:
    inputs, seen = list(op.inputs), set()
    for position, x in enumerate(inputs):
        if x in seen and (op is not graph.sink or x.producer):
            b = Builder(graph, x.producer.origin if x.producer else op.origin)
            if op is not graph.sink or (x.producer and target.takes(x.producer)):
                inputs[position] = times_one(b, x)
            else:
                inputs[position] = copy_of(b, x, target) if x.rank else b.emit("SQUEEZE", x)
        seen.add(x)
    op.set_inputs(inputs)


def gpu_scalars(graph: Graph, target: Target) -> None:
    """Turn a RESHAPE to or from rank 0 into an operator that no delegate takes.

    The accelerator fails on a RESHAPE to rank 0, and the older GPU delegate on any computed float of rank 0. For the
    target `gpu`, nothing else makes or reads a scalar after `fit`, except at the inputs and outputs or on the CPU.
    """
    for op in graph.all_ops():
        if op.kind == "RESHAPE" and not op.computed:
            if op.output.rank == 0 and (not target.is_optional or _can_squeeze(op, target)):
                op.kind, op.attrs = "SQUEEZE", {}
            elif op.inputs[0].rank == 0 and op.output.dtype == FLOAT32 and not target.is_optional:
                op.kind = "BROADCAST_TO"


def _can_squeeze(op: Op, target: Target) -> bool:
    """Return whether the delegate would take this RESHAPE, and the CPU has a SQUEEZE for its type."""
    kernel = target.host.operators.get("SQUEEZE")
    if kernel is None or not target.takes(op):
        return False
    return op.output.dtype in (kernel.quantized if op.output.quantization else kernel.types)


def gpu_spare_channels(graph: Graph, target: Target) -> None:
    """Clear the spare channels before a sum or a layer, by padding the channels with zeros and slicing those off again.

    A GPU delegate stores channels in fours, and computes on the spare ones too. A division or a logarithm leaves NaN
    there, which a later sum or layer multiplies by 0 and adds to its result.
    """
    for each in graph.walk():
        spoiled: set[Value] = set()
        cleared: dict[Value, Value] = {}
        for op in reemitted(each):
            if _adds_up_channels(op) and not spoiled.isdisjoint(op.inputs) and target.takes(op):
                for x in [x for x in op.inputs if x in spoiled]:
                    cleared[x] = cleared.get(x) or _cleared(Builder(each, op.origin), x)
                    op.replace_input(x, cleared[x])
            for y in op.outputs:
                inherits = any(x in spoiled and _channels(x) == _channels(y) for x in op.inputs)
                if (inherits or _may_spoil(op)) and _has_spare_channels(y):
                    spoiled.add(y)


def _channels(x: Value) -> Dim:
    """Return the number of channels that a delegate sees. It lays a vector along the batch."""
    return x.shape[-1] if x.rank > 1 else 1


def _has_spare_channels(x: Value) -> bool:
    channels = _channels(x)
    return x.dtype == FLOAT32 and isinstance(channels, int) and channels % 4 != 0


def _adds_up_channels(op: Op) -> bool:
    if op.kind in _SUMS:
        return op.inputs[0].rank > 1 and op.inputs[0].rank - 1 in op.attrs["axes"]
    return op.kind in _LAYERS


def _may_spoil(op: Op) -> bool:
    """Return whether `op` may leave NaN or infinity in the spare channels. A divisor that is broadcast fills them."""
    if op.kind in _DIVISIONS:
        divisor = op.inputs[1]
        is_broadcast = divisor.shape[-1:] != op.output.shape[-1:] or (is_stored(divisor) and divisor.size == 1)
        return not is_broadcast
    return op.kind in _UNBOUNDED


def _cleared(b: Builder, x: Value) -> Value:
    channels = x.shape[-1]
    padded = b.pad(b.with_rank(x, 4), [(0, 0)] * 3 + [(0, -channels % 4)])
    return b.reshape(b.slice(padded, 3, 0, channels), x.shape)


def gpu_strided_pointwise(graph: Graph, target: Target) -> None:
    """Slice the input of a strided 1x1 convolution with integer weights, and drop its strides.

    LiteRT's GPU accelerator runs such a convolution as FULLY_CONNECTED, which has no strides.
    """
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind != "CONV_2D" or op.attrs["strides"] == (1, 1):
                continue
            x, weights, bias = op.inputs
            if (weights.quantization or isinstance(compact_of(weights), Codes)) and weights.shape[1:3] == (1, 1):
                bounds = {"begin": (0,) * 4, "end": x.shape, "strides": (1, *op.attrs["strides"], 1)}
                op.set_inputs([Builder(each, op.origin).emit("STRIDED_SLICE", x, **bounds), weights, bias])
                op.attrs |= {"strides": (1, 1)}
