"""Suits the inputs and outputs of a graph to LiteRT.js, whose tensors have one of three types and a fixed size."""

from encircle.errors import Caution, Cure
from encircle.ir import FLOAT16, FLOAT32, INT32, Builder, DType, Graph, Value, is_float
from encircle.passes.model_io import change_inputs, change_outputs, retyped_input
from encircle.targets.spec.target import Target


def web_edges(graph: Graph, target: Target) -> None:
    """Give float32 or int32 to the inputs and outputs of other types, and refuse an output that would lose by that.

    LiteRT.js has arrays of float32, int32 and uint8 only.
    """
    from encircle.analysis.int32_fit import Int32Fit

    limits, changes = target.tensors, []

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        if (dtype := _stand_in(old.dtype, limits.inputs)) is None:
            return None
        changes.append(f"input '{name}' is {dtype}, not {old.dtype}")
        return retyped_input(b, old, dtype)

    def leave(b: Builder, name: str, old: Value) -> Value:
        if (dtype := _stand_in(old.dtype, limits.outputs)) is None:
            return old
        if not (graph.narrowing.is_allowed or analysis.fits(old)):
            cause = f"{old.dtype} outputs, and the values may not fit int32"
            graph.refuse(target.refusal(f"output '{name}'", cause, hint=Cure("--int32 makes it int32", int32=True)))
        changes.append(f"output '{name}' is {dtype}, not {old.dtype}")
        return b.cast(old, dtype)

    change_inputs(graph, enter)
    analysis = Int32Fit(graph)
    change_outputs(graph, leave)
    if changes:
        graph.note(
            Caution(
                f"LiteRT.js takes only float32, int32 and uint8, so {'; '.join(changes)}",
                "narrowed",
                is_asked=graph.narrowing.is_allowed,
            )
        )


def _stand_in(dtype: DType, taken: tuple[DType, ...]) -> DType | None:
    """Return the type that replaces `dtype`. float64 has none, since only --float32 may round it."""
    if dtype in taken:
        return None
    if is_float(dtype):
        return FLOAT32 if dtype == FLOAT16 else None
    return INT32


def web_quantized_edges(graph: Graph, target: Target) -> None:
    """Refuse quantized inputs and outputs of a type that LiteRT.js has no array for."""
    tensors = [("input", x.name, x, target.tensors.inputs) for x in graph.inputs]
    tensors += [
        ("output", *each, target.tensors.outputs) for each in zip(graph.output_names, graph.outputs, strict=True)
    ]
    for role, name, value, taken in tensors:
        if value.dtype not in taken:
            hint = Cure(f"use --{role}-type uint8", **{f"{role}_type": "uint8"})
            graph.refuse(target.refusal(f"{role} '{name}'", f"{value.dtype} {role}s", hint=hint))
