"""Scatters of one box are one operator, and those that only look like it stay right."""

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, parse

DUS = "DYNAMIC_UPDATE_SLICE"
CACHE = floats(1, 2, 6, 3)


@pytest.mark.parametrize(
    ("mode", "start", "count", "is_slab"), [("linear", 4, 2, 1), ("circular", 8, 1, 1), ("circular", 5, 2, 0)]
)
def test_tensor_scatter(mode, start, count, is_slab):
    operands = CACHE, Fed(floats(1, 2, count, 3)), Fed(np.int64([start]))
    assert check_op("TensorScatter", *operands, mode=mode, opset=24)[DUS] == is_slab


@pytest.mark.parametrize(("rows", "is_slab"), [([2, 3], 1), ([-2, -1], 1), ([3, 2], 0), ([1, 3], 0), ([-1, 0], 0)])
def test_constant_indices(rows, is_slab):
    indices = np.stack(np.meshgrid([0], [0, 1], rows, indexing="ij"), -1)
    model = parse("(float[1,2,6,3] x, float[1,2,2,3] u) => (y) { y = ScatterND(x, indices, u) }", indices=indices)
    assert check(model)[DUS] == is_slab


@pytest.mark.parametrize(
    ("count", "start", "is_slab"), [(1, "Identity(at)", 1), (2, "Identity(at)", 0), (2, "Max(at, zero)", 1)]
)
def test_a_position_that_is_known_at_run_time(count, start, is_slab):
    model = parse(
        f"""(float[1,2,6,3] x, float[1,2,{count},3] u, int64[1] at) => (y) {{
            start = {start}
            rows = Add(start, steps)  column = Expand(rows, shape)
            indices = Concat <axis = -1> (leading, column)
            y = ScatterND(x, indices, u)
        }}""",
        zero=np.int64(0),
        steps=np.arange(count)[:, None],
        shape=np.int64([1, 2, count, 1]),
        leading=np.moveaxis(np.indices((1, 2, count))[:2], 0, -1),
    )
    feeds = [{"x": CACHE, "u": floats(1, 2, count, 3), "at": np.int64([at])} for at in (0, 4, -1)]
    assert check(model, *feeds)[DUS] == is_slab
