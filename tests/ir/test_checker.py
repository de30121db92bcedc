"""The checker finds each kind of damage that a pass could do."""

import pytest

from encircle.errors import InternalError
from encircle.ir import FLOAT32, INT32, Builder, Graph, Quantization
from helpers.ir_checker import Checker


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph, y: graph.ops.reverse(), "not defined before it"),
        (lambda graph, y: y.users.clear(), "not among the users"),
        (lambda graph, y: y.users.update({graph.sink: None}), "does not read it"),
        (lambda graph, y: setattr(y, "producer", None), "not the one producer"),
        (lambda graph, y: setattr(y, "dtype", INT32), "its result is int32"),
        (lambda graph, y: graph.ops[0].attrs.update(perm=(0, 1)), r"not float32\[2, 3\]"),
        (lambda graph, y: setattr(y, "name", "x"), "is named 'x', which has another shape"),
        (lambda graph, y: setattr(y, "order", (1, 0)), "is named 'y', which has another shape"),
        (lambda graph, y: setattr(y, "quantization", Quantization((1.0,), (0,), 0)), "scales"),
    ],
)
def test_damage_is_found(damage, complaint):
    b = Builder(Graph())
    x = b.graph.add_input(FLOAT32, (2, 3))
    y = b.transpose(x, (1, 0))
    x.name, y.name = "x", "y"
    b.graph.sink.set_inputs([b.add(y, 1)])
    checker = Checker(b.graph)
    checker.check(b.graph, "building")
    damage(b.graph, y)
    with pytest.raises(InternalError, match=complaint):
        checker.check(b.graph, "the damage")
