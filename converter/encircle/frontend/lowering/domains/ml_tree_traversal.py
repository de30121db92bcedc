import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from encircle.errors import InvalidModelError, invalid_unless, unsupported_unless
from encircle.frontend.lowering.arguments import fixed
from encircle.frontend.lowering.sorting import positions
from encircle.frontend.lowering.work_limits import limit_table
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import BOOL, FLOAT32, INT32, Array, DType
from encircle.ir.graph import Value

COMPARISONS = {
    "BRANCH_LEQ": "LESS_EQUAL",
    "BRANCH_LT": "LESS",
    "BRANCH_GTE": "GREATER_EQUAL",
    "BRANCH_GT": "GREATER",
    "BRANCH_EQ": "EQUAL",
    "BRANCH_NEQ": "NOT_EQUAL",
}
"""TreeEnsemble numbers the comparisons in this order. The next number tests for membership."""
MEMBER = len(COMPARISONS)
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MAX_DEPTH = 1000
_SPARSENESS = 32
"""The table of the leaves may have this many entries for each vote before the limit on tables applies."""


@dataclass(frozen=True)
class Forest:
    """Holds all trees as tables.

    Branches are numbered before leaves, and the first six fields have a row per branch.
    """

    features: Array
    thresholds: Array
    modes: Array
    nan_is_true: Array
    children: Array
    """Each row names the nodes that false and true lead to."""
    members: Array
    """Each row is the set of a membership test, padded with NaN."""
    roots: Array
    leaves: int

    def depth(self) -> int:
        level, branches = self.roots, len(self.features)
        for depth in range(min(branches, MAX_DEPTH) + 1):
            level = np.unique(level[level < branches])
            if not level.size:
                return depth
            level = self.children[level]
        unsupported_unless(branches <= MAX_DEPTH, f"a tree is deeper than the limit of {MAX_DEPTH}, or has a cycle")
        raise InvalidModelError("a tree has a cycle")


def reached_leaves(b: Builder, rows: Value, forest: Forest) -> Value:
    """Return the number of the leaf in which each sample ends, as [samples, trees]."""
    samples, width = rows.shape
    branches = len(forest.features)
    invalid_unless(forest.roots.size, "it has no trees")
    is_inside = forest.features.min(initial=0) >= 0 and forest.features.max(initial=0) < dims.bounds(width)[1]
    invalid_unless(is_inside, "a tree reads a feature that {} lacks", rows)
    flat, starts = b.reshape(rows, [rows.size]), b.mul(positions(b, samples, 0, 2), width)

    # One more branch stands for every leaf, so that the tables need no rows for those.
    def table(column: Array, dtype: DType) -> Value:
        return b.constant(np.concatenate([column, column[:1]]), dtype)

    features, thresholds = table(forest.features, INT32), table(forest.thresholds, FLOAT32)
    modes, nan_is_true = table(forest.modes, INT32), table(forest.nan_is_true, BOOL)
    members, children = table(forest.members, FLOAT32), b.constant(np.append(forest.children, [0, 0]), INT32)

    def test(mode: int, x: Value, branch: Value) -> Value:
        if mode == MEMBER:
            found = b.equal(b.unsqueeze(x, -1), b.gather(members, branch, 0))
            return b.reduce("REDUCE_ANY", found, [-1], keep_dims=False)
        return b.binary(list(COMPARISONS.values())[mode], x, b.gather(thresholds, branch, 0))

    node = b.constant(forest.roots[None], INT32)
    for _ in range(forest.depth()):
        branch = b.minimum(node, branches)
        x = b.gather(flat, b.add(b.gather(features, branch, 0), starts), 0)
        tests = {mode: test(mode, x, branch) for mode in np.unique(forest.modes).tolist()}
        if len(tests) > 1:
            own = b.gather(modes, branch, 0)
            tests = {mode: b.binary("LOGICAL_AND", holds, b.equal(own, mode)) for mode, holds in tests.items()}
        if forest.nan_is_true.any():
            tests[-1] = b.binary("LOGICAL_AND", b.binary("NOT_EQUAL", x, x), b.gather(nan_is_true, branch, 0))
        holds = functools.reduce(functools.partial(b.binary, "LOGICAL_OR"), tests.values())
        child = b.gather(children, b.add(b.cast(holds, INT32), b.add(branch, branch)), 0)
        node = b.select(b.less(node, branches), child, node)
    return b.broadcast_to(b.sub(node, branches), (samples, forest.roots.size))


class Votes(NamedTuple):
    """Lists the weights that leaves give to targets. A leaf may have several votes, or none."""

    leaves: Array
    targets: Array
    weights: Array


def aggregated(b: Builder, reached: Value, forest: Forest, votes: Votes, targets: int, aggregate: str) -> Value:
    """Return the aggregated votes as [samples, targets]. A target without a vote gets 0."""
    invalid_unless(aggregate in AGGREGATES, "'{}' is no aggregate_function", aggregate)
    is_inside = votes.targets.min(initial=0) >= 0 and votes.targets.max(initial=0) < targets
    invalid_unless(is_inside, "a leaf names a target beyond the {} that there are", targets)
    limit_table(forest.leaves * targets - _SPARSENESS * votes.weights.size)
    combine, empty, kind = {"MIN": (np.minimum, np.inf, "REDUCE_MIN"), "MAX": (np.maximum, -np.inf, "REDUCE_MAX")}.get(
        aggregate, (np.add, 0, "MEAN" if aggregate == "AVERAGE" else "SUM")
    )
    weights = np.full((forest.leaves, targets), empty, FLOAT32)
    combine.at(weights, (votes.leaves, votes.targets), votes.weights)
    scores = b.reduce(kind, b.gather(b.constant(weights, FLOAT32), reached, 0), [1], keep_dims=False)
    return b.select(b.equal(scores, empty), 0, scores) if np.isinf(weights).any() and empty else scores


def where_voted(b: Builder, reached: Value, forest: Forest, votes: Votes, scores: Value, otherwise: float) -> Value:
    """Return `scores`, with `otherwise` where no tree votes. onnxruntime gives such a target no base value or label."""
    [targets] = fixed(scores.shape[1:], "the number of targets")
    if np.unique(votes.leaves * targets + votes.targets).size == forest.leaves * targets:
        return scores
    counts = aggregated(b, reached, forest, votes._replace(weights=np.ones_like(votes.weights)), targets, "SUM")
    return b.select(b.less(0, counts), scores, otherwise)
