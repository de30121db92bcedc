"""A GPU delegate merges two operators even if the tensor between them is an output, or is read on the CPU.

That tensor is then never written. So the readers outside get a copy, which the delegate counts as a second reader.
An input that is an output too is not written either, since a tensor gets only one buffer.
"""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Origin, Value
from encircle.targets.copies import times_one
from encircle.targets.gpu_forms import is_stored
from encircle.targets.parts import parts_of
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    graph.sink.set_inputs([_passed_on(graph, x) if x in graph.inputs else x for x in graph.outputs])
    for each in graph.walk():
        parts, ops, each.ops = parts_of(each, target), each.ops, []
        for op in ops:
            each.ops.append(op)
            for x in op.outputs:
                outside = [user for user in x.users if parts.get(user) != parts[op]]
                if parts[op] % 2 and 0 < len(outside) < len(x.users) and x.dtype == FLOAT32 and not is_stored(x):
                    copy = times_one(Builder(each, op.origin), x)
                    for user in outside:
                        user.replace_input(x, copy)
                    copy.name, copy.order, x.name, x.order = x.name, x.order, None, None


def _passed_on(graph: Graph, x: Value) -> Value:
    b = Builder(graph, Origin("", "", x.name or ""))
    copy = b.emit("RESHAPE", x, shape=x.shape) if x.rank else b.emit("SQUEEZE", x)
    copy.quantization = x.quantization
    return copy
