"""Lowers an ONNX model to a graph of the IR with the same inputs and outputs."""

from collections.abc import Callable

import onnx

from encircle.errors import ConversionError, InvalidModelError, UnsupportedError
from encircle.frontend.lowering.engine.node_checks import check_graph
from encircle.frontend.lowering.engine.scope import Item, Observer, Scope
from encircle.frontend.lowering.supported import refuse_unsupported, register_for
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.frontend.onnx.walk import real_inputs
from encircle.ir import Builder, Graph, Origin, Value, dims
from encircle.ir.budget import Allowance
from encircle.ir.control_flow import guarded


def lower(
    model: Model,
    unrolled: frozenset[str] = frozenset(),
    observe: Observer | None = None,
    *,
    fuse_lstm: bool = False,
    float32: bool = True,
    enter: Callable[[Builder, onnx.ValueInfoProto], Value] | None = None,
) -> Graph:
    """Return the graph of `model`, whose local functions `prepare` has inlined.

    `unrolled` names the operators to lower without loops, and `enter` makes the value for each input. Without
    `float32`, a float64 node is refused if its result could differ beyond float32's rounding.
    """
    source, b = model.proto.graph, Builder(Graph(allowance=Allowance(model.stored_bytes)))
    try:
        check_graph(source, model.opset)
        fused = model
        if "DynamicQuantizeLinear" in register_for(model):
            from encircle.frontend.lowering.families.dynamic_quantization import fuse_dynamic_products

            fused = fuse_dynamic_products(model)
        inputs = [(enter or _input)(b, declared) for declared in real_inputs(source)]
        scope = Scope(fused, unrolled, observe, fuses_lstm=fuse_lstm, float32=float32)
        results = scope.lower_graph(b, fused.proto.graph, *inputs)
    except ConversionError:
        refuse_unsupported(model)
        raise
    tensors = guarded(b, [_tensor(*pair) for pair in zip(source.output, results, strict=True)])
    b.graph.sink.set_inputs([_output(b, *pair) for pair in zip(source.output, tensors, strict=True)])
    b.graph.output_names = [declared.name for declared in source.output]
    b.graph.prune()
    b.graph.allowance.admit_nodes(sum(1 for _ in b.graph.all_ops()))  # The passes emit each operator again.
    return b.graph


def _input(b: Builder, declared: onnx.ValueInfoProto) -> Value:
    name = declared.name
    if not declared.type.HasField("tensor_type"):
        raise UnsupportedError(f"input '{name}' is not a tensor")
    sizes = dims_of(declared.type)
    if sizes is None:
        raise UnsupportedError(f"input '{name}' has no declared rank", hint=f"give it with --input-shape {name}=...")
    if not declared.type.tensor_type.elem_type:
        raise InvalidModelError(f"input '{name}' has no element type")
    # Equal names are no proof of equal sizes: exporters write "?" or "None" for any, and onnxruntime does not check.
    shape = tuple(size if isinstance(size, int) else dims.symbol(size or "") for size in sizes)
    value = b.graph.add_input(declared_type(declared.type.tensor_type.elem_type), shape)
    value.name, b.origin = name, Origin("", "", name)
    return b.cast(value, working_type(value.dtype))


def _tensor(declared: onnx.ValueInfoProto, result: Item) -> Value:
    if not isinstance(result, Value):
        raise UnsupportedError(f"output '{declared.name}' is not a tensor")
    return result


def _output(b: Builder, declared: onnx.ValueInfoProto, result: Value) -> Value:
    code, b.origin = declared.type.tensor_type.elem_type, Origin("", "", declared.name)
    dtype = declared_type(code) if code else result.dtype
    if working_type(dtype) != working_type(result.dtype):
        raise InvalidModelError(f"output '{declared.name}' is declared {dtype}, but the graph gives {result.dtype}")
    return b.cast(result, dtype)
