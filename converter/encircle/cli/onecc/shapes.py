"""The shape flags of `one-import-onnx`."""

import re
from collections.abc import Sequence

from onnx import ValueInfoProto

from encircle.cli.onecc.messages import ShapeFlagError
from encircle.onnx_tools.graph.infer import dims_of

Shapes = dict[str, list[int]]

_ENTRY = re.compile(r"\s*(?P<name>.*?)\s*\[(?P<sizes>\s*(?:\d+\s*(?:,\s*\d+\s*)*)?)\]\s*(?:,|$)")


def parse_shapes(flag: str, text: str, values: Sequence[ValueInfoProto]) -> Shapes:
    """`[1,2,3]` for a lone tensor, else `a[1,2],b[3]`."""
    if _ENTRY.sub("", text):
        raise ShapeFlagError(f"{flag} {text}: write [1,2,3] for a lone tensor, else a[1,2],b[3]")
    declared = {value.name: dims_of(value.type) for value in values}
    shapes = {}
    for entry in _ENTRY.finditer(text):
        name = entry["name"] or (values[0].name if len(declared) == 1 else "")
        if name not in declared:
            raise ShapeFlagError(f"{flag}: {entry[0].strip(' ,')} names none of {', '.join(declared)}")
        shapes[name] = [int(size) for size in re.findall(r"\d+", entry["sizes"])]
        if (dims := declared[name]) is not None and len(dims) != len(shapes[name]):
            raise ShapeFlagError(f"{flag}: {name} has {len(dims)} dimensions, not {len(shapes[name])}")
    return shapes


def single_batches(inputs: Sequence[ValueInfoProto]) -> None:
    """Make each open first dimension 1. Other open dimensions stay open."""
    for value in inputs:
        shape = value.type.tensor_type.shape.dim
        if shape and shape[0].dim_value <= 0:
            shape[0].dim_value = 1
