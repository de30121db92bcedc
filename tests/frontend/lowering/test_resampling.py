"""Resize as exporters write it, and the operators that sample an image."""

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, check, check_op, floats, load_litert, parse, refusal, single

IMAGE = floats(2, 4, 6, 7)
DYNAMIC = Fed(IMAGE, (0, 2, 3))
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
SYMMETRIC = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "ceil"}
ROIS = np.float32([[0, 0, 9, 9], [1.3, 2.2, 4, 11.5], [-5, -4, 3, 2], [5, 5, 5, 5], [6, 7, 2, 3], [20, 20, 30, 30]])


@pytest.mark.parametrize("x", [IMAGE, DYNAMIC])
@pytest.mark.parametrize(
    ("factor", "attributes", "kind"),
    [
        (2, NEAREST, "RESIZE_NEAREST_NEIGHBOR"),
        (41, NEAREST, "RESIZE_NEAREST_NEIGHBOR"),
        (3, {}, "RESIZE_NEAREST_NEIGHBOR"),
        (2, {"mode": "linear"}, "RESIZE_BILINEAR"),
        (2, {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}, "RESIZE_BILINEAR"),
        (1.5, {"mode": "linear", "coordinate_transformation_mode": "align_corners"}, "RESIZE_BILINEAR"),
    ],
)
def test_common_resizes_are_builtin(x, factor, attributes, kind):
    counts = check_op("Resize", x, None, np.float32([1, 1, factor, factor]), **attributes)
    assert counts[kind] == 1
    assert "GATHER" not in counts


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes"),
    [
        ("Upsample", [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "opset": 7}),
        ("Upsample", [IMAGE, np.float32([1, 1, 2, 2.5])], {"mode": "linear", "opset": 9}),
        ("Resize", [IMAGE, np.float32([1, 1, 0.6, 1.4])], {"opset": 10}),
        ("Resize", [IMAGE, np.float32([]), np.float32([]), np.int64([2, 4, 9, 3])], {"opset": 11}),
        ("Resize", [IMAGE, None, np.float32([2, 0.5, 2, 1])], {}),
        ("Resize", [IMAGE, None, np.float32([1, 2, 2, 1])], {"mode": "linear"}),
        ("Resize", [IMAGE, None, Fed(np.float32([1, 1, 1.5, 0.7]))], {"mode": "linear", "antialias": 1}),
        ("Resize", [IMAGE, None, None, Fed(np.int64([2, 4, 9, 3]))], {"mode": "cubic"}),
        ("Resize", [DYNAMIC, None, np.float32([1, 1, 1.1, 1.1])], {"mode": "linear"}),
        ("Resize", [IMAGE, None, np.float32([1, 1, 0.5, 1.1])], {"mode": "linear", "antialias": 1}),
        ("Resize", [np.int32(IMAGE * 1e8), None, np.float32([1, 1, 2, 2])], {}),
        ("Resize", [floats(10), None, None, np.int64([52])], {"coordinate_transformation_mode": "asymmetric"}),
        ("Resize", [floats(7, 11), None, np.float32([4 / 3, 4 / 3])], SYMMETRIC),
        ("Resize", [IMAGE[0, 0], None, None, np.int64([9, 3])], {"mode": "linear"}),
        ("Resize", [IMAGE, None, None, np.int64([5, 4])], {"axes": [3, 2], "keep_aspect_ratio_policy": "not_larger"}),
        (
            "Resize",
            [DYNAMIC, np.float32([]), np.float32([]), np.int64([2, 4, 6, 10])],
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil", "opset": 11},
        ),
    ],
)
def test_rare_resizes(op_type, arguments, attributes):
    check_op(op_type, *arguments, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("target", [[None, np.int64([2, 4, 5, 1])], [np.float32([1, 1, 2, 1.5])]])
def test_crop_and_resize(mode, target):
    roi = np.float32([0, 0, -0.21, 0.3, 1, 1, 0.83, 1.22])
    cropping = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check_op("Resize", DYNAMIC, roi, *target, mode=mode, **cropping)


@pytest.mark.parametrize(
    "attributes", ['mode = "nearest"', 'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"']
)
def test_resize_to_the_size_of_another_tensor(attributes):
    nodes = f"""
        leading = Shape <end = 2> (x)
        image = Shape <start = 2> (other)
        sizes = Concat <axis = 0> (leading, image)
        y = Resize <{attributes}> (x, "", "", sizes)
    """
    model = parse(f"(float[N,4,H,W] x, float[1,1,P,Q] other) => (y) {{ {nodes} }}")
    check(model, *({"x": IMAGE, "other": floats(1, 1, *size)} for size in [(12, 14), (1, 9), (6, 7), (5, 3)]))


def test_computed_scales_leave_the_channels_known(tmp_path):
    nodes = """
        image = Shape <start = 2> (x)
        lengths = Cast <to = 1> (image)
        ratios = Div(wanted, lengths)
        scales = Concat <axis = 0> (ones, ratios)
        y = Resize(x, "", scales)
    """
    model = parse(f"(float[N,4,H,W] x) => (y) {{ {nodes} }}", wanted=np.float32([9, 10]), ones=np.float32([1, 1]))
    check(model, {"x": IMAGE}, {"x": floats(1, 4, 11, 3)})
    [output] = load_litert(encircle.convert(model, tmp_path / "m.tflite").output).get_output_details()
    assert output["shape_signature"].tolist() == [-1, 4, -1, -1]


def test_interpolating_integers_is_refused():
    assert "integers" in refusal(
        single("Resize", np.uint8(IMAGE > 0), None, np.float32([1, 1, 2, 2]), mode="linear")[0]
    )


def test_a_tie_that_needs_float64_is_refused_with_dynamic_dimensions():
    assert "--input-shape" in refusal(single("Resize", DYNAMIC, None, np.float32([1, 1, 1.3, 2]), **SYMMETRIC)[0])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3)])
def test_grid_sample(mode, rank, padding_mode, align_corners):
    x, grid = floats(2, 3, *(4, 5, 3)[:rank]), floats(2, *(3, 6, 2)[:rank], rank) * 1.5
    dynamic_axes = (0, 2) if align_corners else ()
    arguments = Fed(x, dynamic_axes), Fed(grid, dynamic_axes)
    check_op("GridSample", *arguments, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [np.int64([2, 3, 1, 5]), np.int64([2, 3, 2, 4, 3]), Fed(np.int64([2, 3, 4, 5]))])
def test_affine_grid(size, align_corners):
    rank = len(getattr(size, "array", size)) - 2
    check_op("AffineGrid", floats(2, rank, rank + 1), size, align_corners=align_corners)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(opset, mode, ratio):
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.6, "sampling_ratio": ratio}
    arguments = Fed(ROIS, (0,)), Fed(np.int64([0, 1, 1, 0, 1, 0]), (0,))
    model, feeds = single("RoiAlign", DYNAMIC, *arguments, mode=mode, opset=opset, **attributes)
    check(model, feeds, *(feeds | {name: feeds[name][:count] for name in ("x1", "x2")} for count in (2, 0)))


@pytest.mark.parametrize("given", [np.asarray, Fed])
def test_max_roi_pool(given):
    rois = np.concatenate([np.float32([[0], [1], [1], [0], [1], [0]]), ROIS], 1)
    check_op("MaxRoiPool", IMAGE, given(rois), pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("x", [IMAGE, DYNAMIC])
def test_deform_conv(x):
    arguments = floats(6, 2, 3, 2), Fed(floats(2, 24, 3, 6) * 2), floats(6), Fed(floats(2, 12, 3, 6))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check_op("DeformConv", x, *arguments, group=2, offset_group=2, opset=22, **window)
