"""Reductions, running totals and losses."""

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, refusal, single

KINDS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
REDUCTIONS = [f"Reduce{kind}" for kind in KINDS]


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reduction(op):
    x = floats(2, 3, 4, low=0.5, high=2)
    check_op(op, x, opset=11, axes=[-1, 0], keepdims=0)
    check_op(op, Fed(x, (0, 1)), np.int64([1]))
    check_op(op, x, keepdims=0)
    check_op(op, x, np.int64([]), noop_with_empty_axes=1)


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("axis", [0, 1])
def test_reduction_of_an_empty_tensor(op, axis):
    check_op(op, floats(2, 0, 3), np.int64([axis]), keepdims=axis)


@pytest.mark.parametrize("op", [op for op in REDUCTIONS if "Log" not in op])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_reduction_of_integers(op, dtype):
    check_op(op, Fed(np.array([[-7, 2, 1], [5, 6, 9]], dtype), (1,)), np.int64([1]))


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_reduction_of_booleans(op):
    check_op(op, np.array([[True, True], [True, False], [False, False]]), np.int64([1]))


def test_log_sum_exp_does_not_overflow():
    check_op("ReduceLogSumExp", np.float32([[1000, 999], [-1000, -1001], [-np.inf, 3]]), np.int64([1]))


def test_axes_known_only_at_run_time_are_refused():
    assert "axes must be constant" in refusal(single("ReduceSum", floats(2, 3), Fed(np.int64([1])))[0])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("axis", "keepdims", "last"), [(0, 1, 0), (-1, 0, 1), (1, 1, 1)])
def test_index_of_extreme_among_ties(op, axis, keepdims, last):
    check_op(op, Fed(floats(3, 5, 6).round(), (1,)), axis=axis, keepdims=keepdims, select_last_index=last)


@pytest.mark.parametrize("op", ["CumSum", "CumProd"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_total(op, exclusive, reverse):
    attributes = {"exclusive": exclusive, "reverse": reverse, "opset": 26}
    check_op(op, np.int64([[2, -3, 5, 0, 4]]), np.int32(-1), **attributes)
    model, feeds = single(op, Fed(floats(2, 9, 3), (1,)), np.int64(1), **attributes)
    check(model, feeds, {"x0": floats(2, 1, 3)}, {"x0": floats(2, 4, 3)})


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss(op, reduction):
    x, labels = Fed(floats(2, 4, 3), (0,)), np.int64([[0, 3, 1], [2, 2, 0]])
    check_op(op, x, Fed(labels, (0,)), reduction=reduction)
    weights = floats(4, low=1, high=2)
    check_op(op, x, Fed(np.where(labels == 2, -100, labels)), weights, reduction=reduction, ignore_index=-100)
