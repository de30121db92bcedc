"""Suits a graph to LiteRT's CompiledModel, which is handed a buffer for each output before it runs."""

from encircle.ir import Builder, Graph, Value, dims
from encircle.ir.dims import Atom, Dim
from encircle.ir.formulas import formula
from encircle.ir.operators.network import SEQUENCE_LSTM
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of
from encircle.targets.workarounds.preparation import Preparation

MAX_RANK = 8


def compiled_model_outputs(graph: Graph, target: Target) -> None:
    """Copy each output that would never reach its buffer.

    Those are inputs, and results for which the kernel takes memory of its own: to size them late, or to compute them
    early.
    """
    preparation = Preparation(graph)
    lost = {*graph.inputs, *preparation.computed, *(value for op in preparation.late for value in op.outputs)}

    def written(value: Value) -> Value:
        if value not in lost:
            return value
        b = Builder(graph, value.producer.origin if value.producer else None)
        return copy_of(b, value, target, ("CAST", "PAD", "TRANSPOSE", "RESHAPE"))

    graph.sink.set_inputs([written(value) for value in graph.outputs])


def compiled_model_buffers(graph: Graph, target: Target) -> None:
    """Name each output whose size CompiledModel does not know before the run, and say how large its buffer must be."""
    tensors = [*graph.inputs, *graph.outputs, *(x for op in graph.all_ops() for x in (*op.inputs, *op.outputs))]
    if any(x.rank > MAX_RANK for x in tensors):
        graph.note(f"CompiledModel loads no file with a tensor of more than {MAX_RANK} axes, so use Interpreter")
    if any(op.kind == SEQUENCE_LSTM for op in graph.all_ops()):
        graph.note("CompiledModel loads no file with a fused LSTM, so use Interpreter or leave out --fuse-lstm")
    dynamic = {name: y for name, y in zip(graph.output_names, graph.outputs, strict=True) if not y.is_static}
    if not dynamic:
        return
    late = Preparation(graph).late
    graph.interface.own_buffers = list(dynamic) if late else []
    axes = {size: f"{x.name}.shape[{axis}]" for x in graph.inputs[::-1] for axis, size in enumerate(x.shape)}
    names = {size.atom: text for size, text in axes.items() if isinstance(size, dims.Expr) and size.atom}
    for name in graph.interface.own_buffers:
        graph.note(
            f"CompiledModel needs the app's own buffer for output '{name}', as {late[0].origin} is sized while the "
            f"model runs. {_size_of(dynamic[name].shape, names)}"
        )


def _size_of(shape: tuple[Dim, ...], names: dict[Atom, str]) -> str:
    written = ", ".join(formula(size, names) or "?" for size in shape)
    if all(dims.symbols(size) <= names.keys() for size in shape):
        return f"Its shape is [{written}]; --input-shape fixes that"
    return f"Its shape is [{written}], where the data decide each ?; --pad-outputs fixes that"
