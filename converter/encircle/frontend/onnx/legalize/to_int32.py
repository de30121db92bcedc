"""Turns int64 tensors into int32, where that changes no result."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from encircle.errors import UnsupportedError
from encircle.frontend.onnx.editing import Names, assign, constant_node, constant_value, constants, elements
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import all_types, allowed_types, schema_of
from encircle.frontend.onnx.walk import all_graphs, all_nodes, is_op, subgraphs

INT32 = np.iinfo(np.int32)
SMALL_ELEMENTS = 1024
# These operators only move the elements of their first input, and Concat those of all.
MOVERS = ("Identity", "Unsqueeze", "Squeeze", "Reshape", "Flatten", "Expand", "Gather", "Slice", "Split", "Concat")
# At these inputs, a value too high or too low for int32 means "no bound".
NO_UPPER_BOUND = {"Slice": (1, 2, 4), "Loop": (0,), "Clip": (2,), "Min": (0, 1)}
NO_LOWER_BOUND = {"Slice": (1, 2, 4), "Clip": (1,), "Max": (0, 1)}
ARITHMETIC: dict[str, Callable[..., NDArray[Any]]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Pow": np.power,
    "Neg": np.negative,
    "Cast": np.positive,
    "Identity": np.positive,
}
# ONNX's definitions allow int32 in these operators and inputs, but its shape inference or onnxruntime fails on it.
INT64_OPERATORS = ("CenterCropPad", "OneHot", "Unique")
INT64_INPUTS = {("Pad", 3)}
CONTROL_FLOW = ("If", "Loop", "Scan")


class Range:
    """Narrows the values of one model, whose names are unique. `integers` are the names of its int64 tensors."""

    def __init__(self, model: Model, integers: Collection[str]) -> None:
        self._model = model
        self._integers = integers
        self._graphs = all_graphs(model.proto.graph)
        self._outputs = {value.name for graph in self._graphs for value in graph.output}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for graph in self._graphs:
            for node in graph.node:
                for position, name in enumerate(node.input):
                    self._readers[name].append((node, position))

    def narrow(self, name: str, values: NDArray[Any]) -> NDArray[np.int32]:
        """Return the values of tensor `name` as int32.

        One that does not fit is clamped if it is a bound, else refused.
        """
        highest, lowest = values.max(initial=0), values.min(initial=0)
        if highest > INT32.max and not self._is_only_bound(name, NO_UPPER_BOUND):
            raise _too_wide(name, highest)
        if lowest < INT32.min and not self._is_only_bound(name, NO_LOWER_BOUND):
            raise _too_wide(name, lowest)
        return np.asarray(values.clip(INT32.min, INT32.max), np.int32)

    @np.errstate(all="ignore")
    def check_arithmetic(self) -> None:
        """Refuse constants that each fit in int32, but whose sum, product or cast does not."""
        known: dict[str, NDArray[Any]] = {}
        for graph in self._graphs:
            for name, stored in constants(graph):
                if isinstance(stored, TensorProto) and math.prod(stored.dims) <= SMALL_ELEMENTS:
                    values = self._model.array(stored)
                    if values.dtype.kind in "iuf":
                        known[name] = values.astype(np.float64)
            for node in graph.node:
                if is_op(node, *ARITHMETIC) and all(name in known for name in node.input):
                    self._compute(node, known)

    def _compute(self, node: NodeProto, known: dict[str, NDArray[Any]]) -> None:
        name, operands = node.output[0], [known[name] for name in node.input]
        if name not in self._integers or len({operand.shape for operand in operands if operand.size != 1}) > 1:
            return
        known[name] = result = np.nan_to_num(np.trunc(ARITHMETIC[node.op_type](*operands)))
        is_copy = len(operands) == 1 and node.op_type != "Neg" and node.input[0] in self._integers
        if not is_copy and (result.max(initial=0) > INT32.max or result.min(initial=0) < INT32.min):
            raise _too_wide(name, max(result.flat, key=abs))

    def _is_only_bound(self, name: str, bounds: dict[str, tuple[int, ...]]) -> bool:
        pending, seen = [name], {name}
        while pending:
            current = pending.pop()
            if current in self._outputs:
                return False
            for node, position in self._readers[current]:
                if is_op(node, "Shape", "Size") or (is_op(node, *bounds) and position in bounds[node.op_type]):
                    continue
                if not self._moves(node, position):
                    return False
                pending += [output for output in node.output if output not in seen]
                seen.update(node.output)
        return True

    def _moves(self, node: NodeProto, position: int) -> bool:
        if is_op(node, "Cast"):
            return node.output[0] in self._integers
        if is_op(node, "Where"):
            return position > 0
        return is_op(node, *MOVERS) and (position == 0 or node.op_type == "Concat")


def _too_wide(name: str, value: float) -> UnsupportedError:
    return UnsupportedError(f"--int32: tensor '{name}' holds {int(value)}, which does not fit in int32")


def narrow_to_int32(model: Model) -> None:
    """Turn the model's int64 tensors into int32, with a Cast wherever an operator has only an int64 form.

    The model must be valid and sorted, with unique names and no sparse initializer.
    """
    _Narrowing(model).run()


class _Narrowing:
    """Sorts each use of an int64 tensor into *narrow*, which gets int32, and *wide*, which keeps int64.

    A tensor with both kinds of use keeps its name as int32, and gets an int64 copy.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._types = all_types(model)
        self._integers = {name for name, kind in self._types.items() if kind.tensor_type.elem_type == TensorProto.INT64}
        self._stored = {name for graph in all_graphs(model.proto.graph) for name, _ in constants(graph)}
        self._range = Range(model, self._integers)
        self._given_wide: set[str] = set()
        self._taken_wide: set[str] = set()
        self._taken_narrow = {value.name for value in model.proto.graph.output}
        self._narrowed: set[str] = set()
        self._wide_names: dict[str, str] = {}

    def run(self) -> None:
        self._range.check_arithmetic()
        graphs = all_graphs(self._model.proto.graph)
        for node in all_nodes(graphs[0]):
            self._classify(node)
        stays_wide = (self._given_wide | (self._stored & self._taken_wide)) - self._taken_narrow
        self._narrowed = self._integers - stays_wide
        names = Names(self._model.proto)
        for name in sorted(self._narrowed & (self._given_wide | self._taken_wide)):
            self._wide_names[name] = names.fresh(f"{name}_int64")

        # Narrow the values first, since their range check looks at their readers before those are rewired.
        added = [self._narrow_values(graph) for graph in graphs]
        for node in all_nodes(graphs[0]):
            self._connect(node)
        for graph, wide_constants in reversed(list(zip(graphs, added, strict=True))):
            self._add_casts(graph, wide_constants)

    def _is_opaque(self, node: NodeProto) -> bool:
        """Return whether to leave the node alone, because some input or output may not be a plain tensor."""
        if is_op(node, *INT64_OPERATORS) or schema_of(node, self._model.opset) is None:
            return True
        if is_op(node, *CONTROL_FLOW):
            return False
        if subgraphs(node):
            return True
        if is_op(node, "Range") and not self._stored.issuperset(node.input):
            return True  # onnxruntime folds a limit that comes from a shape to int64, whatever its type.
        kinds = (self._types.get(name) for name in (*node.input, *node.output) if name)
        return not all(kind is not None and kind.HasField("tensor_type") for kind in kinds)

    def _uses(self, node: NodeProto, outputs: bool) -> Iterator[tuple[int, str, bool]]:
        """Yield the position and name of each int64 input or output, and whether it is wide."""
        names = node.output if outputs else node.input
        if not self._integers.isdisjoint(names):
            schema = None if self._is_opaque(node) else schema_of(node, self._model.opset)
            for position, name in enumerate(names):
                if name in self._integers:
                    allowed = schema and "tensor(int32)" in allowed_types(schema, position, of_output=outputs)
                    yield position, name, not allowed or (node.op_type, position) in INT64_INPUTS

    def _classify(self, node: NodeProto) -> None:
        for _, name, wide in self._uses(node, outputs=False):
            (self._taken_wide if wide else self._taken_narrow).add(name)
        self._given_wide.update(name for _, name, wide in self._uses(node, outputs=True) if wide)
        for graph in subgraphs(node):
            inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
            if self._is_opaque(node):
                self._given_wide.update(inputs)
                self._taken_wide.update(outputs)
            else:
                # A Loop's iteration number is always int64.
                self._given_wide.update(inputs[:1] if node.op_type == "Loop" else ())
                self._taken_narrow.update(outputs)

    def _narrow_values(self, graph: GraphProto) -> dict[str, NodeProto]:
        """Narrow the stored tensors. A small one keeps a constant int64 copy, for shape inference."""
        wide_copies = {}
        for name, stored in constants(graph):
            if name in self._narrowed and name not in self._given_wide:
                tensor = elements(stored)
                values = self._model.array(tensor)
                if name in self._wide_names and tensor is stored and self._is_small_constant(tensor):
                    wide_copies[name] = constant_node(self._wide_names[name], values)
                tensor.CopyFrom(numpy_helper.from_array(self._range.narrow(name, values), tensor.name))
        for node in graph.node:
            if node.output and node.output[0] in self._narrowed and node.output[0] not in self._given_wide:
                self._narrow_attributes(node)
        return wide_copies

    def _is_small_constant(self, tensor: TensorProto) -> bool:
        return math.prod(tensor.dims) <= SMALL_ELEMENTS and self._model.opset >= 9

    def _narrow_attributes(self, node: NodeProto) -> None:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "output_datatype") and attribute.i == TensorProto.INT64:
                attribute.i = TensorProto.INT32
        value = node.attribute[0].t if is_op(node, "ConstantOfShape") else constant_value(node)
        if isinstance(value, TensorProto) and value.data_type == TensorProto.INT64:
            narrow = numpy_helper.from_array(self._range.narrow(node.output[0], self._model.array(value)))
            assign(node.attribute, [helper.make_attribute("value", narrow)])

    def _connect(self, node: NodeProto) -> None:
        """Make the inputs that must stay int64 read the tensor's int64 copy."""
        if subgraphs(node) and self._is_opaque(node):
            for value in (value for graph in subgraphs(node) for value in graph.output):
                value.name = self._wide_names.get(value.name, value.name)
        for position, name, wide in list(self._uses(node, outputs=False)):
            if wide:
                node.input[position] = self._wide_names.get(name, name)

    def _add_casts(self, graph: GraphProto, wide_constants: dict[str, NodeProto]) -> None:
        nodes = list(wide_constants.values())

        def given(name: str) -> str:
            """Add a Cast after the producer of `name`, and return the name that the producer must now write."""
            if name not in self._wide_names or name in wide_constants:
                return name
            if name in self._given_wide:
                nodes.append(helper.make_node("Cast", [self._wide_names[name]], [name], to=TensorProto.INT32))
                return self._wide_names[name]
            nodes.append(helper.make_node("Cast", [name], [self._wide_names[name]], to=TensorProto.INT64))
            return name

        listed = {value.name for value in graph.input}
        for value in graph.input:
            value.name = given(value.name)
        for tensor in graph.initializer:
            if tensor.name not in listed:
                given(tensor.name)
        for node in graph.node:
            nodes.append(node)
            node.output[:] = list(map(given, node.output))
        assign(graph.node, nodes)
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name in self._narrowed and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = TensorProto.INT32
