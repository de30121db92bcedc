"""Lowers an encoder-decoder. `encode` is the encoder with the layers of the decoder that read only its result."""

from collections.abc import Mapping

from onnx import ValueInfoProto

from encircle.errors import UnsupportedError
from encircle.frontend.decoder.encoder_decoder import ENCODER_MASK, HIDDEN_STATES, MASK, EncoderDecoder, present_of
from encircle.frontend.decoder.input_roles import find_roles
from encircle.frontend.decoder.signature import UNROLLED, Crossing, add_source_input, lower_step, set_outputs, uncast
from encircle.frontend.lowering.lower import lower
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.fixed_inputs import flags_that_fix
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.frontend.onnx.walk import real_inputs
from encircle.ir import Builder, Graph, Value, is_integer


def lower_both(parts: EncoderDecoder, context: int, *, float32: bool) -> tuple[Graph, Graph]:
    """Return the graphs of `encode` and `decode`. The outputs of the first are just what the second reads of them."""
    encode, values = lower_encoding(parts, context, float32=float32)
    ports = find_roles(lower(parts.later, float32=float32), parts.crossing)
    crossing = crossing_of(parts, values)
    decode = lower_step(parts.later, ports, 1, context, with_logits=True, crossing=crossing).graph
    b, read = Builder(encode), {value.name for value in decode.inputs}
    set_outputs(
        encode, {each.name: each.swapped(b, values[past]) for past, each in crossing.items() if each.name in read}
    )
    return encode, decode


def lower_encoding(parts: EncoderDecoder, context: int, *, float32: bool = True) -> tuple[Graph, dict[str, Value]]:
    """Return the graph, still without outputs, and what it has for each input of the later steps that it can feed."""
    graph = _lower_encoder(parts.encoder, context, float32)
    known = {HIDDEN_STATES: uncast(graph.outputs[0])}
    if mask := next((value for value in graph.inputs if value.name == MASK), None):
        known[ENCODER_MASK] = mask
    known |= _append_projections(graph, parts, known)
    return graph, {name: known[name] for name in parts.crossing}


def crossing_of(parts: EncoderDecoder, values: Mapping[str, Value]) -> dict[str, Crossing]:
    return {past: Crossing(name, values[past].shape, past.endswith(".key")) for past, name in parts.crossing.items()}


def _lower_encoder(encoder: Model, context: int, float32: bool) -> Graph:
    """Lower the encoder for a batch of 1. A text that a mask can pad is as long as the context, unless it is fixed."""
    inputs = {value.name: value for value in real_inputs(encoder.proto.graph)}
    shapes = {name: dims_of(value.type) or [] for name, value in inputs.items()}
    are_integers = all(is_integer(declared_type(value.type.tensor_type.elem_type)) for value in inputs.values())
    is_text = MASK in inputs and are_integers and all(len(dims) == 2 for dims in shapes.values())
    length = next((dims[1] for dims in shapes.values() if is_text and isinstance(dims[1], int)), context)

    def enter(b: Builder, declared: ValueInfoProto) -> Value:
        name, (batch, *rest) = declared.name, shapes[declared.name] or [None]
        if isinstance(batch, int) and batch != 1:
            raise UnsupportedError(f"--context needs a batch of 1, but '{name}' has size {batch}")
        if not (is_text or all(isinstance(size, int) for size in rest)):
            reason = f"--context needs a fixed length of the encoder's input '{name}'"
            raise UnsupportedError(reason, size_flags=flags_that_fix(encoder.proto.graph))
        return add_source_input(b, declared, (1, *(size if isinstance(size, int) else length for size in rest)))

    graph = lower(encoder, enter=enter, float32=float32)
    if not graph.outputs[0].is_static:
        raise UnsupportedError(f"--context needs a fixed size of the encoder's result, but it is {graph.outputs[0]}")
    return graph


def _append_projections(graph: Graph, parts: EncoderDecoder, known: Mapping[str, Value]) -> dict[str, Value]:
    """Move the operators that make the cross-attention's keys and values from the first step to the end of `graph`."""

    def enter(b: Builder, declared: ValueInfoProto) -> Value:
        if declared.name in known:
            return add_source_input(b, declared, known[declared.name].shape)
        sizes = dims_of(declared.type) or ()  # These are the token, and the pasts that a merged decoder ignores.
        return add_source_input(b, declared, tuple(size if isinstance(size, int) else 1 for size in sizes))

    first = lower(parts.first, UNROLLED, enter=enter)
    results = dict(zip(first.output_names, first.outputs, strict=True))
    pasts = [name for name in parts.crossing if name not in known]
    first.sink.set_inputs([uncast(results[present_of(name)]) for name in pasts])
    first.prune()
    for value in first.inputs:
        if value.name in known:
            value.replace_with(known[value.name or ""])
        elif value.users:
            raise UnsupportedError(f"--context: the keys and values of the cross-attention depend on '{value.name}'")
    for op in first.ops:
        for result in op.outputs:
            result.graph = graph
    graph.ops += first.ops
    projections = dict(zip(pasts, first.outputs, strict=True))
    first.sink.set_inputs([])
    return projections
