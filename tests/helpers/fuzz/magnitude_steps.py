"""Steps whose constants match the data, as those of a trained model do, and masks, real and false."""

import math

import numpy as np
from onnx import TensorProto

from helpers.fuzz import magnitudes
from helpers.fuzz.steps import conv, fixed, partner, product, some_axis, step

FILLS = [-1e4, -1e4, -1e9, -1e9, -3e4, -1e30, float(np.finfo(np.float32).min), -math.inf]


def _per_channel(x, axis):
    return [fixed(x.shape[axis]), *[1] * (x.rank - 1 - axis % x.rank)]


@step(8, ranks=range(2, 6))
def standardize(g, x):
    """A scaler, and mostly a layer after it."""
    axis = g.choice([1, -1])
    shape = g.choice([_per_channel(x, axis), _per_channel(x, axis), []])
    mean, spread = magnitudes.statistic(np.mean, x, shape), magnitudes.spread_of(x, shape)
    x = g.add("Sub", x, mean) if g.chance(0.7) else g.add("Add", x, -mean)
    if g.chance(0.8):
        x = g.add("Div", x, spread) if g.chance(0.5) else g.add("Mul", x, 1 / spread)
    if g.chance(0.8):
        (conv if axis == 1 and x.rank > 2 else product)(g, x)


@step(3, ranks=range(2, 6))
def trained_batch_norm(g, x):
    shape = _per_channel(x, 1)
    mean, spread = magnitudes.statistic(np.mean, x, shape).ravel(), magnitudes.spread_of(x, shape).ravel()
    g.add("BatchNormalization", x, g.floats(len(mean)), g.floats(len(mean)), mean, spread**2)


@step(3)
def spelled_norm(g, x):
    """A layer norm or an RMS norm, as exporters spell them."""
    if g.chance(0.6):
        x = g.add("Sub", x, g.add("ReduceMean", x, [-1]))
    squares = g.add("Pow", x, 2.0) if g.chance(0.5) else g.add("Mul", x, x)
    root = g.add("Sqrt", g.add("Add", g.add("ReduceMean", squares, [-1]), g.choice([1e-5, 1e-6, 1e-12])))
    x = g.add("Div", x, root) if g.chance(0.5) else g.add("Mul", x, g.add("Reciprocal", root))
    g.add("Mul", x, g.floats(x.shape[-1]))


def logits(g, x):
    """A linear classifier on raw features. Its bias cancels their offset, so it may be as large as a mask's fill."""
    count = g.randint(2, 5)
    weights = g.floats(x.shape[-1], count) / magnitudes.spread_of(x, [x.shape[-1]])[:, None]
    bias = g.floats(count) - magnitudes.statistic(np.mean, x, [x.shape[-1]]) @ weights
    if g.chance(0.5):
        weights[:, 0] = bias[0] = 0  # the class that the others are measured against
    if x.rank == 2 and g.chance(0.5):
        return g.add("Gemm", x, weights, bias)
    return g.add("Add", g.add("MatMul", x, weights), bias)


@step(4)
def masked_softmax(g, x):
    """The mask is false where the scores are as large as its fill."""
    fill = g.choice(FILLS[:2] if g.ordinary else FILLS)
    is_hidden = g.numbers.random(fixed(x.shape[-1])) < 0.4
    is_hidden[g.randrange(len(is_hidden))] = False
    if fill >= -1e9 and g.extreme(0.3):
        x = g.add_input([g.floats(*array.shape) + g.choice([-fill * is_hidden, fill]) for array in x.values])
    match g.randrange(4):
        case 0:
            scores = g.add("Add", x, np.where(is_hidden, fill, 0), masked=True)
        case 1:
            scores = g.add("Where", is_hidden, fill, x, masked=True)
        case 2:
            other = partner(g, x, lambda y: y.shape == x.shape)
            hides = g.add("And", g.add("Greater", other, magnitudes.statistic(np.mean, other, [])), is_hidden)
            scores = g.add("Where", hides, fill, x, masked=True)
        case _:
            kept = g.add_input([~is_hidden] * len(x.values))
            if g.chance(0.5):
                kept = g.add("Cast", g.add("Greater", kept, 0.5), to=TensorProto.FLOAT)
            scores = g.add("Add", x, g.add("Mul", g.add("Sub", 1.0, kept), fill, masked=True), masked=True)
    g.add("Softmax", scores, axis=-1)


def decide(g, x):
    """Ends a graph in ArgMax or Softmax."""
    x, axis = (logits(g, x), -1) if g.chance(0.6) else (x, some_axis(g, x))
    if g.chance(0.6):
        x = g.add("Softmax", x, axis=axis)
        if g.chance(0.7):
            return
    g.add("ArgMax", x, axis=axis, keepdims=g.randint(0, 1))
