"""Activations and transcendental functions, the latter to float32's relative accuracy."""

import math

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, as_tflite, check_op, floats, run_litert, single

SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 240), np.linspace(0, 6, 400), 1 + np.geomspace(1e-7, 1, 40)])
POINTS = np.concatenate([SIZES, -SIZES, 1 - np.geomspace(1e-7, 1, 40), [1, -1, 88, np.inf, -np.inf, np.nan]])
EXACT = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Erf": np.vectorize(math.erf),
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tan": np.tan,
}


def converted(folder, op, *arguments, suffix=".tflite", **attributes):
    """onnxruntime lacks the newest operators, so their results are compared with NumPy's."""
    model, feeds = single(op, *arguments, opset=29, **attributes)
    encircle.convert(model, folder / f"m{suffix}")
    # This runs on XNNPACK, since LiteRT's own ADD and MUL turn an infinity into the largest float.
    return run_litert(as_tflite(folder / "m.circle") if suffix == ".circle" else folder / "m.tflite", feeds)[0]


@pytest.mark.parametrize("op", EXACT)
@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_relative_accuracy(op, suffix, tmp_path):
    x = (POINTS[np.abs(POINTS) < 100] if op == "Tan" else POINTS).astype(np.float32)
    result = converted(tmp_path, op, x, suffix=suffix)
    with np.errstate(all="ignore"):
        exact, beside = (EXACT[op](x.astype(np.float64) * factor) for factor in (1, 1 - 2**-23))
        # Allow eight units in the last place of the result, and what one such unit of the argument is worth.
        allowed = 2**-20 * np.abs(exact) + np.abs(beside - exact) + 1e-36
        finite = np.isfinite(exact.astype(np.float32))
        np.testing.assert_array_equal(result[~finite], exact.astype(np.float32)[~finite])
        assert x[finite & ~(np.abs(result - exact) <= np.nan_to_num(allowed, nan=1e-6))].tolist() == []


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        *[(op, {}) for op in ("Relu", "Sigmoid", "Tanh", "Selu", "Softsign", "Mish", "HardSwish", "Gelu", "Sign")],
        *[(op, {"alpha": alpha}) for op in ("LeakyRelu", "Elu", "ThresholdedRelu") for alpha in (-0.5, 0.0, 1.0, 2.0)],
        ("Celu", {"alpha": 2.0}),
        ("Celu", {"alpha": -20.0}),
        ("Gelu", {"approximate": "tanh"}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.1}),
        ("Shrink", {"bias": 0.5, "lambd": 2.0}),
        ("Swish", {"alpha": 1.7}),
    ],
)
def test_activation(op, attributes):
    check_op(
        op, np.append(np.arange(-6, 6, 0.25), [-95, 95]).astype(np.float32), opset=24, tolerance=1e-6, **attributes
    )


@pytest.mark.parametrize("slope", [floats(3, 1, 1), floats(5), floats(1), Fed(floats(4, 5))])
def test_prelu(slope):
    check_op("PRelu", floats(2, 3, 4, 5), slope)


def test_prelu_of_opset_6_has_a_slope_for_each_channel(tmp_path):
    x, slope = floats(2, 3, 3), floats(3)
    model, feeds = single("PRelu", x, slope, opset=6)
    encircle.convert(model, tmp_path / "m.tflite")
    np.testing.assert_allclose(run_litert(tmp_path / "m.tflite", feeds)[0], np.where(x < 0, x * slope[:, None], x))


@pytest.mark.parametrize("op", ["Relu", "Shrink"])
def test_activation_of_integers(op):
    check_op(op, np.int32([-5, -1, 0, 1, 7]))


@pytest.mark.parametrize(
    ("op", "gate"),
    [("SwiGLU", lambda x: x / (1 + np.exp(-x))), ("GeGLU", lambda x: x / 2 * (1 + EXACT["Erf"](x / 2**0.5)))],
)
def test_gated_activation(op, gate, tmp_path):
    x, y = floats(3, 4), floats(3, 4, seed=1)
    np.testing.assert_allclose(converted(tmp_path, op, x, Fed(y)), gate(x) * y, atol=1e-6)


@pytest.mark.parametrize("dynamic_axes", [(), (1,)])
def test_log_cum_sum_exp_is_stable_for_each_prefix(dynamic_axes, tmp_path):
    x = np.float32([[-1000, -999, 0, 1000, 1000], [-np.inf, 1, 2, -np.inf, 3]])
    result = converted(tmp_path, "LogCumSumExp", Fed(x, dynamic_axes), axis=-1)
    np.testing.assert_allclose(result, np.logaddexp.accumulate(x, 1), rtol=1e-6)
