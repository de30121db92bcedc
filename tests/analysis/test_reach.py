"""Walks along the data flow, and across the borders of IF and WHILE."""

from encircle.analysis.reach import downstream, looking_through, producers_of, upstream, users_of
from encircle.ir import BOOL, FLOAT32, Builder, Graph, control_flow
from encircle.ir.copying import GraphCopy


def scalars(count):
    b = Builder(Graph())
    return b, *(b.graph.add_input(FLOAT32, ()) for _ in range(count))


def test_a_walk_stops_at_operators_and_tensors_that_it_does_not_take():
    b, x, y = scalars(2)
    total = b.add(x, y)
    bounded, test = b.emit("TANH", total), b.less(total, y)
    assert downstream([x]) == {x, total, bounded, test}
    assert downstream([x], lambda op: op.kind != "TANH", only=lambda value: value.dtype != BOOL) == {x, total}
    assert upstream([bounded], lambda op: op.kind != "ADD") == {bounded, total}
    assert list(producers_of([x, total])) == list(users_of([x])) == [total.producer]
    assert looking_through(b.reshape(bounded, [1]), "RESHAPE", "TANH") is total


def test_branches_are_crossed_by_position():
    b, x, y, z = scalars(3)
    first, second = control_flow.branch(b, b.less(z, 0), lambda arm: [arm.mul(x, 2), y], lambda arm: [x, y])
    outer = {x, y, z, first, second}
    assert downstream([x]) & outer == {x, first}
    assert downstream([z]) & outer == {z, first, second}
    assert upstream([second]) & outer == {y, z, second}
    assert upstream([second], lambda op: op.kind != "IF") & outer == {y, second}
    assert downstream([x], subgraphs=False) == {x, first, second}


def test_a_walk_goes_around_a_loop_and_leaves_a_copied_subgraph():
    b, *first = scalars(4)
    last = control_flow.loop(b, first, lambda b, n, *_: b.less(n, 3), lambda b, n, x, y, z: [b.add(n, 1), x, x, y])
    assert downstream([first[1]]) & set(last) == set(last[1:])
    assert upstream([last[2]]) & set(first) == set(first[:3])
    copy = GraphCopy(b.graph)
    assert copy(first[0]) in upstream([copy.graph.ops[-1].graphs[1].outputs[0]])
