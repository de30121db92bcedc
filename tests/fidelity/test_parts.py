"""Tests which channels count as a part of their own."""

import numpy as np
import pytest

from encircle.fidelity.parts import group_by_magnitude, parts_by_magnitude


@pytest.mark.parametrize(
    ("magnitudes", "parts"),
    [
        ([640, 600, 1, 0.9], [0, 0, 1, 1]),
        ([128, 1, 15, 0], [0, 1, 0, 0]),
        ([1e4, 1, 100], [0, 2, 1]),
        ([64, 32, 16, 8, 4, 2, 1], [0] * 7),
        ([1] * 40 + [1e-3], [0] * 41),
        ([1, 1e-30], [0, 0]),
        ([], []),
    ],
)
def test_channels_are_grouped_at_wide_gaps(magnitudes, parts):
    assert group_by_magnitude(np.array(magnitudes, float)).tolist() == parts


def test_rare_classes_stay_with_the_other_scores():
    sizes = np.array([640, 640, 0.9, 1e-3, 1e-5])[:, None]
    parts = parts_by_magnitude([np.random.default_rng(0).random((1, 5, 50)) * sizes])
    assert parts.tolist() == [[[0], [0], [1], [1], [1]]]


def test_one_small_value_is_no_part():
    assert not parts_by_magnitude([np.array([[3, -2, 1e-3]])]).any()
