"""Draws inputs, weights and biases with offsets and scales from 1e-6 to 1e9, and constants that match the data."""

import numpy as np

LEAST, MOST = -6, 9
"""Powers of ten."""


def scales(g, *shape):
    """One power of ten for all elements, or now and then uneven ones."""
    powers = g.numbers.uniform(LEAST, MOST, shape) if g.chance(0.3) else np.full(shape, g.uniform(LEAST, MOST))
    return 10**powers


def inputs(g, shapes):
    """An array for each shape. The channels may differ in scale, and most offsets leave the spread a few digits."""
    noise = [g.floats(*shape) for shape in shapes]
    if not g.extreme(0.85):
        return noise
    axis = g.choice([1, len(shapes[0]) - 1])
    channels = [size if place == axis and size == shapes[-1][axis] else 1 for place, size in enumerate(shapes[0])]
    spread = scales(g, *channels)
    offset = g.choice([0, spread * 10 ** g.uniform(0, 6), spread * 10 ** g.uniform(0, 6), scales(g, *channels)])
    offset = np.minimum(offset, 10**MOST) * g.choice([1, 1, -1, np.sign(g.floats(*channels))])
    return [offset + spread * array for array in noise]


def statistic(function, x, shape):
    """`function` of the data in `x`, over the axes along which a constant of `shape` is repeated."""
    padded = [1] * (x.rank - len(shape)) + list(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(function(x.measured[0].truth, axis=axes), shape)


def spread_of(x, shape):
    spread = statistic(np.std, x, shape)
    return np.where(spread > 10.0 ** (2 * LEAST), spread, 1)


def operand(g, x, shape):
    """A constant of any magnitude, or one that nearly cancels the mean or the spread of `x`."""
    mean, spread = statistic(np.mean, x, shape), spread_of(x, shape)
    return g.choice([mean, -mean, spread, 1 / spread, g.floats(*shape) * scales(g, *shape)])


def weights(g, x, *shape, spread):
    """Weights near `spread`, or ones that undo the size of `x`, or ones that are scaled along one axis."""
    plain = g.floats(*shape, spread=spread)
    if not g.extreme(0.5):
        return plain
    if g.chance(0.5):
        return plain / np.clip(np.abs(x.values[0]).mean(), 10.0**-MOST, 10.0**-LEAST)
    axis = g.randrange(min(len(shape), 2))
    return plain * scales(g, *[size if place == axis else 1 for place, size in enumerate(shape)])


def bias(g, *shape):
    plain = g.floats(*shape)
    return plain * scales(g, *shape) if g.extreme(0.4) else plain
