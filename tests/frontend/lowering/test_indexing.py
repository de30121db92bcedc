"""Gathers and scatters by element and by tuple, and masks made of coordinates."""

import numpy as np
import pytest
from onnx import TensorProto

import encircle
from helpers.checks import Fed, check, check_op, floats, refusal, run_litert, single

REDUCTIONS = ["none", "add", "mul", "max", "min"]
constant_or_fed = pytest.mark.parametrize("given", [np.asarray, Fed, lambda array: Fed(array, (0,))])


def random_indices(size, *shape):
    """Return random indices, with negative ones and duplicates."""
    return np.random.default_rng(shape).integers(-size, size, shape)


@constant_or_fed
@pytest.mark.parametrize(("axis", "shape"), [(0, (5, 3, 2)), (-1, (2, 2, 7)), (1, (3, 0, 3))])
def test_gather_elements(given, axis, shape):
    check_op("GatherElements", Fed(floats(3, 3, 3), (1,)), given(random_indices(3, *shape)), axis=axis)


@constant_or_fed
@pytest.mark.parametrize(("batch_dims", "shape"), [(0, (2,)), (0, (4, 2, 3)), (1, (3, 5, 2)), (2, (3, 3, 1))])
def test_gather_nd(given, batch_dims, shape):
    indices = random_indices(3, *shape)
    check_op(
        "GatherND", Fed(floats(3, 3, 4, 2), (2,)), given(indices) if len(shape) > 1 else indices, batch_dims=batch_dims
    )


@constant_or_fed
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_elements(given, reduction):
    check_op(
        "ScatterElements",
        floats(3, 4),
        given(random_indices(4, 2, 7)),
        given(floats(2, 7)),
        axis=1,
        reduction=reduction,
    )


@constant_or_fed
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_scatter_nd(given, reduction, dtype):
    x, updates = (floats(2, 3, 4) * 5).astype(dtype), (floats(9, 4) * 5).astype(dtype)
    check_op("ScatterND", x, given(random_indices(2, 9, 2)), given(updates), reduction=reduction)


@constant_or_fed
def test_scatter_leaks_no_infinity_or_nan(given):
    x, updates = np.float32([np.nan, np.inf, 1, -np.inf, np.nan]), np.float32([3, -np.inf, 4])
    check_op("Scatter", Fed(x, (0,)), given(np.int64([0, 2, 1])), given(updates), opset=10)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_of_no_updates_at_run_time(reduction):
    model, feeds = single(
        "ScatterND", floats(3, 2), Fed(random_indices(3, 2, 1), (0,)), Fed(floats(2, 2), (0,)), reduction=reduction
    )
    check(model, feeds, feeds | {"x1": random_indices(3, 0, 1), "x2": floats(0, 2)})


@pytest.mark.parametrize(("dtype", "expected"), [("float32", [-4 / 3, 2, 3.5]), ("int32", [-2, 2, 3])])
def test_scatter_mean_counts_the_data_once(dtype, expected, tmp_path):
    x, updates = np.array([1, 2, 3], dtype), np.array([-2, 4, -3], dtype)
    model, feeds = single("ScatterElements", x, Fed(np.int64([0, -1, 0])), Fed(updates), reduction="mean", opset=29)
    encircle.convert(model, tmp_path / "m.tflite")
    np.testing.assert_allclose(run_litert(tmp_path / "m.tflite", feeds)[0], expected, rtol=1e-6)


def test_a_constant_index_outside_its_axis_is_refused():
    assert "index 3 is outside" in refusal(single("GatherND", floats(4, 3), np.int64([[0, 3]]))[0])


@pytest.mark.parametrize(("starts", "mode"), [(None, "linear"), ([0, 3], "linear"), ([4, 7], "circular")])
def test_tensor_scatter(starts, mode):
    cache, update = Fed(floats(2, 3, 5, 2), (0,)), Fed(floats(2, 3, 2, 2), (0, 2))
    check_op("TensorScatter", cache, update, starts and Fed(np.int64(starts), (0,)), mode=mode, opset=24)


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [None, np.int64(-1), np.int64(2**40), Fed(np.int64(2)), Fed(np.int64(-(2**40)))])
def test_trilu(upper, k):
    check_op("Trilu", Fed(np.where(floats(2, 3, 5) > 0, 2, -np.inf).astype(np.float32), (1,)), k, upper=upper)


@pytest.mark.parametrize("attributes", [{}, {"k": -1, "dtype": TensorProto.INT64}])
def test_eye_like(attributes):
    check_op("EyeLike", Fed(floats(4, 3), (0,)), **attributes)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("depth", [np.int64(3), Fed(np.int64([4]))])
def test_one_hot(axis, depth):
    check_op("OneHot", np.int64([[0, 2, -1], [-3, 9, -9]]), depth, Fed(np.float32([-1, 5])), axis=axis)
