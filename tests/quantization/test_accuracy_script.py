"""scripts/accuracy.py, which gives the manual's table of what each mode keeps of a task."""

import re

import numpy as np
import onnx
import pytest

import accuracy
from helpers.checks import floats, parse


def kept(task, result, source, **sample):
    part, whole = accuracy.TASKS[task](np.float32(result), np.float32(source), sample)
    return part / whole


def test_the_table_has_a_figure_for_each_mode(tmp_path, capsys):
    onnx.save(parse("(float[n,64] x) => (y) { y = MatMul(x, w) }", w=floats(64, 10)), tmp_path / "model.onnx")
    np.savez(tmp_path / "calibration.npz", x=floats(32, 64, seed=1))
    np.savez(tmp_path / "held_out.npz", x=floats(20, 64, seed=2))
    accuracy.main([f"{tmp_path}=top-class", "--modes", "float16", "int8"])
    header, _, row = capsys.readouterr().out.splitlines()
    assert header == "| Model | Task | `float16` | `int8` |"
    halves, integers = map(float, re.findall(r"([\d.]+) \([\d.]+ MiB, [\d.]+x\)", row))
    assert halves == 1
    assert integers >= 0.9


@pytest.mark.parametrize(("task", "cause"), [("poetry", "is not FOLDER=TASK"), ("top-class", "has no model.onnx")])
def test_a_bad_argument_is_named(tmp_path, capsys, task, cause):
    with pytest.raises(SystemExit):
        accuracy.main([f"{tmp_path}={task}"])
    assert cause in capsys.readouterr().err


def test_text_counts_characters_and_not_their_positions():
    source = np.eye(4)[[1, 1, 0, 1, 2, 3]]
    assert kept("ctc-text", np.eye(4)[[1, 0, 1, 2, 2, 3]], source) == 1
    assert kept("ctc-text", np.eye(4)[[1, 1, 1, 1, 2, 3]], source) == 0.75


def test_a_detector_that_lost_its_scores_keeps_nothing():
    source = np.array([[[50, 50, 20, 20, 0.9, 0], [51, 50, 20, 20, 0.8, 0], [200, 90, 40, 30, 0, 0.26]]]).mT
    assert kept("detections", source * np.array([1, 1, 1, 1, 0.9, 0.9])[:, None], source) == 1
    assert kept("detections", source * np.array([1, 1, 1, 1, 0, 0])[:, None], source) == 0
    assert kept("detections", source + np.array([10, 0, 0, 0, 0, 0])[:, None], source) == 0


def test_masks_embeddings_and_distributions():
    assert kept("mask-overlap", [0.9, 0.9, 0.1, 0.1], [0.9, 0.1, 0.9, 0.1]) == 1 / 3
    result, source = [[[2, 0], [0, 5]]], [[[1, 0], [0, -5]]]
    assert kept("embedding", result, source, attention_mask=np.array([[1, 0]])) == 1
    assert kept("embedding", result, source) < 0
    assert kept("class-token", result, source) == 1
    assert kept("next-token", np.log([[0.5, 0.5]]) + 7, np.log([[0.75, 0.25]])) == pytest.approx(0.75)
