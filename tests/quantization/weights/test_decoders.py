"""Small weights in decoders: a wide output layer, smoothing, the decoder's own text, and the check on it."""

import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from encircle.backends.flatbuffer.describe import describe
from encircle.quantization.weights import modes
from example_decoder import decoder_text, example_decoder
from helpers.checks import floats, parse, refusal
from helpers.small_weights import outcome

WORDS, WIDTH, LENGTH = 600, 64, 16
TEXT = {"ids": np.random.default_rng(1).integers(0, WORDS, (1, LENGTH))}


def cacheless(outlier=1.0, *, is_causal=True):
    """Before each layer, two channels are `outlier` times too large and their weights as much too small."""
    gain = np.float32([outlier] * 2 + [1] * (WIDTH - 2))
    hidden = np.triu(np.full((LENGTH, LENGTH), -1e9 * is_causal, np.float32), 1)
    return parse(
        f"""(int64[1,{LENGTH}] ids) => (logits) {{
            rows = Gather(table, ids)  x = Mul(rows, gain)  keys = Transpose<perm = [0, 2, 1]>(x)
            [query] q = MatMul(x, wq)  products = MatMul(q, keys)  scores = Add(products, hidden)
            p = Softmax(scores)  seen = MatMul(p, x)  [mix] mixed = MatMul(seen, wo)  total = Add(x, mixed)
            head = Transpose(table)  [last] logits = MatMul(total, head)
        }}""",
        table=floats(WORDS, WIDTH) / 5 / np.sqrt(gain),
        gain=gain,
        wq=floats(WIDTH, WIDTH, seed=1) / 8 / np.sqrt(gain * gain[:, None]),
        wo=floats(WIDTH, WIDTH, seed=2) / np.sqrt(gain[:, None]),
        hidden=hidden,
    )


def figure(notes):
    return float(re.search(r"own text: .*'softmax\(logits\)' ([\d.]+) dB", notes)[1])


def test_a_tied_output_layer_keeps_8_bits_and_is_stored_once(tmp_path):
    result = outcome(cacheless(), TEXT, tmp_path, quantize="int4")
    assert WORDS * WIDTH < result.weight_bytes < 1.4 * WORDS * WIDTH
    assert result.decibels > 15


@pytest.mark.parametrize("target", ["litert", "circle", "onert"])
def test_outlier_channels_are_smoothed(target, tmp_path, monkeypatch):
    model, options = cacheless(1000.0), {"quantize": "dynamic-int8", "min_decibels": -10}
    smoothed = outcome(model, TEXT, tmp_path, target, **options)
    monkeypatch.setattr("encircle.quantization.weights.smoothing.MIN_SMOOTHING_GAIN", 1000)
    assert smoothed.decibels > outcome(model, TEXT, tmp_path, target, **options).decibels + 6


def test_data_smooths_the_layers_of_any_model(tmp_path):
    gain = np.float32([50] * 4 + [1] * 60)
    model = parse("(float[4,64] x) => (y) { y = MatMul(x, w) }", w=floats(64, 48) / gain[:, None])
    seen, unseen = floats(2, 64, 4, 64, seed=1) * gain
    plain, fitted = (
        outcome(model, {"x": unseen[0]}, tmp_path, quantize="int4", calibration=data) for data in (None, seen)
    )
    assert fitted.decibels > plain.decibels + 6
    assert "SQNR on calibration data" in fitted.notes


@pytest.mark.parametrize("context", [None, 80])
@pytest.mark.parametrize("attention", ["Concat", "GroupQueryAttention"])
def test_a_decoder_with_a_cache_fits_its_weights_to_its_own_text(attention, context, tmp_path, monkeypatch):
    def notes():
        model = example_decoder(decoder_text(attention))
        return "\n".join(encircle.convert(model, tmp_path / "m.tflite", quantize="int4", context=context).notes)

    fitted = figure(notes())
    monkeypatch.setattr("encircle.driver.quantization_passes.fit_weights", lambda *_: None)
    assert fitted > figure(notes())


def test_the_signatures_of_a_fixed_cache_read_the_weights_that_were_fitted(tmp_path, monkeypatch):
    monkeypatch.setattr("encircle.quantization.weights.smoothing.MIN_SMOOTHING_GAIN", -1)
    rounded, nearest = [], modes.rounded_to_nearest
    monkeypatch.setattr(modes, "rounded_to_nearest", lambda *given: rounded.append(given) or nearest(*given))
    report = encircle.convert(example_decoder(), tmp_path / "m.tflite", quantize="int4", context=80, verify=True)
    assert "verified on" in report.summary()
    assert [bits for _, _, bits, _ in rounded if bits == 4] == []


def test_the_file_is_the_same_each_time(tmp_path):
    for name in "ab":
        encircle.convert(cacheless(100.0), tmp_path / f"{name}.tflite", quantize="int4")
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()


def test_a_model_that_sees_later_tokens_writes_no_text(tmp_path):
    assert "own text" not in outcome(cacheless(is_causal=False), TEXT, tmp_path, quantize="int4").notes


def test_a_ruined_decoder_is_refused_with_advice_that_helps(tmp_path):
    kept = figure(outcome(cacheless(), TEXT, tmp_path, quantize="int4").notes)
    message = refusal(cacheless(), quantize="int4", min_decibels=kept + 2)
    assert re.search(r"most noise arises at MatMul node '(query|mix)'", message)
    assert "--quantize dynamic-int8 gave" in message
    assert figure(outcome(cacheless(), TEXT, tmp_path, quantize="dynamic-int8", min_decibels=kept + 2).notes) > kept


def test_data_on_which_4_bits_lose_too_much_is_refused():
    model, data = parse("(float[4,64] x) => (y) { y = MatMul(x, w) }", w=floats(64, 48)), floats(8, 4, 64, seed=1)
    assert "--quantize dynamic-int8 gave" in refusal(model, quantize="int4", calibration=data, min_decibels=35)
    assert "loses too much" in refusal(model, quantize="int4", calibration=data, metric=lambda *_: 0, min_metric=1)


@pytest.mark.parametrize("mode", ["dynamic-int8", "int4"])
def test_signatures_share_a_large_rounded_table(mode, tmp_path):
    table, path, sizes = floats(8192, 128), tmp_path / "m.tflite", []
    text = "(int64[1,t] ids) => (y) { rows = Gather(table, ids)  y = MatMul(rows, head) }"
    for count in (1, 3):
        signatures = {f"s{length}": {"sizes": {"t": length}} for length in range(1, count + 1)}
        encircle.convert(parse(text, table=table, head=table.T.copy()), path, quantize=mode, signatures=signatures)
        sizes.append(describe(path)["weight_bytes"])
    assert sizes[1] < 1.01 * sizes[0]
    assert Interpreter(str(path)).get_signature_runner("s3")(ids=np.int64([[0, 5, 9]]))["y"].argmax(-1).tolist() == [
        [0, 5, 9]
    ]
