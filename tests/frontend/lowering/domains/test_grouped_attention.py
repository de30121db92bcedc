"""onnxruntime's GroupQueryAttention and RotaryEmbedding."""

import numpy as np
import pytest

from helpers.checks import Fed, assert_same, check, floats, refusal, run_onnx
from helpers.foreign_models import check_microsoft, converted_results, microsoft

HEADS = {"num_heads": 4, "kv_num_heads": 2}
WIDTH = 16
TABLES = floats(20, 8), floats(20, 8, seed=1)
# A case lists the new tokens, the length of the past tensors, and each batch's number of tokens after the step.
STEPS = {
    "prompt": (3, 0, [3, 3]),
    "padded prompt": (4, 0, [4, 2]),
    "token": (1, 4, [5]),
    "tokens of unequal pasts": (1, 4, [5, 3]),
    "second prompt": (3, 4, [7]),
    "prompt into a long buffer": (3, 8, [3, 2]),
    "token into a long buffer": (1, 8, [4, 6]),
}


def step(name, *more, packed=False, is_open=False, outputs=3, query=None, key=None, **attributes):
    count, past, ends = STEPS[name]
    batch = len(ends)
    widths = [8, 0, 0] if packed else [4, 2, 2]
    new = [floats(batch, count, n * WIDTH, seed=seed) if n else None for seed, n in enumerate(widths)]
    new[:2] = [made if given is None else given for given, made in zip((query, key), new, strict=False)]
    arguments = [None if x is None else Fed(x, (0, 1) * is_open) for x in new]
    arguments += [Fed(floats(batch, 2, past, WIDTH, seed=seed), (0, 2, 3) * is_open) for seed in (3, 4)]
    total = np.int32(max(ends))
    arguments += [Fed(np.int32(ends) - 1, (0,) * is_open), Fed(total) if is_open else total]
    return microsoft("GroupQueryAttention", *arguments, *more, outputs=outputs, **HEADS | attributes)


@pytest.mark.parametrize("name", STEPS)
def test_steps_of_fixed_sizes(name):
    counts = check(*step(name, *TABLES, do_rotary=1))
    assert not counts["TILE"] and not counts["BROADCAST_TO"]


@pytest.mark.parametrize("packed", [False, True])
def test_one_file_takes_every_step(packed):
    steps = [step(name, *TABLES, packed=packed, is_open=True, do_rotary=1) for name in STEPS]
    check(steps[0][0], *(feeds for _, feeds in steps))


@pytest.mark.parametrize("name", ["prompt", "padded prompt", "second prompt", "token into a long buffer"])
@pytest.mark.parametrize(
    ("more", "attributes"),
    [
        ([], {"scale": 0.3, "softcap": 1.5}),
        ([], {"local_window_size": 2, "qk_output": 2, "outputs": 4}),
        ([], {"local_window_size": 2}),
        ([], {"smooth_softmax": 1}),
        ([], {"causal": 0}),
        ([], {"qk_output": 1, "outputs": 4, "softcap": 2.0}),
        ([], {"qk_output": 2, "outputs": 4}),
        (TABLES, {"do_rotary": 1, "rotary_interleaved": 1}),
        ([None, None, None, None, floats(4)], {}),
    ],
)
def test_attributes(name, more, attributes):
    check(*step(name, *more, **attributes))


@pytest.mark.parametrize("name", ["prompt", "second prompt", "token into a long buffer"])
def test_positions_and_bias(name):
    count, _, ends = STEPS[name]
    ids = np.random.default_rng(0).integers(0, 12, (len(ends), count))
    check(*step(name, *TABLES, Fed(ids), Fed(floats(len(ends), 1, count, max(ends))), do_rotary=1, softcap=2.0))


def test_one_file_with_a_window_takes_every_step():
    steps = [step(name, is_open=True, local_window_size=2) for name in STEPS]
    check(steps[0][0], *(feeds for _, feeds in steps))


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_bias_that_hides_padding_on_the_left(fill):
    bias = np.zeros((2, 1, 3, 3), np.float32)
    bias[1, ..., :2] = fill
    check(*step("prompt", None, None, None, Fed(bias)))


@pytest.mark.parametrize("own", ["q_norm_epsilon", "k_norm_epsilon"])
def test_heads_are_normalized_before_they_turn(own, tmp_path):
    """onnxruntime has that only for GPUs, so it gets heads that are normalized already."""
    weights = floats(WIDTH), floats(WIDTH, seed=1)
    model, feeds = step("token", *TABLES, *[None] * 5, *weights, do_rotary=1, qk_norm_epsilon=0.5, **{own: 0.1})

    def normalized(x, weight, epsilon):
        heads = x.reshape(-1, WIDTH)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weight).reshape(x.shape)

    epsilons = (0.1, 0.5) if own == "q_norm_epsilon" else (0.5, 0.1)
    query, key = map(normalized, (feeds["x0"], feeds["x1"]), weights, epsilons)
    want = run_onnx(*step("token", *TABLES, query=query, key=key, do_rotary=1))
    assert_same(converted_results(model, feeds, tmp_path), want)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ({"sliding_window_cache": 1}, "sliding_window_cache"),
        ({"kv_num_heads": 3}, "4 heads do not make 3 groups"),
        ({"num_heads": None}, "'num_heads' is missing"),
        ({"num_heads": "four"}, "'num_heads' has the wrong type"),
        ({"do_rotary": 1}, "needs two tables"),
    ],
)
def test_refusals_name_their_cause(attributes, words):
    assert words in refusal(step("token", **attributes)[0])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "ids", "attributes"),
    [
        (Fed(floats(2, 3, 32), (0, 1)), Fed(np.int64([[0, 1, 2], [8, 3, 3]]), (0, 1)), {}),
        (floats(2, 4, 3, 16), Fed(np.int64([5])), {}),
        (floats(2, 3, 48), Fed(np.int64([2])), {"num_heads": 2, "rotary_embedding_dim": 16, "is_packed_batching": 1}),
    ],
)
def test_rotary_embedding(x, ids, attributes, interleaved):
    check_microsoft("RotaryEmbedding", x, ids, *TABLES, interleaved=interleaved, **attributes)
