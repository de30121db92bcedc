"""Registers the lowerings that a model needs, and finds the operators that have none.

Importing a file of lowerings registers them. The rare families and the other domains are imported only for a model
with an operator that the usual families lack, since every conversion would pay for them at start-up.
"""

import shlex
from collections.abc import Iterator

import onnx

from encircle.errors import Cure, UnsupportedError
from encircle.frontend.lowering.engine.registry import LOWERINGS, find, reason_for_refusal, refuse
from encircle.frontend.lowering.families import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    convolution,
    generators,
    indexing,
    normalization,
    pooling,
    products,
    quantize,
    reductions,
    resize,
    shapes,
    slicing,
    transcendental,
)
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.node_order import ordered_nodes, outputs_before
from encircle.frontend.onnx.walk import all_nodes, label, qualified_type, subgraphs

refuse("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", because="no builtin operator works on text")
refuse("ImageDecoder", because="no builtin operator decodes images; feed the pixels instead")
refuse(
    *(f"ai.onnx.preview.training::{name}" for name in ("Adagrad", "Adam", "Gradient", "Momentum")),
    because="only inference is converted",
)


def register_for(model: Model) -> set[str]:
    """Register the lowerings of all operators in `model`, and return the names of those operators."""
    op_types = {qualified_type(node) for node in all_nodes(model.proto.graph)}
    if not op_types <= LOWERINGS.keys():
        _register_rare_families()
    if not op_types <= LOWERINGS.keys():
        register_all()
    return op_types


def register_all() -> None:
    _register_rare_families()
    from encircle.frontend.lowering import domains  # noqa: F401


def _register_rare_families() -> None:
    from encircle.frontend.lowering.families import (  # noqa: F401
        attention,
        bits,
        control_flow,
        dynamic_quantization,
        non_max_suppression,
        qlinear,
        recurrent,
        sampling,
        searching,
        sequences,
        spectra,
    )


def unsupported(model: Model) -> dict[str, list[onnx.NodeProto]]:
    """Return the nodes that the outputs need and that have no lowering, by operator."""
    register_for(model)
    found: dict[str, list[onnx.NodeProto]] = {}
    opset = model.opset
    for node in _needed_nodes(model.proto.graph):
        if not find(qualified_type(node), opset):
            found.setdefault(qualified_type(node), []).append(node)
    return found


def refuse_unsupported(model: Model) -> None:
    """Raise one error that lists every operator without a lowering, so that the user need not meet them one by one."""
    found = unsupported(model)
    if not found:
        return
    reasons = {op_type: reason_for_refusal(op_type, model.opset) for op_type in found}
    entries = []
    for op_type, nodes in found.items():
        example = ": ".join(filter(None, [label(nodes[0]), reasons[op_type]]))
        entries.append(f"{op_type} x{len(nodes)} (such as {example})")
    error = UnsupportedError(f"unsupported operators: {'; '.join(entries)}")
    if not all(reasons.values()):
        error.hints.append(
            Cure(
                "--define FILE gives an operator as an ONNX function, and --keep-custom leaves it to your app",
                keep_custom=[op_type for op_type in found if not reasons[op_type]],
            )
        )
    if outputs := outputs_before(model.proto.graph, lambda node: qualified_type(node) in found):
        error.hints.append(
            Cure(f"--outputs {shlex.quote(','.join(outputs))} ends the model before that", outputs=outputs)
        )
    raise error


def _needed_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in ordered_nodes(graph):
        yield node
        for inner in subgraphs(node):
            yield from _needed_nodes(inner)
