"""A .litertlm on the real LiteRT-LM."""

import json

import numpy as np
import pytest

import encircle
from encircle.cli.main import main
from example_decoder import TOKENS, decoder_text, example_decoder, write_example_decoder
from helpers.checks import refusal
from helpers.decoders import continued, engine_for, greedy, written_by

pytest.importorskip("litert_lm_builder")
TEXT = "".join(np.random.default_rng(0).choice(TOKENS[1:-2], 100))


@pytest.fixture
def source(tmp_path):
    return write_example_decoder(tmp_path / "decoder")


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def bundled(source, **options):
    encircle.convert(source, source.with_suffix(".litertlm"), **{"context": 64} | options)
    return engine_for(source.with_suffix(".litertlm"))


@pytest.mark.parametrize(("attention", "window"), [("Concat", -1), ("GroupQueryAttention", -1), ("Concat", 7)])
def test_litert_lm_writes_onnxruntimes_text(attention, window, tmp_path):
    text = decoder_text(attention, window=window)
    with bundled(write_example_decoder(tmp_path, text), context=192, verify=True) as engine:
        for parts in ([TEXT[:5]], [TEXT], [TEXT[:30], TEXT[30:41]]):
            assert written_by(engine, parts, 8) == continued(example_decoder(text), "".join(parts), 8)


def test_verify_and_inspect_read_the_model_inside(source, capsys, monkeypatch):
    bundle = encircle.convert(source, source.with_suffix(".litertlm"), context=24).output
    assert "verified on LiteRT" in encircle.verify(source, bundle).summary()
    described = encircle.inspect(bundle)
    plain = encircle.inspect(encircle.convert(source, source.with_suffix(".tflite"), context=24).output)
    facts = described.pop("bundle")
    assert described == plain | {"format": "litertlm", "file_bytes": bundle.stat().st_size}
    assert {"type": "TFLiteModel", "bytes": plain["file_bytes"]} in facts["sections"]
    assert (facts["context"], facts["stop_tokens"]) == (24, [[TOKENS.index("</s>")]])
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    assert main(["inspect", str(bundle)]) == 0
    printed = capsys.readouterr().out
    assert "inputs of signature prefill_16:" in printed and "  context: 24" in printed


@pytest.mark.parametrize("length", [8, 40, 20000, -50000])
def test_a_truncated_bundle_is_refused(length, source):
    bundle = encircle.convert(source, source.with_suffix(".litertlm"), context=4).output
    bundle.write_bytes(bundle.read_bytes()[:length])
    with pytest.raises(encircle.ConversionError, match="is truncated or corrupted"):
        encircle.inspect(bundle)


def test_a_prompt_whose_padding_passes_the_cache_fails_rather_than_overwrites(source):
    with bundled(source, context=24) as engine, pytest.raises(RuntimeError):
        written_by(engine, [TEXT[:20]], 2)


@pytest.mark.parametrize("quantize", ["float16", "dynamic-int8", "int4"])
def test_small_weights(quantize, source):
    with bundled(source, quantize=quantize, verify=True) as engine:
        assert len(written_by(engine, [TEXT[:20]], 8)) == 8


@pytest.mark.parametrize("adds_start", [False, True])
def test_a_chat_goes_through_the_template_and_starts_once(adds_start, source):
    change(source.with_name("tokenizer_config.json"), add_bos_token=adds_start)
    prompt = [TOKENS.index(token) for token in ["<s>", *"user: hi", "</s>"]]
    with bundled(source) as engine, engine.create_conversation(sampler_config=greedy(), max_output_tokens=8) as chat:
        assert str(chat.send_message("hi")) == continued(example_decoder(), "assistant: ", 8, prompt)


def test_a_stop_token_of_onnxruntime_genai_ends_the_text(source):
    whole = continued(example_decoder(), TEXT[:9], 8)
    settings = {"model": {"eos_token_id": [TOKENS.index(whole[4])]}}
    source.with_name("genai_config.json").write_text(json.dumps(settings))
    with bundled(source) as engine:
        assert written_by(engine, [TEXT[:9]], 8) == whole.partition(whole[4])[0]


def test_a_missing_tokenizer_names_the_flag_that_gives_it(source, tmp_path):
    elsewhere = source.with_name("tokenizer.json").rename(tmp_path / "letters")
    assert "give it with --tokenizer" in refusal(source, ".litertlm", context=32)
    assert "give it with --tokenizer" in refusal(example_decoder(), ".litertlm", context=32)
    with bundled(source, tokenizer=elsewhere) as engine:
        assert written_by(engine, [TEXT[:9]], 4) == continued(example_decoder(), TEXT[:9], 4)


def test_no_report_takes_the_place_of_a_tokenizer_file(source):
    config = source.with_name("generation_config.json")
    before = config.read_bytes()
    assert "cannot write" in refusal(source, ".litertlm", context=32, report=config)
    assert config.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"context": 61}, "use --context 60"), ({"context": 32, "target": "micro"}, "LiteRT-LM does not run")],
)
def test_what_litert_lm_cannot_take(options, cause, source):
    assert cause in refusal(source, ".litertlm", **options)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("tokenizer", {"model": {"vocab": 3}}, "lacks a vocabulary"),
        ("tokenizer", {"added_tokens": [{"id": 900, "content": "x"}]}, "has 901 tokens and the model 97"),
        ("tokenizer_config", {"chat_template": 1}, "chat_template must be text"),
        ("tokenizer_config", {"eos_token": "\ud800"}, "eos_token must be text"),
        ("generation_config", {"eos_token_id": [1, 97]}, "eos_token_id must be"),
    ],
)
def test_wrong_settings(name, settings, cause, source):
    change(source.with_name(f"{name}.json"), **settings)
    assert cause in refusal(source, ".litertlm", context=8)
