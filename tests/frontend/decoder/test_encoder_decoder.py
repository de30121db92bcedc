"""--context takes Whisper and T5 from the folder that optimum writes."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
from ai_edge_litert.interpreter import Interpreter

import encircle
from example_encoder_decoder import TOKENS, write_example_encoder_decoder
from helpers.checks import assert_same
from helpers.gpu import need_adapter

PAGE = Path(__file__).parents[3] / "docs/encoder-decoders.md"
RNG = np.random.default_rng(1)
TEXT = RNG.integers(0, len(TOKENS), 24)
INPUTS = {
    "whisper": {"input_features": RNG.normal(size=(1, 80, 3000)).astype("f4")},
    "t5": {"input_ids": RNG.integers(0, len(TOKENS), (1, 9)), "attention_mask": np.ones((1, 9), "i8")},
}


def exported(tmp_path, kind, *, merged=False):
    folder = write_example_encoder_decoder(tmp_path / kind, kind)
    for name in ["decoder_model", "decoder_with_past_model"] if merged else ["decoder_model_merged"]:
        (folder / f"{name}.onnx").unlink()
    return folder


def logits_in_one_run(folder, inputs, text):
    """The decoder without a past reads the whole text."""
    encoder, decoder = (onnxruntime.InferenceSession(folder / f"{name}_model.onnx") for name in ("encoder", "decoder"))
    feeds = {"input_ids": np.int64([text]), "encoder_hidden_states": encoder.run(None, inputs)[0]}
    feeds |= {"encoder_attention_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}
    return decoder.run(["logits"], feeds)[0][0]


def logits_by_steps(path, inputs):
    interpreter, rows = Interpreter(str(path)), []
    encode, decode = map(interpreter.get_signature_runner, ("encode", "decode"))
    padded = {name: np.zeros(x["shape"], x["dtype"]) for name, x in encode.get_input_details().items()}
    for name, array in inputs.items():
        padded[name][:, : array.shape[1]] = array
    encoded = encode(**padded)
    cache = {name: np.zeros(x["shape"], "f4") for name, x in decode.get_input_details().items() if "kv_" in name}
    for at, token in enumerate(TEXT):
        mask = np.where(np.arange(len(TEXT)) > at, -np.inf, 0).astype("f4")[None, None, None]
        cache = decode(tokens=np.int32([[token]]), input_pos=np.int32([at]), mask=mask, **cache, **encoded)
        rows.append(cache.pop("logits")[0, 0])
    return np.stack(rows)


def refusal_of(folder, output, **options):
    with pytest.raises(encircle.ConversionError) as caught:
        encircle.convert(folder, folder.with_name(output), **options)
    assert not folder.with_name(output).exists()
    return str(caught.value)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("kind", INPUTS)
def test_the_logits_are_the_sources(kind, merged, tmp_path):
    want = logits_in_one_run(exported(tmp_path, kind), INPUTS[kind], TEXT)
    folder = exported(tmp_path, kind, merged=merged)
    report = encircle.convert(folder, tmp_path / "m.tflite", context=24, verify=merged)
    assert_same([logits_by_steps(report.output, INPUTS[kind])], [want], 1e-4)

    decode, encode = report.to_dict()["signatures"]
    assert all(None not in each["shape"] for each in decode["inputs"] + encode["inputs"] + encode["outputs"])
    crossing = [each["name"] for each in decode["inputs"] if each["name"].startswith("cross_")]
    assert crossing == [each["name"] for each in encode["outputs"]]
    assert len(crossing) == (5 if kind == "t5" else 4)
    weights = {each.name: each.raw_data for each in onnx.load(next(folder.glob("decoder*"))).graph.initializer}
    assert report.output.read_bytes().count(weights["embedding"]) == 1


def test_the_manuals_loop_writes_the_sources_greedy_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, names = exported(tmp_path, "whisper"), {}
    soundfile.write("speech.wav", np.sin(np.arange(8000) / 9), 16000)
    encircle.convert(folder, "whisper.tflite", context=128)
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], names)
    features = names["processor"](names["audio"], sampling_rate=16000, return_tensors="np").input_features
    tokens = names["tokens"]
    assert len(set(tokens)) > 8
    assert logits_in_one_run(folder, {"input_features": features}, tokens[:-1])[3:].argmax(-1).tolist() == tokens[4:]


def test_on_the_gpu(tmp_path):
    need_adapter()
    report = encircle.convert(exported(tmp_path, "t5"), tmp_path / "m.tflite", context=6, target="gpu", verify=True)
    assert "verified on LiteRT's GPU accelerator (in float32 and float16)" in report.summary()
    assert "CPU" not in report.summary()


@pytest.mark.parametrize("kind", INPUTS)
def test_onert_gets_the_encoder_in_a_second_file(kind, tmp_path):
    pytest.importorskip("onert")
    folder, path = exported(tmp_path, kind), tmp_path / "m.circle"
    assert "m.encode.circle" in encircle.convert(folder, path, context=24, target="onert").summary()
    assert "verified on onert" in encircle.convert(folder, path, context=24, target="onert", verify=True).summary()


def test_the_second_file_replaces_nothing_else(tmp_path):
    (tmp_path / "m.encode.circle").write_text("mine")
    assert "is not encircle's" in refusal_of(exported(tmp_path, "t5"), "m.circle", context=8, target="onert")
    assert (tmp_path / "m.encode.circle").read_text() == "mine"


def test_the_encoders_length_can_be_set_and_verified_on_real_inputs(tmp_path):
    folder, sizes = exported(tmp_path, "t5"), {"encoder_sequence_length": 9}
    path = encircle.convert(folder, tmp_path / "m.tflite", context=24, sizes=sizes).output
    assert "with the given inputs" in encircle.verify(folder, path, data=INPUTS["t5"]).summary()
    with pytest.raises(encircle.ConversionError, match="give the folder"):
        encircle.verify(folder / "decoder_with_past_model.onnx", path)


@pytest.mark.parametrize(("name", "weights"), [("encoder_model", "encoder_v"), ("decoder_model", "self_1_o")])
def test_verify_runs_each_file_of_the_source(name, weights, tmp_path):
    folder = exported(tmp_path, "whisper")
    path = encircle.convert(folder, tmp_path / "m.circle", context=8).output
    model = onnx.load(folder / f"{name}.onnx")
    [tensor] = [each for each in model.graph.initializer if each.name == weights]
    tensor.raw_data = (-onnx.numpy_helper.to_array(tensor)).tobytes()
    onnx.save(model, folder / f"{name}.onnx")
    with pytest.raises(encircle.ConversionError, match="'logits at position 0' differs"):
        encircle.verify(folder, path)


def test_rounded_weights_are_checked_without_being_asked(tmp_path):
    folder, options = exported(tmp_path, "t5"), {"context": 24, "quantize": "dynamic-int8"}
    assert "verified on" in encircle.convert(folder, tmp_path / "m.tflite", keep_float=["y_0"], **options).summary()
    assert "below 70 dB" in refusal_of(folder, "n.tflite", min_decibels=70, **options)


def test_what_does_not_fit_is_refused(tmp_path):
    folder = exported(tmp_path, "whisper")
    assert "needs --context" in refusal_of(folder, "m.tflite")
    assert "LiteRT-LM runs no encoder-decoder" in refusal_of(folder, "m.litertlm")
    assert "--context 448 is the largest" in refusal_of(folder, "m.tflite", context=449)
    assert "needs a batch of 1" in refusal_of(folder, "m.tflite", context=8, sizes={"batch_size": 2})
    for name in ("decoder_model", "decoder_with_past_model"):
        message = refusal_of(folder / f"{name}.onnx", "m.tflite", context=8)
        assert "give an encoder-decoder by its folder" in message
        assert "--constant" not in message

    encoder = onnx.load(folder / "encoder_model.onnx")
    encoder.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "frames"
    onnx.save(encoder, folder / "encoder_model.onnx")
    assert "fix the input sizes with --input-shape input_features=N,80,N" in refusal_of(folder, "m.tflite", context=8)
    (folder / "decoder_with_past_model.onnx").unlink()
    assert "-with-past" in refusal_of(folder, "m.tflite", context=8)
    (folder / "encoder_model.onnx").unlink()
    assert "has no encoder_model.onnx" in refusal_of(folder, "m.tflite", context=8)
