"""Finds the tensors that are computed from given ones, and the tensors from which given ones are computed.

Both walks follow a tensor into and out of the subgraphs of IF and WHILE by its position, and around a loop. The results
of an IF or WHILE also depend on its condition, and `through` is asked about such an operator only for that link.
"""

from collections.abc import Callable, Iterable, Iterator, KeysView

from encircle.ir import Op, Value

Through = Callable[[Op], object]
"""Says whether a walk passes this operator."""
Only = Callable[[Value], object]
"""Says whether a walk takes this tensor and goes on from it. It is not asked about the seeds."""


def downstream(
    seeds: Iterable[Value], through: Through = bool, *, only: Only = bool, subgraphs: bool = True
) -> KeysView[Value]:
    """Return the seeds and all tensors that are computed from them by operators that `through` accepts.

    Without `subgraphs` the walk stays in the graph of its seeds, and takes IF and WHILE for ordinary operators.
    """

    def following(value: Value) -> Iterator[Value]:
        for user in value.users:
            if subgraphs and user.owner:
                yield from _leaving(value, user, user.owner, through)
            elif subgraphs and user.graphs:
                yield from _entering(value, user, through)
            elif user.outputs and through(user):
                yield from user.outputs

    return _closure(seeds, following, only)


def upstream(
    seeds: Iterable[Value], through: Through = bool, *, only: Only = bool, subgraphs: bool = True
) -> KeysView[Value]:
    """Return the seeds and all tensors from which they are computed by operators that `through` accepts.

    Without `subgraphs` the walk stays in the graph of its seeds, and takes IF and WHILE for ordinary operators.
    """

    def preceding(value: Value) -> Iterable[Value]:
        op = value.producer
        if op is None:
            return _sources_of_input(value) if subgraphs else ()
        if subgraphs and op.graphs:
            return _sources_of_result(value, op, through)
        return op.inputs if through(op) else ()

    return _closure(seeds, preceding, only)


def producers_of(values: Iterable[Value]) -> KeysView[Op]:
    return {value.producer: None for value in values if value.producer}.keys()


def users_of(values: Iterable[Value]) -> KeysView[Op]:
    """Return the operators that read any of `values`, including the sink of a graph that returns one."""
    return {user: None for value in values for user in value.users}.keys()


def looking_through(value: Value, *kinds: str) -> Value:
    """Return the tensor from which a chain of operators of these kinds makes `value`, each from its first input."""
    while op := value.made_by(*kinds):
        value = op.inputs[0]
    return value


def _closure(seeds: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]], only: Only) -> KeysView[Value]:
    """Return the tensors in the order in which they are found, so that no result depends on hashes."""
    found = dict.fromkeys(seeds)
    pending = list(found)
    while pending:
        for value in neighbours(pending.pop()):
            if value not in found and only(value):
                found[value] = None
                pending.append(value)
    return found.keys()


def _positions(value: Value, op: Op) -> list[int]:
    return [position for position, each in enumerate(op.inputs) if each is value]


def _loop_state(loop: Op, position: int) -> list[Value]:
    """Return the tensors that hold one state of a loop: in its condition, in its body, and after it."""
    return [*(graph.inputs[position] for graph in loop.graphs), loop.outputs[position]]


def _entering(value: Value, op: Op, through: Through) -> Iterator[Value]:
    for position in _positions(value, op):
        if op.kind == "WHILE":
            yield from _loop_state(op, position)
        elif position > 0:
            yield from (branch.inputs[position - 1] for branch in op.graphs)
        elif through(op):
            yield from op.outputs


def _leaving(value: Value, sink: Op, op: Op, through: Through) -> Iterator[Value]:
    for position in _positions(value, sink):
        if op.kind == "IF":
            yield op.outputs[position]
        elif sink is op.graphs[1].sink:
            yield from _loop_state(op, position)
        elif through(op):
            yield from op.outputs


def _sources_of_input(value: Value) -> list[Value]:
    graph = value.graph
    op = graph.sink.owner if graph else None
    if graph is None or op is None:
        return []
    position = graph.inputs.index(value)
    return [op.inputs[position + 1]] if op.kind == "IF" else [op.inputs[position], op.graphs[1].outputs[position]]


def _sources_of_result(value: Value, op: Op, through: Through) -> list[Value]:
    position = op.outputs.index(value)
    if op.kind == "IF":
        condition, sources = op.inputs[0], [branch.outputs[position] for branch in op.graphs]
    else:
        condition, sources = op.graphs[0].outputs[0], [op.inputs[position], op.graphs[1].outputs[position]]
    return [*sources, condition] if through(op) else sources
