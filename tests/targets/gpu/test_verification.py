"""--verify for the GPU runs on the accelerator, in both precisions."""

import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse, refusal
from helpers.gpu import need_adapter

OVERFLOWING = parse(
    "(float[2,4] x) => (y) { t = Tanh(x) [grow] big = Mul(t, k) s = Abs(big) y = Sqrt(s) }", k=np.float32(6e5)
)


def target_file(folder, text):
    (folder / "mine.toml").write_text(f"extends = 'gpu'\n{text}")
    return folder / "mine.toml"


def test_both_precisions_are_tried(tmp_path):
    need_adapter()
    model = parse("(int64[3] i) => (y) { y = Gather(table, i) }", table=floats(5, 4))
    report = encircle.convert(model, tmp_path / "model.tflite", target="gpu", verify=True)
    assert "verified on LiteRT's GPU accelerator (in float32 and float16)" in report.summary()
    assert any(note.startswith("in float16 the outputs keep") for note in report.notes)


def test_overflow_is_traced_to_its_node(tmp_path):
    need_adapter()
    message = refusal(OVERFLOWING, target="gpu", verify=True)
    assert all(words in message for words in ("in float16", "Mul node 'grow'", "force that in the app"))
    forced = target_file(tmp_path, "tensors.half_precision = false")
    assert (
        "(in float32)" in encircle.convert(OVERFLOWING, tmp_path / "model.tflite", target=forced, verify=True).summary()
    )


def test_fault_of_the_accelerator_is_traced_to_its_node(tmp_path):
    need_adapter()
    model = parse("(float[3,4] x) => (y) { s = Sin(x) [shift] a = Add(s, c) y = Tanh(a) }", c=floats(3, 4))
    message = refusal(model, target=target_file(tmp_path, "every_operator = { wrong = [], risky = [] }"), verify=True)
    assert "the first node to differ is Add node 'shift'" in message


def test_without_an_adapter_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "absent.json"))
    report = encircle.convert(OVERFLOWING, tmp_path / "model.tflite", target="gpu", verify=True)
    if "GPU accelerator" in report.summary():
        pytest.skip("this machine has a GPU that needs no Vulkan driver")
    assert any("the GPU was not tried" in note and "mesa-lavapipe" in note for note in report.notes)
