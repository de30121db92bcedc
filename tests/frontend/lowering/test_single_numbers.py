"""An input that holds one number may hold none or several, and ONNX's inference does not notice."""

import numpy as np
import pytest

from helpers.checks import parse, refusal

NODES = [
    "y = CumSum(x, n)",
    "y = Trilu(x, n)",
    "y = OneHot(x, n, pair)",
    "s = SequenceConstruct(x, x)  y = SequenceAt(s, n)",
    "y = HannWindow(n)",
]


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("node", NODES)
def test_another_count_is_refused(node, count):
    model = parse(f"(float[4,3] x) => (y) {{ {node} }}", n=np.ones(count, np.int64), pair=np.float32([0, 1]))
    assert "must be one number" in refusal(model)


def test_a_condition_without_an_axis_is_refused():
    assert "must have shape" in refusal(parse("(float[4,3] x) => (y) { y = Compress(x, m) }", m=np.array(True)))


@pytest.mark.parametrize(("node", "cause"), [("CumProd(s)", "cannot take 1 inputs"), ("CumProd(s, n)", "only tensors")])
def test_an_operator_of_a_later_opset_refuses_a_sequence(node, cause):
    assert cause in refusal(parse(f"(float[4,3] x) => (y) {{ s = SequenceConstruct(x)  y = {node} }}", n=np.int64(0)))
