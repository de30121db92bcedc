"""GPU delegates merge some pairs of operators wrongly. A multiplication by 1 keeps them apart, and takes no shader.

Padding is merged as if the next operator padded with the same number, but a pool ignores its own padding, and a
convolution's is zero. A CONCATENATION with zeros counts as padding. An ADD is merged into a maximum or minimum over it.
"""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import times_one
from encircle.targets.gpu_forms import is_neutral_padding, is_stored
from encircle.targets.target import Target

_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_PADDING_WITH_ZEROS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            for x in dict.fromkeys(op.inputs):
                if _is_merged_wrongly(x, op) and target.takes(op):
                    op.replace_input(x, times_one(Builder(each, op.origin), x))


def _is_merged_wrongly(x: Value, reader: Op) -> bool:
    while reshape := x.made_by("RESHAPE"):  # one that only adds axes is dropped first
        x = reshape.inputs[0]
    if reader.kind in ("REDUCE_MAX", "REDUCE_MIN"):
        addition = x.made_only_by("ADD")
        return bool(addition and not x.quantization and not any(map(is_stored, addition.inputs)))
    padding = x.made_by("PAD", "PADV2", "CONCATENATION")
    if padding is None or x.quantization:  # there the rounding stands between them
        return False
    if is_neutral_padding(padding):
        return False
    if padding.kind == "PADV2":
        return reader.kind in (*_POOLS, *_PADDING_WITH_ZEROS, "ADD")
    return reader.kind in _POOLS and (padding.kind == "PAD" or any(map(is_stored, padding.inputs)))
