"""Adapts or refuses what tflite-micro and an Ethos-U cannot run."""

from encircle.analysis.int32_fit import Int32Fit
from encircle.errors import Caution, Cure, OptionError
from encircle.ir import INT64, Graph, Value
from encircle.passes.model_io import narrow_to_int32
from encircle.targets.fit.final_check import PADDING_HINT, size_flags
from encircle.targets.spec.target import Target


def computed_output_sizes(graph: Graph, target: Target) -> None:
    """Refuse outputs and loop state whose size is computed while running.

    onert must know these sizes before it runs, from the shapes of the inputs and from constants alone.
    """
    sized_late = _sized_late(graph)
    named = zip(graph.output_names, graph.outputs, strict=True)
    needed = [(f"output '{name}' of {y.producer and y.producer.origin}", "outputs", y) for name, y in named]
    for op in graph.all_ops():
        if op.kind == "WHILE":
            needed += [(str(op.origin), "loop state", value) for value in op.graphs[1].outputs]
    for label, role, value in needed:
        if value in sized_late and not value.is_static:
            lacking, flags = f"{role} whose size is computed while running", size_flags(graph)
            graph.refuse(target.refusal(label, lacking, hint="" if flags else PADDING_HINT, size_flags=flags))


def _sized_late(graph: Graph) -> set[Value]:
    late: set[Value] = set()
    for op in graph.all_ops():
        for inner in op.graphs:
            entering = zip(reversed(op.inputs), reversed(inner.inputs), strict=False)  # IF has its condition first.
            late.update(inside for outside, inside in entering if outside in late)
        if op.computed or op.graphs or op.kind == "RANGE" or not late.isdisjoint(op.inputs):
            late.update(op.outputs)
    return late


def empty_tensors(graph: Graph, target: Target) -> None:
    """Refuse tensors without elements, on which onert and the microcontroller interpreter fail."""
    named = [*zip(graph.output_names, graph.outputs, strict=True), *((value.name, value) for value in graph.inputs)]
    tensors = [(f"tensor '{name}'", value) for name, value in named]
    for label, value in [*tensors, *((op.origin, value) for op in graph.all_ops() for value in op.inputs)]:
        if 0 in value.shape:
            graph.refuse(target.refusal(label, "tensors without elements"))


def float_models(graph: Graph, target: Target) -> None:
    """Refuse a float model, which an integer NPU would leave to the CPU, whole and without an error."""
    computed = [x for op in graph.all_ops() for x in (*op.inputs, *op.outputs) if not x.constant]
    if not any(x.quantization for x in computed) and any(x.dtype.kind == "f" for x in computed):
        raise OptionError(
            f"target '{target.name}' computes in integers only, and all of this model would run in float on the CPU",
            hint=Cure("add --quantize int8 --calibration DATA", quantize="int8", calibration=None),
        )


def int64_edges(graph: Graph, target: Target) -> None:
    """Make int64 inputs and outputs int32 if all of them fit by nature, and refuse the model otherwise.

    tflite-micro has no kernel that reads or writes int64, in which ONNX has its tokens and classes.
    """
    tensors = {f"input '{value.name}'": value for value in graph.inputs}
    tensors |= {f"output '{name}'": value for name, value in zip(graph.output_names, graph.outputs, strict=True)}
    wide = {label: value for label, value in tensors.items() if value.dtype == INT64}
    if not wide or INT64 in target.host.tensors.inputs:  # A target that extends `micro` may add int64.
        return
    analysis = Int32Fit(graph)
    for label, value in wide.items():
        if value.users and not analysis.fits(value):
            node = value.producer or next(iter(value.users))
            named = f"{label}, at {node.origin}" if node.origin.op_type else label
            hint = Cure("--int32 makes it int32", int32=True)
            graph.refuse(target.refusal(named, "int64, and the values may not fit int32", hint=hint))
    narrow_to_int32(graph)
    graph.note(Caution(f"target '{target.name}' has no int64, so such inputs and outputs are int32", "narrowed"))
