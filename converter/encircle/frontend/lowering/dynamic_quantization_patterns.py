import itertools
from collections.abc import Mapping

from onnx import NodeProto, TensorProto, helper

from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_graphs, is_op

DOMAIN = "encircle"


def fuse_dynamic_products(model: Model) -> Model:
    """Return the model with each layer that onnxruntime's dynamic quantization has split into five nodes as one node.

    The pattern is `q, s, z = DynamicQuantizeLinear(x)` and `Mul(Cast(MatMulInteger(q, w, z, w_zero)), Mul(s,
    w_scale))`, or the same with ConvInteger. The new node keeps that name, in `DOMAIN`. The nodes in between stay, and
    are lowered only if something else reads them.
    """
    if not any(is_op(node, "DynamicQuantizeLinear") for each in all_graphs(model.proto.graph) for node in each.node):
        return model
    model = model.edit()
    for graph in all_graphs(model.proto.graph):
        makers = {name: node for node in graph.node for name in node.output if name}
        for node in graph.node:
            if is_op(node, "Mul") and (fused := _fused(node, makers)):
                node.CopyFrom(fused)
    return model


def _fused(last: NodeProto, makers: Mapping[str, NodeProto]) -> NodeProto | None:
    def maker(name: str, *op_types: str) -> NodeProto | None:
        return makers[name] if name in makers and is_op(makers[name], *op_types) else None

    for sums, scales in itertools.permutations(last.input):
        cast, factors = maker(sums, "Cast"), maker(scales, "Mul")
        product = cast and maker(cast.input[0], "MatMulInteger", "ConvInteger")
        rounding = product and maker(product.input[0], "DynamicQuantizeLinear")
        if not (cast and factors and product and rounding):
            continue
        (codes, scale, zero), (given, weights, given_zero, *weights_zero) = rounding.output, [*product.input, ""]
        is_float = any(each.name == "to" and each.i == TensorProto.FLOAT for each in cast.attribute)
        if is_float and zero and (given, given_zero) == (codes, zero) and scale in factors.input:
            weights_scale = factors.input[factors.input[0] == scale]
            inputs = [rounding.input[0], weights, weights_scale, *weights_zero]
            fused = helper.make_node(product.op_type, inputs, last.output, product.name, domain=DOMAIN)
            fused.attribute.extend(product.attribute)
            return fused
    return None
