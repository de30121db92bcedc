"""Runs the ONNX side of a comparison, and says what its graph implies for the verdict."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from onnx import NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from encircle.errors import ConversionError, InternalError, VerificationError
from encircle.fidelity.meanings import Meaning, meanings_of
from encircle.files import is_utf8, writing
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.editing import assign
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.node_order import ordered_nodes
from encircle.frontend.onnx.saving import EXTERNAL_THRESHOLD, as_file
from encircle.frontend.onnx.shape_inference import all_types
from encircle.frontend.onnx.walk import all_graphs, all_tensors, nested_graphs, real_inputs, subgraphs, used_names
from encircle.ir import Array
from encircle.runtimes.onnx_runtime import OnnxRuntime
from encircle.runtimes.runner import LoadError, Runs
from encircle.runtimes.samples import Feeds
from encircle.verification.fixed_random import is_random

# The ONNX side of a comparison: what its graph implies for the verdict, and running it.

SIZES_ONLY = ("Shape", "Size")
KEEPS_VALUES = (
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose"),
    "Unsqueeze",
)
"""The result of these operators holds values of their first input."""
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_SMALL_BYTES = 2**20


class UnverifiableError(VerificationError):
    """The source gives nothing to compare with, which says nothing about the converted file."""


class Source:
    """An ONNX model that is ready to run, with the facts about it that the judge needs."""

    def __init__(self, model: Model) -> None:
        self.model, graph = model, model.proto.graph
        self.inputs = real_inputs(graph)
        self.outputs = list(dict.fromkeys(value.name for value in graph.output))
        self.nodes = ordered_nodes(graph)
        self.all_nodes = [node for each in all_graphs(graph) for node in each.node]
        self.random = self._downstream(name for node in self.nodes if _is_random(node) for name in node.output)
        self._loads_in_place = model.path is not None and model.stored_bytes > _SMALL_BYTES

    def run(
        self, runs: Iterable[Feeds], exposed: Sequence[str] | None = None, *, optimizes: bool = False
    ) -> Iterator[Array]:
        """Yield each output of each run, or each `exposed` tensor."""
        model, names = self.model, list(self.outputs if exposed is None else exposed)
        if names != [value.name for value in model.proto.graph.output]:
            model = model.edit()
            assign(model.proto.graph.output, [ValueInfoProto(name=name) for name in names])
        if model.edited and any(map(subgraphs, self.nodes)):
            # With fixed input sizes, onnxruntime also checks the branches that they never take.
            model = model.edit()
            for value in real_inputs(model.proto.graph):
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
        inputs = ([feeds[value.name] for value in self.inputs] for feeds in runs)
        if self._loads_in_place:
            try:
                yield from _run_in_place(model, inputs, optimizes=optimizes)
                return
            except LoadError:  # No input has been used up yet.
                self._loads_in_place = False
        yield from _run_whole(model, inputs, optimizes=optimizes)

    def fed_with(self, tensors: Feeds) -> "Source":
        """Return this source with inputs for these inner `tensors`. Their nodes' results get the `replaced` names."""
        model = self.model.edit()
        graph = model.proto.graph
        for node in graph.node:
            node.output[:] = [replaced(name) if name in tensors else name for name in node.output]
        for name, array in tensors.items():
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
        return Source(model)

    @cached_property
    def live(self) -> set[str]:
        """The tensors that depend on the values of an input."""
        return self._downstream(value.name for value in self.inputs)

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        return all_types(self.model)

    @cached_property
    def decisions(self) -> set[str]:
        """The tensors of indices and truth values. One that is off by one is as wrong as any other."""
        codes = {name: declared.tensor_type.elem_type for name, declared in self.types.items()}
        found = {name for name, code in codes.items() if code in (TensorProto.INT64, TensorProto.BOOL)}
        for node in self.nodes:
            if node.op_type in KEEPS_VALUES and node.input[0] in found and codes.get(node.output[0]) not in _FLOATS:
                found.add(node.output[0])
        return found

    @cached_property
    def meanings(self) -> dict[str, Meaning]:
        """What the outputs mean. It is empty for a source that only another converter takes."""
        try:
            return meanings_of(lower(self.model))
        except InternalError:
            raise
        except ConversionError:
            return {}

    def has_float16(self) -> bool:
        return not self._element_types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))

    def has_float64(self) -> bool:
        return TensorProto.DOUBLE in self._element_types

    def is_float64(self, name: str) -> bool:
        return self.has_float64() and self.types.get(name, TypeProto()).tensor_type.elem_type == TensorProto.DOUBLE

    @cached_property
    def _element_types(self) -> set[int]:
        types = {value.type.tensor_type.elem_type for value in self.inputs}
        types.update(tensor.data_type for _, tensor in all_tensors(self.model.proto))
        types.update(entry.i for node in self.all_nodes for entry in node.attribute if entry.name == "to")
        return types

    def quantizes(self) -> bool:
        """Tell whether the source rounds what it computes. MatMulNBits may, by its `accuracy_level`."""
        return any(word in node.op_type for node in self.all_nodes for word in ("Quantize", "QAttention", "NBits"))

    def has_integer_weights(self) -> bool:
        tensors = (tensor for _, tensor in all_tensors(self.model.proto) if tensor.data_type != TensorProto.BOOL)
        return any(tensor_storage.BITS[tensor.data_type] <= 8 for tensor in tensors)

    def _downstream(self, starts: Iterator[str]) -> set[str]:
        reached = set(starts)
        if not reached:
            return reached
        for node in self.nodes:
            if node.op_type not in SIZES_ONLY and not reached.isdisjoint(used_names(node)):
                reached.update(filter(None, node.output))
        return reached - {""}


def replaced(name: str) -> str:
    """Return the name under which `Source.fed_with` keeps the source's own result for a tensor."""
    return f"{name} (replaced)"


def _is_random(node: NodeProto) -> bool:
    graphs = [graph for body in subgraphs(node) for graph in (body, *nested_graphs(body))]
    return is_random(node) or any(is_random(inner) for graph in graphs for inner in graph.node)


def _run_whole(model: Model, runs: Runs, *, optimizes: bool) -> Iterator[Array]:
    with as_file(model) as path:
        yield from OnnxRuntime(optimizes).execute(path, runs)


def _run_in_place(model: Model, runs: Runs, *, optimizes: bool) -> Iterator[Array]:
    """Run a model of which only the graph is written out. onnxruntime maps the weights where they lie."""
    if not all(is_utf8(path.resolve()) for path in model.files):  # A reference could not name such a file.
        yield from _run_whole(model, runs, optimizes=optimizes)
        return
    model = model.edit()
    folder = model.path.resolve().parent if model.path else None
    for name, tensor in all_tensors(model.proto):
        if tensor_storage.on_disk(tensor):
            span = model.span(tensor, name)
            path = span.path.resolve()
            if folder and path.is_relative_to(folder) and len(span) > EXTERNAL_THRESHOLD:
                tensor_storage.point_to(tensor, str(path.relative_to(folder)), span.offset, span.length)
            else:  # Shape inference reads no data file.
                model.load(tensor, name)
    with tempfile.TemporaryDirectory(prefix="encircle-") as scratch:
        with writing(path := Path(scratch, "model.onnx")):
            path.write_bytes(model.proto.SerializeToString())
        yield from OnnxRuntime(optimizes, folder).execute(path, runs)
