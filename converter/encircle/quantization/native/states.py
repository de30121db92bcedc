"""Outputs that an app feeds back to inputs."""

from collections.abc import Mapping

from encircle.errors import OptionError
from encircle.ir import dims
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Value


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
