"""QAttention, QEmbedLayerNormalization and DynamicQuantizeLSTM, as onnxruntime's quantizer writes them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnxruntime.quantization import QuantType, quantize_dynamic

from helpers.checks import Fed, assert_same, floats, run_onnx, single
from helpers.foreign_models import check_microsoft, converted_results, microsoft


def check_quantized(made, op_type, folder, tolerance=0.03, **quantizer_options):
    """The source and the file quantize each input to 8 bits differently, so they agree only to about that."""
    model, feeds = made
    onnx.save(model, folder / "float.onnx")
    known = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(folder / "float.onnx", folder / "small.onnx", extra_options=known, **quantizer_options)
    small = onnx.load(folder / "small.onnx")
    assert op_type in {node.op_type for node in small.graph.node}
    for got, want in zip(converted_results(small, feeds, folder), run_onnx(small, feeds), strict=True):
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())
    assert (folder / "model.tflite").stat().st_size < (folder / "float.onnx").stat().st_size / 2


@pytest.mark.parametrize(
    "quantizer_options", [{"weight_type": QuantType.QUInt8}, {"per_channel": True, "reduce_range": True}]
)
def test_attention(quantizer_options, tmp_path):
    arguments = floats(64, 192) / 16, floats(192), Fed(np.int32([3, 2])), Fed(floats(2, 2, 4, 1, 16))
    made = microsoft("Attention", floats(2, 3, 64), *arguments, num_heads=4, unidirectional=1, outputs=2)
    check_quantized(made, "QAttention", tmp_path, **quantizer_options)


def test_attention_on_an_input_that_is_rounded_already():
    rng = np.random.default_rng(0)
    x, weights = rng.integers(0, 255, (2, 3, 8), np.uint8), rng.integers(0, 255, (8, 24), np.uint8)
    arguments = weights, floats(24), np.float32(0.01), np.float32(0.005), None, np.uint8(120), np.uint8(130)
    check_microsoft("QAttention", x, *arguments, num_heads=2, scale=0.3, tolerance=1e-4)


@pytest.mark.parametrize("has_segments", [False, True])
def test_embeddings(has_segments, tmp_path):
    ids, flags = np.int32([[1, 500, 2], [0, 3, 3]]), np.int32([[1, 1, 0], [1, 0, 0]])
    tables = floats(600, 64), floats(4, 64), floats(2, 64) if has_segments else None
    parts = [*tables, floats(64), floats(64, seed=1)]
    codes = [None if part is None else np.uint8(np.clip(part * 30 + 120, 0, 255)) for part in parts]
    scales, zeros = ([None if part is None else each for part in parts] for each in (np.float32(0.03), np.uint8(120)))
    arguments = ids, Fed(1 - flags) if has_segments else None, *codes, Fed(flags), *scales, *zeros
    made = microsoft("QEmbedLayerNormalization", *arguments, outputs=2, types=[TensorProto.FLOAT, TensorProto.INT32])
    assert_same(converted_results(*made, tmp_path), run_onnx(*made))
    assert (tmp_path / "model.tflite").stat().st_size < tables[0].nbytes / 2


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "attributes", [{}, {"direction": "bidirectional", "clip": 2.0}, {"direction": "reverse", "input_forget": 1}]
)
def test_lstm(attributes, per_channel, tmp_path):
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    weights = floats(count, 256, 48) / 8, floats(count, 256, 64) / 8, floats(count, 512)
    states = Fed(np.int32([4, 2])), Fed(floats(count, 2, 64)), Fed(floats(count, 2, 64, seed=1)), floats(count, 192)
    made = single("LSTM", floats(4, 2, 48), *weights, *states, hidden_size=64, outputs=3, opset=17, **attributes)
    check_quantized(made, "DynamicQuantizeLSTM", tmp_path, per_channel=per_channel, reduce_range=True)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_mean(keepdims, tmp_path):
    """onnxruntime has no kernel for it."""
    x = np.random.default_rng(0).integers(0, 255, (2, 3, 4), np.uint8)
    parameters = np.float32(0.02), np.uint8(120), np.float32(0.015), np.uint8(100)
    made = microsoft("QLinearReduceMean", x, *parameters, axes=[0, -1], keepdims=keepdims, types=[TensorProto.UINT8])
    want = (x - 120.0).mean((0, 2), keepdims=bool(keepdims)) * 0.02 / 0.015 + 100
    np.testing.assert_allclose(converted_results(*made, tmp_path)[0], want, atol=1)


def test_packed_zero_points_of_reordered_columns(tmp_path):
    """onnxruntime 1.32 drops packed zero points beside g_idx, so it gets the same ones as floats."""
    rng = np.random.default_rng(0)
    packed, groups = rng.integers(0, 255, (2, 2, 8), np.uint8), np.int32(np.arange(32) % 2)

    def made(zero_points):
        return microsoft(
            "MatMulNBits", floats(3, 32), packed, floats(2, 2), zero_points, groups, K=32, N=2, block_size=16
        )

    want = run_onnx(*made(np.float32([[1, 2], [3, 12]])))
    assert_same(converted_results(*made(np.uint8([[0x21], [0xC3]])), tmp_path), want)
