"""Running a file with integer edges on floats, and judging it by its SQNR."""

import numpy as np

from encircle.backends.flatbuffer.describe import describe
from helpers.checks import load_litert, run_litert, run_onnx


def sqnr(got, want):
    noise = np.sum((np.asarray(got, float) - want) ** 2)
    return 10 * np.log10(np.sum(np.asarray(want, float) ** 2) / noise) if noise else np.inf


def to_integers(array, port):
    if "quantization" not in port:
        return array
    (scale,), (zero_point,), limits = (
        port["quantization"]["scale"],
        port["quantization"]["zero_point"],
        np.iinfo(port["type"]),
    )
    return (np.round(array / scale) + zero_point).clip(limits.min, limits.max).astype(port["type"])


def to_floats(array, port):
    if "quantization" not in port:
        return array
    return (array.astype(np.float32) - port["quantization"]["zero_point"][0]) * port["quantization"]["scale"][0]


def run_on_floats(path, feeds, xnnpack=True):
    described = describe(path)
    given = {port["name"]: to_integers(feeds[port["name"]], port) for port in described["inputs"]}
    return list(map(to_floats, run_litert(load_litert(path, xnnpack), given), described["outputs"]))


def least_sqnr(path, model, feeds):
    """Of the worst output, with XNNPACK and without."""
    wanted = run_onnx(model, feeds)
    return min(
        sqnr(got, want)
        for xnnpack in (True, False)
        for got, want in zip(run_on_floats(path, feeds, xnnpack), wanted, strict=True)
    )


def float_operators(path):
    """Those that read or give floats, but for the conversions."""
    interpreter = load_litert(path, xnnpack=False)
    floats = {tensor["index"] for tensor in interpreter.get_tensor_details() if tensor["dtype"] == np.float32}
    kinds = [op["op_name"] for op in interpreter._get_ops_details() if floats & {*op["inputs"], *op["outputs"]}]
    return [kind for kind in kinds if kind not in ("QUANTIZE", "DEQUANTIZE")]


def layer_weights(path):
    """The details of each layer's weights."""
    interpreter = load_litert(path, xnnpack=False)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    layers = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    return [tensors[op["inputs"][1]] for op in interpreter._get_ops_details() if op["op_name"] in layers]
