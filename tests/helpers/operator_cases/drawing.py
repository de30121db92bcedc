"""How a generator of cases is declared, and the random choices that it has."""

import zlib
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from helpers.foreign_models import foreign

GENERATORS = {}
"""For each operator, its generator and the number of cases that the tests draw."""
MEANS = (0, 1013, 100_000)


class Case:
    """The arguments of `foreign`, and what to expect of the node.

    `refused` are words of the refusal. `steps` is how far integer results may lie from onnxruntime's, whose kernels
    round differently. `constant_first` stores the first argument in the model. `opset_attribute` is the node's own
    attribute `opset`, whose name `foreign` has taken.
    """

    def __init__(
        self, *arguments, refused=None, tolerance=1e-5, steps=0, constant_first=False, opset_attribute=None, **keywords
    ):
        self.arguments, self.keywords = arguments, keywords
        self.refused, self.tolerance, self.steps = refused, tolerance, steps
        self.constant_first, self.opset_attribute = constant_first, opset_attribute

    def build(self, operator):
        model, feeds = foreign(operator, *self.arguments, **self.keywords)
        if self.opset_attribute:
            model.graph.node[0].attribute.append(helper.make_attribute("opset", self.opset_attribute))
        if self.constant_first:
            name = model.graph.input.pop(0).name
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
        return model, feeds


@dataclass
class Draw:
    rng: np.random.Generator

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, *choices):
        """Return one of the choices, or None for what the node leaves out."""
        return self.one_of(*choices) if self.rng.random() < 0.6 else None

    def rarely(self, choice):
        return choice if self.rng.random() < 0.2 else None

    def flag(self):
        return self.one_of(None, 0, 1, 1)

    def floats(self, *shape, scale=1.0):
        return np.asarray(self.rng.normal(size=shape) * scale, np.float32)

    def integers(self, low, high, *shape, dtype=np.int64):
        """Both ends are included."""
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def quarters(self, *shape):
        """Return numbers from -2 to 2 whose sums are exact in any order, and which often tie."""
        return np.asarray(self.integers(-8, 8, *shape) / 4, np.float32)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


def cases(*operators, count):
    """Declare a generator, which takes a `Draw` and the operator's type, and returns a `Case`."""

    def declare(generator):
        GENERATORS.update(dict.fromkeys(operators, (generator, count)))
        return generator

    return declare


def drawn_case(operator, seed):
    draw = Draw(np.random.default_rng([zlib.crc32(operator.encode()), seed]))
    return GENERATORS[operator][0](draw, operator.rpartition("::")[2])
