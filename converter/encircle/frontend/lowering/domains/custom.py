"""Lowers the nodes that `--keep-custom` has marked to custom operators."""

from onnx import TypeProto

from encircle.errors import Caution, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.frontend.onnx.walk import CUSTOM_DOMAIN
from encircle.ir import Builder, Value


@lowering(f"{CUSTOM_DOMAIN}::*")
def custom(b: Builder, *inputs: Value, node: Node, options: Value, results: tuple[TypeProto, ...]) -> tuple[Value, ...]:
    """Emit a custom operator. Its kernel decides any size that the model does not declare."""
    unsupported_unless(all(node.outputs[: len(results)]), "a custom operator cannot omit an output before another")
    name = node.op_type.rpartition("::")[2]
    declared = tuple(
        (working_type(declared_type(result.tensor_type.elem_type)), tuple(dims_of(result) or ())) for result in results
    )
    b.note(Caution(f"the app must register a kernel for the custom operator '{name}'", is_asked=True))
    return tuple(b.emit_all("CUSTOM", *inputs, name=name, payload=options.array.tobytes(), results=declared))
