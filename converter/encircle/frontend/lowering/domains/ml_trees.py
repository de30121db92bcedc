"""Lowers tree ensembles, in both forms that ONNX has. All trees are walked at once, with a few lookups per level."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from encircle.errors import InvalidModelError, invalid_unless, unsupported_unless
from encircle.frontend.lowering.domains.ml_scores import (
    INTEGER_LABELS,
    TRANSFORMS,
    Floats,
    Texts,
    best_label,
    both_classes,
    integer_labels,
    label_at,
    regressed,
    rows_of,
    transformed,
)
from encircle.frontend.lowering.engine.node_checks import check_call
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.frontend.onnx.work_limits import limit_table
from encircle.ir import BOOL, FLOAT32, INT32, INT64, Array, Builder, DType, Value, dims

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
_AGGREGATIONS: dict[str, tuple[np.ufunc, float, str]] = {
    "AVERAGE": (np.add, 0, "MEAN"),
    "SUM": (np.add, 0, "SUM"),
    "MIN": (np.minimum, np.inf, "REDUCE_MIN"),
    "MAX": (np.maximum, -np.inf, "REDUCE_MAX"),
}
"""Each names how a leaf's votes combine, the value of no vote, and the reduction over the trees."""
AGGREGATES = tuple(_AGGREGATIONS)
MAX_DEPTH = 1000
_SPARSENESS = 32
"""The table of the leaves may have this many entries for each vote before the limit on tables applies."""


class Forest(NamedTuple):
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
        return b.table(b.constant(np.concatenate([column, column[:1]]), dtype))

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
    combine, empty, kind = _AGGREGATIONS[aggregate]
    weights = np.full((forest.leaves, targets), empty, FLOAT32)
    combine.at(weights, (votes.leaves, votes.targets), votes.weights)
    scores = b.reduce(kind, b.gather(b.table(b.constant(weights, FLOAT32)), reached, 0), [1], keep_dims=False)
    return b.select(b.equal(scores, empty), 0, scores) if np.isinf(weights).any() and empty else scores


def where_voted(b: Builder, reached: Value, forest: Forest, votes: Votes, scores: Value, otherwise: float) -> Value:
    """Return `scores`, with `otherwise` where no tree votes. onnxruntime gives such a target no base value or label."""
    [targets] = fixed(scores.shape[1:], "the number of targets")
    if np.unique(votes.leaves * targets + votes.targets).size == forest.leaves * targets:
        return scores
    counts = aggregated(b, reached, forest, votes._replace(weights=np.ones_like(votes.weights)), targets, "SUM")
    return b.select(b.less(0, counts), scores, otherwise)


def _numbers(listed: Floats, tensor: Value | None) -> Floats:
    return tuple(tensor.array.ravel().tolist()) if tensor else listed


def _same_length(what: str, *columns: Sequence[object]) -> None:
    invalid_unless(len(set(map(len, columns))) == 1, "the attributes of its {} differ in length", what)


def _listed_forest(
    votes: tuple[Ints, Ints, Ints, Floats],
    *,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Texts,
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Value | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Value | None = None,
) -> tuple[Forest, Votes]:
    """Read the older form, in which nodes and `votes` are named by tree and node id, and a tree's root comes first."""
    thresholds = _numbers(nodes_values, nodes_values_as_tensor)
    nan_is_true = nodes_missing_value_tracks_true or (0,) * len(nodes_modes)
    columns = nodes_featureids, thresholds, nan_is_true, nodes_falsenodeids, nodes_truenodeids
    _same_length("nodes", nodes_treeids, nodes_nodeids, nodes_modes, *columns)
    _same_length("leaves", *votes)
    unknown = set(nodes_modes) - {"LEAF", *COMPARISONS}
    unsupported_unless(not unknown, f"the mode '{min(unknown, default='')}' is not supported")
    branches = [index for index, mode in enumerate(nodes_modes) if mode != "LEAF"]
    order = branches + [index for index, mode in enumerate(nodes_modes) if mode == "LEAF"]
    numbers = {(nodes_treeids[index], nodes_nodeids[index]): number for number, index in enumerate(order)}
    invalid_unless(len(numbers) == len(order), "two nodes of a tree have one number")
    try:
        children = [numbers[nodes_treeids[index], side[index]] for index in branches for side in columns[3:]]
        voters = np.array([numbers[node] for node in zip(*votes[:2], strict=True)], INT64) - len(branches)
    except KeyError as error:
        raise InvalidModelError("tree {} has no node {}".format(*error.args[0])) from None
    firsts = np.sort(np.unique(nodes_treeids, return_index=True)[1])
    forest = Forest(
        features=np.array(nodes_featureids, INT64)[branches],
        thresholds=np.array(thresholds, FLOAT32)[branches],
        modes=np.array([list(COMPARISONS).index(nodes_modes[index]) for index in branches], INT64),
        nan_is_true=np.array(nan_is_true, bool)[branches],
        children=np.array(children, INT64).reshape(-1, 2),
        members=np.zeros((len(branches), 0)),
        roots=np.argsort(order)[firsts],
        leaves=len(order) - len(branches),
    )
    counted = voters >= 0  # Some exporters give weights to branches too.
    return forest, Votes(voters[counted], np.array(votes[2], INT64)[counted], np.array(votes[3], FLOAT32)[counted])


def _read_forest(votes: tuple[Ints, Ints, Ints, Floats], nodes: dict[str, Any]) -> tuple[Forest, Votes]:
    check_call(_listed_forest, [], nodes)
    return _listed_forest(votes, **nodes)


def _with_base(b: Builder, scores: Value, base: Floats) -> Value:
    invalid_unless(len(base) in (0, scores.shape[1]), "{} base_values do not fit {}", len(base), scores)
    return b.add(scores, np.array(base)) if base else scores


@lowering("ai.onnx.ml::TreeEnsembleRegressor", limits="a single target has no post_transform but PROBIT")
def regressor(
    b: Builder,
    x: Value,
    *,
    n_targets: int,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Value | None = None,
    post_transform: str = "NONE",
    target_weights: Floats = (),
    target_weights_as_tensor: Value | None = None,
    **nodes: Any,
) -> Value:
    weights = _numbers(target_weights, target_weights_as_tensor)
    forest, votes = _read_forest((target_treeids, target_nodeids, target_ids, weights), nodes)
    votes_twice = n_targets == 1 and np.unique(votes.leaves).size < votes.leaves.size
    unsupported_unless(not votes_twice, "onnxruntime and ONNX disagree on a leaf with two weights for a single target")
    reached, base = reached_leaves(b, rows_of(b, x), forest), _numbers(base_values, base_values_as_tensor)
    scores = _with_base(b, aggregated(b, reached, forest, votes, n_targets, aggregate_function), base)
    if any(base) and n_targets > 1:
        scores = where_voted(b, reached, forest, votes, scores, 0)
    return regressed(b, scores, post_transform)


@lowering(
    "ai.onnx.ml::TreeEnsembleClassifier",
    limits=f"{INTEGER_LABELS}; two classes have one score, as exporters write them",
)
def classifier(
    b: Builder,
    x: Value,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    base_values: Floats = (),
    base_values_as_tensor: Value | None = None,
    class_weights: Floats = (),
    class_weights_as_tensor: Value | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Value, Value]:
    labels, base = integer_labels(classlabels_int64s, classlabels_strings), _numbers(base_values, base_values_as_tensor)
    unsupported_unless(len(labels) > 1, "a classifier of one class is not supported")
    weights = _numbers(class_weights, class_weights_as_tensor)
    forest, votes = _read_forest((class_treeids, class_nodeids, class_ids, weights), nodes)
    reached = reached_leaves(b, rows_of(b, x), forest)
    if len(labels) == 2:
        is_settled = set(class_ids) == {0} and len(base) < 2
        unsupported_unless(is_settled, "onnxruntime and ONNX disagree on two classes with more than one score")
        # The one score is that of the second class: a probability if no vote is negative, else a margin.
        score = _with_base(b, aggregated(b, reached, forest, votes, 1, "SUM"), base)
        is_positive = min(weights) >= 0
        label = label_at(b, labels, b.less(0.5 if is_positive else 0, score))
        return label, both_classes(b, score, post_transform, is_probability=is_positive)
    scores = _with_base(b, aggregated(b, reached, forest, votes, len(labels), "SUM"), base)
    ranked = scores if base or min(weights, default=0) > 0 else where_voted(b, reached, forest, votes, scores, -np.inf)
    return best_label(b, labels, ranked), transformed(b, scores, post_transform)


@lowering("ai.onnx.ml::TreeEnsemble", limits="no SOFTMAX or LOGISTIC; a single target has no SOFTMAX_ZERO")
def ensemble(
    b: Builder,
    x: Value,
    *,
    leaf_targetids: Ints,
    leaf_weights: Value,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Value,
    nodes_splits: Value,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Value | None = None,
    nodes_hitrates: Value | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> Value:
    modes, thresholds, weights = (_numbers((), tensor) for tensor in (nodes_modes, nodes_splits, leaf_weights))
    branches, leaves = len(modes), len(weights)
    nan_is_true = nodes_missing_value_tracks_true or (0,) * branches
    sides = nodes_falsenodeids, nodes_truenodeids, nodes_falseleafs, nodes_trueleafs
    _same_length("nodes", modes, thresholds, nodes_featureids, nan_is_true, *sides)
    _same_length("leaves", weights, leaf_targetids)
    children, is_leaf, roots = np.array(sides[:2], INT64).T, np.array(sides[2:], bool).T, np.array(tree_roots, INT64)
    is_inside = ((children >= 0) & (children < np.where(is_leaf, leaves, branches))).all()
    invalid_unless(is_inside and set(tree_roots) <= set(range(branches)), "a tree leads to a node that it lacks")
    is_known = aggregate_function in range(len(AGGREGATES)) and post_transform in range(len(TRANSFORMS))
    invalid_unless(is_known and set(modes) <= set(range(MEMBER + 1)), "a mode, aggregate or transform is unknown")
    transform = TRANSFORMS[post_transform]
    unsupported_unless(
        transform not in ("SOFTMAX", "LOGISTIC"),
        f"post_transform {post_transform} is {transform} in ONNX, but onnxruntime swaps SOFTMAX and LOGISTIC;"
        " put a Softmax or Sigmoid node after the trees instead",
    )
    forest = Forest(
        features=np.array(nodes_featureids, INT64),
        thresholds=np.array(thresholds, FLOAT32),
        modes=np.array(modes, INT64),
        nan_is_true=np.array(nan_is_true, bool),
        children=children + branches * is_leaf,
        members=_sets(np.array(modes) == MEMBER, np.array(_numbers((), membership_values))),
        roots=roots,
        leaves=leaves,
    )
    votes = Votes(np.arange(leaves), np.array(leaf_targetids, INT64), np.array(weights, FLOAT32))
    reached = reached_leaves(b, rows_of(b, x), forest)
    scores = aggregated(b, reached, forest, votes, n_targets, AGGREGATES[aggregate_function])
    return regressed(b, scores, transform)


def _sets(has_set: Array, listed: Array) -> Array:
    """Return each branch's membership set as a row. In `listed`, each set ends with a NaN."""
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)[:-1]
    invalid_unless(len(sets) == has_set.sum(), "membership_values has {} sets for {} nodes", len(sets), has_set.sum())
    width = max(map(len, sets), default=0)
    limit_table(len(has_set) * width)
    table = np.full((len(has_set), width), np.nan)
    for index, members in zip(np.flatnonzero(has_set), sets, strict=True):
        table[index, : len(members)] = members
    return table
