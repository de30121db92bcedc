#!/usr/bin/env python3
"""Writes a tiny seeded Whisper or T5 into a folder, with the files, names and masks that optimum gives them."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
TOKENS = [*map(chr, range(33, 127)), *SPECIAL]
WIDTH, HEADS, SIZE, LAYERS, POSITIONS, BUCKETS = 64, 4, 16, 2, 448, 12
CONSTANTS = f"""
    int64 zero = {{0}}, int64 one = {{1}}, int64[1] axis_1 = {{1}}, int64[2] axes_1_2 = {{1,2}},
    int64 last_bucket = {{{BUCKETS - 1}}}, float nothing = {{0}}, float all = {{1}}, float lowest = {{-3.4028235e38}},
    float spread = {{4}}, int64[4] by_heads = {{0,0,{HEADS},{SIZE}}}, int64[3] joined = {{0,0,{WIDTH}}}
"""
PLACES = """
    count = Shape <start = 1> (input_ids)
    total = Add(before, count)
    first = Squeeze(before)
    end = Squeeze(total)
    query_places = Range(first, end, one)
    query_column = Unsqueeze(query_places, axis_1)
    key_places = Range(zero, end, one)
    distance = Sub(query_column, key_places)
    embedded = Gather(embedding, input_ids)
"""
NO_PAST = "before = Constant <value = int64[1] {0}> ()"
CAUSAL = "is_past = GreaterOrEqual(distance, zero)  causal = Where(is_past, nothing, lowest)"
RELATIVE = """
    far = Abs(distance)
    far_float = Cast <to = 1> (far)
    from_one = Add(far_float, all)
    logarithm = Log(from_one)
    stretched = Mul(logarithm, spread)
    whole = Cast <to = 7> (stretched)
    bucket = Min(whole, last_bucket)
    by_bucket = Gather(relative, bucket)
    relative_bias = Transpose <perm = [2,0,1]> (by_bucket)
"""
PADDING = """
    is_real = Unsqueeze(MASK, axes_1_2)
    real = Cast <to = 1> (is_real)
    padded = Sub(all, real)
    padding = Mul(padded, lowest)
"""


def _heads(result: str, x: str, weights: str) -> str:
    return f"""
        {weights}_flat = MatMul({x}, {weights})
        {weights}_rows = Reshape({weights}_flat, by_heads)
        {result} = Transpose <perm = [0,2,1,3]> ({weights}_rows)
    """


def _attention(name: str, result: str, x: str, keys: str, values: str, bias: str | None) -> str:
    scores = f"Add({name}_products, {bias})" if bias else f"Identity({name}_products)"
    return f"""
        {_heads(f"{name}_queries", x, f"{name}_q")}
        {name}_keys = Transpose <perm = [0,1,3,2]> ({keys})
        {name}_products = MatMul({name}_queries, {name}_keys)
        {name}_scores = {scores}
        {name}_shares = Softmax <axis = -1> ({name}_scores)
        {name}_heads = MatMul({name}_shares, {values})
        {name}_rows = Transpose <perm = [0,2,1,3]> ({name}_heads)
        {name}_joined = Reshape({name}_rows, joined)
        {name}_mixed = MatMul({name}_joined, {name}_o)
        {name}_sum = Add({x}, {name}_mixed)
        {result} = LayerNormalization({name}_sum, gain)
    """


def _graph(inputs: list[str], outputs: list[str], body: str) -> str:
    header = '<ir_version: 10, opset_import: ["": 18]>'
    return f"{header} main_graph ({', '.join(inputs)}) => ({', '.join(outputs)}) <{CONSTANTS}> {{ {body} }}"


def encoder_text(kind: str) -> str:
    if kind == "whisper":
        inputs, bias = ["float[batch_size,80,3000] input_features"], None
        body = "frames = Conv <strides = [100]> (input_features, filters)  x = Transpose <perm = [0,2,1]> (frames)"
    else:
        inputs = [f"int64[batch_size,encoder_sequence_length] {name}" for name in ("input_ids", "attention_mask")]
        body, bias = f"{NO_PAST} {PLACES} {RELATIVE} {PADDING.replace('MASK', 'attention_mask')}", "bias"
        body += "x = Identity(embedded)  bias = Add(relative_bias, padding)"
    body += _heads("keys", "x", "encoder_k") + _heads("values", "x", "encoder_v")
    body += _attention("encoder", "last_hidden_state", "x", "keys", "values", bias)
    return _graph(inputs, [f"float[batch_size,encoder_sequence_length,{WIDTH}] last_hidden_state"], body)


def decoder_text(kind: str, *, with_past: bool) -> str:
    inputs, outputs = ["int64[batch_size,count] input_ids"], [f"float[batch_size,count,{len(TOKENS)}] logits"]
    if not with_past:
        inputs.append(f"float[batch_size,encoder_sequence_length,{WIDTH}] encoder_hidden_states")
    body = 'before = Shape <start = 2, end = 3> ("past_key_values.0.decoder.key")' if with_past else NO_PAST
    body += PLACES + CAUSAL
    if kind == "whisper":
        body += " placed = Gather(places, query_places)  x_0 = Add(embedded, placed)"
        own_bias, cross_bias = "causal", None
    else:
        inputs.insert(0, "int64[batch_size,encoder_sequence_length] encoder_attention_mask")
        body += RELATIVE + PADDING.replace("MASK", "encoder_attention_mask")
        body += "x_0 = Identity(embedded)  bias = Add(relative_bias, causal)"
        own_bias, cross_bias = "bias", "padding"
    for layer in range(LAYERS):
        own, cross = [], []
        for part in ("key", "value"):
            own_past, cross_past = (f'"past_key_values.{layer}.{side}.{part}"' for side in ("decoder", "encoder"))
            own.append(f'"present.{layer}.decoder.{part}"')
            outputs.append(f"float[batch_size,{HEADS},total,{SIZE}] {own[-1]}")
            new, cross_type = f"new_{layer}_{part}", f"float[batch_size,{HEADS},encoder_sequence_length,{SIZE}]"
            body += _heads(new if with_past else own[-1], f"x_{layer}", f"self_{layer}_{part[0]}")
            if with_past:
                inputs += [f"float[batch_size,{HEADS},past,{SIZE}] {own_past}", f"{cross_type} {cross_past}"]
                body += f"{own[-1]} = Concat <axis = -2> ({own_past}, {new})"
                cross.append(cross_past)
            else:
                cross.append(f'"present.{layer}.encoder.{part}"')
                outputs.append(f"{cross_type} {cross[-1]}")
                body += _heads(cross[-1], "encoder_hidden_states", f"cross_{layer}_{part[0]}")
        body += _attention(f"self_{layer}", f"y_{layer}", f"x_{layer}", *own, own_bias)
        body += _attention(f"cross_{layer}", f"x_{layer + 1}", f"y_{layer}", *cross, cross_bias)
    return _graph(inputs, outputs, f"{body} logits = MatMul(x_{LAYERS}, head)")


def _with_weights(text: str) -> onnx.ModelProto:
    """Give a model those of the seeded weights that it reads. The output layer is tied to the embedding."""
    layers = ["encoder", *(f"{side}_{layer}" for side in ("self", "cross") for layer in range(LAYERS))]
    shapes = {f"{layer}_{kind}": (WIDTH, WIDTH) for layer in layers for kind in "qkvo"}
    shapes |= {"embedding": (len(TOKENS), WIDTH), "places": (POSITIONS, WIDTH), "filters": (WIDTH, 80, 3)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 1 if name == "places" else 0.1, shape) for name, shape in shapes.items()}
    weights["embedding"][-len(SPECIAL) :] /= 10  # It must not stop by itself.
    weights |= {"head": weights["embedding"].T, "relative": rng.normal(size=(BUCKETS, HEADS))}
    weights["gain"] = rng.choice([-1, 1], WIDTH)  # With all ones it would repeat one token.
    model = onnx.parser.parse_model(text)
    for name in sorted(weights.keys() & {name for node in model.graph.node for name in node.input}):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights[name].astype(np.float32), name))
    return model


def _merged(first: onnx.ModelProto, later: onnx.ModelProto) -> onnx.ModelProto:
    """Put the decoders into the branches of an If. The later one gives empty tensors for the encoder's keys."""
    helper, outputs = onnx.helper, list(first.graph.output)
    empty = onnx.numpy_helper.from_array(np.zeros((0, HEADS, 1, SIZE), np.float32))
    placeholders = [helper.make_node("Constant", [], [y.name], value=empty) for y in outputs if ".encoder." in y.name]
    results = [helper.make_tensor_value_info(y.name, onnx.TensorProto.FLOAT, None) for y in outputs]
    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        [y.name for y in outputs],
        then_branch=helper.make_graph([*later.graph.node, *placeholders], "with_past", [], results),
        else_branch=helper.make_graph(first.graph.node, "no_past", [], results),
    )
    inputs = {x.name: x for model in (first, later) for x in model.graph.input}
    switch = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], "merged", [*inputs.values(), switch], outputs, first.graph.initializer)
    return helper.make_model(graph, ir_version=first.ir_version, opset_imports=first.opset_import)


def write_example_encoder_decoder(folder: Path, kind: str = "whisper") -> Path:
    folder.mkdir(exist_ok=True)
    first, later = (_with_weights(decoder_text(kind, with_past=with_past)) for with_past in (False, True))
    models = {"encoder_model": _with_weights(encoder_text(kind)), "decoder_model": first}
    models |= {"decoder_with_past_model": later, "decoder_model_merged": _merged(first, later)}
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    files = {
        "config": {"model_type": kind, "decoder_start_token_id": TOKENS.index(SPECIAL[1])},
        "preprocessor_config": {"feature_extractor_type": "WhisperFeatureExtractor"},
        "tokenizer_config": {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": SPECIAL},
        "vocab": {token: number for number, token in enumerate(TOKENS)},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
    (folder / "merges.txt").write_text("#version: 0.2\n", encoding="utf-8")
    return folder


if __name__ == "__main__":
    example = sys.argv[1] if len(sys.argv) > 1 else "whisper"
    write_example_encoder_decoder(Path(example), example)
