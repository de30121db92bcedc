"""--labels and the source's metadata: what a file carries, and that the real MediaPipe reads it."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import encircle
from encircle.cli.main import main
from helpers.checks import assert_same, parse, refusal, run_litert

MEDIAPIPE = Path(sys.prefix, "mediapipe/bin/python")
CLASSIFY = """
import json, sys
import mediapipe, numpy
from mediapipe.tasks.python import BaseOptions, vision

for path in sys.argv[2:]:
    with vision.ImageClassifier.create_from_options(vision.ImageClassifierOptions(BaseOptions(path))) as classifier:
        image = mediapipe.Image(mediapipe.ImageFormat.SRGB, numpy.full((30, 40, 3), json.loads(sys.argv[1]), "uint8"))
        best = classifier.classify(image).classifications[0].categories[0]
        print(json.dumps([best.index, best.category_name, best.score]))
"""
LABELS = ["blue", "grün, hell", "red"]
IMAGE = {"image_mean": (40, 100, 180), "image_std": (50, 60, 70), "image_bgr": True}


def classifier():
    """Scores each channel of a BGR image by its mean."""
    text = """(float[1,3,16,16] x) => (scores) {
        c = Conv<pads=[1,1,1,1]>(x, w) p = GlobalAveragePool(c) f = Flatten(p) scores = Softmax(f)
    }"""
    model = parse(text, w=np.pad(np.eye(3, dtype=np.float32)[..., None, None], [(0, 0), (0, 0), (1, 1), (1, 1)]))
    onnx.helper.set_model_props(model, {"stride": "32", "names": "{0: 'blue'}\x1b[2J", "min_runtime_version": "9"})
    return model


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(LABELS), encoding="utf-8")
    return tmp_path / "labels.txt"


@pytest.mark.skipif(not MEDIAPIPE.exists(), reason="run ./venv-setup.sh --with-mediapipe")
def test_mediapipe_classifies_with_the_labels(labels, tmp_path):
    colour, photos = (230, 190, 60), tmp_path / "photos"
    photos.mkdir()
    for place, each in enumerate([colour, (0, 0, 0), (255, 255, 255), (0, 0, 255), (255, 0, 0), (0, 255, 0)]):
        Image.new("RGB", (20, 10), each).save(photos / f"{place}.png")
    variants = {
        "float": {},
        "float pixels": {"input_type": "float32"},
        "int8": {"quantize": "int8", "calibration": photos},
        "uint8 at both ends": {"quantize": "int8", "calibration": photos, "integer_io": True},
    }
    paths = [tmp_path / f"{name}.tflite" for name in variants]
    for path, options in zip(paths, variants.values(), strict=True):
        encircle.convert(classifier(), path, labels=labels, verify=True, data=photos, **IMAGE, **options)
    run = subprocess.run([MEDIAPIPE, "-I", "-c", CLASSIFY, json.dumps(colour), *paths], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    powers = np.exp([(60 - 40) / 50, (190 - 100) / 60, (230 - 180) / 70])
    want = [1, LABELS[1], pytest.approx(powers[1] / powers.sum(), abs=0.02)]
    assert list(map(json.loads, run.stdout.splitlines())) == [want] * len(paths)


@pytest.mark.parametrize(("start", "end", "last"), [("\ufeff", "\r\n", "\r\n"), ("", "\n", "\n\n"), ("", "\r", " ")])
def test_label_files_of_every_editor_give_the_same_bytes(start, end, last, labels, tmp_path):
    encircle.convert(classifier(), tmp_path / "a.tflite", labels=labels, **IMAGE)
    labels.write_bytes((start + end.join(LABELS) + last).encode())
    encircle.convert(classifier(), tmp_path / "b.tflite", labels=labels, **IMAGE)
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
    with zipfile.ZipFile(tmp_path / "b.tflite") as archive:
        assert archive.read("labels.txt").decode().splitlines() == LABELS
        assert archive.getinfo("labels.txt").date_time[0] == 1980


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a\nb\n", "has 2 labels, and output 'scores' has 3 classes"), (b"\n", "no label"), (b"\xff\xfea\0", "UTF-8")],
)
def test_a_wrong_label_file_is_refused(content, cause, labels):
    labels.write_bytes(content)
    assert cause in refusal(classifier(), labels=labels)
    assert "cannot be read" in refusal(classifier(), labels=labels.with_name("absent"))


def test_the_label_file_is_never_overwritten(labels, tmp_path):
    given = labels.rename(tmp_path / "m.tflite.log")
    with pytest.raises(encircle.ConversionError):
        encircle.convert(classifier(), tmp_path / "m.tflite", labels=given)
    assert given.read_text(encoding="utf-8").splitlines() == LABELS


def test_vela_takes_an_integer_file_whole(labels, tmp_path):
    pytest.importorskip("ethosu.vela")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    options = {"quantize": "int8", "calibration": pixels, "integer_io": True}
    encircle.convert(classifier(), tmp_path / "m.tflite", labels=labels, **IMAGE, **options)
    command = [sys.executable, "-m", "ethosu.vela", tmp_path / "m.tflite", "--output-dir", tmp_path]
    assert "CPU operators = 0 " in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_rewriting_keeps_all_of_it(labels, tmp_path):
    paths = [tmp_path / name for name in ("a.tflite", "b.circle", "c.tflite")]
    encircle.convert(classifier(), paths[0], labels=labels, **IMAGE)
    encircle.rewrite(paths[0], paths[1])
    encircle.rewrite(paths[1], paths[2], target="litert")
    feeds = {"x": np.full((1, 16, 16, 3), 99, np.uint8)}
    for path in paths:
        described = encircle.inspect(path)
        assert described["labels"] == LABELS and described["picture"]["bgr"]
        assert described["metadata"] == encircle.inspect(classifier())["metadata"]
        assert_same(run_litert(path, feeds), run_litert(paths[0], feeds))
    assert described["min_runtime_version"] != "9"


def test_inspect_shows_labels_and_metadata_as_text(labels, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    encircle.convert(classifier(), tmp_path / "m.tflite", labels=labels)
    assert main(["inspect", str(tmp_path / "m.tflite")]) == 0
    shown = capsys.readouterr().out
    assert "labels: 3: blue, grün, hell, red" in shown and "  stride: 32" in shown and "\x1b" not in shown
