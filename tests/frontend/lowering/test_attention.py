"""Attention, linear attention and rotary embeddings."""

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, refusal, single

QUERY, KEY, VALUE = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
HIDING = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)


@pytest.mark.parametrize("dynamic_axes", [(), (0, 2)])
@pytest.mark.parametrize(
    ("more", "attributes"),
    [
        ([], {"scale": 0.2}),
        ([], {"is_causal": 1}),
        ([Fed(floats(2, 1, 3, 5))], {"softcap": 1.5}),
        ([Fed(HIDING)], {"is_causal": 1}),
        ([np.float32(np.where(HIDING, 1, -np.inf))], {}),
        ([None, None, None, Fed(np.int64([2, 4]))], {"is_causal": 1}),
    ],
)
def test_attention(more, attributes, dynamic_axes):
    check_op("Attention", *(Fed(x, dynamic_axes) for x in (QUERY, KEY, VALUE)), *more, opset=24, **attributes)


@pytest.mark.parametrize("right", [-1, 1])
def test_sliding_window(right):
    check_op("Attention", QUERY, Fed(KEY), Fed(VALUE), left_window_size=1, right_window_size=right, opset=25)


def with_scores(mode, softcap):
    arguments = Fed(KEY), Fed(VALUE), Fed(floats(3, 7)), Fed(floats(2, 2, 2, 8)), Fed(floats(2, 2, 2, 6))
    return single("Attention", QUERY, *arguments, softcap=softcap, qk_matmul_output_mode=mode, outputs=4, opset=23)


@pytest.mark.parametrize(("mode", "softcap"), [(0, 2.0), (2, 0.0), (3, 0.0)])
def test_stages_of_the_scores(mode, softcap):
    check(*with_scores(mode, softcap))


@pytest.mark.parametrize(("mode", "softcap"), [(1, 0.0), (2, 2.0), (3, 2.0)])
def test_stages_with_two_published_meanings_are_refused(mode, softcap):
    assert "qk_matmul_output" in refusal(with_scores(mode, softcap)[0])


def test_a_decoder_step_with_any_cache():
    def step(length, past):
        shapes = [(1, length, 16), (1, length, 8), (1, length, 8), None, (1, 2, past, 4), (1, 2, past, 4)]
        arrays = [shape and floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        arguments = [None if x is None else Fed(x, (x.ndim - 2,)) for x in arrays]
        return single("Attention", *arguments, q_num_heads=4, kv_num_heads=2, is_causal=1, outputs=3, opset=23)

    check(step(1, 1)[0], *(step(*sizes)[1] for sizes in [(3, 0), (1, 3), (2, 4)]))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "tables", "ids", "attributes"),
    [
        (Fed(QUERY, (0, 2)), (9, 4), Fed(np.int64([[0, 1, 2], [8, 3, 3]]), (0, 1)), {}),
        (floats(2, 3, 16), (2, 3, 2), None, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(x, tables, ids, attributes, interleaved):
    cos, sin = floats(*tables), floats(*tables, seed=1)
    check_op("RotaryEmbedding", x, cos, sin, ids, interleaved=interleaved, opset=23, **attributes)


@pytest.mark.parametrize(("length", "dynamic_axes"), [(1, ()), (3, ()), (3, (0, 1))])
@pytest.mark.parametrize(
    ("rule", "decays", "rates"), [("linear", 0, 0), ("gated", 8, 0), ("delta", 0, 1), ("gated_delta", 2, 2)]
)
def test_linear_attention(rule, decays, rates, length, dynamic_axes):
    query, key, value, decay, beta = (
        Fed(floats(2, length, width, seed=seed) / 2, dynamic_axes) if width else None
        for seed, width in enumerate([16, 8, 6, decays, rates])
    )
    arguments = query, key, value, Fed(floats(2, 2, 4, 3)) if decays else None, decay, beta
    check_op("LinearAttention", *arguments, q_num_heads=4, kv_num_heads=2, update_rule=rule, outputs=2, opset=27)
