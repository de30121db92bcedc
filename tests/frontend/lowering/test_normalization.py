"""Normalizations, softmax and dropout."""

import numpy as np
import pytest

from helpers.checks import Fed, check_op, floats, refusal, single

X = floats(2, 4, 3, 5) * 3 + 1
STATISTICS = [floats(4, seed=seed, low=0.5, high=2) for seed in range(4)]


@pytest.mark.parametrize("dynamic_axes", [(), (0, 2, 3)])
@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes"),
    [
        ("BatchNormalization", STATISTICS, {"epsilon": 0.1}),
        ("BatchNormalization", STATISTICS, {"training_mode": 1, "outputs": 3}),
        ("BatchNormalization", [floats(4, 3, 5, low=1, high=2)] * 4, {"spatial": 0, "opset": 7}),
        ("InstanceNormalization", STATISTICS[:2], {}),
        ("GroupNormalization", STATISTICS[:2], {"num_groups": 2}),
        ("LayerNormalization", [floats(5)], {}),
        ("LayerNormalization", [floats(3, 5), floats(3, 5, seed=1)], {"axis": 2, "outputs": 3}),
        ("RMSNormalization", [floats(3, 5)], {"axis": -2, "opset": 23}),
        ("MeanVarianceNormalization", [], {}),
        ("LpNormalization", [], {"axis": 1, "p": 1}),
        ("LRN", [], {"size": 3, "alpha": 0.3, "beta": 0.6, "bias": 1.5}),
        *[(op_type, [], {"opset": 11}) for op_type in ("Softmax", "LogSoftmax", "Hardmax")],
        *[(op_type, [], {"axis": 1}) for op_type in ("Softmax", "LogSoftmax", "Hardmax")],
        ("Dropout", [np.float32(0.5), np.False_], {"outputs": 2}),
    ],
)
def test_values(op_type, arguments, attributes, dynamic_axes):
    check_op(op_type, Fed(X, dynamic_axes), *arguments, **attributes)


def test_lp_normalization_of_zero_and_tiny_vectors():
    check_op("LpNormalization", np.float32([[0, 0], [3e-9, 4e-9], [3, 4]]))


def test_hardmax_takes_the_first_of_equals():
    check_op("Hardmax", np.float32([[1, 3, 3], [2, 2, 2]]))


def test_dropout_in_training_is_refused():
    assert "training mode" in refusal(single("Dropout", X, np.float32(0.5), np.True_)[0])
