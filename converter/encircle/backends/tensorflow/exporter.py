"""What an operator's exporter is given, and how exporters are listed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from encircle.backends.flatbuffer.schema import Schema, Table

Tensor = Any
"""A TensorFlow tensor, or None for an optional input that is absent."""


@dataclass(frozen=True)
class Subgraph:
    """A branch or loop part: calling it adds its operators to the graph that is being traced."""

    call: Callable[[Sequence[Tensor]], list[Tensor]]
    input_shapes: list[tf.TensorShape]


@dataclass(frozen=True)
class TracedOperator:
    """`options` is the operator's options table; `output_types` has an entry for each output."""

    schema: Schema
    options: Table
    output_types: list[tf.DType]
    subgraph: Callable[[int], Subgraph]

    @property
    def padding(self) -> str:
        return self.schema.name("Padding", self.options.padding)


Exporter = Callable[..., Tensor]
_Function = TypeVar("_Function", bound=Exporter)


class Exporters(dict[str, Exporter]):
    """Exporters by operator name. Each takes the `TracedOperator` and its inputs, and returns one output or a list."""

    def of(self, *names: str) -> Callable[[_Function], _Function]:
        def register(exporter: _Function) -> _Function:
            self.update(dict.fromkeys(names, exporter))
            return exporter

        return register

    def add_plain(self, **functions: Callable[..., Tensor]) -> None:
        """Operators that are a TensorFlow function of the same inputs."""
        self.update({name: _ignoring_options(function) for name, function in functions.items()})


def _ignoring_options(function: Callable[..., Tensor]) -> Exporter:
    return lambda _, *inputs: function(*inputs)


def size_of(x: Tensor, axis: int) -> Tensor:
    """A number if it is known, else a tensor."""
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]
