"""Answers a model's own questions about its masks from their heights, so that the fills can go."""

import math
from collections.abc import Container
from functools import partial

from encircle.analysis.intervals import interval_of
from encircle.analysis.masks import INFINITE
from encircle.analysis.reach import upstream
from encircle.ir import FLOAT32, Builder, Graph, Op, Value
from encircle.passes.masks.fills import STEP, Mask
from encircle.passes.rewriting import Replacement, Rules, rewrite

_comparisons = Rules()


def rewrite_guards(graph: Graph) -> None:
    if any(op.kind in ("EQUAL", "LESS") and op.inputs[0].dtype == FLOAT32 for op in graph.all_ops()):
        rewrite(graph, _comparisons)
    if tests := set(filter(_tests_for_nan, graph.all_ops())):
        rewrite(graph, partial(_extend_guard, tests=tests))


def masked_operand(op: Op) -> Value:
    """Return what a SOFTMAX or ARG_MAX reads. Some models take each row's maximum from it, which changes nothing."""
    x = op.inputs[0]
    shift = x.made_by("SUB", unfused=True)
    if shift is None:
        return x
    scores, largest = shift.inputs[0], shift.inputs[1].made_by("REDUCE_MAX")
    along_rows = {"axes": (op.attrs.get("axis", x.rank - 1),), "keep_dims": True}
    return scores if largest and largest.inputs == [scores] and largest.attrs == along_rows else x


def watched_for_nan(graph: Graph) -> Container[Value]:
    """Return the values whose NaN a later test would see. A softmax's own guard looks no further back."""
    tested = [op.inputs[0] for op in graph.all_ops() if _tests_for_nan(op)]
    return upstream(x for x in tested if not x.made_by("SOFTMAX"))


@_comparisons.on("EQUAL")
def _decide_equality(b: Builder, op: Op) -> Replacement:
    """Decide an EQUAL on a mask from its heights.

    Decoders join two masks by `causal + padding == 0`, and find hidden rows by `mask == lowest`.
    """
    number = op.inputs[1].scalar
    mask = None if number is None else Mask.of(b, op.inputs[0])
    if number is None or not mask or mask.scale != 1 or len(mask.sizes) > 1:
        return None
    scores, heights = mask.parts()
    if abs(number) < INFINITE and _stays_apart(scores, number, mask):
        is_equal = b.binary("LOGICAL_AND", b.equal(heights, 0), b.equal(scores, number))
    elif -number in mask.sizes and INFINITE <= -number < math.inf and scores.is_constant:
        is_equal = b.equal(heights, -1)
    else:
        return None
    return b.broadcast_to(is_equal, op.output.shape)


def _stays_apart(scores: Value, number: float, mask: Mask) -> bool:
    """Return whether no score brings a filled element back to `number`."""
    if mask.smallest == math.inf:
        return True
    return mask.is_plain and STEP * (interval_of(scores).magnitude + abs(number)) < mask.smallest


@_comparisons.on("LESS")
def _decide_visibility(b: Builder, op: Op) -> Replacement:
    """Decide `-inf < mask`, or the same for the largest of each row, from the heights."""
    if op.inputs[0].scalar != -math.inf or op.inputs[1].shape != op.output.shape:
        return None
    largest = op.inputs[1].made_by("REDUCE_MAX")
    mask = Mask.of(b, largest.inputs[0] if largest else op.inputs[1])
    if not mask or mask.scale > 1 or not mask.parts().scores.is_constant:
        return None
    heights = b.broadcast_to(mask.parts().heights, mask.value.shape)
    return b.less(mask.floor, b.redo(largest, heights)[0] if largest else heights)


def _extend_guard(b: Builder, op: Op, *, tests: set[Op]) -> Replacement:
    """Extend a test of a softmax for NaN, so that it still finds the rows that -inf hides whole."""
    softmax = op.inputs[0].made_by("SOFTMAX") if op in tests else None
    mask = softmax and Mask.of(b, masked_operand(softmax))
    if not mask or max(mask.sizes) < INFINITE or (mask.is_plain and math.inf not in mask.sizes):
        return None
    top = b.reduce("REDUCE_MAX", b.with_rank(mask.parts().heights, op.output.rank), [-1])
    return b.binary("LOGICAL_OR", b.redo(op, *op.inputs)[0], b.less(top, mask.floor))


def _tests_for_nan(op: Op) -> bool:
    return op.kind == "NOT_EQUAL" and op.inputs[0] is op.inputs[1]
