"""An ONNX graph that grows node by node, with onnxruntime giving each new tensor's values at two sizes."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import IR_VERSION, run_onnx

NOISE = 1e-5  # far above float32's rounding
MOST_NOISE = 50 * NOISE
MOST_VALUES = 20_000


class Unfit(Exception):
    """This node cannot be added here."""


@dataclass(eq=False)
class Tensor:
    """`values` has an array for each size. `shaken` are the same, computed with noise added at every node."""

    name: str
    values: list
    shaken: list

    @property
    def shape(self):
        """None for an open size."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*map(np.shape, self.values), strict=True)]

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def dtype(self):
        return self.values[0].dtype

    def declared(self, shaped=True):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, kind, self.shape if shaped else None)


class Growing(random.Random):
    """Also the source of all chance, so that a seed gives a graph."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.choice([18, 20, 21])
        self.nodes, self.tensors, self.constants = [], [], {}

    def chance(self, probability):
        return self.random() < probability

    def floats(self, *shape, spread=1.0):
        if None in shape:
            raise Unfit
        return np.asarray(spread * self.numbers.normal(size=shape), np.float32)

    def add_input(self, shapes):
        values = [self.floats(*shape) for shape in shapes]
        self.tensors.append(Tensor(f"t{len(self.tensors)}", values, list(map(self._shake, values))))

    def add(self, op_type, *arguments, outputs=1, **attributes):
        """An argument is a tensor, a constant or None. A node that would magnify rounding errors is unfit."""
        names = [f"t{len(self.tensors) + place}" for place in range(outputs)]
        node = helper.make_node(op_type, list(map(self._name, arguments)), names, **attributes)
        tensors = [tensor for tensor in self.tensors if tensor.name in reads(node)]
        model = self.model([node], tensors, [onnx.ValueInfoProto(name=name) for name in names]).SerializeToString()
        sizes = range(len(tensors[0].values))
        try:
            values = [run_onnx(model, {each.name: each.values[size] for each in tensors}) for size in sizes]
            shaken = [run_onnx(model, {each.name: each.shaken[size] for each in tensors}) for size in sizes]
        except Exception as error:  # onnxruntime's errors have no common base
            raise Unfit from error
        results = [
            Tensor(name, [run[place] for run in values], [self._shake(run[place]) for run in shaken])
            for place, name in enumerate(names)
        ]
        if not all(map(_is_sound, results)):
            raise Unfit
        self.nodes.append(node)
        self.tensors += results
        return results[0]

    def model(self, nodes, inputs, outputs):
        read = dict.fromkeys(name for node in nodes for name in node.input if name in self.constants)
        weights = [numpy_helper.from_array(self.constants[name], name) for name in read]
        graph = helper.make_graph(nodes, "random", [tensor.declared() for tensor in inputs], outputs, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=IR_VERSION)

    def _name(self, argument):
        if argument is None or isinstance(argument, Tensor):
            return argument.name if argument else ""
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(argument, np.float32 if isinstance(argument, float) else None)
        return name

    @np.errstate(invalid="ignore")
    def _shake(self, array):
        if array.dtype.kind != "f":
            return array
        return np.asarray(array + NOISE / 3 * np.abs(array).max(initial=0) * self.floats(*array.shape), np.float32)


def reads(node):
    """The names that a node or its subgraphs read."""
    return {*node.input, *(name for attribute in node.attribute for inner in attribute.g.node for name in inner.input)}


def _is_sound(tensor):
    if len({array.ndim for array in tensor.values}) > 1 or tensor.rank > 6:
        return False
    for value, shaken in zip(tensor.values, tensor.shaken, strict=True):
        largest = np.abs(value.astype(float)).max(initial=0)
        if not (0 < value.size <= MOST_VALUES and largest < 1e4 and value.shape == shaken.shape):
            return False
        if not np.abs(value.astype(float) - shaken).max() <= (MOST_NOISE * largest if value.dtype.kind == "f" else 0):
            return False
    return True
