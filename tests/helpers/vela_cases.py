"""Single nodes on both sides of each limit that Vela has."""

import re

import numpy as np

from helpers.checks import floats, parse

IMAGE = "float[1,8,12,12]"
CONSTANTS = {
    "w": floats(8, 8, 3, 3),
    "halves": floats(8, 4, 3, 3),
    "each": floats(8, 1, 3, 3),
    "twice": floats(16, 1, 3, 3),
    "wide": floats(8, 8, 5, 5),
    "line": floats(6, 8, 9),
    "back": floats(8, 6, 3),
    "matrix": floats(12, 5),
    "matrix_row": floats(12),
    "slope": floats(8, 1, 1),
    "two": np.float32(2),
    "by2": np.float32([1, 1, 2, 2]),
    "by3": np.float32([1, 1, 3, 3]),
    "by4": np.float32([1, 1, 4, 4]),
    "by2_5": np.float32([1, 1, 2.5, 2.5]),
    "by2_4": np.float32([1, 1, 2, 4]),
    "halve": np.float32([1, 1, 0.5, 0.5]),
    "margins": [0, 0, 1, 2, 0, 0, 2, 1],
    "all_margins": [1, 2, 0, 0, 0, 1, 0, 1],
    "places": [5, 0, 3],
    "repeats": [1, 2, 1, 3],
    "larger": [3, 8, 12, 12],
    "first": [0],
    "second": [1],
    "last": [-1],
    "apart": [1, 3],
    "far": [99],
    "before": [-99],
    "three": [3],
}
ON_IMAGES = [
    "Conv<pads=[1,1,1,1]>(x, w)",
    "Conv<dilations=[3,2], strides=[2,3], pads=[3,0,1,2]>(x, w)",
    "Conv<strides=[4,4]>(x, wide)",
    "Conv<strides=[4,5], pads=[2,2,2,2]>(x, wide)",
    'Conv<strides=[5,4], auto_pad="SAME_UPPER">(x, wide)',
    "Conv<strides=[4,1], dilations=[2,2]>(x, w)",
    "Conv<group=2>(x, halves)",
    "Conv<group=8>(x, twice)",
    "Conv<group=8, strides=[4,6], pads=[1,1,1,1]>(x, each)",
    "ConvTranspose<strides=[2,2]>(x, w)",
    "ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)",
    "ConvTranspose<strides=[2,2], output_padding=[1,1]>(x, w)",
    "ConvTranspose<strides=[3,2]>(x, w)",
    'MaxPool<kernel_shape=[7,7], strides=[4,5], auto_pad="SAME_UPPER">(x)',
    "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "MaxPool<kernel_shape=[5,5], strides=[4,4], pads=[2,2,2,2]>(x)",
    "AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)",
    "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    'AveragePool<kernel_shape=[7,7], strides=[4,4], auto_pad="SAME_UPPER">(x)',
    "AveragePool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)",
    "GlobalAveragePool(x)",
    *(f'Resize<mode="{mode}">(x, , {by})' for mode in ("nearest", "linear") for by in ("by2", "by3", "by4", "by2_4")),
    'Resize<mode="linear">(x, , by2_5)',
    'Resize<mode="linear">(x, , halve)',
    'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , by2)',
    'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , by2_5)',
    "DepthToSpace<blocksize=2>(x)",
    "SpaceToDepth<blocksize=2>(x)",
    *(f"{kind}(x, {axes})" for kind in ("ReduceMean", "ReduceSum", "ReduceMax") for axes in ("last", "apart")),
    "Softmax(x)",
    "Pad(x, margins)",
    "Pad(x, all_margins, two)",
    'Pad<mode="reflect">(x, margins)',
    "Gather<axis=2>(x, places)",
    "Slice(x, second, far, last, three)",
    "Slice(x, second, far, second, three)",
    "Slice(x, last, before, last, last)",
    "Tile(x, repeats)",
    "Expand(x, larger)",
    "Transpose<perm=[3,1,0,2]>(x)",
    "MatMul(x, matrix)",
    "MatMul(x, x)",
    "Concat<axis=0>(x, x)",
    "PRelu(x, slope)",
    "LayerNormalization(x, matrix_row)",
    *(f"{kind}(x, two)" for kind in ("Div", "Pow", "Max", "Sub")),
    *(f"{kind}(x)" for kind in ("Abs", "Elu", "Exp", "Gelu", "HardSigmoid", "HardSwish")),
    *(f"{kind}(x)" for kind in ("LeakyRelu", "Neg", "Sigmoid", "Tanh")),
]
CASES = [(IMAGE, node) for node in ON_IMAGES] + [
    ("float[1,8,24]", "Conv<strides=[4], pads=[4,4]>(x, line)"),
    ("float[1,8,24]", "ConvTranspose<strides=[2]>(x, back)"),
    ("float[3,5,12]", "ReduceMean(x, last)"),
    ("float[2,3,4,5,6]", "ReduceMean(x, apart)"),
    ("float[2,3,4,5,6]", "Transpose<perm=[4,2,0,3,1]>(x)"),
    ("float[2,3,4,5,6]", "Add(x, x)"),
    ("float[2,5000]", "ReduceMean(x, last)"),
    ("float[9,4]", "Gather(x, places)"),
    ("float[300,300,2]", "Softmax(x)"),
    ("float[2,8,12,12]", "Conv(x, w)"),
    ("float[2,8,12,12]", 'Resize<mode="linear">(x, , by2)'),
]


def side_by_side(cases):
    """One model with an output for each case, and an input for each shape."""
    inputs = {declared: f"x{place}" for place, declared in enumerate(dict.fromkeys(each for each, _ in cases))}
    nodes = " ".join(
        f"y{place} = " + re.sub(r"\bx\b", inputs[declared], node) for place, (declared, node) in enumerate(cases)
    )
    declarations = ", ".join(f"{declared} {name}" for declared, name in inputs.items())
    outputs = ", ".join(f"y{place}" for place in range(len(cases)))
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf" {name}[,)]", nodes)}
    return parse(f"({declarations}) => ({outputs}) {{ {nodes} }}", **used)
