"""Random graphs, quantized by onnxruntime, give about what onnxruntime gives for them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import encircle
from fuzz.cases import SUFFIXES, random_case
from support import Reader, load_litert, run_litert, run_onnx


def distance(one, other):
    return np.sqrt(np.mean((one.astype(float) - other) ** 2))


@pytest.mark.parametrize("seed", range(40))
def test_against_onnxruntime(seed, tmp_path):
    case, source = random_case(seed, ordinary=True), tmp_path / "quantized.onnx"
    feed = case.feeds()[0]
    onnx.save(onnx.shape_inference.infer_shapes(case.model()), tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", source, Reader([feed]), per_channel=seed % 2)
    shapes = {name: array.shape for name, array in feed.items()}
    path = encircle.convert(source, tmp_path / f"model{SUFFIXES[case.target]}", input_shapes=shapes).output
    results = run_litert(load_litert(path, case.xnnpack), feed)
    for got, want, exact in zip(results, run_onnx(onnx.load(source), feed), run_onnx(case.model(), feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        # Kernels round in their own way, and a step's difference grows as the noise of quantizing does.
        assert distance(got, want) <= 2 * distance(exact, want) + 0.02 * np.abs(want.astype(float)).max()
