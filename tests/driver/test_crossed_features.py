"""Features combine: signatures with the flags for apps, and each kind of source with each target and --verify."""

import json
import re

import jsonschema
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from encircle.cli.description_text import description_lines
from encircle.targets.loading import BUILT_IN
from example_decoder import example_decoder
from example_model import example_detector, example_model
from helpers.checks import assert_same, floats, parse, run_onnx
from helpers.gpu import need_adapter

MEAN, STD = [120.0, 110.0, 100.0], [60.0, 55.0, 50.0]
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
NORMALIZED = np.moveaxis((PIXELS - MEAN) / STD, -1, 1).astype(np.float32)
TEXT_HEAD = parse("(float[1,10] hidden) => (logits) { logits = MatMul(hidden, w) }", w=floats(10, 7))
LSTM = parse("(float[4,1,3] x) => (y) { y = LSTM<hidden_size=8>(x, w, r) }", w=floats(1, 32, 3), r=floats(1, 32, 8))
RESET = "a fused LSTM keeps its state"


def converted(model, path, **options):
    """Convert with --verify, which must pass, and return the report and an interpreter."""
    report = encircle.convert(model, path, verify=True, **options)
    assert report.summary().count("verified on") == len(options["signatures"])
    return report, Interpreter(str(path))


def call(interpreter, signature, **feeds):
    return interpreter.get_signature_runner(signature)(**feeds)


def by_signature(path):
    return {each["name"]: each for each in encircle.inspect(path)["signatures"]}


@pytest.mark.parametrize("image_first", [True, False])
def test_an_image_encoder_takes_pixels_beside_a_decoder_without_an_image(image_first, tmp_path):
    signatures = [("see", {}), ("head", {"source": TEXT_HEAD})]
    signatures = dict(signatures if image_first else reversed(signatures))
    path, hidden = tmp_path / "m.tflite", floats(1, 10)
    report, interpreter = converted(example_model(), path, signatures=signatures, image_mean=MEAN, image_std=STD)
    assert_same(call(interpreter, "see", image=PIXELS).values(), run_onnx(example_model(), {"image": NORMALIZED}))
    assert_same(call(interpreter, "head", hidden=hidden).values(), run_onnx(TEXT_HEAD, {"hidden": hidden}))
    assert [note for note in report.notes if note.startswith("head: --image-mean does not apply")]
    described = by_signature(path)
    assert (described["see"]["picture"]["mean"], described["head"]["picture"]) == (tuple(MEAN), None)
    assert "verified on" in encircle.verify(example_model(), path, signature="see").summary()


def test_each_signature_has_its_own_image_input_and_counts(tmp_path):
    path, detector = tmp_path / "m.tflite", example_detector()
    signatures = {"classify": {}, "detect": {"source": detector}}
    options = {"image_mean": MEAN, "image_std": STD, "pad_outputs": True}
    _, interpreter = converted(example_model(), path, signatures=signatures, **options)
    assert_same(call(interpreter, "classify", image=PIXELS).values(), run_onnx(example_model(), {"image": NORMALIZED}))
    found = call(interpreter, "detect", images=PIXELS)
    assert found["detections"].shape == (10, 6)
    assert_same([found["detections"][: found["detections_count"].item()]], run_onnx(detector, {"images": NORMALIZED}))
    assert [(each["picture"]["name"], each["counts"]) for each in by_signature(path).values()] == [
        ("image", {}),
        ("images", {"detections": {0: "detections_count"}}),
    ]
    printed = "\n".join(description_lines(encircle.inspect(path)))
    assert re.search("classify.*image: image,.*detect.*image: images,.*padded: axis 0 of detections", printed, re.S)
    report = encircle.verify(detector, path, signature="detect")
    assert "verified on" in report.summary()


def test_labels_go_to_the_signature_with_that_many_classes(tmp_path):
    path, hidden, image = tmp_path / "m.tflite", floats(1, 10), {"image": NORMALIZED}
    (labels := tmp_path / "labels.txt").write_text("\n".join("abcdefg"))
    signatures = {"see": {}, "head": {"source": TEXT_HEAD}}
    _, interpreter = converted(example_model(), path, signatures=signatures, labels=labels)
    assert_same(call(interpreter, "see", **image).values(), run_onnx(example_model(), image))
    assert_same(call(interpreter, "head", hidden=hidden).values(), run_onnx(TEXT_HEAD, {"hidden": hidden}))
    assert encircle.inspect(path)["labels"] == list("abcdefg")


def test_an_app_that_resets_as_the_note_says_is_right_on_every_run_of_every_signature(tmp_path):
    path = tmp_path / "m.tflite"
    report, _ = converted(LSTM, path, signatures={"one": {}, "another": {}}, fuse_lstm=True)
    reset, unfused = (note for note in report.notes if note not in report.warnings)
    assert reset.startswith(f"one: {RESET}")
    assert unfused.startswith("another: --fuse-lstm holds for the first signature only")
    fused = ["UNIDIRECTIONAL_SEQUENCE_LSTM" in each["operators"] for each in report.to_dict()["signatures"]]
    assert fused == [True, False]
    for order in (["one"] * 3, ["another"] * 3, ["another", "one", "one", "another", "another", "one"]):
        interpreter = Interpreter(str(path))
        for seed, name in enumerate(order):
            x = floats(4, 1, 3, seed=seed)
            assert_same(call(interpreter, name, x=x).values(), run_onnx(LSTM, {"x": x}))
            if name == "one":
                interpreter.reset_all_variables()


def test_a_signature_in_a_c_array(tmp_path):
    pytest.importorskip("tflite_micro")
    report = encircle.convert(LSTM, tmp_path / "m.cc", signatures={"only": {}}, fuse_lstm=True, verify=True)
    assert "verified on LiteRT for Microcontrollers" in report.summary()
    assert any(note.startswith(RESET) for note in report.notes)
    assert f"m_arena_size = {report.to_dict()['result']['arena_bytes']};" in (tmp_path / "m.h").read_text()
    content = bytes.fromhex("".join(re.findall(r"0x(\w\w),", report.output.read_text())))
    x = floats(4, 1, 3)
    assert_same(call(Interpreter(model_content=content), "only", x=x).values(), run_onnx(LSTM, {"x": x}))


def keys_of(report):
    return {key: set(report[key] or ()) for key in ("source", "result", "verification")} | {"": set(report)}


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("target", ["litert", "gpu", "gpu without adapter", "micro", "circle", "onert"])
def test_every_kind_of_source_gets_the_same_report(target, verify, tmp_path, monkeypatch):
    lacks_adapter, target = target.endswith("adapter"), target.split()[0]
    if lacks_adapter:
        monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "absent.json"))
    elif target == "gpu" and verify:
        need_adapter()
    elif target in ("micro", "onert"):
        pytest.importorskip({"micro": "tflite_micro", "onert": "onert"}[target])
    signatures = {"see": {}, "head": {"source": TEXT_HEAD}} if target in ("litert", "gpu") else {"see": {}}
    kinds = {
        "plain": (example_model(), {}),
        "signatures": (example_model(), {"signatures": signatures}),
        "decoder": (example_decoder(), {"context": 8}),
    }
    suffix = ".circle" if target in ("circle", "onert") else ".tflite"
    schema, seen = json.loads((BUILT_IN / "report.schema.json").read_text()), {}
    for kind, (model, options) in kinds.items():
        report = encircle.convert(model, tmp_path / f"{kind}{suffix}", target=target, verify=verify, **options)
        content = report.to_dict()
        jsonschema.validate(content, schema)
        verification = content["verification"] or {}
        outcome = [verification.get(key) for key in ("passed", "runtime", "inconclusive", "unjudged")]
        # A note's figures and signatures differ, and so do the operators that a delegate leaves to the CPU.
        notes = {re.sub(r"^\w+: (?=in float16)|[\d.]+ dB", "", note) for note in report.notes}
        seen[kind] = keys_of(content), outcome, {note for note in notes if "lacks them" not in note}
    assert seen["signatures"] == seen["plain"] == seen["decoder"]
    _, (passed, runtime, inconclusive, _), notes = seen["decoder"]
    assert passed is (True if verify else None)
    if verify and target == "gpu":
        fell_back = lacks_adapter and inconclusive in notes and inconclusive.startswith("the GPU was not tried")
        assert fell_back or runtime == "LiteRT's GPU accelerator (in float32 and float16)"
