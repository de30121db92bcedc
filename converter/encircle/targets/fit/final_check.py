"""Refuses a finished graph unless its target takes every tensor and every operator as it stands."""

from collections import Counter
from collections.abc import Collection

from encircle.errors import Caution, Cure, UnsupportedError
from encircle.ir import FLOAT64, INT32, INT64, DType, Graph, Op, Value
from encircle.ir.roles import data_types
from encircle.targets.decompositions.casts import INT32_HINT, MAY_NOT_FIT
from encircle.targets.fit.delegation import count_delegated
from encircle.targets.spec.forms import may_follow_dynamic_dimensions
from encircle.targets.spec.target import Lack, Objection, Target

PADDING_HINT = Cure("--pad-outputs gives them their largest size", pad_outputs=True)
_TYPE_HINTS = {
    INT64: Cure("--int32 makes them int32", int32=True),
    FLOAT64: Cure("--float32 makes them float32", float32=True),
}


class LeftToCpu(Caution):
    """The note that sums up the `fallbacks` of a graph's findings."""


def check_graph(graph: Graph, target: Target) -> None:
    """Refuse what neither the target nor its fallback takes, and note what is left to the fallback."""
    target = target.for_graph(graph)
    check_inputs_and_outputs(graph, target)
    left: Counter[str] = Counter()
    for op in graph.all_ops():
        objection = target.objection(op)
        if objection is None:
            continue
        if lasting := objection if objection.lack is Lack.FAULT else target.host.objection(op):
            graph.refuse(refusal_of(graph, target, op, lasting))
            continue
        left[op.kind] += 1
        if graph.findings:
            graph.findings.fallbacks.append(_why_left(graph, target, op, objection))
    _check_tensors(graph, target)
    if left:
        listed = ", ".join(f"{count} {kind}" for kind, count in left.most_common())
        if target.runtime in ("gpu", "web"):
            share = f"{count_delegated(graph, target)} of {len(graph.ops)} operators"
            listed += f"; the GPU takes only the largest part between them, {share}"
        graph.note(LeftToCpu(f"left to the CPU, as target '{target.name}' lacks them: {listed}", "fallback"))


def _why_left(graph: Graph, target: Target, op: Op, objection: Objection) -> UnsupportedError:
    """Return what the target lacks of an operator that its fallback takes, with the hints of a refusal."""
    error = refusal_of(graph, target, op, objection)
    error.reason = target.refusal(op.origin, objection.text).reason
    return error


def refusal_of(graph: Graph, target: Target, op: Op, objection: Objection) -> UnsupportedError:
    """Return the refusal for an operator that the target lacks, with the flag that helps if one does."""
    if not graph.narrowing.is_allowed and _may_need_narrowing(op, objection, target):
        refusal = target.refusal(op.origin, objection.text + MAY_NOT_FIT, hint=INT32_HINT)
    else:
        refusal = target.refusal(op.origin, objection.text)
    if op.kind == "WHILE":
        refusal.hints.append(Cure("--unroll removes a loop whose trip count is known", unroll=True))
    elif may_follow_dynamic_dimensions(op):
        refusal.size_flags = size_flags(graph)
    return refusal


def _may_need_narrowing(op: Op, objection: Objection, target: Target) -> bool:
    """Return whether `op` lacks only an exact form: for int64, or for integers beside a delegate's float16."""
    types = data_types(op) if objection.lack in (Lack.OPERATOR, Lack.TYPE) else []
    return INT64 in types or (target.tensors.half_precision and INT32 in types)


def size_flags(graph: Graph) -> str:
    """Return the flags that would fix the graph's dynamic inputs."""
    return " ".join(f"--input-shape {value.name}=..." for value in graph.inputs if not value.is_static)


def check_inputs_and_outputs(graph: Graph, target: Target, *, unsettled: Collection[DType] = ()) -> None:
    """Refuse inputs and outputs that the target lacks. No rewrite changes them, so `fit` checks them first.

    Quantization may still change the types that are `unsettled`.
    """
    limits = target.host.tensors
    tensors = [("input", value.name, value, limits.inputs) for value in graph.inputs]
    tensors += [("output", *named, limits.outputs) for named in zip(graph.output_names, graph.outputs, strict=True)]
    for role, name, value, types in tensors:
        node = f"{role} '{name}'"
        # A quantized type needs no listing, but one that is listed for the outputs alone cannot come in.
        if value.dtype not in (*types, *unsettled) and (not value.quantization or value.dtype in limits.outputs):
            graph.refuse(target.refusal(node, f"{value.dtype} {role}s", hint=_TYPE_HINTS.get(value.dtype, "")))
        if value.rank > limits.rank:
            graph.refuse(target.refusal(node, f"tensors of {value.rank} axes"))
        if role == "input" and not (limits.open_sizes or value.is_static):
            graph.refuse(target.refusal(node, "dynamic dimensions", size_flags=size_flags(graph)))
        else:
            _check_size(graph, target, node, value)


def _check_size(graph: Graph, target: Target, node: object, value: Value) -> None:
    """Refuse a size that the data decide. Behind a dynamic input, which is refused itself, it may be any other."""
    if not (target.host.tensors.open_sizes or value.is_static) and all(x.is_static for x in graph.inputs):
        graph.refuse(target.refusal(node, "sizes that depend on the data", hint=PADDING_HINT))


def _check_tensors(graph: Graph, target: Target) -> None:
    limits, outputs = target.host.tensors, set(graph.outputs)
    read = [(f"output '{name}'", value) for name, value in zip(graph.output_names, graph.outputs, strict=True)]
    # What is left of an operator that is refused already would only repeat that cause in other words.
    refused = {node for error in graph.findings.refusals for node in error.nodes} if graph.findings else ()
    for op in graph.all_ops():
        if op.origin in refused:
            continue
        for value in op.outputs:
            _check_size(graph, target, op.origin, value)
            is_for_refused = bool(refused) and any(user.origin in refused for user in value.users)
            if not (value.dtype in limits.types or value.quantization or value in outputs or is_for_refused):
                graph.refuse(target.refusal(op.origin, f"{value.dtype} tensors"))
        read += [(str(op.origin), x) for x in op.inputs if x.constant and x.dtype not in limits.constants]
    for node, value in read:
        in_blocks = value.quantization and value.quantization.blocks  # Their operator's `weights` allow them.
        if value.constant and value.dtype not in limits.constants and not in_blocks:
            example = f", such as '{value.name}'" if value.name else ""
            graph.refuse(target.refusal(node, f"{value.dtype} constants{example}"))
