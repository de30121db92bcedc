"""Gives a model integer inputs and outputs, and one scale to each state that an app feeds back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from encircle.errors import OptionError
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, DType, is_float
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.quantization.kernels.integer_builder import Integers
from encircle.quantization.kernels.qparams import Grid, bound_for, grid_of, signed
from encircle.targets.spec.target import Target

# Outputs that an app feeds back to inputs.


def places_of_states(graph: Graph, states: Mapping[str, str] | None) -> dict[int, int]:
    """For each of those inputs, the place of its output."""
    inputs, places = [x.name for x in graph.inputs], {}
    for entry, exit_ in (states or {}).items():
        if entry not in inputs:
            raise OptionError(f"--state: '{entry}' is none of the inputs {inputs}")
        if exit_ not in graph.output_names:
            raise OptionError(f"--state: '{exit_}' is none of the outputs {graph.output_names}")
        place, other = inputs.index(entry), graph.output_names.index(exit_)
        x, y = graph.inputs[place], graph.outputs[other]
        if x.dtype != y.dtype or x.rank != y.rank or any(map(_never_equal, x.shape, y.shape)):
            raise OptionError(f"--state: output '{exit_}' is {y}, which does not fit input '{entry}', {x}")
        places[place] = other
    return places


def _never_equal(size: dims.Dim, other: dims.Dim) -> bool:
    """A cache may grow from one run to the next."""
    return isinstance(size, int) and isinstance(other, int) and size != other


def note_unnamed_states(graph: Graph, named: Mapping[int, int]) -> None:
    """A state is neither the first input nor the first output, and leaves in the shape in which it came."""
    exits = [place for place in range(1, len(graph.outputs)) if place not in named.values()]
    flags = []
    for place, x in enumerate(graph.inputs):
        if place and place not in named and x.dtype == FLOAT32:
            reached = _computed_from(graph, x)
            alike = (each for each in exits if graph.outputs[each] in reached and graph.outputs[each].shape == x.shape)
            if (exit_ := next(alike, None)) is not None:
                exits.remove(exit_)
                flags.append(f"--state {x.name}={graph.output_names[exit_]}")
    if flags:
        graph.notes[f"if outputs are fed back to inputs, they need one scale: add {' '.join(flags)}"] = None


def _computed_from(graph: Graph, x: Value) -> set[Value]:
    reached = {x}
    for op in graph.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return {value for value in reached if value.dtype == FLOAT32}


# Integer inputs and outputs, on the grids that the graph rounds them to anyway.


@dataclass(frozen=True)
class Edges:
    """A type is given by its name, or as "integer" for the signed one of each tensor's grid."""

    graph: Graph
    target: Target
    is_calibrated: bool

    def retype_inputs(self, wanted: str) -> None:
        """Before kernels are chosen, so that the moves between an input and its QUANTIZE become kernels too."""
        graph = self.graph
        ops, graph.ops = graph.ops, []
        for place, x in enumerate(graph.inputs):
            q, inner = self._integers(x.name or ""), bound_for([x])
            if x.users and (form := self._form(q, x, inner, wanted, "input")):
                grid, dtype = form
                entry = graph.inputs[place] = Value(dtype, x.shape, graph)
                entry.name, entry.order, x.name = x.name, x.order, None
                real = q.real(entry, grid)
                # Kernels take the type that they are given, and more of them take the signed one.
                if inner and not any(op.attrs["dtype"] == dtype for op in _roundings(x)):
                    real = q.real(q.stored(real, inner, inner.dtype), inner)
                x.replace_with(real)
        graph.ops += ops

    def retype_outputs(self, wanted: str, states: Mapping[int, int]) -> None:
        """After kernels are chosen, while each output is still a DEQUANTIZE. A state leaves just as it comes in."""
        graph, outputs = self.graph, []
        entries = {exit_: graph.inputs[entry] for entry, exit_ in states.items()}
        for place, (name, y) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
            q = self._integers(name)
            if place not in entries:
                form = self._form(q, y, grid_of(y), wanted, "output")
            else:
                grid = Grid.holding(entries[place]) if y.dtype == FLOAT32 else None
                form = grid and (grid, entries[place].dtype)
            outputs.append(q.stored(y, *form) if form else y)
        graph.sink.set_inputs(outputs)
        graph.prune()

    def _integers(self, name: str) -> Integers:
        return Integers(Builder(self.graph, Origin("", "", name)), self.target)

    def _form(self, q: Integers, x: Value, grid: Grid | None, wanted: str, role: str) -> tuple[Grid, DType] | None:
        edge = f"{role} '{q.b.origin.output}'"
        if not is_float(x.dtype) or wanted == "float32":
            return None
        if x.dtype != FLOAT32:
            q.b.note(f"{edge} stays {x.dtype}, as only calibration gives such a tensor a scale")
            return None
        if grid is None and self.is_calibrated:
            q.b.note(f"{edge} stays float32, as it is empty or not finite on the calibration data")
            return None
        if grid is None:
            raise OptionError(f"{edge} has no scale, so it cannot be an integer: add --quantize int8 and --calibration")
        dtype = grid.dtype if wanted == "integer" else np.dtype(wanted)
        if grid.dtype != signed(dtype) or (dtype.itemsize > 1 and grid.zero_point):
            grid = Grid.covering(*grid.span, signed(dtype))
        if not q.has("QUANTIZE", dtype, grid):
            raise self.target.refusal(edge, f"quantized {dtype}")
        return grid, dtype


def _roundings(x: Value) -> Iterator[Op]:
    """The QUANTIZE operators that `x` gets to, as `bound_for` found them."""
    for user in x.users:
        if user.kind == "QUANTIZE":
            yield user
        else:
            for result in user.outputs:
                yield from _roundings(result)
