"""A GPU delegate merges two operators even if the tensor between them is an output, or is read on the CPU.

That tensor is then never written. So the readers outside get a copy, which the delegate counts as a second reader.
An input that is an output too is not written either, since a tensor gets only one buffer.
"""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import BOOL, FLOAT32, INT32
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.targets.copies import times_one
from encircle.targets.gpu_forms import is_stored
from encircle.targets.parts import parts_of
from encircle.targets.target import Target

_NEVER_MERGED = ("GATHER", "LOGISTIC", "SLICE", "SOFTMAX", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TANH", "TRANSPOSE")


def apply(graph: Graph, target: Target) -> None:
    passed = [x for x in graph.inputs if not target.is_optional or x.dtype in target.tensors.types]
    graph.sink.set_inputs([_passed_on(graph, x) if x in passed else x for x in graph.outputs])
    for each in graph.walk():
        parts, ops, each.ops = parts_of(each, target), each.ops, []
        for op in ops:
            each.ops.append(op)
            for x in op.outputs:
                outside = [user for user in x.users if parts.get(user) != parts[op] and user.kind != "SHAPE"]
                inside = [user for user in x.users if parts.get(user) == parts[op]]
                if parts[op] % 2 and outside and inside and _may_be_merged_away(x, inside, target):
                    copy = times_one(Builder(each, op.origin), x)
                    for user in outside:
                        user.replace_input(x, copy)
                    copy.name, copy.order, x.name, x.order = x.name, x.order, None, None


def _may_be_merged_away(x: Value, readers: list[Op], target: Target) -> bool:
    """More is known of the accelerator than of the older delegate, and a file for the CPU has no copy to spare."""
    if x.dtype != FLOAT32 or is_stored(x) or not x.producer:
        return False
    if not target.is_optional:
        return True
    return len(readers) == 1 and not (_is_never_merged(x.producer) or _is_never_merged(readers[0]))


def _is_never_merged(op: Op) -> bool:
    """With a constant, a product is a layer, and a CONCATENATION may be padding."""
    if op.kind in ("BATCH_MATMUL", "CONCATENATION"):
        return not any(map(is_stored, op.inputs))
    return op.kind in _NEVER_MERGED


def _passed_on(graph: Graph, x: Value) -> Value:
    b = Builder(graph, Origin("", "", x.name or ""))
    if not x.is_static:  # A RESHAPE would need the sizes, which have been computed already.
        return times_one(b, x) if x.dtype in (BOOL, FLOAT32, INT32) else x
    copy = b.emit("RESHAPE", x, shape=x.shape) if x.rank else b.emit("SQUEEZE", x)
    copy.quantization = x.quantization
    return copy
