"""Convolutions, pools and block moves: the operators that they become, and what the sweeps do not reach."""

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, parse, refusal, single

IMAGE = floats(2, 4, 8, 8)


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "kind"),
    [
        ("Conv", [floats(6, 4, 3, 3)], {"pads": [1] * 4}, "CONV_2D"),
        ("Conv", [floats(8, 1, 3, 3)], {"group": 4, "strides": [2, 2], "pads": [0, 0, 1, 1]}, "DEPTHWISE_CONV_2D"),
        ("ConvTranspose", [floats(4, 3, 4, 4)], {"strides": [2, 2], "pads": [1] * 4}, "TRANSPOSE_CONV"),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4}, "AVERAGE_POOL_2D"),
        ("GlobalAveragePool", [], {}, "MEAN"),
        ("GlobalMaxPool", [], {}, "REDUCE_MAX"),
        ("DepthToSpace", [], {"blocksize": 2}, "DEPTH_TO_SPACE"),
        ("SpaceToDepth", [], {"blocksize": 2}, "SPACE_TO_DEPTH"),
    ],
)
def test_common_layers_are_one_operator(op_type, arguments, attributes, kind):
    assert check_op(op_type, IMAGE, *arguments, **attributes).keys() - {"TRANSPOSE", "RESHAPE"} == {kind}


@pytest.mark.parametrize(
    "window", ["kernel_shape=[5,5], pads=[2,2,2,2]", "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"]
)
def test_max_pool_of_values_that_suit_the_gpu_is_one_operator(window):
    model = parse(f"(float[1,4,8,8] x) => (y) {{ t = Tanh(x) y = MaxPool<{window}>(t) }}")
    assert check(model).keys() - {"TRANSPOSE", "RESHAPE"} == {"TANH", "MAX_POOL_2D"}


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes"),
    [
        ("Conv", [IMAGE, Fed(floats(6, 2, 3, 3)), Fed(floats(6))], {"group": 2}),
        ("Conv", [IMAGE, Fed(floats(6, 4, 3, 2), (2, 3))], {"kernel_shape": [3, 2]}),
        ("Conv", [Fed(IMAGE, (0, 1, 2, 3)), floats(4, 1, 3, 3)], {"group": 4}),
        ("Conv", [floats(1, 2, 4, 5, 4, 3), floats(3, 2, 2, 3, 2, 2), floats(3)], {"pads": [1] * 8}),
        ("Conv", [IMAGE, floats(2, 4, 1, 1)], {"pads": [2, 3, 0, 1]}),
        ("ConvTranspose", [IMAGE, Fed(floats(4, 3, 3, 3)), Fed(floats(3))], {"strides": [2, 2]}),
        ("ConvTranspose", [IMAGE, floats(4, 1, 4, 4)], {"strides": [2, 2], "group": 4, "pads": [1] * 4}),
        ("ConvTranspose", [IMAGE, floats(4, 2, 3, 3), floats(2)], {"strides": [2, 3], "output_shape": [16, 25]}),
        ("ConvTranspose", [IMAGE, floats(4, 2, 3, 3)], {"output_shape": [7, 9], "auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", [IMAGE, floats(4, 2, 2, 2)], {"pads": [3, 2, 1, 3]}),
        ("MaxPool", [-np.abs(IMAGE)], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        ("MaxPool", [np.int8(IMAGE * 40)], {"kernel_shape": [3, 2], "pads": [2, 1, 0, 1]}),
        ("MaxPool", [np.uint8(IMAGE > 0)], {"kernel_shape": [3, 3], "pads": [1] * 4, "outputs": 2}),
        ("MaxPool", [floats(1, 2, 2, 2)], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("GlobalAveragePool", [Fed(floats(2, 3, 4, 5, 2), (0, 2, 3))], {}),
        ("GlobalLpPool", [IMAGE], {"p": 3}),
        ("DepthToSpace", [Fed(floats(2, 8, 3, 5), (0, 2, 3))], {"blocksize": 2, "mode": "CRD"}),
        ("DepthToSpace", [Fed(floats(2, 8, 3, 5), (0, 2, 3))], {"blocksize": 2}),
        ("Col2Im", [floats(2, 12, 12), np.int64([4, 6]), np.int64([2, 3])], {}),
        (
            "Col2Im",
            [floats(1, 8, 12), Fed(np.int64([6, 7])), np.int64([2, 2])],
            {"strides": [2, 2], "dilations": [2, 1], "pads": [1, 0, 0, 1]},
        ),
    ],
)
def test_rare_forms(op_type, arguments, attributes):
    check_op(op_type, *arguments, **attributes)


def test_max_pool_after_relu_pads_with_zeros():
    pool = "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"
    assert "PADV2" not in check(parse(f"(float[1,2,8,8] x) => (y) {{ r = Relu(x) y = {pool} (r) }}"))


@pytest.mark.parametrize(("stride", "shape"), [(2, ""), (1, ""), (2, ", shape")])
def test_max_unpool_undoes_max_pool(stride, shape):
    window = f"<kernel_shape = [2, 2], strides = [{stride}, {stride}]>"
    nodes = f"shape = Shape(x) pooled, indices = MaxPool {window} (x) y = MaxUnpool {window} (pooled, indices{shape})"
    check(parse(f"(float[N,2,H,W] x) => (y) {{ {nodes} }}"), {"x": floats(2, 2, 6, 4)}, {"x": floats(1, 2, 8, 8)})


@pytest.mark.parametrize("past", [None, Fed(floats(2, 3, 3))])
def test_causal_conv_with_state(past):
    arguments = Fed(floats(2, 3, 5), (2,)), floats(3, 1, 4), floats(3), past
    model, feeds = single("CausalConvWithState", *arguments, activation="silu", outputs=2, opset=27)
    check(model, feeds, feeds | {"x0": floats(2, 3, 1)})


@pytest.mark.parametrize(
    ("arguments", "attributes", "cause"),
    [
        ([floats(2, 3, 3, 3)], {}, "channels"),
        ([floats(2, 4, 3)], {}, "does not suit"),
        ([floats(2, 4, 9, 9)], {}, "does not fit"),
        ([floats(2, 4, 3, 3)], {"auto_pad": "SAME"}, "auto_pad"),
        ([floats(2, 4, 1, 1)], {"strides": [4, 4], "auto_pad": "SAME_UPPER"}, "explicit pads"),
        ([Fed(floats(2, 4, 3, 3), (2,))], {}, "--input-shape"),
    ],
)
def test_bad_convolutions_are_refused(arguments, attributes, cause):
    assert cause in refusal(single("Conv", IMAGE, *arguments, **attributes)[0])
