#!/usr/bin/env python3
"""Writes a tiny seeded decoder and its tokenizer into a folder, as exporters do. Each letter is a token."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

TOKENS = [*map(chr, range(32, 127)), "<s>", "</s>"]
WIDTH, HEADS, GROUPS, SIZE, LAYERS, POSITIONS = 64, 4, 2, 16, 2, 256
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

START = """
    embedded = Gather(embedding, input_ids)
    count = Shape <start = 1> (input_ids)
    before = Shape <start = 2, end = 3> (past_0_k)
    total = Add(before, count)
    first = Squeeze(before)
    end = Squeeze(total)
    query_places = Range(first, end, one)
    query_column = Unsqueeze(query_places, axis_1)
    key_places = Range(zero, end, one)
    distance = Sub(query_column, key_places)
    is_past = GreaterOrEqual(distance, zero)
    is_near = Less(distance, window)
    is_real = Cast <to = 9> (attention_mask)
    is_in_reach = And(is_past, is_near)
    is_seen = And(is_in_reach, is_real)
    bias = Where(is_seen, nothing, lowest)
    lengths = ReduceSum <keepdims = 0> (attention_mask, axis_1)
    last = Sub(lengths, one)
    last_32 = Cast <to = 6> (last)
    total_32 = Cast <to = 6> (end)
"""
POSITIONING = {
    "rotary": "x_0 = Identity(embedded)",
    "learned": "placed = Gather(places, position_ids)  x_0 = Add(embedded, placed)",
}
HEADS_OF = """
    $_rows_# = Reshape($_flat_#, by_heads)
    $_heads_# = Transpose <perm = [0,2,1,3]> ($_rows_#)
"""
REPEATED = """
    $_apart_# = Unsqueeze(present_#_$, axis_2)
    $_twice_# = Expand($_apart_#, twice)
    $_all_# = Reshape($_twice_#, all_heads)
"""
ATTENTION = {
    "Concat": f"""
        present_#_k = Concat <axis = 2> (past_#_k, k_#)
        present_#_v = Concat <axis = 2> (past_#_v, v_heads_#)
        {REPEATED.replace("$", "k")} {REPEATED.replace("$", "v")}
        keys_# = Transpose <perm = [0,1,3,2]> (k_all_#)
        products_# = MatMul(q_#, keys_#)
        scores_# = Add(products_#, bias)
        weights_# = Softmax(scores_#)
        heads_# = MatMul(weights_#, v_all_#)
    """,
    "Attention": "heads_#, present_#_k, present_#_v = Attention(q_#, k_#, v_heads_#, is_seen, past_#_k, past_#_v)",
}
JOINED = """
    rows_# = Transpose <perm = [0,2,1,3]> (heads_#)
    attended_# = Reshape(rows_#, joined)
"""
GROUP_QUERY = """
    attended_#, present_#_k, present_#_v = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = WINDOW>
        (q_flat_#, k_flat_#, v_flat_#, past_#_k, past_#_v, last_32, total_32, cos, sin)
"""


def _layer(attention: str, positions: str) -> str:
    text = "normed_# = RMSNormalization(x_#, gain)" + "".join(f" {x}_flat_# = MatMul(normed_#, w{x}_#)" for x in "qkv")
    if attention == "GroupQueryAttention":
        text += GROUP_QUERY
    else:
        turn = "RotaryEmbedding($_heads_#, cos, sin, position_ids)" if positions == "rotary" else "Identity($_heads_#)"
        text += "".join(HEADS_OF.replace("$", x) for x in "qkv")
        text += "".join(f" $_# = {turn}".replace("$", x) for x in "qk") + f" {ATTENTION[attention]} {JOINED}"
    return text + " mixed_# = MatMul(attended_#, wo_#)  x_NEXT = Add(x_#, mixed_#)\n"


def decoder_text(attention: str = "Concat", positions: str = "rotary", window: int = -1) -> str:
    caches = [f"{layer}_{kind}" for layer in range(LAYERS) for kind in "kv"]
    inputs = ["int64[batch,count] input_ids", "int64[batch,total] attention_mask"]
    inputs += ["int64[batch,count] position_ids"] * (attention != "GroupQueryAttention")
    inputs += [f"float[batch,{GROUPS},past,{SIZE}] past_{cache}" for cache in caches]
    outputs = [f"float[batch,count,{len(TOKENS)}] logits"]
    outputs += [f"float[batch,{GROUPS},total,{SIZE}] present_{cache}" for cache in caches]
    layer = _layer(attention, positions).replace("WINDOW", str(window))
    layers = "".join(layer.replace("#", str(number)).replace("NEXT", str(number + 1)) for number in range(LAYERS))
    return f"""<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]>
        decoder ({", ".join(inputs)}) => ({", ".join(outputs)})
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] axis_1 = {{1}}, int64[1] axis_2 = {{2}},
         int64 window = {{{window if window > 0 else 2**30}}}, float nothing = {{0}}, float lowest = {{-3e38}},
         int64[4] by_heads = {{0,0,-1,{SIZE}}}, int64[5] twice = {{1,1,2,1,1}}, int64[3] joined = {{0,0,{WIDTH}}},
         int64[4] all_heads = {{0,{HEADS},-1,{SIZE}}}>
        {{ {START} {POSITIONING[positions]} {layers} logits = MatMul(x_{LAYERS}, head) }}"""


def example_decoder(text: str | None = None) -> onnx.ModelProto:
    shapes = {"embedding": (len(TOKENS), WIDTH), "places": (POSITIONS, WIDTH), "head": (WIDTH, len(TOKENS))}
    widths = {"q": WIDTH, "k": GROUPS * SIZE, "v": GROUPS * SIZE, "o": WIDTH}
    shapes |= {f"w{kind}_{layer}": (WIDTH, width) for kind, width in widths.items() for layer in range(LAYERS)}
    rng, angles = np.random.default_rng(0), np.arange(POSITIONS)[:, None] * 0.2 ** np.arange(SIZE // 2)
    weights = {
        name: rng.normal(0, 0.3 if name in ("embedding", "places") else 0.08, shape) for name, shape in shapes.items()
    }
    weights["head"][:, -2:] = 0  # so that it does not stop by itself
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.ones(WIDTH)}
    model = onnx.parser.parse_model(text or decoder_text())
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x.astype("f4"), name) for name, x in weights.items())
    return model


def write_example_decoder(folder: Path, text: str | None = None) -> Path:
    folder.mkdir(exist_ok=True)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": TOKENS.index(token), "content": token, **flags} for token in TOKENS[-2:]],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(TOKENS)}, "merges": []},
    }
    files = {
        "tokenizer": tokenizer,
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
        "generation_config": {"eos_token_id": TOKENS.index("</s>")},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
    onnx.save(example_decoder(text), folder / "model.onnx")
    return folder / "model.onnx"


if __name__ == "__main__":
    write_example_decoder(Path(sys.argv[1] if len(sys.argv) > 1 else "decoder"))
