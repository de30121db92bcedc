"""The legalizer: rewrites ONNX into ONNX that simpler consumers take, and that computes the same."""

from collections.abc import Collection

from encircle.onnx_tools.graph.constants import sparse_initializers_to_nodes
from encircle.onnx_tools.graph.edit import make_names_unique
from encircle.onnx_tools.graph.functions import functions_of
from encircle.onnx_tools.graph.infer import Annotator, tidy
from encircle.onnx_tools.graph.validity import make_valid, refuse_dangling_names
from encircle.onnx_tools.graph.walk import all_nodes, is_op
from encircle.onnx_tools.inputs import Shapes
from encircle.onnx_tools.legalize.int32 import narrow_to_int32
from encircle.onnx_tools.legalize.io_order import number_inputs_and_outputs
from encircle.onnx_tools.legalize.unroll import unroll_layers
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.prepare import prepare


def legalized(
    source: Model,
    *,
    input_shapes: Shapes | None = None,
    unrolled: Collection[str] = (),
    int32: bool = False,
    keep_io_order: bool = False,
    annotate: Annotator | None = None,
) -> Model:
    """A new, valid model. `unrolled` names the operators to unroll."""
    model = prepare(source, input_shapes=input_shapes)
    model = model.edit() if model is source else model
    refuse_dangling_names(model.proto.graph)
    tidy(model.proto)
    make_names_unique(model.proto)
    sparse_initializers_to_nodes(model.proto.graph)
    if annotate and input_shapes and any(is_op(node, "If") for node in all_nodes(model.proto.graph)):
        annotate(model)  # runtimes check fixed shapes even in the branches that those shapes rule out
    make_valid(model)

    unroll_layers(model, unrolled, annotate)
    if int32:
        narrow_to_int32(model)
    if keep_io_order:
        number_inputs_and_outputs(model.proto)
    if unrolled or int32:
        make_valid(model)
    left = functions_of(model.proto)
    model.proto.functions.extend(function for key, function in functions_of(source.proto).items() if key not in left)
    return model
