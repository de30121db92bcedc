"""Decides whose fault it is when a lowering raises: the model's, or ours. ONNX's own inference is the witness."""

import logging
from collections.abc import Sequence

import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper

from encircle.errors import ConversionError, ImpossibleNodeError, InvalidModelError, UnsupportedError, bug
from encircle.ir.graph import Value
from encircle.lowering.branch_joining import Item
from encircle.lowering.definitions import origin_of
from encircle.onnx_tools.graph.infer import SHAPE_BYTES, schema_of, types_of
from encircle.onnx_tools.graph.walk import is_op, subgraphs

logger = logging.getLogger("encircle")
_NEEDS_NO_WITNESS = ("Gather", "Reshape", "Transpose")
"""ONNX's inference does not check indices, element counts or the length of `perm`. These lowerings check just that."""


def blame(error: Exception, node: NodeProto, opset: int, inputs: Sequence[Item], in_subgraph: bool) -> ConversionError:
    """The refusal to raise for `error`, which the lowering of `node` raised."""
    origin = origin_of(node)
    if isinstance(error, MemoryError):
        return UnsupportedError(f"{origin}: it needs more memory than there is")
    if isinstance(error, OverflowError):
        return UnsupportedError(f"{origin}: a number is out of range: {error}")
    if not isinstance(error, ConversionError):
        logger.debug("the lowering of %s raised", origin, exc_info=error)
        objection = _objection(node, opset, inputs)
        return ImpossibleNodeError(f"{origin}: {objection}") if objection else bug(error, origin)
    message = f"{origin}: {error.args[0]}"
    if not isinstance(error, InvalidModelError):
        return type(error)(message)
    if is_op(node, "If"):
        is_proven = isinstance(error, ImpossibleNodeError)
    else:  # a loop has no witness, which is right: its body may never run
        is_proven = in_subgraph and (is_op(node, *_NEEDS_NO_WITNESS) or bool(_objection(node, opset, inputs)))
    return ImpossibleNodeError(message) if is_proven else InvalidModelError(message)


def _objection(node: NodeProto, opset: int, inputs: Sequence[Item]) -> str:
    """What ONNX finds wrong with the node on these inputs. Empty if it finds nothing, or cannot judge."""
    # Exporters use operators before the opset that brings them.
    schema = schema_of(node, opset) or schema_of(node, onnx.defs.onnx_opset_version())
    given = {name: item for name, item in zip(node.input, inputs, strict=False) if name}
    if schema is None or subgraphs(node):
        return ""
    if len(given) < schema.min_input or any(node.input[schema.max_input :]):
        return f"the operator cannot take {len(given)} inputs"
    tensors = {name: item for name, item in given.items() if isinstance(item, Value)}
    if len(tensors) < len(given):
        takes_sequences = any("seq(" in kind for parameter in schema.inputs for kind in types_of(schema, parameter))
        return "" if takes_sequences else "the operator takes only tensors"
    types = {name: _type_of(value) for name, value in tensors.items()}
    data = {name: numpy_helper.from_array(value.array) for name, value in tensors.items() if _is_short_constant(value)}
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except onnx.shape_inference.InferenceError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("Error] ")[2]
        return f"{reason} (its inputs are {', '.join(map(str, tensors.values()))})"
    except (onnx.checker.ValidationError, ValueError, IndexError, RuntimeError):
        pass  # these concern types, of which runtimes take more than ONNX lists, or are faults of the inference
    return ""


def _type_of(value: Value) -> TypeProto:
    sizes = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), sizes)


def _is_short_constant(value: Value) -> bool:
    return value.constant is not None and value.is_constant and value.constant.nbytes <= SHAPE_BYTES
