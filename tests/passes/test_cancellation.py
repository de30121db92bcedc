"""A shift or uneven scales go into a layer only where that costs no digits, in float32 or under quantization."""

import numpy as np
import pytest

import encircle
from helpers.checks import check, floats, parse, run_litert, run_onnx

F = np.float32
WEIGHTS = floats(64, 128) / 8
SCALERS = {
    "standard": "a = Sub(x, mean) b = Div(a, std)",
    "min_max": "a = Mul(x, gain) b = Add(a, offset)",
    "batch_norm": "b = BatchNormalization<epsilon=0.0>(x, ones, zeros, mean, variance)",
}
LEAST_SQNR = {"dynamic-int8": 35, "int4": 17, "float16": 60, "int8": 28, "int16x8": 35}


def scaled_layer(scaler, mean, std, ending="y = MatMul(b, w)", **others):
    """Return a model that standardizes its features, and an input of such features."""
    mean, std = (np.broadcast_to(F(each), 64) for each in (mean, std))
    constants = {"mean": mean, "std": std, "gain": 1 / std, "offset": -mean / std, "variance": std**2, "w": WEIGHTS}
    constants |= {"ones": np.ones(64, F), "zeros": np.zeros(64, F)} | others
    model = parse(f"(float[32,64] x) => (y) {{ {SCALERS[scaler]} {ending} }}", **constants)
    return model, {"x": mean + std * floats(32, 64)}


def quantized(model, feeds, mode, path):
    """Return the file's output and the source's."""
    encircle.convert(model, path, quantize=mode, calibration=[feeds] if mode in ("int8", "int16x8") else None)
    return run_litert(path, feeds)[0].astype(float), run_onnx(model, feeds)[0].astype(float)


def sqnr(got, want, axis=None):
    return 10 * np.log10(np.sum(want**2, axis) / np.sum((got - want) ** 2, axis))


@pytest.mark.parametrize(("mean", "std"), [(48.137, 0.002), (0.5, 1e-5), (1.7e9, 1e4)])
def test_float32_keeps_the_digits_beside_a_large_mean(mean, std):
    check(*scaled_layer("standard", mean, std))


@pytest.mark.parametrize("mode", LEAST_SQNR)
@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize(("mean", "std"), [(1013, 5), (0, np.geomspace(1e-3, 1e4, 64)), (0, 1e6)])
def test_quantization_rounds_the_standardized_features(scaler, mean, std, mode, tmp_path):
    model, feeds = scaled_layer(scaler, mean, std)
    assert sqnr(*quantized(model, feeds, mode, tmp_path / "m.tflite")) > LEAST_SQNR[mode]


@pytest.mark.parametrize("mode", ["dynamic-int8", "int4", "float16"])
def test_each_output_keeps_its_digits_under_a_scale_of_its_own(mode, tmp_path):
    units = np.geomspace(1e-8, 1e7, 128).astype(F)
    model, feeds = scaled_layer("standard", 0, 1, "p = MatMul(b, w) y = Mul(p, units)", units=units)
    assert sqnr(*quantized(model, feeds, mode, tmp_path / "m.tflite"), axis=0).min() > LEAST_SQNR[mode] - 3


@pytest.mark.parametrize("mode", ["int4", "float16"])
def test_weights_below_the_range_of_float16_keep_their_digits(mode, tmp_path):
    model, feeds = scaled_layer("standard", 0, 1, w=WEIGHTS * F(1e-8))
    assert sqnr(*quantized(model, feeds, mode, tmp_path / "m.tflite")) > LEAST_SQNR[mode]


@pytest.mark.parametrize("mode", [None, "dynamic-int8"])
def test_an_ordinary_batch_norm_before_a_layer_is_free(mode, tmp_path):
    model, _ = scaled_layer("batch_norm", floats(64), floats(64, low=0.7, high=1.5))
    report = encircle.convert(model, tmp_path / "m.tflite", quantize=mode)
    assert set(report.to_dict()["result"]["operators"]) == {"FULLY_CONNECTED"}


def test_a_root_that_can_be_zero_stays_a_division():
    text = "(float[2,3] x, float[2,1] v) => (y) { a = Add(v, one) r = Sqrt(a) y = Div(x, r) }"
    assert "RSQRT" not in check(parse(text, one=F(1)), {"x": floats(2, 3), "v": F([[-1], [3]])})


def test_a_nan_guard_stays_where_the_queries_can_be_nan():
    text = """(float[1,4,4] x) => (y) {
        p = MatMul(x, m) length = ReduceL2(p, last) q = Div(p, length) k = MatMul(x, n) v = MatMul(x, o)
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) a = Softmax(s) bad = IsNaN(a) safe = Where(bad, zero, a)
        y = MatMul(safe, v) }"""
    weights = {name: floats(4, 4, seed=seed) for seed, name in enumerate("mno")}
    check(parse(text, zero=F(0), last=[-1], **weights), {"x": floats(1, 4, 4) * F([[0], [1], [1], [1]])})


def test_a_shift_that_cancels_a_limit_gives_exactly_zero():
    nodes = "s = Mul(x, x) m = Min(s, limit) c = Sub(m, limit) p = MatMul(c, w) y = Sign(p)"
    check(parse(f"(float[2,64] x) => (y) {{ {nodes} }}", limit=F(0.59), w=WEIGHTS), {"x": np.full((2, 64), 3, F)})
