"""The parts of a normalization are recognized in each spelling, and nothing else is."""

import pytest

from encircle.analysis.norms import match_norm, match_radicand, match_variance
from encircle.ir import FLOAT32, Builder, Graph


def rows():
    b = Builder(Graph())
    return b, b.graph.add_input(FLOAT32, (4, 4))


SQUARES = [lambda b, x: b.mul(x, x), lambda b, x: b.emit("SQUARE", x), lambda b, x: b.binary("POW", x, 2)]
QUOTIENTS = [lambda b, x, v: b.div(x, b.emit("SQRT", v)), lambda b, x, v: b.mul(b.emit("RSQRT", v), x)]


@pytest.mark.parametrize("square", SQUARES)
@pytest.mark.parametrize("quotient", QUOTIENTS)
@pytest.mark.parametrize("centred_axis", [0, 1])
def test_norm(square, quotient, centred_axis):
    b, x = rows()
    deviations = b.sub(x, b.reduce("MEAN", x, [centred_axis]))
    variance = b.add(b.reduce("MEAN", square(b, deviations), [1]), 0.5)
    norm = match_norm(quotient(b, deviations, variance).producer)
    assert (norm.x, norm.epsilon, norm.uncentred) == (deviations, 0.5, x if centred_axis == 1 else None)


@pytest.mark.parametrize(
    "radicand",
    [
        lambda b, x: b.reduce("MEAN", b.mul(x, x), [1], keep_dims=False),
        lambda b, x: b.reduce("MEAN", b.binary("MUL", x, x, activation="RELU6"), [1]),
        lambda b, x: b.transpose(b.reduce("MEAN", b.mul(x, x), [1]), (1, 0)),
        lambda b, x: b.mul(b.reduce("MEAN", b.mul(x, x), [1]), 0.5),
        lambda b, x: b.reduce("MEAN", b.emit("SQUARE", b.emit("TANH", x)), [1]),
    ],
)
def test_no_norm(radicand):
    b, x = rows()
    assert match_norm(b.div(x, b.emit("SQRT", radicand(b, x))).producer) is None


def test_a_radicand_is_found_behind_moves_and_factors():
    b, x = rows()
    flat = b.reshape(b.reduce("SUM", b.mul(x, x), [1]), [4])
    found = match_radicand(b.maximum(b.div(flat, 4), 0.5))
    assert (found.x, found.factor, found.epsilon, found.moves) == (x, 0.25, 0.5, (flat.producer,))
    assert (found.reduction.kind, found.guard.kind, found.is_plain) == ("SUM", "MAXIMUM", False)


@pytest.mark.parametrize("divisor", [4, 3])
def test_a_variance_of_moments_needs_equal_factors(divisor):
    b, x = rows()
    mean = b.reduce("MEAN", x, [1])
    difference = b.sub(b.div(b.reduce("SUM", b.mul(x, x), [1]), divisor), b.mul(mean, mean))
    assert match_variance(difference.producer) == ((x, (1,), 1) if divisor == 4 else None)
