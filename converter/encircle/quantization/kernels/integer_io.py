"""Gives a model integer inputs and outputs, and one scale to each state that an app feeds back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from encircle.analysis.reach import downstream, users_of
from encircle.errors import Caution, OptionError
from encircle.ir import FLOAT32, INT8, Builder, Dim, DType, Graph, Origin, Value, is_float
from encircle.quantization.kernels.integer_builder import IntegerBuilder
from encircle.quantization.qparams import QParams, downstream_qparams, signed, upstream_qparams
from encircle.targets.spec.target import Target


def state_indices(graph: Graph, states: Mapping[str, str] | None) -> dict[int, int]:
    """Check the names that --state gives, and map the index of each input to that of the output that feeds it."""
    input_names, indices = [x.name for x in graph.inputs], {}
    for input_name, output_name in (states or {}).items():
        if input_name not in input_names:
            raise OptionError(f"--state: '{input_name}' is none of the inputs {input_names}")
        if output_name not in graph.output_names:
            raise OptionError(f"--state: '{output_name}' is none of the outputs {graph.output_names}")
        input_index, output_index = input_names.index(input_name), graph.output_names.index(output_name)
        x, y = graph.inputs[input_index], graph.outputs[output_index]
        if x.dtype != y.dtype or x.rank != y.rank or any(map(_never_equal, x.shape, y.shape)):
            raise OptionError(f"--state: output '{output_name}' is {y}, which does not fit input '{input_name}', {x}")
        indices[input_index] = output_index
    return indices


def _never_equal(size: Dim, other: Dim) -> bool:
    """Compare only static dimensions, since a cache may grow from one run to the next."""
    return isinstance(size, int) and isinstance(other, int) and size != other


def note_unnamed_states(graph: Graph, named: Mapping[int, int]) -> None:
    """Suggest --state for an input and an output of the same shape that depends on it, unless either is the first."""
    outputs = {
        graph.output_names[index]: y
        for index, y in enumerate(graph.outputs)
        if index > 0 and index not in named.values() and y.dtype == FLOAT32
    }
    flags = []
    for index, x in enumerate(graph.inputs):
        if index > 0 and index not in named and x.dtype == FLOAT32:
            reached = downstream([x], subgraphs=False)
            alike = [name for name, y in outputs.items() if y in reached and y.shape == x.shape]
            if alike:
                del outputs[alike[0]]
                flags.append(f"--state {x.name}={alike[0]}")
    if flags:
        graph.note(f"if outputs are fed back to inputs, they need one scale: add {' '.join(flags)}")


def retyped_input(graph: Graph, index: int, dtype: DType) -> Value:
    """Put a new input of `dtype` in the place of one, and return it. The old tensor keeps only its readers."""
    old = graph.inputs[index]
    new = graph.inputs[index] = Value(dtype, old.shape, graph)
    new.name, new.order, old.name = old.name, old.order, None
    return new


@dataclass(frozen=True)
class IntegerInterface:
    """Quantizes inputs and outputs with the parameters that the graph gives them anyway.

    A `wanted` type is the name of one, or "integer" for the signed type of each tensor's parameters.
    """

    graph: Graph
    target: Target
    is_calibrated: bool

    def retype_inputs(self, wanted: str) -> None:
        """Call this before choosing kernels, so that moves between an input and its QUANTIZE become kernels too."""
        graph = self.graph
        of_unused = QParams(_first_quantized_type(graph), 1.0, 0)
        with graph.inserting():
            for index, x in enumerate(graph.inputs):
                if graph.interface.image and graph.interface.image.name == x.name:  # Pixels have a type of their own.
                    continue
                q, inner = self._builder(x.name or ""), downstream_qparams([x])
                if not x.users and self.target.conventions:  # ONE's quantizer crashes on it if it has no scale.
                    inner = of_unused
                if (x.users or inner) and (found := self._qparams_and_type(q, x, inner, wanted, "input")):
                    qparams, dtype = found
                    real = q.dequantize(retyped_input(graph, index, dtype), qparams)
                    # Kernels keep the type that they are given, and more of them take the signed one.
                    if inner and dtype not in _types_quantized_to(x):
                        real = q.dequantize(q.quantize(real, inner, inner.dtype), inner)
                    x.replace_with(real)

    def retype_outputs(self, wanted: str, states: Mapping[int, int], int16_outputs: Collection[int]) -> None:
        """Call this after choosing kernels, while each output is a DEQUANTIZE. A state gets its input's parameters."""
        graph, outputs = self.graph, []
        fed_inputs = {output_index: graph.inputs[input_index] for input_index, output_index in states.items()}
        for index, (name, y) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
            q = self._builder(name)
            if index in fed_inputs:
                qparams = QParams.of_tensor(fed_inputs[index]) if y.dtype == FLOAT32 else None
                found = (qparams, fed_inputs[index].dtype) if qparams else None
            else:
                own_type = "int16" if index in int16_outputs else wanted
                found = self._qparams_and_type(q, y, upstream_qparams(y), own_type, "output")
            outputs.append(q.quantize(y, *found) if found else y)
        graph.sink.set_inputs(outputs)
        graph.prune()

    def _builder(self, name: str) -> IntegerBuilder:
        return IntegerBuilder(Builder(self.graph, Origin("", "", name)), self.target)

    def _qparams_and_type(
        self, q: IntegerBuilder, x: Value, qparams: QParams | None, wanted: str, role: str
    ) -> tuple[QParams, DType] | None:
        """Return how an input or output is quantized, or None if it keeps its type."""
        label = f"{role} '{q.b.origin.output}'"
        if not is_float(x.dtype) or wanted == "float32":
            return None
        if x.dtype != FLOAT32:
            q.b.note(Caution(f"{label} stays {x.dtype}, as only calibration gives such a tensor a scale"))
            return None
        if qparams is None and self.is_calibrated:
            q.b.note(Caution(f"{label} stays float32, as it is empty or not finite on the calibration data"))
            return None
        if qparams is None:
            raise OptionError(
                f"{label} has no scale, so it cannot be an integer: add --quantize int8 and --calibration"
            )
        dtype = self.target.stored_type(qparams.dtype) if wanted == "integer" else np.dtype(wanted)
        if qparams.dtype != signed(dtype) or (dtype.itemsize > 1 and qparams.zero_point):
            qparams = QParams.covering(*qparams.bounds, signed(dtype))
        if not q.has_kernel("QUANTIZE", dtype, qparams):
            raise self.target.refusal(label, f"quantized {dtype}")
        return qparams, dtype


def _first_quantized_type(graph: Graph) -> DType:
    return next((signed(op.attrs["dtype"]) for op in graph.ops if op.kind == "QUANTIZE"), INT8)


def _types_quantized_to(x: Value) -> list[DType]:
    """Return the result type of the first QUANTIZE on each path from `x`."""
    reached = downstream([x], lambda op: op.kind != "QUANTIZE", subgraphs=False)
    return [op.attrs["dtype"] for op in users_of(reached) if op.kind == "QUANTIZE"]
