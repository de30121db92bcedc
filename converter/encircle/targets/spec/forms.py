"""Defines the forms of an operator, and of small weights, that a target file can name."""

from collections.abc import Callable
from typing import NamedTuple

from encircle.analysis.masks import INFINITE
from encircle.analysis.patterns import is_per_channel, is_weight
from encircle.analysis.reach import producers_of, upstream
from encircle.ir import BOOL, FLOAT16, FLOAT32, INT8, Op, Value, dims, is_float, is_integer
from encircle.ir.folding import holds_symbols
from encircle.ir.operands import spelled_attributes
from encircle.ir.operators import ELEMENTWISE, OPERATORS, Scales
from encircle.ir.operators.network import same_padding
from encircle.ir.operators.versions import hybrid
from encircle.ir.roles import index_operands

FEW_AXES = 3
MANY_INPUTS = 10
WEIGHT_FORMS = ("float16", "ggml_q4_0", "ggml_q8_0", "int4_blocks", "int8", "int8_channels")
"""An operator on floats may read these forms of small weights directly. A target file lists them in `weights`."""
_INTEGER_SOURCES = ("ARG_MAX", "ARG_MIN", "SHAPE", "TOPK_V2")
"""The integers that these give do not carry the rounding of their operands."""


class Form(NamedTuple):
    """Holds the test for one form of an operator, and the words that follow the operator's kind in a refusal."""

    text: str
    is_of: Callable[[Op], bool]
    meaning: str = ""
    """This defines the form for docs/forms.md, where `text` alone does not."""


def is_grouped(op: Op) -> bool:
    return op.kind == "CONV_2D" and op.inputs[0].shape[3] != op.inputs[1].shape[3]


def _may_span_image(op: Op) -> bool:
    """Return whether the window may be as large as the image, and padded only at the end.

    Eigen's convolution then computes only one window.
    """
    if op.attrs.get("padding") != "SAME" or op.attrs.get("dilations") != (1, 1):
        return False
    sizes, kernel, strides = op.inputs[0].shape[1:3], op.inputs[1].shape[1:3], op.attrs["strides"]
    may_be_as_large = all(size == taps or not isinstance(size, int) for size, taps in zip(sizes, kernel, strict=True))
    margins = [same_padding(taps, taps, stride) for taps, stride in zip(kernel, strides, strict=True)]
    return may_be_as_large and (0, 1) in margins and all(before == 0 for before, _ in margins)


def _is_stretched(x: Value, op: Op) -> bool:
    return x.size != op.output.size


def _is_per_axis(op: Op) -> bool:
    records = [op.attrs.get("quantization"), *(x.quantization for x in op.inputs)]
    return any(record and record.axis is not None for record in records)


def _has_dynamic_attributes(op: Op) -> bool:
    return holds_symbols(tuple(spelled_attributes(op).values()))


def _has_huge_constant(op: Op) -> bool:
    """Return whether a constant other than weights, a table or the fill of PADV2 stands for infinity."""
    is_elementwise = op.kind in ELEMENTWISE
    floats = [x for x in op.inputs if x.is_constant and x.dtype == FLOAT32 and op.kind != "PADV2"]
    return any((abs(x.array) >= INFINITE).any() for x in floats if is_elementwise or (x.constant and x.constant.small))


def _has_float_indices(op: Op) -> bool:
    integers = upstream(
        index_operands(op),
        lambda step: step.kind not in _INTEGER_SOURCES,
        only=lambda x: is_integer(x.dtype),
        subgraphs=False,
    )
    return any(step.kind == "CAST" and step.inputs[0].dtype == FLOAT32 for step in producers_of(integers))


def may_follow_dynamic_dimensions(op: Op) -> bool:
    """Return whether `op` may be computed from a tensor with a dynamic dimension, as any input of a subgraph may."""
    if not all(x.is_static for x in op.inputs):
        return True
    steps = producers_of(upstream(op.inputs, only=lambda x: x.is_static, subgraphs=False))
    return any(not x.is_static or _enters_subgraph(x) for step in (op, *steps) for x in step.inputs)


def _enters_subgraph(x: Value) -> bool:
    return bool(x.graph and not x.producer and not x.graph.output_names)


FORMS = {
    "any": Form("that is right", lambda op: True, "An operator in any form."),
    "batched": Form("with a batch above 1", lambda op: op.output.shape[:1] != (1,)),
    "broadcast": Form("that broadcasts", lambda op: any(x.shape != op.output.shape for x in op.inputs)),
    "broadcast_both": Form("that broadcasts both operands", lambda op: all(_is_stretched(x, op) for x in op.inputs)),
    "broadcast_choices": Form(
        "that broadcasts its choices",
        lambda op: any(x.rank and x.shape != op.output.shape for x in op.inputs[1:]),
        "SELECT_V2 that broadcasts its choices, unless they are scalars.",
    ),
    "broadcast_first": Form("that broadcasts its input", lambda op: op.inputs[0].shape != op.output.shape),
    "constant_first": Form("with a constant first operand", lambda op: op.inputs[0].is_constant),
    "dropped_axes": Form(
        "that drops axes", lambda op: op.attrs.get("keep_dims") is False, "A reduction without `keep_dims`."
    ),
    "few_axes": Form(f"of fewer than {FEW_AXES} axes", lambda op: op.output.rank < FEW_AXES),
    "float_indices": Form("whose indices are computed in floats", _has_float_indices),
    "grouped": Form("with groups", is_grouped),
    "integers": Form(
        "for integers or truth values", lambda op: not (is_float(op.output.dtype) or op.output.quantization)
    ),
    "huge_constant": Form(
        "with an infinite or huge constant",
        _has_huge_constant,
        "An operator with a float constant of 1e30 or more, other than weights and the fill of PADV2.",
    ),
    "many_inputs": Form(f"of more than {MANY_INPUTS} tensors", lambda op: len(op.inputs) > MANY_INPUTS),
    "open_image": Form("on a dynamic height or width", lambda op: not dims.is_static(op.inputs[0].shape[1:3])),
    "open_settings": Form(
        "with attributes that are known only at run time",
        _has_dynamic_attributes,
        "An operator whose paddings, sizes or bounds are known only at run time.",
    ),
    "per_axis": Form("with a scale for each channel", _is_per_axis),
    "run_time_operands": Form("with run-time weights or indices", lambda op: not all(map(is_weight, op.inputs[1:]))),
    "scalar": Form(
        "of scalars", lambda op: any(x.rank == 0 for x in op.inputs), "An operator with an operand of rank 0."
    ),
    "several_axes": Form("along several axes", lambda op: len(op.attrs.get("axes", ())) > 1),
    "shaped_indices": Form("with indices that are no vector", lambda op: any(x.rank != 1 for x in index_operands(op))),
    "slope_off_last_axis": Form(
        "with slopes along another axis than the last", lambda op: not is_per_channel(op.inputs[-1])
    ),
    "symmetric": Form("in SYMMETRIC mode", lambda op: op.attrs.get("mode") == "SYMMETRIC"),
    "to_bool": Form("that gives truth values", lambda op: op.output.dtype == BOOL),
    "whole_image": Form(
        "whose window may be as large as the image",
        _may_span_image,
        "CONV_2D, padded only at the end, whose window may be as large as the image.",
    ),
}


def weight_form(op: Op) -> str | None:
    """Return the form of the small weights that `op` reads, or None if it is a float or a fully quantized operator."""
    if op.kind == "GATHER":
        weights = op.inputs[0]
        if weights.constant and weights.dtype == FLOAT16:
            return "float16"
        if op.output.quantization:
            return None
    elif op.kind == "EMBEDDING_LOOKUP" or (OPERATORS[op.kind].scales is Scales.WEIGHTED and hybrid(op)):
        weights = op.inputs[1]
    else:
        return None
    if weights.quantization is None:
        return None
    if blocks := weights.quantization.blocks:
        return ("ggml_q8_0" if weights.dtype == INT8 else "ggml_q4_0") if blocks.ggml else "int4_blocks"
    return "int8" if weights.quantization.axis is None else "int8_channels"
