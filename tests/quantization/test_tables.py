"""Spectrograms, and the tables that the converter makes, are not rounded in any mode."""

import numpy as np
import pytest
from onnx import helper

import encircle
from encircle.modes import MODES
from helpers.checks import assert_same, feeds_for, floats, parse, run_litert, run_onnx
from helpers.quantized import float_operators, sqnr

LENGTH, BINS = 128, 65
ANGLES = 2 * np.pi * np.outer(np.arange(BINS), np.arange(LENGTH)) / LENGTH
COS, SIN = (np.float32(wave(ANGLES) * np.hanning(LENGTH)) for wave in (np.cos, np.sin))
CONSTANTS = {
    "length": np.int64(LENGTH),
    "step": np.int64(32),
    "last": np.int64([-1]),
    "second": np.int64([1]),
    "frame_shape": np.int64([1, -1, LENGTH]),
    "pair_shape": np.int64([1, -1, BINS, 2]),
    "cos": COS[:, None],
    "sin": SIN[:, None],
    "stacked": np.concatenate([COS, -SIN])[:, None].astype(np.float16).astype(np.float32),
    "interleaved": np.stack([COS, -SIN], 1).reshape(-1, LENGTH).T,
    "emphasis": np.float32([[[-0.97, 1]]]),
    "mel": np.float32(np.maximum(1 - np.abs(np.arange(BINS)[:, None] / 2 - np.arange(32)), 0)),
    "tiny": np.float32(1e-10),
    "w": floats(32, 64),
}
POWERS = {
    "stft": """window = HannWindow(length)  signal = Unsqueeze(x, last)  z = STFT(signal, step, window, length)
        power = ReduceSumSquare<keepdims = 0>(z, last)""",
    "two convolutions": """wave = Unsqueeze(x, second)  signal = Conv(wave, emphasis)
        re = Conv<strides = [32]>(signal, cos)  im = Conv<strides = [32]>(signal, sin)
        a = Mul(re, re)  b = Mul(im, im)  bins = Add(a, b)  power = Transpose<perm = [0, 2, 1]>(bins)""",
    "one convolution": """signal = Unsqueeze(x, second)  z = Conv<strides = [32]>(signal, stacked)  squares = Mul(z, z)
        a, b = Split<axis = 1, num_outputs = 2>(squares)  bins = Add(a, b)
        power = Transpose<perm = [0, 2, 1]>(bins)""",
    "product": """frames = Reshape(x, frame_shape)  z = MatMul(frames, interleaved)  pairs = Reshape(z, pair_shape)
        power = ReduceSumSquare<keepdims = 0>(pairs, last)""",
}


def tone(seed):
    """A loud tone over a quiet floor, which rounding would bury."""
    return {"x": np.float32(np.sin(np.arange(1024) * (0.2 + seed / 10)) + 1e-3 * floats(1, 1024, seed=seed))}


def converted(model, mode, samples, folder):
    options = {"calibration": samples} if MODES[mode].calibrates else {}
    return encircle.convert(model, folder / "m.tflite", quantize=mode, **options).output


@pytest.mark.parametrize(
    ("spelling", "mode"),
    [("stft", mode) for mode in MODES] + [(each, mode) for each in list(POWERS)[1:] for mode in ("int8", "int4")],
)
def test_a_spectrogram_stays_exact_up_to_its_logarithm(spelling, mode, tmp_path):
    text = f"""(float[1,1024] x) => (features, y) {{
        {POWERS[spelling]}  bands = MatMul(power, mel)  floored = Add(bands, tiny)  features = Log(floored)
        y = MatMul(features, w)
    }}"""
    model = parse(text, **CONSTANTS)
    path = converted(model, mode, [tone(seed) for seed in range(8)], tmp_path)
    (features, y), (exact_features, exact_y) = run_litert(path, tone(3)), run_onnx(model, tone(3))
    assert np.abs(features - exact_features).mean() < (0.05 if MODES[mode].calibrates else 0.002)
    assert 15 < sqnr(y, exact_y) < 95, "the layer after the logarithm is rounded"


@pytest.mark.parametrize("filters", [floats(64, 1, 32), np.ones((64, 1, 32), np.float32).cumsum(0)])
def test_other_filters_of_a_waveform_are_quantized(filters, tmp_path):
    model = parse("(float[1,1,256] x) => (y) { y = Conv<strides = [8]>(x, w) }", w=filters)
    assert not float_operators(converted(model, "int8", [feeds_for(model, seed) for seed in range(4)], tmp_path))


def forest():
    """Stumps, so many that their thresholds and leaves are as large as an embedding."""
    count = 2**14
    trees, nodes = np.repeat(np.arange(count), 3), np.tile([0, 1, 2], count)
    model = parse("(float[8,1] x) => (float[8,1] y) { y = Identity(x) }")
    attributes = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_featureids": 0 * nodes,
        "nodes_values": floats(3 * count),
        "nodes_modes": np.tile(["BRANCH_LEQ", "LEAF", "LEAF"], count),
        "nodes_truenodeids": 1 * (nodes == 0),
        "nodes_falsenodeids": 2 * (nodes == 0),
        "target_treeids": trees[nodes > 0],
        "target_nodeids": nodes[nodes > 0],
        "target_ids": np.zeros(2 * count, int),
        "target_weights": floats(2 * count),
    }
    listed = {name: array.tolist() for name, array in attributes.items()}
    node = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **listed)
    model.graph.node[0].CopyFrom(node)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def mel_filters():
    text = "(float[4,65] x) => (y) { m = MelWeightMatrix(bands, length, rate, low, high)  y = MatMul(x, m) }"
    sizes = {"bands": np.int64(8), "length": np.int64(LENGTH), "rate": np.int64(8000)}
    return parse(text, **sizes, low=np.float32(0), high=np.float32(4000))


def affine_grid():
    return parse("(float[1,2,3] x) => (y) { y = AffineGrid(x, size) }", size=np.int64([1, 1, 7, 9]))


def cubic_resize():
    return parse('(float[1,2,5,5] x) => (y) { y = Resize<mode = "cubic">(x, , , size) }', size=np.int64([1, 2, 7, 9]))


@pytest.mark.parametrize("mode", ["dynamic-int8", "int8"])
@pytest.mark.parametrize("build", [forest, mel_filters, affine_grid, cubic_resize])
def test_a_table_is_not_rounded(build, mode, tmp_path):
    model = build()
    samples = [feeds_for(model, seed) for seed in range(4)]
    assert_same(run_litert(converted(model, mode, samples, tmp_path), samples[0]), run_onnx(model, samples[0]), 2e-5)
