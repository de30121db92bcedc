"""Lowers tree ensembles, in both forms that ONNX has. All trees are walked at once, with a few lookups per level."""

from collections.abc import Sequence
from typing import Any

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
from encircle.frontend.lowering.domains.ml_tree_traversal import (
    AGGREGATES,
    COMPARISONS,
    MEMBER,
    Forest,
    Votes,
    aggregated,
    reached_leaves,
    where_voted,
)
from encircle.frontend.lowering.node_checks import check_call
from encircle.frontend.lowering.registry import lowering
from encircle.frontend.lowering.sliding_windows import Ints
from encircle.frontend.lowering.work_limits import limit_table
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT64, Array
from encircle.ir.graph import Value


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
    branches = [place for place, mode in enumerate(nodes_modes) if mode != "LEAF"]
    order = branches + [place for place, mode in enumerate(nodes_modes) if mode == "LEAF"]
    numbers = {(nodes_treeids[place], nodes_nodeids[place]): number for number, place in enumerate(order)}
    invalid_unless(len(numbers) == len(order), "two nodes of a tree have one number")
    try:
        children = [numbers[nodes_treeids[place], side[place]] for place in branches for side in columns[3:]]
        voters = np.array([numbers[node] for node in zip(*votes[:2], strict=True)], INT64) - len(branches)
    except KeyError as error:
        raise InvalidModelError("tree {} has no node {}".format(*error.args[0])) from None
    firsts = np.sort(np.unique(nodes_treeids, return_index=True)[1])
    forest = Forest(
        features=np.array(nodes_featureids, INT64)[branches],
        thresholds=np.array(thresholds, FLOAT32)[branches],
        modes=np.array([list(COMPARISONS).index(nodes_modes[place]) for place in branches], INT64),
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
    for place, members in zip(np.flatnonzero(has_set), sets, strict=True):
        table[place, : len(members)] = members
    return table
