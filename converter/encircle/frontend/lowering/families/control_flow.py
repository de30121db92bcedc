"""Lowers If, Loop and Scan."""

from collections.abc import Callable, Sequence

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.branch_joining import Fork, Item, choose
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Body, Node
from encircle.frontend.lowering.helpers.arguments import one_size
from encircle.frontend.lowering.helpers.dynamic_sequences import iterate_sequences
from encircle.frontend.lowering.helpers.trip_counts import count_steps
from encircle.frontend.onnx.walk import real_inputs
from encircle.frontend.onnx.work_limits import MAX_UNROLLED_STEPS, Budget, limit_steps
from encircle.ir import BOOL, INT32, INT64, Builder, Dim, Value, dims
from encircle.ir.builder import axis_of
from encircle.ir.constants import SMALL_BYTES
from encircle.ir.control_flow import Turn, discard, iterate
from encircle.ir.dims import INT32_MAX
from encircle.ir.operators.table import common_size

Step = Callable[[Builder, Value, Sequence[Item]], list[Item]]
"""A step takes its index and the state. It returns, as a Loop body does, whether to go on, the state and the rows."""


class _EndsSoonerError(Exception):
    """The condition of a loop ends it after `count` steps, whatever the data."""

    def __init__(self, count: int) -> None:
        self.count = count


@lowering("If", limits="branches of different rank must agree again, or one be invalid, by the end of their graph")
def if_(b: Builder, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Item, ...] | Fork:
    invalid_unless(condition.dtype == BOOL, "the condition is {}, not bool", condition.dtype)
    invalid_unless(not dims.differ(condition.size, 1), "the condition is {}, not one value", condition)
    if condition.is_constant:
        outcome = (then_branch if condition.array.item() else else_branch).follow(b)
    else:
        outcome = choose(b, condition, [then_branch.follow, else_branch.follow])
    return outcome if isinstance(outcome, Fork) else tuple(outcome)


@lowering(
    "Loop",
    limits="carried tensors keep their rank; a sequence of mixed ranks needs a known number of steps",
)
def loop(
    b: Builder, trips: Value | None = None, proceed: Value | None = None, *state: Item, body: Body, node: Node
) -> tuple[Item, ...]:
    def step(b: Builder, index: Value, state: Sequence[Item]) -> list[Item]:
        return body(b, b.cast(index, INT64), b.constant(True, BOOL), *state)

    # Trailing empty optionals were dropped as if they were omitted inputs, so put them back.
    state += (None,) * (len(real_inputs(body.graph)) - 2 - len(state))
    count = INT32_MAX if trips is None else _count(b, trips, INT32_MAX)
    return tuple(_run(b, node, count, state, step, proceed))


@lowering("Scan", since=9)
def scan(
    b: Builder,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> tuple[Value, ...]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    axes = _one_each(scan_input_axes, scanned)
    scanned = _directed(
        b, [b.move_axis(x, axis, 0) for x, axis in zip(scanned, axes, strict=True)], scan_input_directions
    )
    results = _scan(b, node, state, scanned, body)
    stacks = _directed(b, results[len(state) :], scan_output_directions)
    axes = _one_each(scan_output_axes, stacks)
    return *results[: len(state)], *(b.move_axis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True))


@lowering("Scan", since=8)
def batched_scan(
    b: Builder,
    lengths: Value | None,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    node: Node,
) -> tuple[Value, ...]:
    """Lower Scan of opset 8 as a scan over the batch of scans over each sequence, padded with zeros."""

    def one_sequence(b: Builder, *given: Value) -> list[Value]:
        state, scanned = _state_and_scanned(given[: len(inputs)], num_scan_inputs)
        length = full = scanned[0].shape[0]
        if lengths:
            length = _count(b, given[-1], full)
        results = _scan(b, node, state, _directed(b, [b.slice(x, 0, 0, length) for x in scanned], directions), body)
        padded = [b.pad(x, [(0, full - length)] + [(0, 0)] * (x.rank - 1)) for x in results[len(state) :]]
        return [*results[: len(state)], *padded]

    return tuple(_scan(b, node, [], [*inputs, lengths] if lengths else inputs, one_sequence))


def _count(b: Builder, steps: Value, most: Dim) -> Dim:
    invalid_unless(not dims.differ(steps.size, 1), "the number of steps is {}, not one integer", steps)
    return dims.minimum(dims.maximum(one_size(b, steps, "the trip count"), 0), most)


def _state_and_scanned(inputs: Sequence[Value], count: int) -> tuple[Sequence[Value], Sequence[Value]]:
    invalid_unless(0 < count <= len(inputs), "num_scan_inputs is {}, with {} inputs", count, len(inputs))
    return inputs[:-count], inputs[-count:]


def _one_each(given: Sequence[int], stacks: Sequence[Value]) -> Sequence[int]:
    invalid_unless(
        len(given) in (0, len(stacks)), "{} axes or directions for {} scanned tensors", len(given), len(stacks)
    )
    return given or [0] * len(stacks)


def _directed(b: Builder, stacks: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    return [b.reverse(x, 0) if back else x for x, back in zip(stacks, _one_each(directions, stacks), strict=True)]


def _scan(
    b: Builder, node: Node, state: Sequence[Value], scanned: Sequence[Value], body: Callable[..., Sequence[Item]]
) -> list[Value]:
    def step(b: Builder, index: Value, state: Sequence[Item]) -> list[Item]:
        return [b.constant(True, BOOL), *body(b, *state, *(b.gather(x, index, 0) for x in scanned))]

    count = scanned[0].shape[axis_of(0, scanned[0].rank)]
    for x in scanned:
        count = common_size(count, x.shape[0], "the lengths of the scanned inputs")
    return _only_tensors(_run(b, node, count, state, step))


def _run(
    b: Builder, node: Node, count: Dim, state: Sequence[Item], step: Step, proceed: Value | None = None
) -> list[Item]:
    """Lower a loop, unrolled or as a WHILE, and return its last state and then its stacked rows."""
    if proceed:
        invalid_unless(not dims.differ(proceed.size, 1), "the condition is {}, not one value", proceed)
    if proceed and proceed.is_constant:
        count, proceed = count if proceed.array.item() else 0, None
    carries_sequences = not all(isinstance(item, Value) for item in state)
    if (
        isinstance(count, int)
        and not proceed
        and (node.op_type in node.scope.unrolled or carries_sequences or count == 1)
    ):
        if count == 0 and len(node.outputs) == len(state):
            return list(state)
        if count and (results := _unroll(b, node, count, state, step)):
            return results

    def advance(b: Builder, index: Value, before: Sequence[Item]) -> tuple[list[Item], list[Value], Value | None]:
        results = step(b, index, before)
        again, *rows = _only_tensors([results[0], *results[1 + len(state) :]])
        return results[1 : 1 + len(state)], rows, None if again.scalar else again

    def turn(b: Builder, index: Value, before: Sequence[Value]) -> Turn:
        after, rows, again = advance(b, index, before)
        lowered = Turn(_only_tensors(after), rows, again)
        # With a known number of steps the stacked rows have a fixed shape. Without rows there is nothing to gain.
        steps = count_steps(index, _only_tensors(state), before, lowered, count) if rows and not proceed else None
        if steps is None:
            return lowered
        if steps == count:
            return lowered._replace(proceed=None)
        discard(b)
        raise _EndsSoonerError(steps)

    if carries_sequences:
        return iterate_sequences(b, count, state, advance, proceed)
    try:
        last, stacks = iterate(b, count, _only_tensors(state), turn, proceed=proceed)
    except _EndsSoonerError as sooner:
        return _run(b, node, sooner.count, state, step)
    return [*last, *stacks]


def _unroll(b: Builder, node: Node, count: int, state: Sequence[Item], step: Step) -> list[Item] | None:
    """Unroll a loop, or return None if the data decide when it ends."""
    rows = []
    for index in range(count):
        limit_steps(index + 1)
        # A count above the limit is only an upper bound: the condition has to end the loop sooner.
        with node.scope.budget.repeating(count if count <= MAX_UNROLLED_STEPS else 1):
            again, *results = _charged_step(b, node.scope.budget, step, index, state)
        state = results[: len(state)]
        rows.append(_only_tensors(results[len(state) :]))
        assert isinstance(again, Value)
        if not again.is_constant and index + 1 < count:
            return None
        if not again.scalar:
            break
    return [*state, *(b.stack(column, 0) for column in zip(*rows, strict=True))]


def _charged_step(b: Builder, budget: Budget, step: Step, index: int, state: Sequence[Item]) -> list[Item]:
    """Lower one step, and also charge the budget for the extra operators and the large constants that it makes."""
    spent, emitted = budget.spent, len(b.graph.ops)
    results = step(b, b.constant(index, INT32), state)
    nodes, operators = budget.spent - spent, len(b.graph.ops) - emitted
    folded = [item.constant for item in results if isinstance(item, Value) and item.constant and item not in state]
    budget.spend(max(operators - nodes, 0) + sum(constant.nbytes for constant in folded) // SMALL_BYTES)
    budget.foresee(budget.spent - spent)
    return results


def _only_tensors(items: Sequence[Item]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    invalid_unless(len(tensors) == len(items), "its body gives a sequence or an empty optional where a tensor belongs")
    return tensors
