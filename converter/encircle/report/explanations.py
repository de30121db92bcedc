"""Explains why a file is larger than its source, and why each transpose is left."""

from collections import Counter

from onnx import TensorProto

from encircle.backends.flatbuffer.buffers import buffers_of
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_tensors
from encircle.ir import Graph, Op, Value
from encircle.report.facts import Facts
from encircle.report.summary import counted, size

MOST_GROWTH = 1.25
_NEGLIGIBLE_BYTES = 16384
"""The tables of the smallest file alone are larger than a tiny source."""
_CHANNELS_LAST = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "CONV_3D_TRANSPOSE", "AVERAGE_POOL_2D"),
    *("MAX_POOL_2D", "L2_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
    *("LOCAL_RESPONSE_NORMALIZATION", "INSTANCE_NORM"),
}
_NEEDS = {
    **dict.fromkeys(_CHANNELS_LAST, "needs channels last"),
    **dict.fromkeys(
        ("SOFTMAX", "LOG_SOFTMAX", "FULLY_CONNECTED", "TOPK_V2", "L2_NORMALIZATION"), "needs its axis last"
    ),
    **dict.fromkeys(("IF", "WHILE"), "takes its inputs in ONNX's order"),
    "BATCH_MATMUL": "needs its matrices in the last two axes",
    "RESHAPE": "regroups axes that must first be in order",
}
_NEARBY = 4  # A transpose may stand this many operators before the one that needs it.


def explain_growth(model: Model, graph: Graph | None, result: Facts, target: str) -> str | None:
    """Return a note on why the file is much larger than its source, if it is. `graph` is the file's, if known."""
    before, after = sum(path.stat().st_size for path in model.files) or model.proto.ByteSize(), result["file_bytes"]
    if after <= MOST_GROWTH * before or after - before < _NEGLIGIBLE_BYTES:
        return None
    by_type: Counter[int] = Counter()
    for _, tensor in all_tensors(model.proto):
        by_type[tensor.data_type] += tensor_storage.byte_size(tensor)
    added = result["weight_bytes"] - by_type.total()
    if 2 * added < after - before:
        operators = counted(sum(result["operators"].values()), "operator")
        reason = f"the tables of its {operators} take {size(after - result['weight_bytes'])}"
        reason += _most_operators(graph) if graph else ""
    else:
        narrow = [
            code for code, count in by_type.most_common() if tensor_storage.BITS[code] < 32 and 32 * count >= added
        ]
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


def explain_transposes(graph: Graph) -> list[Facts]:
    """Describe each transpose that is left, with the reason that its neighbours give."""
    inputs = set(graph.inputs)
    return [
        {
            "node": str(op.origin),
            "shape": [size if isinstance(size, int) else None for size in op.inputs[0].shape],
            "permutation": [int(axis) for axis in op.attrs["perm"]],
            "reason": _reason(op, inputs, graph.sink),
        }
        for op in graph.all_ops()
        if op.kind == "TRANSPOSE"
    ]


def _reason(op: Op, inputs: set[Value], sink: Op) -> str:
    user = _demanding_user(op)
    channels_last = [0, *range(2, op.output.rank), 1]
    if user is sink and op.origin.op_type != "Transpose":
        hint = "; --channels-last avoids this" if list(op.inputs[0].order or ()) == channels_last else ""
        return f"the output keeps ONNX's layout{hint}"
    if user and user.kind in _CHANNELS_LAST and list(op.attrs["perm"]) == channels_last and _is_input(op, inputs):
        return f"the input keeps ONNX's layout, and {user.kind} needs channels last; --channels-last avoids this"
    if user and user.kind in _NEEDS:
        return f"{user.kind} {_NEEDS[user.kind]}"
    if op.origin.op_type == "Transpose":
        return "the source transposes here, and no later operator can absorb it"
    reader = next(iter(op.output.users))
    if reader.kind == "RETURN":
        return "a branch or loop body gives its results in ONNX's order"
    if sum(not value.constant for value in reader.inputs) > 1:
        return f"{reader.kind} joins tensors whose axes are in different orders"
    return f"{reader.kind} needs its axes in this order"


def _demanding_user(op: Op) -> Op | None:
    """Return the first operator soon after `op` that cares about the order of axes, or the graph's sink."""
    for _ in range(_NEARBY):
        users = [user for value in op.outputs for user in value.users]
        for user in users:
            if user.kind == "RETURN" or (user.kind in _NEEDS and not _only_adds_or_drops_axes(user)):
                return user
        if len(users) != 1 or sum(not value.constant for value in users[0].inputs) > 1:
            return None
        op = users[0]
    return None


def _only_adds_or_drops_axes(op: Op) -> bool:
    if op.kind != "RESHAPE":
        return False
    before, after = ([size for size in value.shape if size != 1] for value in (op.inputs[0], op.output))
    return before == after


def _is_input(op: Op, inputs: set[Value]) -> bool:
    """Tell whether `op` reads an input of the model, perhaps after a few operators such as a scaling or padding."""
    for _ in range(_NEARBY):
        value = op.inputs[0]
        if value.producer is None or value.producer.kind in _CHANNELS_LAST:
            return value in inputs
        op = value.producer
    return False
