"""Moves reshapes down past operators that work in any shape, so that they cancel and a bias can join its layer."""

from encircle.analysis.patterns import is_per_channel
from encircle.ir import Builder, Op, Value, dims
from encircle.ir.operators import ELEMENTWISE
from encircle.passes.rewriting import Replacement, Rules

rules = Rules()
_PLAIN_RANK = 4
"""Every kernel takes this many axes, so no operator is moved to more."""


@rules.on(*ELEMENTWISE)
def sink_through_elementwise(b: Builder, op: Op) -> Replacement:
    sources = {x: _source(x) or _gated_source(x, op) for x in op.inputs if not x.constant}
    first = next(iter(sources.values()), None)
    if first is None or any(x.shape != op.output.shape or not s or s.shape != first.shape for x, s in sources.items()):
        return None
    inputs = []
    for x in op.inputs:
        if x.constant and not (x.size == 1 or (is_per_channel(x) and first.shape[-1:] == x.shape[-1:])):
            return None
        inputs.append(sources.get(x) or b.reshape(x, () if x.size == 1 else x.shape[-1:]))
    return b.reshape(b.redo(op, *inputs)[0], op.output.shape)


@rules.on("FULLY_CONNECTED")
def sink_through_fully_connected(b: Builder, op: Op) -> Replacement:
    """Drop the flattening that exporters put around Gemm, since FULLY_CONNECTED keeps the leading axes."""
    source = _source(op.inputs[0])
    if source is None or source.rank < 2 or source.shape[-1] != op.inputs[0].shape[-1]:
        return None
    if not all(user.kind == "RESHAPE" or user.kind in ELEMENTWISE for user in op.output.users):
        return None
    return b.reshape(b.redo(op, source, *op.inputs[1:])[0], op.output.shape)


@rules.on("RESHAPE")
def join_reshape_before_fully_connected(b: Builder, op: Op) -> Replacement:
    layer, shape = op.inputs[0].made_only_by("FULLY_CONNECTED"), op.output.shape
    earlier = layer and layer.inputs[0].made_only_by("RESHAPE")
    if not layer or not earlier or not 2 <= len(shape) <= _PLAIN_RANK or shape[-1] != layer.output.shape[-1]:
        return None
    b.origin = layer.origin
    return b.redo(layer, b.reshape(earlier.inputs[0], (*shape[:-1], earlier.output.shape[-1])), *layer.inputs[1:])


@rules.on("FULLY_CONNECTED")
def permute_weights(b: Builder, op: Op) -> Replacement:
    """Move a transpose before a flatten into the weights, since it only reorders the features."""
    flat, weights, *bias = op.inputs
    flatten = flat.made_only_by("RESHAPE")
    transpose = flatten and flatten.inputs[0].made_only_by("TRANSPOSE")
    if not transpose or not weights.is_constant or len(weights.users) > 1:
        return None
    perm, shape = transpose.attrs["perm"], transpose.output.shape
    kept = next(position for position, axis in enumerate(perm) if position != axis)
    features = next((at for at in range(kept + 1) if dims.product(shape[at:]) == flat.shape[-1]), None)
    if features is None:
        return None
    spread = b.reshape(weights, (weights.shape[0], *shape[features:]))
    back = [0, *(1 + perm.index(axis) - features for axis in range(features, len(perm)))]
    permuted = b.reshape(b.transpose(spread, back), weights.shape)
    return b.redo(op, b.reshape(transpose.inputs[0], flat.shape), permuted, *bias)


def _gated_source(x: Value, gate: Op) -> Value | None:
    """Return the `x` of `x * gate(x)` before its reshape, which moves past the gate and then past the product."""
    reshape, others = x.made_by("RESHAPE"), [user for user in x.users if user is not gate]
    is_gated = len(others) == 1 and others[0].kind == "MUL" and list(gate.output.users) == others
    return reshape.inputs[0] if reshape and is_gated and reshape.inputs[0].rank <= _PLAIN_RANK else None


def _source(x: Value) -> Value | None:
    reshape = x.made_only_by("RESHAPE")
    return reshape.inputs[0] if reshape and reshape.inputs[0].rank <= _PLAIN_RANK else None
