"""Suits a graph to LiteRT's CompiledModel, which is handed a buffer for each output before it runs."""

from dataclasses import replace

from encircle.errors import Caution
from encircle.ir import Builder, Graph, Op, Quantization, Value, dims
from encircle.ir.dims import Atom, Dim
from encircle.ir.formulas import formula
from encircle.ir.operators.network import SEQUENCE_LSTM, same_padding
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of
from encircle.targets.workarounds.preparation import Preparation

MAX_RANK = 8


def compiled_model_upsampling(graph: Graph, target: Target) -> None:
    """Turn a TRANSPOSE_CONV of a dynamic shape into a convolution that gives each phase of the result as channels.

    LiteRT sizes the former only in a run, and XNNPACK does not take it.
    """
    if any(op.kind == "TRANSPOSE_CONV" and not op.output.is_static for op in graph.all_ops()):
        rewrite(graph, _dynamic_by_phases)


def _dynamic_by_phases(b: Builder, op: Op) -> Replacement:
    if op.kind != "TRANSPOSE_CONV" or op.output.is_static or not all(x.is_constant for x in op.inputs[1:]):
        return None
    return by_phases(b, op)


def by_phases(b: Builder, op: Op) -> Value:
    """Return the result of a TRANSPOSE_CONV with constant weights, from a convolution with a filter for each phase."""
    (x, weights, bias), strides, shape = op.inputs, op.attrs["strides"], op.output.shape
    kernel = weights.shape[1:3]
    taps = [dims.ceil_divide(size, stride) for size, stride in zip(kernel, strides, strict=True)]
    starts: list[Dim] = [0, 0]
    if op.attrs["padding"] == "SAME":
        starts = [same_padding(*axis)[0] for axis in zip(shape[1:3], kernel, strides, strict=True)]
    margins = [
        (count - 1 - start // stride, dims.maximum(dims.ceil_divide(start + wanted, stride) - size, 0))
        for count, start, stride, wanted, size in zip(taps, starts, strides, shape[1:3], x.shape[1:3], strict=True)
    ]
    phase_count = strides[0] * strides[1]
    filters = _phase_filters(b, _stored(weights), taps, strides)
    biases = b.concat([_stored(bias)] * phase_count, 0)
    filters.quantization, biases.quantization = (_repeated(each.quantization, phase_count) for each in (weights, bias))
    padded = b.pad(x, [(0, 0), *margins, (0, 0)])
    phases = b.emit("CONV_2D", padded, filters, biases, padding="VALID", strides=(1, 1), dilations=(1, 1))
    phases.quantization = op.output.quantization
    y = _interleaved(b, phases, strides)
    for axis, (start, stride) in enumerate(zip(starts, strides, strict=True), 1):
        y = b.slice(y, axis, start % stride, start % stride + shape[axis])
    return y


def _stored(constant: Value) -> Value:
    """Return a constant without its quantization parameters, so that it can be folded."""
    assert constant.constant
    return Value.holding(constant.constant)


def _repeated(quantization: Quantization | None, times: int) -> Quantization | None:
    if quantization is None or len(quantization.scales) == 1:
        return quantization
    return replace(quantization, scales=quantization.scales * times, zero_points=quantization.zero_points * times)


def _phase_filters(b: Builder, weights: Value, taps: list[Dim], strides: tuple[int, int]) -> Value:
    """Return a filter for each phase and channel. Phase p has the taps p, p + stride and so on, in reverse."""
    channels, height, width, depth = weights.shape
    spare = [(0, taps[0] * strides[0] - height), (0, taps[1] * strides[1] - width)]
    whole = b.pad(weights, [(0, 0), *spare, (0, 0)])
    split = b.reshape(whole, (channels, taps[0], strides[0], taps[1], strides[1], depth))
    ordered = b.transpose(b.reverse(b.reverse(split, 1), 3), (2, 4, 0, 1, 3, 5))
    return b.reshape(ordered, (strides[0] * strides[1] * channels, *taps, depth))


def _interleaved(b: Builder, phases: Value, strides: tuple[int, int]) -> Value:
    (batch, height, width, depth), (down, across) = phases.shape, strides
    if down == across > 1:
        return b.emit("DEPTH_TO_SPACE", phases, block_size=down)
    if down > 1:
        phases = b.transpose(b.reshape(phases, (batch, height, width, down, depth // down)), (0, 1, 3, 2, 4))
    return b.reshape(phases, (batch, height * down, width * across, depth // (down * across)))


def compiled_model_top_k(graph: Graph, target: Target) -> None:
    """Let TOPK_V2 read a copy whose shape the file does not state, since a -1 there makes LiteRT size it late."""
    for each in graph.walk():
        if not any(op.kind == "TOPK_V2" and not op.inputs[0].is_static for op in each.ops):
            continue
        early = Preparation(each).computed
        for op in reemitted(each):
            if op.kind == "TOPK_V2" and not op.inputs[0].is_static and early.issuperset(op.inputs[1:]):
                b = Builder(each, op.origin)
                if (copy := copy_of(b, op.inputs[0], target, ("CAST",))) is not op.inputs[0]:
                    op.replace_input(op.inputs[0], b.tagged(copy, "unranked"))


def compiled_model_outputs(graph: Graph, target: Target) -> None:
    """Copy each output that would never reach its buffer in CompiledModel.

    Those are inputs, and results for which the kernel takes memory of its own: to size them late, or to compute them
    early.
    """
    preparation = Preparation(graph)
    lost = {*graph.inputs, *preparation.computed, *(value for op in preparation.late for value in op.outputs)}

    def written(value: Value) -> Value:
        if value not in lost:
            return value
        b = Builder(graph, value.producer.origin if value.producer else None)
        # A GPU takes a RESHAPE, unless it is of a scalar. That of an early result would be computed early too.
        view = ("RESHAPE",) if value.rank and value not in preparation.computed else ()
        return copy_of(b, value, target, (*view, "CAST", "PAD", "TRANSPOSE", "BITCAST"))

    graph.sink.set_inputs([written(value) for value in graph.outputs])


def compiled_model_buffers(graph: Graph, target: Target) -> None:
    """Name each output whose size CompiledModel does not know before the run, and say how large its buffer must be."""
    tensors = [*graph.inputs, *graph.outputs, *(x for op in graph.all_ops() for x in (*op.inputs, *op.outputs))]
    if any(x.rank > MAX_RANK for x in tensors):
        graph.note(
            Caution(f"CompiledModel loads no file with a tensor of more than {MAX_RANK} axes, so use Interpreter")
        )
    if any(op.kind == SEQUENCE_LSTM for op in graph.all_ops()):
        graph.note(
            Caution("CompiledModel loads no file with a fused LSTM, so use Interpreter or leave out --fuse-lstm")
        )
    dynamic = {name: y for name, y in zip(graph.output_names, graph.outputs, strict=True) if not y.is_static}
    if not dynamic:
        return
    late = Preparation(graph).late
    graph.interface.own_buffers = list(dynamic) if late else []
    axes = {size: f"{x.name}.shape[{axis}]" for x in graph.inputs[::-1] for axis, size in enumerate(x.shape)}
    names = {size.atom: text for size, text in axes.items() if isinstance(size, dims.Expr) and size.atom}
    for name in graph.interface.own_buffers:
        graph.note(
            Caution(
                f"CompiledModel needs the app's own buffer for output '{name}', as {late[0].origin} is sized while the "
                f"model runs. {_size_of(dynamic[name].shape, names)}"
            )
        )


def _size_of(shape: tuple[Dim, ...], names: dict[Atom, str]) -> str:
    written = ", ".join(formula(size, names) or "?" for size in shape)
    if all(dims.symbols(size) <= names.keys() for size in shape):
        return f"Its shape is [{written}]; --input-shape fixes that"
    sizes = ", and --input-shape one that follows from the inputs' sizes" if names else ""
    return f"Its shape is [{written}]; --pad-outputs fixes a size that the data decide{sizes}"
