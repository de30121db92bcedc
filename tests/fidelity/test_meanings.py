"""Tests what is read from a graph's structure about its outputs."""

import numpy as np
import pytest

from encircle.fidelity.meanings import INDICES, PROBABILITIES, meanings_of
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.reading import read
from helpers.checks import parse


def meaning_of(nodes):
    constants = {"k": np.array([3]), "all": np.array([9]), "zero": np.float32(0)}
    return meanings_of(lower(read(parse(f"(float[n,9] x) => (y) {{ {nodes} }}", **constants))))["y"]


@pytest.mark.parametrize(
    ("nodes", "row_axis"),
    [
        ("v, y = TopK(x, k)", 1),
        ("v, y = TopK(x, all)", None),
        ("m = Greater(x, zero)  y = NonZero(m)", 1),
        ("m = Greater(x, zero)  i = NonZero(m)  t = Transpose(i)  v = GatherND(x, t)  y = ScatterND(x, t, v)", None),
    ],
    ids=["the best few", "a whole sort", "above a threshold", "put back in place"],
)
def test_only_picked_rows_are_a_set(nodes, row_axis):
    assert meaning_of(nodes).row_axis == row_axis


def test_scores_and_classes_are_traced_through_a_join():
    nodes = "s = Sigmoid(x)  i = ArgMax<axis=1>(x)  c = Cast<to=1>(i)  j = Concat<axis=1>(x, s, c)  y = Transpose(j)"
    assert meaning_of(nodes).pieces[9:, 0].tolist() == [PROBABILITIES] * 9 + [INDICES]
