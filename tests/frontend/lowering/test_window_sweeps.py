"""Seeded combinations of the attributes of convolutions, pools and Resize, with static and dynamic shapes."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from helpers.checks import Fed, check, floats, run_onnx, single

SEEDS = range(24)
TRANSFORMATIONS = ["asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel"]


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def window(self, rank):
        kernel = self.ints(1, 4 if rank < 3 else 3, rank)
        attributes = {"kernel_shape": kernel, "strides": self.ints(1, 3, rank)}
        auto_pad = self.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if auto_pad == "NOTSET":
            attributes["pads"] = [self.pick(*range(taps)) for taps in kernel * 2]
        if auto_pad.startswith("SAME"):  # onnxruntime gets it wrong with dilations or wide gaps between windows.
            attributes["strides"] = [self.pick(*range(1, taps + 2)) for taps in kernel]
        else:
            attributes["dilations"] = self.ints(1, self.pick(1, 2), rank)
        return attributes | {"auto_pad": auto_pad}


def conv(dice):
    rank, group, (depth, outputs) = dice.pick(1, 2, 2, 3), dice.pick(1, 1, 2, 3), dice.ints(1, 3, 2)
    attributes = dice.window(rank) | {"group": group}
    weights = floats(outputs * group, depth, *attributes["kernel_shape"])
    return "Conv", rank, depth * group, [weights, dice.pick(None, floats(outputs * group))], attributes


def conv_transpose(dice):
    rank, group, (depth, outputs) = dice.pick(1, 2, 2, 3), dice.pick(1, 1, 1, 2), dice.ints(1, 3, 2)
    attributes = dice.window(rank) | {"group": group}
    attributes["output_padding"] = [dice.pick(0, *range(stride)) for stride in attributes["strides"]]
    weights = floats(depth * group, outputs, *attributes["kernel_shape"])
    return "ConvTranspose", rank, depth * group, [weights, dice.pick(None, floats(outputs * group))], attributes


def pool(dice):
    rank = dice.pick(1, 2, 2, 3)
    op_type, more = dice.pick(
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2, "storage_order": dice.pick(0, 1)}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": dice.pick(1, 2, 3)}),
    )
    return op_type, rank, 2, [], dice.window(rank) | more | {"ceil_mode": dice.pick(0, 1)}


def resize(dice):
    mode = dice.pick("nearest", "nearest", "linear", "linear", "cubic")
    rank = 2 if mode == "cubic" else dice.pick(1, 2, 2, 3) if mode == "nearest" else dice.pick(2, 2, 3)
    transformation = dice.pick(*TRANSFORMATIONS, *["half_pixel_symmetric"] * (mode != "nearest"))
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    if mode == "nearest":
        attributes["nearest_mode"] = dice.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    else:
        attributes["antialias"] = dice.pick(0, 0, 1)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": dice.pick(-0.75, -0.5), "exclude_outside": dice.pick(0, 1)}
    if dice.pick(True, False):
        scales = [1, 1, *(dice.pick(0.3, 0.5, 0.75, 1, 1.05, 1.5, 1.7, 2, 2, 3) for _ in range(rank))]
        return "Resize", rank, 2, [None, np.float32(scales)], attributes
    attributes["axes"] = list(range(2, rank + 2))
    attributes["keep_aspect_ratio_policy"] = dice.pick("stretch", "stretch", "stretch", "not_smaller")
    return "Resize", rank, 2, [None, None, np.int64(dice.ints(1, 20, rank))], attributes


def case(family, seed):
    """Return a model that onnxruntime accepts, and its feeds. Odd seeds leave the batch and the image dynamic."""
    dice = Dice(seed)
    while True:
        op_type, rank, channels, arguments, attributes = family(dice)
        images = [floats(dice.pick(1, 2), channels, *dice.ints(7, 12, rank)) for _ in range(1 + 2 * (seed % 2))]
        first = Fed(images[0], (0, *range(2, rank + 2)) if seed % 2 else ())
        model, _ = single(op_type, first, *arguments, **attributes)
        feeds = [{"x0": image} for image in images]
        try:
            for feed in feeds:
                run_onnx(model, feed)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        return model, feeds


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [conv, conv_transpose, pool, resize])
def test_attribute_combinations(family, seed):
    model, feeds = case(family, seed)
    check(model, *feeds)
