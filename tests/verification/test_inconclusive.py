"""A verification that shows nothing keeps the file, says why, and has an exit code of its own."""

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.main import main
from helpers.checks import parse

BLIND = "(float[4] x) => (%s) { a = Abs(x)  below = Sub(low, a)  y = %s(below)  size = Shape(x) }"


def blind(node="Sqrt", outputs="y"):
    return parse(BLIND % (outputs, node), low=np.float32(-1))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("node", "reason"), [("Sqrt", "has no finite value"), ("Relu", "is almost zero")])
def test_both_commands_exit_with_3_and_say_why(node, reason, capsys):
    onnx.save(blind(node), "model.onnx")
    for words in (["convert", "model.onnx", "-o", "out.tflite", "--verify"], ["verify", "model.onnx", "out.tflite"]):
        assert main([*words, "--quiet"]) == 3
        printed = capsys.readouterr()
        [line] = printed.err.splitlines()
        assert line.startswith(f"encircle: verification inconclusive: output 'y' {reason}")
        assert not printed.out


def test_only_an_output_that_depends_on_the_inputs_is_evidence():
    report = encircle.convert(blind(outputs="y, size"), "out.tflite", verify=True)
    assert report.output.exists()
    assert "output 'y' has no finite value" in report.inconclusive
    report = encircle.convert(blind(outputs="y, a"), "out.tflite", verify=True)
    assert report.inconclusive is None
    assert "verified in part" in report.summary()


def test_one_inconclusive_signature_is_enough(capsys):
    onnx.save(blind("Neg"), "good.onnx")
    onnx.save(blind(), "blind.onnx")
    signatures = ["--signature", "first", "--signature", "second=blind.onnx"]
    assert main(["convert", "good.onnx", "-o", "out.tflite", "--verify", *signatures]) == 3
    assert "inconclusive: signature 'second': output 'y'" in capsys.readouterr().err


def test_the_cpu_does_not_vouch_for_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "absent.json"))
    report = encircle.convert(blind("Neg"), "out.tflite", target="gpu", verify=True)
    if "GPU accelerator" in report.summary():
        pytest.skip("this machine has a GPU that needs no Vulkan driver")
    assert report.inconclusive.startswith("the GPU was not tried")
