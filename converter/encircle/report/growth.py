"""Why a file is much larger than its source."""

from collections import Counter

from onnx import TensorProto

from encircle.backends.flatbuffer.packing import buffers_of
from encircle.ir.graph import Graph
from encircle.onnx_tools.files import storage
from encircle.onnx_tools.graph.walk import all_tensors
from encircle.onnx_tools.model import Model
from encircle.report.facts import Facts
from encircle.report.text import counted, size

MOST_GROWTH = 1.25
_NEGLIGIBLE_BYTES = 16384
"""The tables of the smallest file alone are larger than a tiny source."""


def explain_growth(model: Model, graph: Graph | None, result: Facts, target: str) -> str | None:
    """`graph` is the one that the file holds, if that is known."""
    before, after = sum(path.stat().st_size for path in model.files) or model.proto.ByteSize(), result["file_bytes"]
    if after <= MOST_GROWTH * before or after - before < _NEGLIGIBLE_BYTES:
        return None
    by_type: Counter[int] = Counter()
    for _, tensor in all_tensors(model.proto):
        by_type[tensor.data_type] += storage.byte_size(tensor)
    added = result["weight_bytes"] - by_type.total()
    if 2 * added < after - before:
        operators = counted(sum(result["operators"].values()), "operator")
        reason = f"the tables of its {operators} take {size(after - result['weight_bytes'])}"
        reason += _most_operators(graph) if graph else ""
    else:
        narrow = [code for code, count in by_type.most_common() if storage.BITS[code] < 32 and 32 * count >= added]
        reason = "it stores constants that the source computes, or holds only once"
        if narrow:
            name = TensorProto.DataType.Name(narrow[0]).lower()
            reason = f"target '{target}' cannot keep all of the source's {name} weights as small as they are"
        reason += _largest_constant(graph) if graph else ""
    return f"the file is {after / before:.1f} times as large as its source: {reason}"


def _most_operators(graph: Graph) -> str:
    counts = Counter(op.origin for op in graph.all_ops()).most_common(1)
    return "".join(f", and {origin} has {count:,} of them" for origin, count in counts if count > 1)


def _largest_constant(graph: Graph) -> str:
    read = [(sum(each.nbytes for each in buffers_of(x)), x, op) for op in graph.all_ops() for x in op.inputs]
    if not read:
        return ""
    count, value, op = max(read, key=lambda entry: entry[0])
    return f"; the largest is {value} for {op.origin}, with {size(count)}"
