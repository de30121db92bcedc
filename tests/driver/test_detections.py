"""--detections: the file gives what ONNX's own NonMaxSuppression picks from the source's boxes and scores."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.compiled_model import CompiledModel

import encircle
from encircle.cli.main import main
from encircle.passes import suppression
from helpers.checks import assert_same, load_litert, parse, refusal, run_litert, run_micro, run_onert, run_onnx
from helpers.detectors import HEIGHT, WIDTH, detector, images

PIXELS = {"image_mean": 0, "image_std": 255}
IMAGES = images(8)
NAMES = "{0: 'cat', 1: 'dog', 2: 'owl'}"


def expected(model, pixels, form="xywh", objectness=False, max_detections=100, min_score=0.25, max_overlap=0.45):
    [output] = run_onnx(model, {"images": np.moveaxis(pixels, -1, 1) / np.float32(255)})
    rows = output[0].T if output.shape[1] < output.shape[2] else output[0]
    boxes, scores = rows[:, :4], rows[:, 4:5] * rows[:, 5:] if objectness else rows[:, 4:]
    if form == "xywh":
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    tensors = {"boxes": boxes[None], "scores": (scores * (scores == scores.max(1, keepdims=True))).T[None]}
    limits = {"most": np.int64([999]), "overlap": np.float32([max_overlap]), "least": np.float32([min_score])}
    text = "() => (picks) { picks = NonMaxSuppression(boxes, scores, most, overlap, least) }"
    [picks] = run_onnx(parse(text, **tensors, **limits), {})
    _, classes, kept = picks[np.argsort(-scores[picks[:, 2], picks[:, 1]])[:max_detections]].T
    table = np.zeros((1, max_detections, 6), np.float32)
    shares = boxes[kept][:, [1, 0, 3, 2]] / [HEIGHT, WIDTH, HEIGHT, WIDTH]
    table[0, : len(kept)] = np.column_stack([shares, classes, scores[kept, classes]])
    return [table[..., :4], table[..., 4], table[..., 5], np.float32([len(kept)])]


@pytest.mark.parametrize(
    ("form", "rows", "objectness", "limits"),
    [
        ("xywh", False, False, {}),
        ("xywh", True, True, {"min_score": 0.1, "max_overlap": 0.2}),
        ("xyxy", True, False, {"max_detections": 3}),
        ("xyxy", False, True, {"min_score": 0, "max_overlap": 1}),
        ("xywh", False, False, {"min_score": 1, "max_detections": 1}),
    ],
)
def test_each_layout_and_limit(form, rows, objectness, limits, tmp_path):
    model, path = detector(form, rows=rows, objectness=objectness), tmp_path / "m.tflite"
    encircle.convert(model, path, detections=form, classes=3, verify=True, data=IMAGES, **PIXELS, **limits)
    interpreter = load_litert(path)
    for pixels in IMAGES[:3, None]:
        assert_same(run_litert(interpreter, {"images": pixels}), expected(model, pixels, form, objectness, **limits))


def test_compiled_model_makes_buffers_that_fit(tmp_path):
    encircle.convert(detector(), tmp_path / "m.tflite", detections="xywh", classes=3, **PIXELS)
    compiled = CompiledModel.from_file(str(tmp_path / "m.tflite"))
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    for pixels in IMAGES[:2, None]:
        want = expected(detector(), pixels)
        inputs[0].write(pixels)
        compiled.run_by_index(0, inputs, outputs)
        got = [
            buffer.read(each.size, np.float32).reshape(each.shape) for buffer, each in zip(outputs, want, strict=True)
        ]
        assert 3 < want[-1] < 48
        assert_same(got, want)


@pytest.mark.parametrize(("target", "run"), [("micro", run_micro), ("onert", run_onert)])
def test_targets_without_a_kernel_for_suppression(target, run, tmp_path):
    pytest.importorskip({"micro": "tflite_micro", "onert": "onert"}[target])
    path = tmp_path / ("m.circle" if target == "onert" else "m.tflite")
    encircle.convert(detector(), path, target=target, detections="xywh", classes=3, **PIXELS)
    assert "0 missed and 0 made up" in encircle.verify(detector(), path, target=target, data=IMAGES).summary()
    assert_same(run(path, [(IMAGES[:1] - 128.0).astype(np.int8)]), expected(detector(), IMAGES[:1]))


@pytest.mark.parametrize(("target", "suffix"), [("circle", ".circle"), ("gpu", ".tflite"), ("tflite-2.14", ".tflite")])
def test_other_targets(target, suffix, tmp_path):
    encircle.convert(detector(), tmp_path / f"m{suffix}", target=target, detections="xywh", classes=3, **PIXELS)
    assert_same(run_litert(tmp_path / f"m{suffix}", {"images": IMAGES[:1]}), expected(detector(), IMAGES[:1]))


@pytest.mark.parametrize("target", ["litert", "micro", "ethos-u55", "ethos-u85"])
def test_quantized_boxes_and_scores_share_no_scale(target, tmp_path):
    model, path = detector(rows=True, objectness=True), tmp_path / "m.tflite"
    options = {"quantize": "int8", "calibration": IMAGES, "integer_io": True, "verify": True}
    report = encircle.convert(model, path, target=target, detections="xywh", classes=3, **PIXELS, **options)
    assert "detections: the file has" in report.summary()
    interpreter = load_litert(path)
    is_signed = interpreter.get_input_details()[0]["dtype"] == np.int8
    got = run_litert(interpreter, {"images": (IMAGES[:1] - 128.0).astype(np.int8) if is_signed else IMAGES[:1]})
    want = expected(model, IMAGES[:1], objectness=True)
    np.testing.assert_allclose(got[2][0, :3], want[2][0, :3], atol=0.03)


def test_no_box_is_moved_far_in_float16(tmp_path):
    report = encircle.convert(detector(), tmp_path / "m.tflite", target="gpu", detections="xywh", classes=3)
    assert "1 ADD, 1 NON_MAX_SUPPRESSION_V4" in report.summary()


def test_an_export_brings_its_names_and_its_size(tmp_path):
    text = """(float[N,3,H,W] images) => (output0, raw) {
        raw = Conv<strides=[8,8]>(images, w) s = Sigmoid(raw) flat = Reshape(s, cells) output0 = Mul(flat, units)
    }"""
    weights = np.random.default_rng(0).normal(0, 0.1, (7, 3, 8, 8)).astype(np.float32)
    model = parse(text, w=weights, cells=np.int64([0, 7, -1]), units=np.float32([[64], [48], [9], [9], [1], [1], [1]]))
    assert "--input-shape images=1,3,640,640" in refusal(model, detections="xywh", **PIXELS)
    onnx.helper.set_model_props(model, {"names": NAMES, "imgsz": "[48, 64]"})
    onnx.save(model, source := tmp_path / "m.onnx")
    path = tmp_path / "m.tflite"
    assert (
        main(["convert", str(source), "-o", str(path), "--detections=xywh", "--image-mean=0", "--image-std=255"]) == 0
    )
    described = encircle.inspect(path)
    assert described["labels"] == ["cat", "dog", "owl"] and described["inputs"][0]["shape"] == [1, 48, 64, 3]
    assert "0 missed and 0 made up" in encircle.verify(source, path, data=IMAGES).summary()


def test_boxes_from_a_sigmoid_are_shares_of_the_image(tmp_path):
    model = parse("(float[1,3,2,5] x) => (y) { r = Reshape(x, s) y = Sigmoid(r) }", s=np.int64([6, 5]))
    encircle.convert(model, tmp_path / "m.tflite", detections="xywh", box_axis=-1, verify=True)
    boxes, *_, count = run_litert(tmp_path / "m.tflite", {"x": np.zeros((1, 3, 2, 5), np.float32)})
    assert count == 1 and boxes[0, 0].tolist() == [0.25, 0.25, 0.75, 0.75]


def test_a_box_without_area_is_no_detection(tmp_path):
    rows = np.float32([[1, 1, 1, 2, 0.9], [2, 2, 1, 1, 0.8], [0, 0, 1, 2, 0.7], *[[0] * 5] * 3])
    encircle.convert(table(6, 5), tmp_path / "m.tflite", detections="xyxy", box_axis=1)
    _, _, scores, count = run_litert(tmp_path / "m.tflite", {"x": rows.reshape(1, 3, 10, 1)})
    assert count == 1 and scores[0, 0] == rows[2, 4]


def table(*shape, **metadata):
    text = f"(float[1,3,{np.prod(shape) // 3},1] x) => (y) {{ y = Reshape(x, s) }}"
    onnx.helper.set_model_props(model := parse(text, s=np.int64(shape)), metadata)
    return model


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (table(1, 9, 30), {}, "--classes N"),
        (table(1, 9, 30), {"classes": 3}, "3 classes need an axis of 7, or 8 with objectness"),
        (table(1, 9, 8), {"classes": 4}, "--box-axis 1 or --box-axis 2"),
        (table(1, 9, 8), {"classes": 4, "box_axis": 0}, "--box-axis takes 1 or 2"),
        (table(2, 7, 30), {"classes": 3}, "one image"),
        (table(1, 7, 5, 6), {"classes": 3}, "one float output"),
        (table(1, 7, 30, names=NAMES), {"classes": 2}, "2 in --classes, 3 in the source's metadata"),
        (table(1, 8, 30, names=NAMES, task="obb"), {}, "task is 'obb'"),
        (table(1, 5, 30), {"output_type": "int8"}, "float outputs"),
        (table(1, 5, 30), {"min_score": float("nan")}, "from 0 to 1"),
        (table(1, 5, 30), {"max_detections": 0}, "a count from 1"),
    ],
)
def test_what_is_open_or_does_not_fit_is_refused(model, options, cause):
    assert cause in refusal(model, detections="xywh", **options)


def test_the_axis_can_be_named(tmp_path):
    report = encircle.convert(table(1, 9, 8), tmp_path / "m.tflite", detections="xyxy", classes=4, box_axis=1)
    assert "axis 1 of 'y' is read as 4 coordinates, an objectness, and 4 class scores" in report.summary()


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "calibration": IMAGES}], ids=["float", "int8"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda b, found: found._replace(boxes=b.add(found.boxes, 0.3)),
        lambda b, found: found._replace(classes=b.sub(2, found.classes)),
        lambda b, found: found._replace(scores=b.mul(found.scores, 0.1)),
    ],
    ids=["boxes", "classes", "scores"],
)
def test_verification_sees_wrong_detections(fault, options, monkeypatch):
    decoded = suppression._decoded
    monkeypatch.setattr(suppression, "_decoded", lambda b, *rest: fault(b, decoded(b, *rest)))
    asked = {"detections": "xywh", "classes": 3, "verify": True, "outputs_only": True, "data": IMAGES}
    assert "the detections differ from the source's" in refusal(detector(), **asked, **PIXELS, **options)
