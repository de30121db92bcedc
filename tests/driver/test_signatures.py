"""Several models, sizes or constants as the signatures of one file."""

import json
import re

import jsonschema
import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from encircle.cli.main import main
from encircle.targets.loading import BUILT_IN
from example_model import example_speech_models
from helpers.checks import assert_same, floats, parse, refusal, run_onnx

ENCODER, DECODER = example_speech_models()
MATRIX_BYTES = 96 * 96 * 4
PASSES = {
    "encode": {},
    "first": {"source": DECODER, "constants": {"use_cache_branch": False}},
    "next": {"source": DECODER, "constants": {"use_cache_branch": True}},
}


def run(path, name, **feeds):
    return list(Interpreter(str(path)).get_signature_runner(name)(**feeds).values())


def test_each_signature_computes_its_model_from_one_matrix(tmp_path):
    path, x = tmp_path / "m.tflite", floats(2, 96)
    report = encircle.convert(ENCODER, path, signatures=PASSES, verify=True, report=tmp_path / "r.html").to_dict()
    assert_same(run(path, "encode", features=x), run_onnx(ENCODER, {"features": x}))
    for name, flag in (("first", False), ("next", True)):
        assert_same(run(path, name, hidden=x), run_onnx(DECODER, {"hidden": x, "use_cache_branch": np.array([flag])}))
    assert report["result"]["weight_bytes"] == MATRIX_BYTES
    assert [(part["name"], part["verification"]["passed"]) for part in report["signatures"]] == [
        (name, True) for name in PASSES
    ]
    jsonschema.validate(report, json.loads((BUILT_IN / "report.schema.json").read_text()))
    assert "Verification of signature next" in (tmp_path / "r.html").read_text()


def test_flags_belong_to_the_signature_that_they_follow(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    onnx.save(parse("(float[N,T] x) => (y) { y = Sin(x) }"), "m.onnx")
    words = (
        "convert m.onnx -o m.tflite --size T=5 --signature one --size N=1 --signature open --signature two --size N=2"
    )
    assert main(words.split()) == 0
    shapes = {each["name"]: each["inputs"][0]["shape"] for each in encircle.inspect("m.tflite")["signatures"]}
    assert shapes == {"one": [1, 5], "open": [None, 5], "two": [2, 5]}
    assert main(["inspect", "m.tflite"]) == 0
    assert "inputs of signature two:\n  x: float32 [2, 5]" in capsys.readouterr().out


def test_verify_judges_the_named_signature(tmp_path):
    path = encircle.convert(ENCODER, tmp_path / "m.tflite", signatures=PASSES).output
    assert "--signature picks another: first, next" in encircle.verify(ENCODER, path).summary()
    assert encircle.verify(DECODER, path, signature="next", constants={"use_cache_branch": True})
    with pytest.raises(encircle.ConversionError, match="logits"):
        encircle.verify(DECODER, path, signature="first", constants={"use_cache_branch": True})
    with pytest.raises(encircle.ConversionError, match="no signature 'last'; it has encode, first, next"):
        encircle.verify(DECODER, path, signature="last")


def test_the_outputs_of_every_signature_are_compared_without_a_copy_of_the_file(tmp_path, monkeypatch):
    path = encircle.convert(ENCODER, tmp_path / "m.tflite", signatures=PASSES).output
    monkeypatch.delattr("encircle.backends.flatbuffer.container.write")
    report = encircle.verify(DECODER, path, signature="next", constants={"use_cache_branch": True}, outputs_only=True)
    assert [each["name"] for each in report.to_dict()["result"]["inputs"]] == ["hidden"]


def test_a_signature_is_not_excused_by_the_rounding_of_another(tmp_path):
    text = "(float[1,96] x) => (y) { q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  y = Sin(d) }"
    signatures = {"rounded": {"source": parse(text, s=np.float32(0.1))}, "exact": {}}
    report = encircle.convert(ENCODER, tmp_path / "m.tflite", signatures=signatures, verify=True).to_dict()
    assert [part["verification"]["quantized"] for part in report["signatures"]] == [True, False]
    assert report["signatures"][1]["verification"]["layers"]


def test_a_target_file_says_whether_it_reads_signatures(tmp_path):
    (target := tmp_path / "one.toml").write_text('extends = "litert"\nformat.signatures = false')
    assert "target 'one' reads only one model" in refusal(ENCODER, signatures=PASSES, target=target)
    target.write_text('extends = "circle"\nformat.signatures = true')
    report = encircle.convert(ENCODER, tmp_path / "m.circle", signatures=PASSES, target=target, verify=True)
    assert report.summary().count("verified on") == len(PASSES)


@pytest.mark.parametrize("mode", ["float16", "dynamic-int8", "int4"])
def test_rounded_weights_stay_shared(mode, tmp_path):
    alone = encircle.convert(ENCODER, tmp_path / "a.tflite", quantize=mode).to_dict()
    together = encircle.convert(ENCODER, tmp_path / "m.tflite", quantize=mode, signatures=PASSES).to_dict()
    assert together["result"]["weight_bytes"] == alone["result"]["weight_bytes"] < 0.6 * MATRIX_BYTES


def test_each_signature_is_calibrated_on_its_own_data(tmp_path):
    sizes = {"quiet": 0.01, "loud": 100}
    signatures = {name: {"calibration": {"features": floats(16, 96) * size}} for name, size in sizes.items()}
    path = encircle.convert(ENCODER, tmp_path / "m.tflite", quantize="int8", signatures=signatures).output
    for name, size in sizes.items():
        x = floats(16, 96) * np.float32(size)
        assert_same(run(path, name, features=x), run_onnx(ENCODER, {"features": x}), tolerance=0.03)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"target": "micro"}, "target 'micro' reads only one model"),
        ({"suffix": ".circle"}, "target 'circle' reads only one model"),
        ({"route": "savedmodel"}, "--route savedmodel does not take --signature"),
        ({"signatures": {"../a": {}}}, "a name is made of letters"),
        ({"signatures": {"a": {"target": "gpu"}}}, "signature 'a' takes source, .*; not target"),
        ({"signatures": {"a": {"sizes": 3}}}, "sizes has the wrong type"),
        ({"signatures": {"a": {"source": DECODER}}}, "none would hold the first model"),
        ({"signatures": {"a": {}, "b": {"sizes": {"n": 1}}}}, "^signature 'b': --size"),
    ],
)
def test_refusal_names_its_cause(options, complaint):
    assert re.search(complaint, refusal(ENCODER, **{"signatures": PASSES} | options))
