"""onnxruntime's Attention and MultiHeadAttention."""

import numpy as np
import pytest

from helpers.checks import Fed, assert_same, check, floats, refusal, run_onnx
from helpers.foreign_models import check_microsoft, converted_results, microsoft

X, WEIGHTS, BIAS = floats(2, 3, 8), floats(8, 24) / 3, floats(24)


def masks(total):
    flags = np.random.default_rng(0).integers(0, 2, (2, 3, total), np.int32)
    flags[..., 0] = 1
    return [None, *map(np.int32, ([total, 2], [total, 2, 1, 0], flags[:, 0], flags))]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", masks(5))
def test_attention_with_a_past(mask, unidirectional):
    arguments = WEIGHTS, BIAS, mask if mask is None else Fed(mask), Fed(floats(2, 2, 2, 2, 4))
    check_microsoft("Attention", X, *arguments, num_heads=2, unidirectional=unidirectional, outputs=2)


def test_attention_of_dynamic_dimensions():
    def model(batch, count, mask):
        arguments = Fed(floats(batch, count, 8), (0, 1)), WEIGHTS, BIAS, Fed(np.int32(mask), (0,))
        return microsoft("Attention", *arguments, num_heads=2, mask_filter_value=-2.0)

    check(model(1, 1, [1])[0], model(2, 3, [3, 1])[1], model(1, 4, [3, 1])[1], model(1, 1, [1])[1])


def test_attention_with_wider_values_and_a_bias_of_the_scores():
    arguments = floats(8, 28) / 3, floats(28), None, None, Fed(floats(1, 2, 3, 3))
    check_microsoft("Attention", X, *arguments, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.3)


@pytest.mark.parametrize("name", ["do_rotary", "past_present_share_buffer"])
def test_what_only_gpus_run_is_refused(name):
    assert name in refusal(microsoft("Attention", X, WEIGHTS, BIAS, num_heads=2, **{name: 1})[0])


@pytest.mark.parametrize("mask", [*masks(5)[:2], *masks(5)[3:], np.int32([5, 2, 0, 3, 6, 0, 5, 10])])
def test_cross_attention(mask):
    key, value = Fed(floats(2, 5, 8)), Fed(floats(2, 5, 12))
    arguments = key, value, floats(28), mask if mask is None else Fed(mask), Fed(floats(2, 1, 3, 5))
    check_microsoft("MultiHeadAttention", X, *arguments, num_heads=2, mask_filter_value=-3.0, scale=0.4)


def test_cross_attention_from_a_cache():
    check_microsoft(
        "MultiHeadAttention", X, Fed(floats(2, 2, 5, 4)), Fed(floats(2, 2, 5, 4, seed=1)), BIAS, num_heads=2
    )


@pytest.mark.parametrize("attributes", [{"unidirectional": 1, "outputs": 3}, {"outputs": 4}])
def test_a_decoder_step_with_any_cache(attributes):
    def step(count, past):
        new = [Fed(floats(2, count, 8, seed=seed), (1,)) for seed in range(3)]
        cache = [Fed(floats(2, 2, past, 4, seed=seed), (2,)) for seed in range(2)]
        return microsoft("MultiHeadAttention", *new, BIAS, None, None, *cache, num_heads=2, **attributes)

    check(step(1, 1)[0], *(step(*sizes)[1] for sizes in [(3, 0), (1, 3), (2, 4)]))


@pytest.mark.parametrize("together", [2, 3])
def test_packed_inputs(together, tmp_path):
    """onnxruntime unpacks only on GPUs."""
    parts = [floats(2, 3, 8, seed=seed) for seed in range(3)]
    packed = np.stack([part.reshape(2, 3, 2, 4) for part in parts[-together:]], 3)
    model, feeds = microsoft("MultiHeadAttention", *map(Fed, [*parts[:-together], packed]), num_heads=2)
    want = run_onnx(*microsoft("MultiHeadAttention", *map(Fed, parts), num_heads=2))
    assert_same(converted_results(model, feeds, tmp_path), want)
