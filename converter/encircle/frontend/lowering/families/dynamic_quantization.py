"""Lowers DynamicQuantizeLinear, and the layers with 8-bit weights whose input it quantizes in each run.

Such an input stays float here, since TFLite's hybrid kernels quantize it themselves, and more finely.
"""

import itertools

from onnx import NodeProto, TensorProto, helper

from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node, lower_as
from encircle.frontend.lowering.families.quantize import dequantize
from encircle.frontend.lowering.helpers.quantized_weights import compact_weights, is_quantized_constant
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_graphs, is_op
from encircle.ir import FLOAT32, UINT8, Builder, Value
from encircle.ir.quantize_in_float import to_quantized

DOMAIN = "encircle"
FINER_ROUNDING = "the source rounds a layer's whole input to one 8-bit scale; this file rounds it as finely or more so"


def fuse_dynamic_products(model: Model) -> Model:
    """Return the model with one node for each layer that onnxruntime's dynamic quantization has split into five:

        q, s, z = DynamicQuantizeLinear(x)
        y = Mul(Cast(MatMulInteger(q, w, z, w_zero)), Mul(s, w_scale))

    ConvInteger may stand for MatMulInteger, and a bias may be added before the Cast, in units of the sums:

        Reshape(Cast(Floor(Div(bias, Mul(s, w_scale)))), shape)

    The new node keeps the product's name, in `DOMAIN`. The nodes in between stay, and are lowered only if something
    else reads them.
    """
    model = model.edit()
    for graph in all_graphs(model.proto.graph):
        makers = _Makers({name: node for node in graph.node for name in node.output if name})
        for node in graph.node:
            if is_op(node, "Mul") and (fused := _fused(node, makers)):
                node.CopyFrom(fused)
    return model


class _Makers(dict[str, NodeProto]):
    """Maps the name of each tensor to the node that makes it."""

    def of(self, name: str, *op_types: str) -> NodeProto | None:
        return self[name] if name in self and is_op(self[name], *op_types) else None

    def before_cast(self, name: str, to: int) -> str:
        """Return the tensor that a Cast to this type turns into `name`, or an empty name."""
        cast = self.of(name, "Cast")
        return cast.input[0] if cast and any(each.name == "to" and each.i == to for each in cast.attribute) else ""


def _fused(last: NodeProto, makers: _Makers) -> NodeProto | None:
    for real_sums, scales in itertools.permutations(last.input):
        if not (factors := makers.of(scales, "Mul")):
            continue
        sums, *bias = _without_bias(makers.before_cast(real_sums, TensorProto.FLOAT), factors, makers)
        product = makers.of(sums, "MatMulInteger", "ConvInteger")
        rounding = product and makers.of(product.input[0], "DynamicQuantizeLinear")
        if not (product and rounding):
            continue
        codes, scale, zero = rounding.output
        given, weights, given_zero, weights_zero = [*product.input, "", ""][:4]
        if zero and (given, given_zero) == (codes, zero) and scale in factors.input:
            weights_scale = factors.input[1] if factors.input[0] == scale else factors.input[0]
            inputs = [rounding.input[0], weights, weights_scale, weights_zero, *bias]
            fused = helper.make_node(product.op_type, inputs, last.output, product.name, domain=DOMAIN)
            fused.attribute.extend(product.attribute)
            return fused
    return None


def _without_bias(total: str, factors: NodeProto, makers: _Makers) -> list[str]:
    """Return the sums in `total`, then the float bias if one was quantized and added, and then its new shape if any."""
    addition = makers.of(total, "Add")
    for sums, addend in itertools.permutations(addition.input if addition else ["", ""]):
        reshape = makers.of(addend, "Reshape")
        integers, *shape = reshape.input if reshape and not reshape.attribute else [addend]
        rounding = makers.of(makers.before_cast(integers, TensorProto.INT32), "Floor", "Round")
        division = rounding and makers.of(rounding.input[0], "Div")
        divisor = division and makers.of(division.input[1], "Mul")
        if division and divisor and sorted(divisor.input) == sorted(factors.input):
            return [sums, division.input[0], *shape]
    return [total]


@lowering("DynamicQuantizeLinear")
def quantize_dynamically(b: Builder, x: Value, *, node: Node) -> tuple[Value, Value, Value]:
    low = b.minimum(b.reduce("REDUCE_MIN", x, range(x.rank), keep_dims=False), 0)
    high = b.maximum(b.reduce("REDUCE_MAX", x, range(x.rank), keep_dims=False), 0)
    scale = b.select(b.equal(low, high), 1, b.div(b.sub(high, low), 255))
    zero_point = to_quantized(b, b.emit("NEG", low), scale, 0, UINT8)
    results = b.cast(to_quantized(b, x, scale, zero_point, UINT8), UINT8), scale, b.cast(zero_point, UINT8)
    node.scope.shared[results] = x
    return results


def float_source(node: Node, x: Value, scale: Value, zero_point: Value | None) -> Value | None:
    """Return the float tensor from which a DynamicQuantizeLinear made these three, or None."""
    return node.scope.shared.get((x, scale, zero_point))


def dynamic_weights(b: Builder, w: Value, scale: Value, zero_point: Value | None, axis: int, node: Node) -> Value:
    """Return the dequantized `w` of a dynamically quantized layer, marked so that a hybrid kernel may take it."""
    b.note(FINER_ROUNDING)
    if is_quantized_constant(w, scale, zero_point):
        return compact_weights(b, w, scale, zero_point, axis % w.rank, rounds_input=True)
    return float_source(node, w, scale, zero_point) or dequantize(b, w, scale, zero_point, axis=axis)


@lowering("com.microsoft::DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Builder,
    x: Value,
    w: Value,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    node: Node,
) -> Value:
    is_of_columns = scale.shape in ((), (1,), w.shape[-1:]) and w.rank > 1
    weights = dynamic_weights(b, w, scale if is_of_columns else b.constant(1, FLOAT32), zero_point, -1, node)
    y = lower_as(b, node, "MatMul", x, weights)
    y = y if is_of_columns else b.mul(y, scale)
    return b.add(y, bias) if bias else y


@lowering("encircle::MatMulInteger", "encircle::ConvInteger")
def dynamic_layer(
    b: Builder,
    x: Value,
    w: Value,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
    bias_shape: Value | None = None,
    *,
    node: Node,
    **attributes: object,
) -> Value:
    """Lower a node of `fuse_dynamic_products`. Its bias stays float, which is finer than the source's integers."""
    if node.op_type == f"{DOMAIN}::ConvInteger":
        y = _dynamic_conv(b, x, w, scale, zero_point, node, attributes)
    else:
        y = dynamic_matmul(b, x, w, scale, zero_point, node=node)
    if bias and bias_shape:  # The source reshapes between dividing by the scale and multiplying by it.
        bias = b.mul(lower_as(b, node, "Reshape", b.div(bias, scale), bias_shape), scale)
    return b.add(y, bias) if bias else y


def _dynamic_conv(
    b: Builder, x: Value, w: Value, scale: Value, zero_point: Value | None, node: Node, attributes: dict[str, object]
) -> Value:
    channels = (1, w.shape[0]) + (1,) * (w.rank - 2)
    is_of_channels = scale.rank <= w.rank and (scale.size == 1 or scale.shape in (channels, channels[1:]))
    factors = b.reshape(scale, [scale.size]) if is_of_channels else b.constant(1, FLOAT32)
    y = lower_as(b, node, "Conv", x, dynamic_weights(b, w, factors, zero_point, 0, node), **attributes)
    return y if is_of_channels else b.mul(y, scale)


@lowering("com.microsoft::MatMulIntegerToFloat")
def scaled_matmul(
    b: Builder,
    x: Value,
    w: Value,
    x_scale: Value,
    scale: Value,
    x_zero: Value | None = None,
    zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    node: Node,
) -> Value:
    """Lower MatMulIntegerToFloat, whose two scales onnxruntime takes in either order."""
    for own, other in ((x_scale, scale), (scale, x_scale)):
        if real := float_source(node, x, own, x_zero):
            return dynamic_matmul(b, real, w, other, zero_point, bias, node=node)
    steps = (dequantize(b, each, _ones(b, zero), zero, axis=-1) for each, zero in ((x, x_zero), (w, zero_point)))
    y = b.mul(lower_as(b, node, "MatMul", *steps), b.mul(x_scale, scale))
    return b.add(y, bias) if bias else y


def _ones(b: Builder, zero_point: Value | None) -> Value:
    return b.full(zero_point.shape if zero_point else (), 1, FLOAT32)
