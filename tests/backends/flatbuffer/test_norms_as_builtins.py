"""A finished Circle file's norms run on LiteRT, also with a dynamic dimension or a fused activation."""

import pytest

from helpers.checks import check, floats, parse


@pytest.mark.parametrize("sizes", [(5,), (3, 5)])
def test_an_instance_norm_with_a_dynamic_batch_and_a_relu(sizes):
    text = f"(float[N,4,{','.join(map(str, sizes))}] x) => (y) {{ n = InstanceNormalization(x, g, b)  y = Relu(n) }}"
    feeds = [{"x": floats(batch, 4, *sizes)} for batch in (1, 3)]
    assert check(parse(text, g=floats(4), b=floats(4, seed=1)), *feeds, suffix=".circle")["INSTANCE_NORM"] == 1
