"""Avoids the faults and the slow kernels of LiteRT's own interpreter."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from encircle.analysis.reach import downstream
from encircle.ir import INT32, Builder, Graph, Op, Value, control_flow, dims
from encircle.passes.rewriting import Replacement, Rules, reemitted, rewrite
from encircle.targets.fit.search import Search, objection_to_rewrite
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of

_VIEWS = ("RESHAPE", "BITCAST")
_OVERWRITTEN_OPERANDS = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}
_SLOW = ("BROADCAST_TO", "MIRROR_PAD")
_LARGE = 1 << 12
"""With fewer elements, these kernels take some microseconds."""


def early_preparation(graph: Graph, target: Target) -> None:
    """Make LiteRT prepare a subgraph of IF or WHILE only when it runs, where it would assume too much of its shapes.

    A subgraph that starts with a RESHAPE to a shape that it is given is prepared that late, and its results are copied
    out with their shapes. Nothing reads that RESHAPE, so no pass may prune the graph after this one.
    """
    for op in list(graph.all_ops()):
        if op.kind == "IF" and any(_fits_only_some_sizes(arm) or _cannot_write_in_place(arm) for arm in op.graphs):
            _prepare_late(op, op.graphs)
        elif op.kind == "WHILE" and _changes_shapes(op.graphs[1]):
            _prepare_late(op, op.graphs[1:])


def _fits_only_some_sizes(arm: Graph) -> bool:
    """Return whether a branch has dynamic inputs. LiteRT fails if the branch that is not taken does not fit them."""
    return not all(value.is_static for value in arm.inputs)


def _cannot_write_in_place(arm: Graph) -> bool:
    """Return whether a result would be lost when LiteRT lets the branch write straight into the outputs of the IF.

    That happens to a result that is returned twice, and to one that depends on no input, which LiteRT computes in the
    first run only.
    """
    varying = downstream(arm.inputs, lambda op: op.kind != "SHAPE", subgraphs=False)
    computed = [value for value in arm.outputs if value.producer]
    return len(set(computed)) < len(computed) or not varying >= set(computed)


def _changes_shapes(body: Graph) -> bool:
    """Return whether a loop's state changes shape. LiteRT's own test misses a first axis that grows from 0 to 1."""
    return any(before.shape != after.shape for before, after in zip(body.inputs, body.outputs, strict=True))


def _prepare_late(op: Op, graphs: tuple[Graph, ...]) -> None:
    control_flow.add_input(op, Builder(graphs[0]).sizes([1]))
    for graph in graphs:
        one = graph.inputs[-1]
        reshape = Op("RESHAPE", [one, one], {"shape": (1,)}, op.origin)
        reshape.outputs, reshape.computed = [Value(INT32, (1,), graph, reshape)], ("shape",)
        graph.ops.insert(0, reshape)


def is_sized_while_running(op: Op) -> bool:
    """Return whether LiteRT learns the shape of the results only when it runs `op`."""
    return bool(op.computed or op.graphs) or op.kind in ("WHERE", "RANGE")


def empty_outputs(graph: Graph, target: Target) -> None:
    """Copy each output that is sized while running and may be empty. LiteRT's Python API can read only the copy."""
    given = {size for value in graph.inputs for size in value.shape}

    def readable(value: Value) -> Value:
        op = value.producer
        if not op or dims.at_least(value.size, 1):
            return value
        is_known_early = all(isinstance(size, int) or size in given for size in value.shape)
        if op.graphs or (is_sized_while_running(op) and not is_known_early):
            return copy_of(Builder(graph, op.origin), value, target, ("CAST", "PAD", "TRANSPOSE"))
        return value

    copies = {value: readable(value) for value in dict.fromkeys(graph.outputs)}
    graph.sink.set_inputs([copies[value] for value in graph.outputs])


def selection_test(graph: Graph) -> Callable[[dims.Dim], bool]:
    """Return a test for the dimensions that count a selection, such as detected regions, and so are often 0.

    A batch of images or of features that the caller gives is no selection.
    """
    images = [x for x in graph.inputs if x.rank > 2]
    batches = [x for x in graph.inputs if x.rank == 2 and not _may_be_list(x, beside_images=bool(images))]
    given = {atom for x in images + batches for size in x.shape for atom in dims.atoms(size)}
    return lambda size: isinstance(size, dims.Expr) and not dims.at_least(size, 1) and not dims.symbols(size) <= given


def _may_be_list(x: Value, *, beside_images: bool) -> bool:
    """Return whether a matrix may list boxes or points. Without an image beside it, a wide one holds features."""
    columns = x.shape[1]
    return isinstance(columns, int) and (beside_images or columns <= 5)


def empty_selections(graph: Graph, target: Target) -> None:
    """Keep TRANSPOSE and SCATTER_ND of TFLite 2.14 from dividing by the size of a selection, which may be 0."""
    is_selection, rules = selection_test(graph), Rules()

    @rules.on("TRANSPOSE")
    def in_two_steps(b: Builder, op: Op) -> Replacement:
        """Move the leading axes too, since the kernel divides by those that stay, after it drops axes of size 1."""
        [x], perm = op.inputs, op.attrs["perm"]
        axes = [axis for axis in perm if x.shape[axis] != 1]
        staying = list(itertools.takewhile(lambda axis: axes.index(axis) == sorted(axes).index(axis), axes))
        if staying == axes or not any(is_selection(x.shape[axis]) for axis in staying):
            return None
        first = [axis for axis in perm if axis not in staying] + staying
        between = b.emit("TRANSPOSE", x, perm=tuple(first))
        return b.emit("TRANSPOSE", between, perm=tuple(map(first.index, perm)))

    @rules.on("SCATTER_ND")
    def into_at_least_one(b: Builder, op: Op) -> Replacement:
        shape, depth = op.output.shape, op.inputs[0].shape[-1]
        assert isinstance(depth, int)
        risky = [axis for axis, size in enumerate(shape[:depth]) if is_selection(size)]
        if not risky:
            return None
        grown = tuple(dims.maximum(size, 1) if axis in risky else size for axis, size in enumerate(shape))
        [result] = b.redo(op, *op.inputs, shape=grown)
        for axis in risky:
            result = b.slice(result, axis, 0, shape[axis])
        return result

    rewrite(graph, rules)


def moved_loop_state(graph: Graph, target: Target) -> None:
    """Copy each state that the body of a loop returns at the position of another.

    LiteRT writes the next state over the last one, a tensor at a time, and could read one that it has overwritten.
    """
    for op in [op for op in graph.all_ops() if op.kind == "WHILE"]:
        body = op.graphs[1]
        b = Builder(body, op.origin)
        results = list(body.outputs)
        for position, (before, after) in enumerate(zip(body.inputs, results, strict=True)):
            if after is not before and after in body.inputs:
                results[position] = b.emit("RESHAPE", after, shape=after.shape)
        body.sink.set_inputs(results)


def shared_memory(graph: Graph, target: Target) -> None:
    """Copy each view that LiteRT's memory planner would overwrite while its data is still needed.

    Some kernels write their result over an operand, and a RESHAPE is a view of its input. Before a kernel may overwrite
    a view, the planner counts the readers of the view and of the first tensor in that memory, but not of those in
    between.
    """
    for each in graph.walk():
        for op in reemitted(each):
            for view in _overwritten(op, among=_hides_readers):
                op.replace_input(view, copy_of(Builder(each, op.origin), view, target))


def _overwritten(op: Op, among: Callable[[Value], bool] = bool) -> list[Value]:
    """Return the operands that `op` may write its result over."""
    operands = op.inputs[: _OVERWRITTEN_OPERANDS.get(op.kind, 0)]
    return [x for x in operands if x.producer and among(x) and operands.count(x) == 1 and _may_hold(x, op.output)]


def _may_hold(x: Value, y: Value) -> bool:
    """Return whether `y` may be written over `x`. A single element of up to four bytes is never overwritten."""
    if x.size == 1 and x.dtype.itemsize <= 4:
        return False
    return x.size == y.size or not (x.is_static and y.is_static)


def _hides_readers(value: Value) -> bool:
    """Return whether `value` views a tensor that has other readers and lies in the memory of an earlier one."""
    while view := value.made_only_by(*_VIEWS):
        value = view.inputs[0]
        if sum(user.kind != "SHAPE" for user in value.users) > 1:
            op = value.producer
            return bool(op and (op.inputs[0].producer if op.kind in _VIEWS else _overwritten(op)))
    return False


def slow_kernels(graph: Graph, target: Target) -> None:
    """Decompose large BROADCAST_TO and MIRROR_PAD, whose kernels in LiteRT work out an index for each element.

    `scripts/time_kernels.py` finds such kernels. LOCAL_RESPONSE_NORMALIZATION, SPLIT_V and RESIZE_NEAREST_NEIGHBOR
    stay, since their decompositions gain too little.
    """
    if any(map(_is_slow, graph.all_ops())):
        others = {kind: kernel for kind, kernel in target.operators.items() if kind not in _SLOW}
        rewrite(graph, partial(_spelled_out, target=replace(target, operators=others)))


def _is_slow(op: Op) -> bool:
    """Return whether `op` is slow and static. The decomposition of a dynamic one would be sized anew in each run."""
    return op.kind in _SLOW and isinstance(size := op.output.size, int) and size >= _LARGE


def _spelled_out(b: Builder, op: Op, target: Target) -> Replacement:
    objection = _is_slow(op) and objection_to_rewrite(target, op)
    return Search(b, target, exact=True, optional=True).solve(op, objection) if objection else None
