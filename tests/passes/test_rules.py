"""Each test applies one set of rules or one pass to a small graph, and looks at the operators that are left."""

import math

import numpy as np
import pytest

from encircle.analysis.cancellation import Rounding
from encircle.ir import BOOL, FLOAT32, INT32, Builder, Graph, control_flow, dims
from encircle.passes import (
    activation_fusion,
    attention,
    cheaper_operators,
    pad_folding,
    reshape_sinking,
    simplify,
    weight_folding,
)
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.dynamic_dimensions import compute_sizes, emit_dim
from encircle.passes.layout.axis_orders import choose_layouts
from encircle.passes.masks.refill import make_masks_finite
from encircle.passes.norm_fusion import fuse_norms
from encircle.passes.rewriting import Rules, rewrite
from encircle.passes.subgraphs import prune_subgraphs
from helpers.ir_checker import Checker


def after(change, build, shape=(2, 4)):
    """Return the graph that `build` makes of one input, after the rules or the pass `change`."""
    b = Builder(Graph())
    b.graph.sink.set_inputs([build(b, b.graph.add_input(FLOAT32, shape))])
    checker = Checker(b.graph)
    if isinstance(change, Rules):
        rewrite(b.graph, change)
    else:
        change(b.graph)
    checker.check(b.graph, "the change")
    return b.graph


def kinds(graph):
    return " ".join(f"{op.kind}+{op.activation}" if op.activation else op.kind for op in graph.all_ops())


def ones(b, *shape):
    return b.constant(np.ones(shape), FLOAT32)


def dense(b, x, **attrs):
    return b.emit("FULLY_CONNECTED", x, ones(b, 4, 4), **attrs)


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda b, x: b.reshape(b.reshape(x, [8]), [4, 2]), "RESHAPE"),
        (lambda b, x: b.transpose(b.transpose(x, (1, 0)), (1, 0)), ""),
        (lambda b, x: b.slice(b.slice(x, 1, 1, 4), 1, 0, 3, 2), "STRIDED_SLICE"),
        (lambda b, x: b.concat(b.split(x, 1, [1, 3]), 1), ""),
        (lambda b, x: b.concat(b.split(x, 1, [2, 2]), 0), "SPLIT CONCATENATION"),
        (lambda b, x: b.mul(1, b.add(x, 0)), ""),
        (lambda b, x: b.binary("ADD", x, 0, activation="RELU"), "ADD+RELU"),
        (lambda b, x: b.cast(b.cast(x, INT32), FLOAT32), "CAST CAST"),
    ],
)
def test_simplify(build, left):
    assert kinds(after(simplify.rules, build)) == left


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda b, x: b.matmul(x, ones(b, 4, 3)), "FULLY_CONNECTED"),
        (lambda b, x: b.gather(x, [0, 2], 1), "STRIDED_SLICE"),
        (lambda b, x: b.gather(x, [0, 1, 3], 1), "GATHER"),
        (lambda b, x: b.split(x, 1, [2, 2])[1], "STRIDED_SLICE"),
        (lambda b, x: b.add(x, b.broadcast_to(b.slice(x, 0, 0, 1), x.shape)), "STRIDED_SLICE ADD"),
        (lambda b, x: b.div(1, b.emit("SQRT", b.add(b.emit("ABS", x), 1))), "ABS ADD RSQRT"),
        (lambda b, x: b.div(1, b.emit("SQRT", b.emit("ABS", x))), "ABS SQRT DIV"),
    ],
)
def test_cheaper_operators(build, left):
    assert kinds(after(cheaper_operators.rules, build)) == left


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda b, x: b.clip(x, 0, 6), "RELU6"),
        (lambda b, x: b.clip(x, 0, 5), "RELU MINIMUM"),
        (lambda b, x: b.div(b.mul(x, b.clip(b.add(x, 3), 0, 6)), 6), "HARD_SWISH"),
        (lambda b, x: b.mul(b.mul(x, 0.5), b.add(b.emit("ERF", b.div(x, math.sqrt(2))), 1)), "GELU"),
        (lambda b, x: b.emit("RELU", dense(b, x)), "FULLY_CONNECTED+RELU"),
        (lambda b, x: b.emit("RELU", dense(b, x, activation="RELU6")), "FULLY_CONNECTED+RELU6 RELU"),
    ],
)
def test_activations(build, left):
    graph = after(Rules(simplify.rules, activation_fusion.recognize), build)
    rewrite(graph, activation_fusion.fuse)
    assert kinds(graph) == left


def test_a_scale_and_a_shift_go_into_the_layer_before_them():
    [layer] = after(weight_folding.after_layers(Rounding.NOTHING), lambda b, x: b.add(b.mul(dense(b, x), 2), 3)).ops
    assert [value.scalar for value in layer.inputs[1:]] == [2, 3]


@pytest.mark.parametrize(("shift", "left"), [(1, "TANH FULLY_CONNECTED"), (1000, "TANH ADD FULLY_CONNECTED")])
def test_a_shift_goes_into_the_next_layer_unless_that_costs_digits(shift, left):
    rules = weight_folding.before_layers(Rounding.NOTHING)
    assert kinds(after(rules, lambda b, x: dense(b, b.add(b.emit("TANH", x), shift)))) == left


@pytest.mark.parametrize(("amounts", "left"), [((1, 1), "CONV_2D"), ((2, 0), "PAD CONV_2D")])
def test_padding_becomes_same(amounts, left):
    def build(b, x):
        padded, attrs = b.pad(x, [(0, 0), amounts, amounts, (0, 0)]), {"strides": (1, 1), "dilations": (1, 1)}
        return b.emit("CONV_2D", padded, ones(b, 1, 3, 3, 1), ones(b, 1), padding="VALID", **attrs)

    assert kinds(after(pad_folding.rules, build, (1, 5, 5, 1))) == left


def test_reshapes_sink_until_they_cancel():
    rules = Rules(simplify.rules, reshape_sinking.rules)
    graph = after(rules, lambda b, x: b.reshape(b.emit("TANH", dense(b, b.reshape(x, [6, 4]))), x.shape), (2, 3, 4))
    assert kinds(graph) == "FULLY_CONNECTED TANH"


def test_transposes_cancel_across_elementwise_operators():
    graph = after(choose_layouts, lambda b, x: b.transpose(b.emit("TANH", b.transpose(x, (1, 0))), (1, 0)))
    assert kinds(graph) == "TANH"


def test_duplicates_merge_and_keep_their_tags():
    graph = after(merge_duplicates, lambda b, x: b.add(b.mul(x, 2), b.tagged(b.mul(x, 2), "wraps_indices")))
    assert kinds(graph) == "MUL ADD" and graph.ops[0].tags == ("wraps_indices",)


def test_repeated_keys_are_not_copied():
    def build(b, x):
        keys = b.reshape(b.broadcast_to(b.unsqueeze(b.slice(x, 0, 0, 2), 1), (2, 2, 3, 3)), x.shape)
        return b.matmul(x, keys)

    assert "BROADCAST_TO" not in kinds(after(attention.head_rules, build, (4, 3, 3)))


@pytest.mark.parametrize("is_centred", [False, True])
def test_an_rms_norm_is_fused_and_a_layer_norm_is_not(is_centred):
    def build(b, x):
        x = b.sub(x, b.reduce("MEAN", x, [2])) if is_centred else x
        return b.mul(b.mul(x, b.emit("RSQRT", b.add(b.reduce("MEAN", b.mul(x, x), [2]), 1e-5))), 2)

    graph = after(lambda graph: fuse_norms(graph, ["RMS_NORM"]), build, (1, 2, 4))
    assert kinds(graph) == ("MEAN SUB MUL MEAN ADD RSQRT MUL MUL" if is_centred else "RMS_NORM")


def test_a_loop_keeps_only_the_state_that_is_needed():
    def step(b, count, first, second, dead):
        return [b.add(count, 1), b.emit("SIN", second), b.emit("COS", second), b.emit("EXP", dead)]

    def build(b, x):
        return control_flow.loop(b, [b.constant(0, INT32), x, x, x], lambda b, count, *_: b.less(count, 3), step)[1]

    assert kinds(after(prune_subgraphs, build)) == "WHILE LESS ADD SIN COS"


def masked_softmax(b, x):
    return b.emit("SOFTMAX", b.select(b.less(x, 0), -math.inf, x))


def has_infinity(graph):
    return any(value.scalar == -math.inf for op in graph.all_ops() for value in op.inputs)


def test_a_mask_loses_its_infinity():
    assert not has_infinity(after(make_masks_finite, masked_softmax))


def test_a_mask_in_a_branch_keeps_the_nan_that_is_tested_after_it():
    def build(b, x):
        [y] = control_flow.branch(b, b.graph.add_input(BOOL, ()), lambda b: [masked_softmax(b, x)], lambda b: [x])
        return b.binary("NOT_EQUAL", y, y)

    assert has_infinity(after(make_masks_finite, build))


def test_a_dynamic_dimension_is_read_from_the_first_tensor_that_has_it():
    graph = after(compute_sizes, lambda b, x: b.pad(x, [(0, x.shape[0] - 1)]), (dims.symbol(),))
    assert kinds(graph) == "SHAPE SUB CONCATENATION RESHAPE PAD"


@pytest.mark.parametrize("may_compare", [False, True])
@pytest.mark.parametrize("sizes", [(0, 1), (1, 5), (4, 4), (7, 1)])
def test_emitted_dimensions_fold_to_their_values(sizes, may_compare):
    b, m, n = Builder(Graph()), dims.symbol(), dims.symbol()
    known = {m.atom: sizes[0], n.atom: sizes[1]}

    def tensor_of(part):
        return b.sizes([dims.evaluate(part, known)])

    for dim in (2 * m * n - n - 3, -m, m // n, dims.maximum(m, n), dims.broadcast(m, n), dims.if_negative(m - n, m, 3)):
        assert emit_dim(b, dim, tensor_of, may_compare=may_compare).scalar == dims.evaluate(dim, known)
