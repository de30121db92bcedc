"""Random graphs, quantized by onnxruntime, give about what onnxruntime gives for them."""

import contextlib

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import encircle
from helpers.checks import Reader, load_litert, run_litert, run_onnx
from helpers.fuzz.cases import SUFFIXES, random_case

COUNT = 40


def distance(one, other):
    return np.sqrt(np.mean((one.astype(float) - other) ** 2))


def with_all_outputs(model):
    """QuantizeLinear hides a NaN, and ONNX does not say what it gives for one."""
    rounded = {node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    rounded -= {value.name for value in (*model.graph.input, *model.graph.output, *model.graph.initializer)}
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in sorted(rounded))
    return model


def quantized_case(seed, source):
    """The first graph that onnxruntime can quantize into `source`, and then computes without dividing by zero."""
    for attempt in range(seed, 10 * COUNT, COUNT):
        case = random_case(attempt, ordinary=True)
        feed = case.feeds()[0]
        onnx.save(onnx.shape_inference.infer_shapes(case.model()), floats := source.with_name("float.onnx"))
        with contextlib.suppress(ValueError):  # its quantizer fails on some biases with per_channel
            quantization.quantize_static(floats, source, Reader([feed]), per_channel=seed % 2)
            if all(np.isfinite(result).all() for result in run_onnx(with_all_outputs(onnx.load(source)), feed)):
                return case, feed
    raise AssertionError("onnxruntime quantizes none of these graphs")


@pytest.mark.parametrize("seed", range(COUNT))
def test_against_onnxruntime(seed, tmp_path):
    source = tmp_path / "quantized.onnx"
    case, feed = quantized_case(seed, source)
    shapes = {name: array.shape for name, array in feed.items()}
    path = encircle.convert(source, tmp_path / f"model{SUFFIXES[case.target]}", input_shapes=shapes).output
    results = run_litert(load_litert(path, case.xnnpack), feed)
    for got, want, exact in zip(results, run_onnx(onnx.load(source), feed), run_onnx(case.model(), feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        # Kernels round in their own way, and a step's difference grows as the noise of quantizing does.
        assert distance(got, want) <= 2 * distance(exact, want) + 0.02 * np.abs(want.astype(float)).max()
