"""What counts as a difference, and what the seeded inputs are."""

import numpy as np
import pytest

from encircle.frontend.onnx.reading import read
from encircle.verification.difference import measure
from encircle.verification.judge import TOLERANCE
from encircle.verification.seeded_inputs import Sampler, guess_shapes
from encircle.verification.source_model import Source
from helpers.checks import floats, parse

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        ([100, 0.001], [100, 0], True),
        ([100, 0.1], [100, 0], False),
        ([1e-7, 0], [0, 0], True),
        ([1e-3, 0], [0, 0], False),
        ([NAN, INF, 1], [NAN, INF, 1.00001], True),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [NAN, 1], False),
        ([INF], [-INF], False),
        ([-3.4e38, 2], [-3.4e38, 1], False),
        ([-3.40001e38, 1], [-3.4e38, 1], True),
        ([[1, 1]], [1, 1], False),
        ([], [], True),
    ],
)
def test_floats(got, want, agrees):
    assert measure(np.float32(got), np.float32(want), TOLERANCE).agrees == agrees


def test_integers_must_be_equal():
    difference = measure(np.int64([2**60 + 1, 5]), np.int64([2**60, 5]), TOLERANCE)
    assert (difference.agrees, difference.description) == (False, "1 of 2 values differ")


def test_signal_to_noise():
    assert measure(np.float32([1.01, -0.99]), np.float32([1, -1]), TOLERANCE).sqnr == pytest.approx(40, abs=0.01)


def test_seeded_inputs_suit_their_use():
    text = """(int64[400] ids, float[1,8] mask, int64 rate, int32[400] n) => (rows, is_fast, ratio) {
        narrow = Cast<to=6>(ids)
        rows = Gather<axis=1>(table, narrow)
        is_fast = Equal(rate, fast)
        ratio = Div(n, n)
    }"""
    sampler = Sampler(Source(read(parse(text, table=floats(2, 7), fast=16000))))
    shapes = {"ids": (400,), "mask": (1, 8), "rate": (), "n": (400,)}
    feeds = sampler.draw(shapes, {})
    assert set(feeds["ids"]) == set(range(7))
    assert feeds["mask"].tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]
    assert feeds["rate"] == 16000
    assert feeds["n"].all()
    np.testing.assert_equal(sampler.draw(shapes, {}), feeds)


@pytest.mark.parametrize(
    ("declared", "first"),
    [
        ([["N", 3, "H", "W"]], [(2, 3, 64, 96)]),
        ([[None, None], [2, None, 128]], [(2, 64), (2, 2, 128)]),
        ([["B", "new"], ["B", 4, "past", 8], ["B", "past + new"]], [(2, 5), (2, 4, 7, 8), (2, 12)]),
        ([["B", 4, "past", "head"]], [(2, 4, 7, 64)]),
    ],
)
def test_dynamic_dimensions_are_guessed_by_their_role(declared, first):
    assert list(guess_shapes(dict(enumerate(declared)))[0].values()) == first
