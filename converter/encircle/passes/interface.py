"""Changes at the model's edge: layout and type of inputs and outputs, and a tensor of its own for each output."""

from collections.abc import Callable, Collection

import numpy as np

from encircle.errors import OptionError, UnsupportedError
from encircle.ir.builder import Builder, inverse
from encircle.ir.dtypes import FLOAT32, INT32, INT64, DType
from encircle.ir.graph import Graph, Origin, Value


def move_channels_last(graph: Graph, names: Collection[str] | None) -> None:
    """Without `names`, every input and output of four or five axes: those that are surely images or volumes."""
    edge = {value.name: value for value in graph.inputs} | dict(zip(graph.output_names, graph.outputs, strict=True))
    for name in names or ():
        if name not in edge:
            raise OptionError(f"--channels-last: '{name}' is none of the inputs and outputs {list(edge)}")
        if edge[name].rank < 3:
            raise OptionError(f"--channels-last: '{name}' has {edge[name].rank} axes, and so no channel axis to move")

    def order(name: str, value: Value) -> tuple[int, ...] | None:
        return (0, *range(2, value.rank), 1) if (value.rank in (4, 5) if names is None else name in names) else None

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        if (perm := order(name, old)) and not (graph.edge.picture and graph.edge.picture.name == name):
            new = Value(old.dtype, tuple(old.shape[axis] for axis in perm), graph)
            new.order = perm
            return new, b.transpose(new, inverse(perm))
        return None

    change_inputs(graph, enter)
    _change_outputs(graph, lambda b, name, value: b.transpose(value, order(name, value) or range(value.rank)))


def narrow_to_int32(graph: Graph) -> None:
    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        new = Value(INT32, old.shape, graph)
        return (new, b.cast(new, INT64)) if old.dtype == INT64 else None

    def leave(b: Builder, name: str, value: Value) -> Value:
        if value.dtype != INT64:
            return value
        if value.is_constant and not np.array_equal(value.array, value.array.astype(INT32)):
            raise UnsupportedError(f"output '{name}' holds values beyond int32; convert without --int32")
        return b.cast(value, INT32)

    change_inputs(graph, enter)
    _change_outputs(graph, leave)


def floats_as_float32(graph: Graph, *, inputs: Collection[DType], outputs: Collection[DType]) -> None:
    """Give float32 to the inputs and outputs that have one of the listed types."""

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        new = Value(FLOAT32, old.shape, graph)
        new.order = old.order
        return (new, b.cast(new, old.dtype)) if old.dtype in inputs else None

    change_inputs(graph, enter)
    _change_outputs(graph, lambda b, name, y: b.cast(y, FLOAT32) if y.dtype in outputs else y)


def separate_outputs(graph: Graph) -> None:
    """A tensor has one name, so a value that is an output under a second name is copied."""
    names = {value: value.name for value in graph.inputs}

    def leave(b: Builder, name: str, value: Value) -> Value:
        if not value.constant and names.setdefault(value, name) == name:
            return value
        copy = Value.holding(value.constant) if value.constant else b.emit("RESHAPE", value, shape=value.shape)
        copy.quantization = value.quantization
        return copy

    _change_outputs(graph, leave)


def change_inputs(graph: Graph, enter: Callable[[Builder, str, Value], tuple[Value, Value] | None]) -> None:
    """`enter` gives the new input, and the value computed from it that replaces the old input."""
    ops, graph.ops = graph.ops, []
    for place, old in enumerate(graph.inputs):
        if changed := enter(Builder(graph, Origin("", "", old.name or "")), old.name or "", old):
            graph.inputs[place], computed = changed
            graph.inputs[place].name, old.name = old.name, None
            old.replace_with(computed)
    graph.ops += ops
    graph.prune()


def _change_outputs(graph: Graph, leave: Callable[[Builder, str, Value], Value]) -> None:
    named = zip(graph.output_names, graph.outputs, strict=True)
    graph.sink.set_inputs([leave(Builder(graph, Origin("", "", name)), name, value) for name, value in named])
