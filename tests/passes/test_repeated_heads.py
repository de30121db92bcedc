"""Keys and values that an exporter repeats for several heads are not copied."""

import numpy as np
import pytest

from helpers.checks import check, feeds_for, parse


def attention(batch, length, repeat, side_by_side=True):
    axis, sizes = ([2], [1, 1, 3, 1, 1]) if side_by_side else ([1], [1, 3, 1, 1, 1])
    text = f"""(float[{batch},6,2,4] q, float[{batch},2,{length},4] k) => (y) {{
        first = Shape<end = 1>(k)  last = Shape<start = 2>(k)  shape = Concat<axis = 0>(first, heads, last)
        k1 = Unsqueeze(k, axis)  k2 = {repeat}(k1, sizes)  k3 = Reshape(k2, shape)
        v = Neg(k)  v1 = Unsqueeze(v, axis)  v2 = {repeat}(v1, sizes)  v3 = Reshape(v2, shape)
        t = Transpose<perm = [0, 1, 3, 2]>(k3)  scaled = Mul(t, factor)  s = MatMul(q, scaled)
        p = Softmax(s)  y = MatMul(p, v3)
    }}"""
    return parse(text, axis=axis, sizes=sizes, heads=[6], factor=np.float32(0.5))


@pytest.mark.parametrize("repeat", ["Expand", "Tile"])
@pytest.mark.parametrize(("batch", "length"), [(2, 5), (1, "T")])
def test_queries_are_grouped_instead(batch, length, repeat):
    model = attention(batch, length, repeat)
    operators = check(model, feeds_for(model, T=7), feeds_for(model, T=1))
    assert not operators["BROADCAST_TO"] + operators["TILE"]


def test_heads_that_are_repeated_as_a_whole_stay_right():
    check(attention(2, 5, "Expand", side_by_side=False))
