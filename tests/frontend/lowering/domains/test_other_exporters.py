"""QONNX, TensorRT's and mmdeploy's plugins, ATen, and the experimental operators that ONNX removed."""

import numpy as np
import pytest
from onnx import TensorProto

import encircle
from helpers.checks import Fed, assert_same, check, floats, parse, refusal, run_onnx, single
from helpers.foreign_models import converted_results, foreign

IMAGE = floats(2, 4, 5, 6)


@pytest.mark.parametrize(
    ("op_type", "more", "attributes"),
    [
        ("ImageScaler", [], {"scale": 0.5, "bias": [0.1, 0.2, 0.3, 0.4]}),
        ("Affine", [], {"alpha": 2.0, "beta": -1.0}),
        ("Scale", [], {"scale": 3.0}),
        ("ScaledTanh", [], {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", [], {"alpha": 2.0, "beta": 0.5}),
        ("Crop", [], {"border": [1, 2, 2, 1]}),
        ("Crop", [], {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("DynamicSlice", [np.int64([1, -3]), np.int64([3, 99]), np.int64([1, 3])], {}),
        ("ThresholdedRelu", [], {"alpha": 0.5}),
    ],
)
def test_removed_experimental_operators(op_type, more, attributes):
    check(*foreign(op_type, IMAGE, *more, opset=8, **attributes))


def test_removed_fills(tmp_path):
    model, feeds = foreign("ConstantFill", floats(2, 3), opset=8, value=1.5, extra_shape=[2])
    assert_same(converted_results(model, feeds, tmp_path), [np.full((2, 3, 2), 1.5, np.float32)])
    model = parse("(float[2] x) => (float y) { c = GivenTensorFill<values=[1.0, 2.0], shape=[2]>() y = Add(x, c) }", 8)
    assert_same(converted_results(model, {"x": np.float32([3, 5])}, tmp_path), [np.float32([4, 7])])


HALVES = np.float32([-9, -2.5, -1.5, -0.25, 0, 0.5, 1.25, 2.5, 9])


@pytest.mark.parametrize(
    ("bits", "attributes", "codes"),
    [
        (3, {}, [-4, -2, -2, 0, 0, 0, 1, 2, 3]),
        (3, {"narrow": 1, "rounding_mode": "FLOOR"}, [-3, -3, -2, -1, 0, 0, 1, 2, 3]),
        (3, {"signed": 0, "narrow": 1, "rounding_mode": "ceil"}, [0, 0, 0, 0, 0, 1, 2, 3, 6]),
        (4, {"rounding_mode": "HALF_UP"}, [-8, -3, -2, 0, 0, 1, 1, 3, 7]),
        (4, {"rounding_mode": "HALF_DOWN"}, [-8, -2, -1, 0, 0, 0, 1, 2, 7]),
        (4, {"rounding_mode": "UP"}, [-8, -3, -2, -1, 0, 1, 2, 3, 7]),
        (4, {"rounding_mode": "DOWN"}, [-8, -2, -1, 0, 0, 0, 1, 2, 7]),
        (1, {}, [-1, -1, -1, -1, 1, 1, 1, 1, 1]),
    ],
)
def test_quant(bits, attributes, codes, tmp_path):
    model, feeds = foreign(
        "qonnx.custom_op.general::Quant", (HALVES - 1) / 4, *np.float32([0.25, 1, bits]), **attributes
    )
    assert_same(converted_results(model, feeds, tmp_path), [(np.float32(codes) - 1) / 4])


def test_rounded_weights_stay_a_byte_each(tmp_path):
    weights, scales = floats(64, 64), floats(1, 64, low=0.1, high=0.3)
    text = """(float[2,64] x) => (float y) {
        s = onnx.brevitas.BipolarQuant(x, half)  q = onnx.brevitas.Quant(w, scales, zero, bits)  y = MatMul(s, q) }"""
    model = parse(text, w=weights, scales=scales, half=np.float32(0.5), zero=np.float32(0), bits=np.float32(4))
    want = np.sign(floats(2, 64)) / 2 @ (np.clip(np.round(weights / scales), -8, 7) * scales)
    assert_same(converted_results(model, {"x": floats(2, 64)}, tmp_path), [want])
    assert (tmp_path / "model.tflite").stat().st_size < weights.nbytes / 2


def test_verify_says_that_onnxruntime_cannot_run_the_source():
    model, _ = foreign("qonnx.custom_op.general::BipolarQuant", IMAGE, np.float32(1))
    assert "onnxruntime" in refusal(model, verify=True)


def detections(corners, scores, most, by_class):
    """Compute the detections of one image. `corners` are [boxes, classes, 4]."""

    def overlap(one, other):
        common = np.prod(np.maximum(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), 0))
        return common / (np.prod(one[2:] - one[:2]) + np.prod(other[2:] - other[:2]) - common)

    kept = []
    for box, label in sorted(np.argwhere(scores >= 0.6), key=lambda index: -scores[tuple(index)]):
        rivals = [row for row in kept if row[5] == label or not by_class]
        if all(overlap(np.array(row[:4]), corners[box, label]) < 0.3 for row in rivals):
            kept.append([*corners[box, label], scores[box, label], label])
    return min(len(kept), most), np.float32((kept + [[0] * 6] * most)[:most])


@pytest.mark.parametrize("dynamic_axes", [(), (0, 1)])
@pytest.mark.parametrize("form", ["corners", "for each class", "agnostic", "anchors"])
def test_efficient_nms(form, dynamic_axes, tmp_path):
    shape = (2, 12, 3 if form == "for each class" else 1, 2)
    centres, extents = floats(*shape, low=0, high=3), floats(*shape, low=1, high=3, seed=1)
    corners, scores = (
        np.concatenate([centres - extents / 2, centres + extents / 2], -1),
        floats(2, 12, 3, low=0, high=1),
    )
    arguments, attributes = [corners if shape[2] > 1 else corners[:, :, 0], scores], {}
    if form == "anchors":
        anchors = floats(1, 12, 1, 4, low=1, high=2)
        coded = np.concatenate(
            [(centres - anchors[..., :2]) / anchors[..., 2:], np.log(extents / anchors[..., 2:])], -1
        )
        arguments = [coded[:, :, 0], np.log(scores / (1 - scores)), anchors[:, :, 0]]
        attributes, scores = {"box_coding": 1, "score_activation": 1, "background_class": 0}, scores * [0, 1, 1]
    attributes |= {"class_agnostic": int(form == "agnostic"), "score_threshold": 0.6, "iou_threshold": 0.3}
    types = [TensorProto.INT32, TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.INT32]
    fed = [Fed(x, dynamic_axes) for x in arguments]
    model, feeds = foreign("TRT::EfficientNMS_TRT", *fed, max_output_boxes=8, outputs=4, types=types, **attributes)

    images = zip(np.broadcast_to(corners, (2, 12, 3, 4)), scores, strict=True)
    counts, rows = map(np.array, zip(*(detections(*image, 8, form != "agnostic") for image in images), strict=True))
    want = [np.int32(counts[:, None]), rows[..., :4], rows[..., 4], np.int32(rows[..., 5])]
    assert_same(converted_results(model, feeds, tmp_path), want)


GRID, GAMMA, BETA = floats(2, 3, 3, 2), floats(4), floats(4, seed=1)
ROW = floats(6)
SAMPLED = single("GridSample", IMAGE, GRID, mode="nearest", padding_mode="border", align_corners=1)
NORMALIZED = single("LayerNormalization", IMAGE, ROW, ROW, epsilon=0.1)
GROUPED = single("GroupNormalization", IMAGE, GAMMA, BETA, num_groups=2, epsilon=0.1)


def aten(operator, *more, **attributes):
    return foreign("org.pytorch.aten::ATen", IMAGE, *more, operator=operator, overload_name="", **attributes)


@pytest.mark.parametrize(
    ("made", "reference"),
    [
        (
            foreign("mmdeploy::grid_sampler", IMAGE, GRID, interpolation_mode=1, padding_mode=1, align_corners=1),
            SAMPLED,
        ),
        (aten("grid_sampler", GRID, np.int64(1), np.int64(1), True), SAMPLED),
        (aten("layer_norm", ROW, ROW, normalized_shape=[6], eps=0.1, cudnn_enable=1), NORMALIZED),
        (aten("aten::layer_norm", np.int64([6]), ROW, ROW, 0.1, True), NORMALIZED),
        (aten("group_norm", GAMMA, BETA, num_groups=2, eps=0.1, cudnn_enabled=1), GROUPED),
        (aten("group_norm", np.int64(2), GAMMA, BETA, 0.1, True), GROUPED),
        (aten("triu", np.int64(1)), np.triu(IMAGE, 1)),
        (aten("tril"), np.tril(IMAGE)),
        (aten("cumsum", dim=2), IMAGE.cumsum(2)),
        (aten("embedding", np.int64([1, 0, 1]), np.int64(-1), False, False), IMAGE[[1, 0, 1]]),
        (aten("roll", np.int64([2, -7]), np.int64([1, -1])), np.roll(IMAGE, (2, -7), (1, -1))),
        (aten("unfold", dimension=2, size=3, step=2), np.lib.stride_tricks.sliding_window_view(IMAGE, 3, 2)[:, :, ::2]),
    ],
)
def test_fallbacks(made, reference, tmp_path):
    assert_same(
        converted_results(*made, tmp_path), run_onnx(*reference) if isinstance(reference, tuple) else [reference]
    )


def test_a_refused_aten_node_names_its_operator():
    model, _ = aten("fft_rfft")
    assert "ATen::fft_rfft" in refusal(model)
    assert encircle.inspect(model)["unsupported"] == {"ATen::fft_rfft": 1}
