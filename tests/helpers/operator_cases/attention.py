"""Cases of onnxruntime's attention operators, on batches that are padded on either side."""

import numpy as np

from helpers.checks import Fed
from helpers.operator_cases.drawing import Case, cases

HEADS, WIDTH = 2, 4
HIDDEN = HEADS * WIDTH
LOWEST = float(np.finfo(np.float32).min)


def fed(array):
    return None if array is None else Fed(array)


def padding_mask(draw, batch, count, total, forms=("ends", "ends and starts", "keys", "pairs")):
    """A row may be padded on the left, on the right, on both sides, or be empty."""
    ends = draw.integers(draw.one_of(0, 1, total), total, batch)
    starts = draw.integers(0, total - 1, batch) * draw.one_of(0, 1, 1)
    seen = (np.arange(total) >= starts[:, None]) & (np.arange(total) < ends[:, None])
    masks = {
        "ends": ends,
        "ends and starts": np.concatenate([ends, starts]),
        "ends and offsets": np.concatenate([ends, np.arange(batch + 1) * count, np.arange(batch + 1) * total]),
        "keys": seen,
        "pairs": seen[:, None] * draw.integers(0, 3, batch, count, total),
    }
    form = draw.one_of(None, *forms)
    return form and Fed(np.int32(masks[form]))


def score_bias(draw, batch, heads, count, total):
    """A bias may hide the padding on the left, or be large enough to overcome a mask that only lowers a score."""
    bias = draw.floats(draw.one_of(1, batch), draw.one_of(1, heads), count, total)
    is_padding = np.arange(total) < draw.integers(0, total - 1, len(bias), 1, 1, 1)
    left_padded = np.where(is_padding, np.float32(draw.one_of(-10000, LOWEST, -np.inf)), bias)
    return fed(draw.maybe(bias, left_padded, np.round(bias * 100) * 400))


def score_settings(draw):
    return {
        "num_heads": HEADS,
        "scale": draw.maybe(0.0, 0.3),
        "unidirectional": draw.flag(),
        "mask_filter_value": draw.maybe(-2.0, -1e9, LOWEST),
    }


def near_the_filter(mask):
    """Where every key that a query sees has lost 10,000, the scores are rounded to a thousandth."""
    return 1e-3 if mask else 1e-5


@cases("com.microsoft::Attention", count=30)
def attention(draw, _):
    batch, count, past = draw.one_of(1, 3), draw.one_of(1, 4), draw.one_of(0, 0, 2)
    sizes = None if past else draw.maybe([HIDDEN] * 3, [HIDDEN, HIDDEN, 12])
    columns = sum(sizes or [HIDDEN] * 3)
    mask = padding_mask(draw, batch, count, past + count)
    cache = Fed(draw.floats(2, batch, HEADS, past, WIDTH)) if past else None
    bias = None if past else score_bias(draw, batch, HEADS, count, count)
    arguments = (
        draw.floats(batch, count, 6),
        draw.floats(6, columns, scale=0.4),
        draw.floats(columns),
        mask,
        cache,
        bias,
    )
    settings = score_settings(draw) | {"qkv_hidden_sizes": sizes, "rotary_embedding_dim": draw.rarely(32)}
    return Case(*arguments, outputs=2 if past else 1, tolerance=near_the_filter(mask or bias), **settings)


@cases("com.microsoft::QAttention", count=12)
def quantized_attention(draw, _):
    batch, count, past = draw.one_of(1, 3), draw.one_of(1, 4), draw.one_of(0, 2)
    dtype, columns = draw.one_of(np.uint8, np.int8), draw.one_of((), (3 * HIDDEN,))
    mask = padding_mask(draw, batch, count, past + count)
    x, weights = draw.codes(np.uint8, batch, count, 6), draw.codes(dtype, 6, 3 * HIDDEN) // 2
    scales = np.float32(0.005), np.abs(draw.floats(*columns, scale=0.005))
    zero_points = draw.maybe(np.uint8(120)), draw.maybe(draw.codes(dtype, *columns) // 2)
    cache = Fed(draw.floats(2, batch, HEADS, past, WIDTH)) if past else None
    arguments = x, weights, draw.floats(3 * HIDDEN), *scales, mask, *zero_points, cache
    return Case(*arguments, outputs=2 if past else 1, tolerance=near_the_filter(mask), **score_settings(draw))


@cases("com.microsoft::MultiHeadAttention", count=40)
def multi_head_attention(draw, _):
    batch, count = draw.one_of(1, 3), draw.one_of(1, 4)
    kind = draw.one_of("self", "cross", "cached cross", "decoder")
    past, new = (draw.one_of(0, 2), count) if kind == "decoder" else (0, count if kind == "self" else draw.one_of(2, 5))
    wider = draw.one_of(1, 2) if kind in ("self", "cross") else 1
    shapes = [(batch, new, HIDDEN), (batch, new, HIDDEN * wider)]
    key, value = (Fed(draw.floats(*((batch, HEADS, new, WIDTH) if kind == "cached cross" else s))) for s in shapes)
    mask = padding_mask(draw, batch, count, past + new, ("ends", "ends and offsets", "keys", "keys", "pairs"))
    cache = [Fed(draw.floats(batch, HEADS, past, WIDTH)) for _ in range(2)] if kind == "decoder" else []
    bias = score_bias(draw, batch, HEADS, count, past + new)
    arguments = draw.floats(batch, count, HIDDEN), key, value, draw.maybe(draw.floats(HIDDEN * (2 + wider))), mask, bias
    outputs = draw.one_of(3, 4) if cache else draw.one_of(1, 3) if kind != "cached cross" and wider == 1 else 1
    return Case(*arguments, *cache, outputs=outputs, tolerance=near_the_filter(mask or bias), **score_settings(draw))


def grouped_step(draw):
    """Return the number of new tokens, the length of the past tensors, and each row's tokens after the step."""
    batch = draw.one_of(1, 3)
    kind = draw.one_of("prompt", "token", "second prompt")
    count, before = {"prompt": (5, 0), "token": (1, 4), "second prompt": (3, 4)}[kind]
    ends = [before + count] + ([] if kind == "second prompt" else draw.integers(1, before + count, batch - 1).tolist())
    return count, draw.one_of(before, 9), draw.rng.permutation(ends)


@cases("com.microsoft::GroupQueryAttention", count=50)
def group_query_attention(draw, _):
    heads, groups, width = 4, draw.one_of(1, 2, 4), draw.one_of(16, 32)
    count, capacity, ends = grouped_step(draw)
    batch, total = len(ends), int(ends.max())
    widths = draw.one_of([heads, groups, groups], [heads + 2 * groups, 0, 0])
    new = [Fed(draw.floats(batch, count, each * width)) if each else None for each in widths]
    cache = [Fed(draw.floats(batch, groups, capacity, width)) if capacity or total > count else None for _ in range(2)]
    turns = draw.flag()
    tables = [draw.floats(12, 8) if turns else None for _ in range(2)]
    positions = fed(draw.maybe(draw.integers(0, 6, batch, count))) if turns else None
    bias, sink = score_bias(draw, batch, heads, count, total), draw.rarely(draw.floats(heads))
    causal, scores = draw.one_of(None, 1, 0), draw.maybe(0, 1, 2)
    settings = {
        "num_heads": heads,
        "kv_num_heads": groups,
        "causal": causal,
        "local_window_size": draw.maybe(-1) if causal == 0 else draw.maybe(1, 2, 3, 100),
        "do_rotary": turns,
        "rotary_interleaved": draw.flag(),
        "scale": draw.maybe(0.0, 0.3),
        "softcap": draw.rarely(1.5),
        "smooth_softmax": draw.maybe(0, 1),
        "qk_output": scores,
    }
    arguments = *new, *cache, Fed(np.int32(ends - 1)), draw.one_of(np.int32(total), Fed(np.int32(total)))
    return Case(
        *arguments,
        *tables,
        positions,
        bias,
        sink,
        outputs=4 if scores else 3,
        tolerance=near_the_filter(bias),
        **settings,
    )


@cases("com.microsoft::RotaryEmbedding", count=20)
def rotary_embedding(draw, _):
    """The tables have a column for each turned pair, or for each pair of the head."""
    turned = draw.maybe(4, 8, 16)
    x = draw.floats(*draw.one_of((2, 3, 32), (2, 2, 3, 16)))
    positions = draw.one_of(draw.integers(0, 9, 2, 3), draw.integers(0, 6, 1), draw.integers(0, 6))
    columns = draw.one_of(8, (turned or 16) // 2)
    tables = [draw.one_of(table, Fed(table)) for table in draw.floats(2, 10, columns)]
    settings = {"rotary_embedding_dim": turned, "num_heads": 2 if turned else draw.maybe(2), "scale": draw.rarely(1.0)}
    return Case(x, Fed(positions), *tables, interleaved=draw.flag(), is_packed_batching=draw.flag(), **settings)
