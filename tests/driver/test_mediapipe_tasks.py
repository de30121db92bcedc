"""The real MediaPipe takes a detector, a segmenter and an embedder as they are written."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.main import main
from helpers.checks import assert_same, floats, parse, refusal, run_litert
from helpers.detectors import CELL, HEIGHT, WIDTH, detector, images

MEDIAPIPE = Path(sys.prefix, "mediapipe/bin/python")
APP = """
import json, pathlib, sys
import mediapipe, numpy
from mediapipe.tasks.python import vision

folder = pathlib.Path(sys.argv[1])
image = mediapipe.Image(mediapipe.ImageFormat.SRGB, numpy.load(folder / "image.npy"))

def detector(path):
    with vision.ObjectDetector.create_from_model_path(path) as task:
        found = [(each.categories[0], each.bounding_box) for each in task.detect(image).detections]
    return [[best.category_name, box.origin_x, box.origin_y, box.width, box.height] for best, box in found]

def segmenter(path):
    with vision.ImageSegmenter.create_from_model_path(path) as task:
        masks = task.segment(image).confidence_masks
        return [task.labels, [mask.numpy_view().squeeze().tolist() for mask in masks]]

def embedder(path):
    with vision.ImageEmbedder.create_from_model_path(path) as task:
        return task.embed(image).embeddings[0].embedding.tolist()

tasks = {task.__name__: task for task in (detector, segmenter, embedder)}
print(json.dumps({path.stem: tasks[path.stem.split()[0]](str(path)) for path in folder.glob("*.tflite")}))
"""
LABELS = ["red", "green", "blue"]
PIXELS = {"image_mean": 0, "image_std": 255}
SLICE = {"zero": np.int64([0]), "three": np.int64([3]), "one": np.int64([1])}
IMAGE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
IMAGE[2 * CELL : 3 * CELL, 5 * CELL : 6 * CELL, 1] = 255


def segmenter(classes=3, opset=21, size=f"{HEIGHT},{WIDTH}", outputs="logits"):
    """Each of a pixel's colours is the logit of a class."""
    text = f"(float[1,3,{size}] x) => ({outputs}) {{ logits = Conv(x, w) aux = Neg(logits) }}"
    model = parse(text, w=4 * np.eye(classes, 3, dtype=np.float32)[..., None, None])
    model.opset_import[0].version = opset
    onnx.helper.set_model_props(model, {"names": json.dumps(dict(enumerate(LABELS[:classes])))})
    return model


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if not MEDIAPIPE.exists():
        pytest.skip("run ./venv-setup.sh --with-mediapipe")
    folder = tmp_path_factory.mktemp("tasks")
    np.save(folder / "image.npy", IMAGE)
    (labels := folder / "labels.txt").write_text("\n".join(LABELS), encoding="utf-8")
    int8 = {"quantize": "int8", "calibration": np.concatenate([images(4), IMAGE[None]]), "integer_io": True}
    embedder = parse(f"(float[1,3,{HEIGHT},{WIDTH}] x) => (y) {{ p = GlobalMaxPool(x) y = Flatten(p) }}")
    conversions = {
        "detector float": (detector(), {"detections": "xywh", "labels": labels}),
        "detector int8": (detector(), {"detections": "xywh", "labels": labels, **int8}),
        "detector unlabelled": (detector(), {"detections": "xywh", "classes": 3, "input_type": "float32"}),
        "segmenter float": (segmenter(), {"labels": True, "softmax": True}),
        "segmenter int8": (segmenter(), {"labels": True, "softmax": True, **int8}),
        "segmenter with a second output": (segmenter(outputs="logits, aux"), {"labels": True, "softmax": True}),
        "embedder": (embedder, {"input_type": "float32"}),
    }
    for name, (model, options) in conversions.items():
        encircle.convert(model, folder / f"{name}.tflite", **PIXELS, **options)
    run = subprocess.run([MEDIAPIPE, "-I", "-c", APP, folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize(("variant", "label"), [("float", "green"), ("int8", "green"), ("unlabelled", None)])
def test_the_detector_finds_the_green_cell(variant, label, results):
    [[name, *box]] = results[f"detector {variant}"]
    assert name == label and box == pytest.approx([32, 10, 24, 20], abs=2)


@pytest.mark.parametrize(("variant", "tolerance"), [("float", 1e-5), ("int8", 0.01), ("with a second output", 1e-5)])
def test_the_segmenter_gives_a_mask_for_each_label(variant, tolerance, results):
    labels, masks = results[f"segmenter {variant}"]
    assert labels == LABELS
    np.testing.assert_allclose(np.moveaxis(masks, 0, -1), softmax(IMAGE / 255 * 4), atol=tolerance)


def test_masks_need_a_fixed_size():
    """MediaPipe would scale each image to one pixel."""
    assert "--input-shape" in refusal(segmenter(size="H,W"), labels=True, **PIXELS)


def test_a_float_image_needs_no_labels(results):
    assert results["embedder"] == pytest.approx([0, 1, 0])


@pytest.mark.parametrize("opset", [11, 21])
def test_a_softmax_spans_the_classes_and_is_verified_later(opset, tmp_path):
    source, path = tmp_path / "m.onnx", tmp_path / "m.tflite"
    onnx.save(segmenter(opset=opset, outputs="logits, aux"), source)
    assert main(["convert", str(source), "-o", str(path), "--labels", "--softmax", "--verify"]) == 0
    x = floats(1, 3, HEIGHT, WIDTH)
    assert_same(run_litert(path, {"x": x}), [-4 * x, softmax(4 * np.moveaxis(x, 1, -1))])
    assert "verified" in encircle.verify(source, path).summary()


def test_one_class_gets_a_sigmoid(tmp_path):
    encircle.convert(segmenter(1), tmp_path / "m.tflite", softmax=True, verify=True)
    x = floats(1, 3, HEIGHT, WIDTH)
    assert_same(run_litert(tmp_path / "m.tflite", {"x": x}), [1 / (1 + np.exp(-4 * x[:, :1]))])


def test_a_softmax_goes_only_behind_the_named_logits(tmp_path):
    model, x = parse("(float[2,5] x) => (a, b, c) { a = Neg(x) b = Abs(a) c = Softmax(x) }"), floats(2, 5)
    assert "--softmax NAME" in refusal(model, softmax=True)
    assert "'d' is none of the outputs" in refusal(model, softmax="d")
    encircle.convert(model, tmp_path / "m.tflite", softmax=["a", "c"], verify=True)
    assert_same(run_litert(tmp_path / "m.tflite", {"x": x}), [softmax(-x), np.abs(x), softmax(x)])


@pytest.mark.parametrize(("image", "is_moved"), [("1,3,3,3", True), ("1,4,3,3", False)])
def test_masks_with_as_many_classes_as_columns_follow_the_image(image, is_moved, tmp_path):
    model = parse(f"(float[{image}] x) => (y) {{ y = Slice(x, zero, three, one) }}", **SLICE)
    onnx.helper.set_model_props(model, {"names": str(LABELS)})
    encircle.convert(model, tmp_path / "m.tflite", labels=True, verify=True)
    x = floats(*map(int, image.split(",")))
    assert_same(run_litert(tmp_path / "m.tflite", {"x": x}), [np.moveaxis(x, 1, -1) if is_moved else x[:, :3]])


@pytest.mark.parametrize("names", ["", "{1: 'a', 2: 'b', 3: 'c'}", "[" * 999, "__import__('os')"])
def test_labels_without_a_file_need_names_in_the_source(names):
    onnx.helper.set_model_props(model := segmenter(), {"names": names})
    assert "--labels FILE" in refusal(model, labels=True)
