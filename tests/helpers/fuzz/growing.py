"""An ONNX graph that grows node by node. Each new tensor is measured at once, at one size or two."""

import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from helpers.checks import IR_VERSION
from helpers.fuzz.measure import Measured, Unfit, measure
from helpers.fuzz.nodes import reads

LARGEST = 1e18
"""Beyond this a square overflows. Only masked scores are larger."""


@dataclass(eq=False)
class Tensor:
    """`measured` has an entry for each size."""

    name: str
    measured: list

    @property
    def values(self):
        """What onnxruntime gives at each size."""
        return [each.plain for each in self.measured]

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
    """Also the source of all chance, so that a seed gives a graph. An `ordinary` one has only numbers near 1."""

    def __init__(self, seed, ordinary):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.choice([18, 20, 21])
        self.ordinary = ordinary
        self.nodes, self.constants, self.named = [], {}, {}
        self.tensors = []  # the steps choose among these, which leave out masked scores

    def chance(self, probability):
        return self.random() < probability

    def extreme(self, probability):
        """Whether to draw numbers that are far from 1."""
        return not self.ordinary and self.chance(probability)

    def floats(self, *shape, spread=1.0):
        if None in shape:
            raise Unfit
        return np.asarray(spread * self.numbers.normal(size=shape), np.float32)

    def add_input(self, values):
        tensor = Tensor(f"t{len(self.named)}", [Measured.given(np.asarray(array, np.float32)) for array in values])
        self.named[tensor.name] = tensor
        self.tensors.append(tensor)
        return tensor

    def add(self, op_type, *arguments, outputs=1, masked=False, **attributes):
        """An argument is a tensor, a constant or None. A `masked` result may be huge, and is for the caller only."""
        names = [f"t{len(self.named) + place}" for place in range(outputs)]
        node = helper.make_node(op_type, list(map(self._name, arguments)), names, **attributes)
        results = self.results(node, self.named)
        for tensor in results:
            if len({array.ndim for array in tensor.values}) > 1 or tensor.rank > 6:
                raise Unfit
            largest = LARGEST if tensor.dtype.kind == "f" else 1e4
            if not masked and any(np.abs(array.astype(float)).max() > largest for array in tensor.values):
                raise Unfit
        self.nodes.append(node)
        self.named |= {tensor.name: tensor for tensor in results}
        self.tensors += [] if masked else results
        return results[0]

    def results(self, node, named):
        tensors = [tensor for name, tensor in named.items() if name in reads(node)]
        constants = {name: self.constants[name] for name in node.input if name in self.constants}
        sizes = range(len(tensors[0].measured))
        operands = [{tensor.name: tensor.measured[size] for tensor in tensors} for size in sizes]
        measured = measure(node, self.opset, constants, operands, np.random.default_rng(len(named)))
        return [Tensor(name, [size[place] for size in measured]) for place, name in enumerate(node.output)]

    def model(self, nodes, inputs, outputs):
        read = dict.fromkeys(name for node in nodes for name in node.input if name in self.constants)
        weights = [numpy_helper.from_array(self.constants[name], name) for name in read]
        graph = helper.make_graph(nodes, "random", [tensor.declared() for tensor in inputs], outputs, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=IR_VERSION)

    def _name(self, argument):
        if argument is None or isinstance(argument, Tensor):
            return argument.name if argument else ""
        name, array = f"c{len(self.constants)}", np.asarray(argument)
        self.constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name
