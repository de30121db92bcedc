"""--context: the signatures give the source's logits, and what a fixed cache would change is refused."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from encircle.frontend.decoder import positions as proofs
from encircle.verification import decoders, trial
from example_decoder import TOKENS, decoder_text, example_decoder
from helpers.checks import assert_same, parse, refusal
from helpers.decoders import logits_of
from helpers.gpu import need_adapter

TEXT = np.random.default_rng(1).integers(0, len(TOKENS), 200).tolist()
FORMS = [("Concat", "rotary"), ("Concat", "learned"), ("Attention", "rotary"), ("GroupQueryAttention", "rotary")]


def changed(*pairs, **form):
    text = decoder_text(**form)
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return example_decoder(text)


def decoded(path, context, prefills):
    """The logits of each token after the prefills, up to the last position. The cache starts out full of leftovers."""
    interpreter, rng, at, rows = Interpreter(str(path)), np.random.default_rng(0), 0, []
    inputs = interpreter.get_signature_runner("decode").get_input_details()
    cache = {name: rng.normal(0, 9, x["shape"]).astype("f4") for name, x in inputs.items() if name.startswith("kv_")}
    for count in [*prefills, *[1] * (context - sum(prefills))]:
        places = np.arange(at, at + count, dtype=np.int32)
        mask = np.where(np.arange(context) > places[:, None], -np.inf, 0).astype("f4")[None, None]
        run = interpreter.get_signature_runner("decode" if count == 1 else f"prefill_{count}")
        cache = run(tokens=np.int32([TEXT[at : at + count]]), input_pos=places, mask=mask, **cache)
        rows += [cache.pop("logits")[0, 0]] if count == 1 else []
        at += count
    return np.stack(rows)


def check(model, path, context=24, prefills=(16,), like=None, **options):
    report = encircle.convert(model, path, context=context, **options)
    want = logits_of(like or model, TEXT[:context])[sum(prefills) :]
    assert_same([decoded(path, context, prefills)], [want], 1e-4)
    return report.to_dict()


@pytest.mark.parametrize(("attention", "positions"), FORMS)
def test_the_logits_are_the_sources_up_to_the_last_position(attention, positions, tmp_path):
    report = check(example_decoder(decoder_text(attention, positions)), tmp_path / "m.tflite", 100, (16, 64, 16))
    decode, *prefills = report["signatures"]
    assert [each["name"] for each in prefills] == ["prefill_16", "prefill_64"]
    assert decode["operators"]["DYNAMIC_UPDATE_SLICE"] == 4
    assert not decode["operators"].keys() & {"BROADCAST_TO", "TILE", "SHAPE", "SELECT_V2"}
    # A prefill needs only the keys and values of the last layer.
    assert [each["operators"]["SOFTMAX"] for each in (decode, *prefills)] == [2, 1, 1]


def test_inputs_are_known_by_their_use_and_not_by_name_or_order(tmp_path):
    names = [("input_ids", "a"), ("attention_mask", "b"), ("position_ids", "c"), ("past_", "d"), ("present_", "e")]
    model = changed(*names, positions="learned")
    model.graph.input.reverse()
    model.graph.output.reverse()
    check(model, tmp_path / "m.tflite", like=changed(positions="learned"), verify=True)


SCORES = "scores_0 = Add(products_0, bias)"
SPELLINGS = {
    "selected scores": [(SCORES, "scores_0 = Where(is_seen, products_0, lowest)")],
    "filled scores": [(SCORES, "unseen = Not(is_seen)  scores_0 = Where(unseen, lowest, products_0)")],
    "clamped scores": [(SCORES, "low = Add(products_0, bias)  scores_0 = Max(low, lowest)")],
    "guarded weights": [
        ("weights_0 = Softmax(scores_0)", "p = Softmax(scores_0)  bad = IsNaN(p)  weights_0 = Where(bad, nothing, p)")
    ],
    "scattered mask": [
        ("bias = Where(is_seen, nothing, lowest)", "whole = Where(is_seen, nothing, lowest)  MORE"),
        ("MORE", "turned = Transpose(whole)  rows = Unsqueeze(key_places, axis_1)  blank = Neg(turned)  MORE"),
        ("MORE", "scattered = ScatterND(blank, rows, turned)  bias = Transpose(scattered)"),
    ],
    "positions from the mask": [
        ("Gather(places, position_ids)", "Gather(places, own)"),
        ("placed =", "sums = CumSum(attention_mask, one)  own = Slice(sums, before, total, axis_1)  placed ="),
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name, tmp_path):
    model = changed(*SPELLINGS[name], positions="learned")
    if name == "positions from the mask":
        del model.graph.input[2]
    check(model, tmp_path / "m.tflite")


@pytest.mark.parametrize("attention", ["Concat", "Attention", "GroupQueryAttention"])
def test_a_sliding_window_may_be_shorter_than_the_context(attention, tmp_path):
    check(changed(attention=attention, window=7), tmp_path / "m.tflite", 40)


LOCAL_AND_GLOBAL = [
    ("scores_1 = Add(products_1, bias)", "far = Where(is_past, nothing, lowest)  scores_1 = Add(products_1, far)")
]
BY_DISTANCE = {
    "a window in some layers, as in Gemma": LOCAL_AND_GLOBAL,
    "a window before the causal mask": [
        (SCORES, "near = Where(is_near, products_0, lowest)  scores_0 = Where(is_past, near, lowest)")
    ],
    "a bias": [("bias = Where(is_seen, nothing,", "far = Cast <to = 1> (distance)  bias = Where(is_seen, far,")],
}


@pytest.mark.parametrize("name", BY_DISTANCE)
def test_what_depends_on_the_distance_becomes_a_table(name, tmp_path):
    check(changed(*BY_DISTANCE[name], window=7), tmp_path / "m.tflite", verify=True)


@pytest.mark.parametrize(("target", "suffix"), [("gpu", ".tflite"), ("onert", ".circle")])
def test_a_sliding_window_on_other_consumers(target, suffix, tmp_path):
    need_adapter() if target == "gpu" else pytest.importorskip("onert")
    model = changed(*LOCAL_AND_GLOBAL, window=5)
    report = encircle.convert(model, tmp_path / f"m{suffix}", context=12, target=target, verify=True).to_dict()
    assert report["verification"]["outputs"][-1]["name"] in ("logits at position 8", "logits at position 9")


def test_verify_goes_beyond_the_window(tmp_path):
    path = encircle.convert(changed(window=150), tmp_path / "m.tflite", context=200).output
    with pytest.raises(encircle.ConversionError, match=r"output 'logits at position 1[5-9]\d' differs"):
        encircle.verify(changed(window=151), path)


@pytest.mark.parametrize(("attention", "positions"), FORMS)
def test_the_table_of_positions_limits_the_context(attention, positions):
    message = refusal(changed(attention=attention, positions=positions), context=300)
    assert "runs out of positions; --context 256 is the largest that works" in message


REFUSED = {
    "by more than the distance between tokens": [
        ("bias = Where(is_seen, nothing,", "far = Cast <to = 1> (key_places)  bias = Where(is_seen, far,")
    ],
    "hides a token from itself": [("GreaterOrEqual(distance, zero)", "GreaterOrEqual(distance, one)")],
    "lets a token see the later ones": [(SCORES, "scores_0 = Identity(products_0)")],
    "see some of the later ones": [("GreaterOrEqual(distance, zero)", "GreaterOrEqual(distance, back)")],
    "Tanh node that makes 'scores_0'": [(SCORES, "low = Add(products_0, bias)  scores_0 = Tanh(low)")],
    "ReduceMean node": [
        ("Unsqueeze(present_0_v,", "Unsqueeze(centred,"),
        ("v_apart_0 =", "mean = ReduceMean(present_0_v, axis_2)  centred = Sub(present_0_v, mean)  v_apart_0 ="),
    ],
    "that makes 'heads_0'": [("weights_0 = Softmax(scores_0)", "weights_0 = Tanh(products_0)")],
    "depends on the text's length": [
        ("placed = Gather(places, position_ids)", "p = Add(position_ids, end)  placed = Gather(places, p)")
    ],
    "the whole of 'past_1_v' back": [(", float[batch,2,total,16] present_1_v", "")],
    "not 'logits', 'x_1'": [("] logits,", "] logits, float[batch,count,64] x_1,")],
    "input 'style' is none of": [("] input_ids,", "] input_ids, float[3,3,3] style,")],
    "'input_ids' has size 3": [("[batch,count] input_ids", "[batch,3] input_ids")],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_fixed_cache_would_change_is_refused(cause):
    model = changed(*REFUSED[cause], positions="learned")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(-1), "back"))
    message = refusal(model, context=24)
    assert cause in message
    assert "--constant" not in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 1}, "from 2 to 32768"),
        ({"context": 10**9}, "from 2 to 32768"),
        ({"route": "savedmodel"}, "--route savedmodel does not take --context"),
        ({"quantize": "int8"}, "one of float16, dynamic-int8, int4"),
        ({"channels_last": True}, "does not take --channels-last"),
        ({"tokenizer": "tokenizer.json"}, "is for an output that ends in .litertlm"),
    ],
)
def test_flags_that_do_not_fit(options, cause):
    assert cause in refusal(example_decoder(), **{"context": 24} | options)


def test_a_model_without_a_cache_is_refused():
    assert "a decoder whose cache grows" in refusal(parse("(float[2] x) => (y) { y = Relu(x) }"), context=8)


@pytest.mark.parametrize("constants", [None, {"use_cache_branch": True}])
def test_a_merged_decoder_takes_its_branch_with_a_past(constants, tmp_path):
    join = "Concat <axis = 2> (past_0_v, v_heads_0)"
    branches = f"then_branch = a () => (x) {{ x = {join} }}, else_branch = b () => (y) {{ y = Identity(v_heads_0) }}"
    switch = ("] input_ids,", "] input_ids, bool[1] use_cache_branch,")
    model = changed((join, f"If(use_cache_branch) <{branches}>"), switch)
    check(model, tmp_path / "m.tflite", like=example_decoder(), constants=constants)
    assert encircle.verify(model, tmp_path / "m.tflite").summary().startswith("verified")


def test_a_float16_decoder_gets_a_float32_cache(tmp_path):
    model = changed(("float[", "float16["), ("float nothing = {0}, float lowest = {-3e38},", ""), positions="learned")
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    del model.graph.initializer[:]
    for name, array in (weights | {"nothing": np.float32(0), "lowest": np.float32(-65504)}).items():
        halved = array.astype("f2") if array.dtype == "f4" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(halved, name))
    result = encircle.convert(model, tmp_path / "m.tflite", context=24, verify=True).to_dict()["result"]
    assert {each["type"] for each in result["inputs"][2:] + result["outputs"]} == {"float32"}


def test_a_past_that_is_rounded_to_float16_on_its_way_in(tmp_path):
    join = "Concat <axis = 2> (past_0_v, v_heads_0)"
    rounding = "Identity(grown)  halves = Cast<to = 10>(past_0_v)  rounded = Cast<to = 1>(halves)"
    model = changed((join, f"{rounding}  grown = Concat <axis = 2> (rounded, v_heads_0)"))
    check(model, tmp_path / "m.tflite", like=example_decoder())


def test_onert_gets_the_decode_step(tmp_path):
    pytest.importorskip("onert")
    report = encircle.convert(example_decoder(), tmp_path / "m.circle", context=24, target="onert", verify=True)
    assert "verified on onert" in report.summary()
    assert [each["name"] for each in report.to_dict()["signatures"]] == ["decode"]


def test_verify_goes_through_every_signature(tmp_path):
    report = encircle.convert(example_decoder(), tmp_path / "m.tflite", context=70, verify=True).to_dict()
    compared = [int(each["name"].split()[-1]) for each in report["verification"]["outputs"]]
    assert compared == [16, 17, 18, 19, 64, 65, 66, 67]
    schema = Path(encircle.__file__).with_name("schemas") / "report.schema.json"
    jsonschema.validate(report, json.loads(schema.read_text(encoding="utf-8")))


def test_verify_recognizes_a_fixed_cache_in_a_stored_file(tmp_path):
    path = encircle.convert(example_decoder(), tmp_path / "m.tflite", context=24).output
    report = encircle.verify(example_decoder(), path)
    assert report.summary().startswith("verified on LiteRT against onnxruntime, with seeded tokens")
    assert not report.notes
    other = changed(("logits = MatMul(", "logits = Neg(plain_logits)  plain_logits = MatMul("))
    with pytest.raises(encircle.ConversionError, match="output 'logits at position 16' differs"):
        encircle.verify(other, path, signature="prefill_16")
    with pytest.raises(encircle.ConversionError, match="does not take --data"):
        encircle.verify(example_decoder(), path, data={})


def test_a_source_with_a_fixed_cache_of_its_own_is_verified_as_any_model(tmp_path):
    inputs = "int32[1,1] tokens, int32[1] input_pos, float[1,1,1,4] mask, float[1,1,1,4] cache"
    model = parse(f"({inputs}) => (y) {{ y = Add(mask, cache) }}")
    report = encircle.convert(model, tmp_path / "m.tflite", signatures={"decode": {}}, verify=True)
    assert "with seeded inputs" in report.summary()


@pytest.mark.parametrize("mode", [None, "float16", "int4"])
def test_verify_finds_a_wrong_prefill(monkeypatch, mode):
    table = proofs._table
    monkeypatch.setattr(proofs, "_table", lambda places, *rest: table(places, *rest) * (-1 if places.count > 1 else 1))
    message = refusal(changed(positions="learned"), context=24, verify=True, quantize=mode)
    assert re.search(r"output 'logits at (position 1[6-9]|positions 16 to 23)' differs", message)


@pytest.mark.parametrize("mode", ["float16", "int4"])
@pytest.mark.parametrize(("noise", "outcome"), [(0.1, "verified on"), (0.5, "differ")])
def test_rounded_logits_are_judged_without_their_mean(mode, noise, outcome, tmp_path, monkeypatch):
    rng, by_file = np.random.default_rng(0), decoders.DecoderTrials._run_file

    def disturbed(*given):
        return ((at, row + rng.normal(100, noise * row.std(), row.shape)) for at, row in by_file(*given))

    monkeypatch.setattr(decoders.DecoderTrials, "_run_file", disturbed)
    try:
        said = encircle.convert(
            example_decoder(), tmp_path / "m.tflite", context=8, quantize=mode, verify=True
        ).summary()
    except encircle.ConversionError as error:
        said = str(error)
    assert outcome in said


def test_a_rounded_decoder_is_verified_on_a_cache_of_its_own(tmp_path, monkeypatch):
    model, caches, own_cache = example_decoder(), [], trial.own_cache
    monkeypatch.setattr(trial, "own_cache", lambda *given: caches.append(own_cache(*given)) or caches[-1])
    encircle.convert(model, tmp_path / "m.tflite", quantize="dynamic-int8", verify=True)
    assert list(caches[-1]) == [each.name for each in model.graph.input if each.name.startswith("past")]


def test_positions_are_not_rounded_with_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("encircle.quantization.weights.modes.MIN_TABLE_SIZE", 1)
    model, path = changed(positions="learned"), tmp_path / "m.tflite"
    encircle.convert(model, path, context=24, quantize="dynamic-int8", verify=True)
    [places] = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name == "places"]
    assert path.read_bytes().count(places[:24].tobytes()) == 1
