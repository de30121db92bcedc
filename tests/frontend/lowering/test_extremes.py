"""Zeros under a root, tiny and infinite arguments, the huge numbers of masks, and float64 beyond float32."""

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, check, check_op, floats, parse, refusal, single
from helpers.fuzz import consumers
from helpers.fuzz.cases import SUFFIXES

ZERO = np.float32(0)


def on_consumer(op_type, x, target, folder):
    pytest.importorskip({"onert": "onert", "micro": "tflite_micro"}.get(target, "ai_edge_litert"))
    model, feed = single(op_type, x)
    report = encircle.convert(model, folder / f"model{SUFFIXES[target]}", target=target)
    return consumers.run(target, report, [feed], xnnpack=True, output_count=1)[0][0]


@pytest.mark.parametrize("target", SUFFIXES)
def test_a_small_softplus_keeps_its_digits(target, tmp_path):
    x = np.linspace(-20, 20, 81, dtype=np.float32)[None]
    np.testing.assert_allclose(on_consumer("Softplus", x, target, tmp_path), np.logaddexp(0, x, dtype=float), rtol=2e-6)


@pytest.mark.parametrize("target", ["litert", "circle", "micro"])
@pytest.mark.parametrize(("op_type", "function"), [("Asinh", np.arcsinh), ("Acosh", np.arccosh)])
def test_an_area_function_of_infinity_is_infinite(op_type, function, target, tmp_path):
    x = np.float32([[2, 1e30, np.inf]])
    np.testing.assert_allclose(on_consumer(op_type, x, target, tmp_path), function(x), rtol=1e-6)


def test_tanh_from_a_sigmoid_keeps_the_digits_of_small_numbers(tmp_path):
    (tmp_path / "mine.toml").write_text("extends = 'litert'\n[operators]\nTANH = false")
    x = np.geomspace(1e-30, 1e3, 2000, dtype=np.float32) * np.float32([[1], [-1]])
    model, feed = single("Tanh", x)
    report = encircle.convert(model, tmp_path / "model.tflite", target=tmp_path / "mine.toml")
    [[got]] = consumers.run("litert", report, [feed], xnnpack=True, output_count=1)
    np.testing.assert_allclose(got, np.tanh(x, dtype=float), rtol=1e-6)


def test_a_grid_reads_zeros_beside_an_infinite_pixel():
    """A depth map holds infinity where it saw nothing."""
    depths = np.float32([[[[np.inf, 1], [2, np.nan]]]])
    check_op("GridSample", depths, Fed(np.float32([[[[-3, -3], [3, 3], [0.75, -0.75]]]])))


def test_a_region_just_below_a_half_is_rounded_down():
    regions = np.float32([[0, 0, 0, np.nextafter(np.float32(0.5), 0), 0]])
    check_op("MaxRoiPool", np.float32([[[[1, 2]]]]), Fed(regions), pooled_shape=[1, 1])


@pytest.mark.parametrize("root", ["r = Pow(x, half)", "s = Sqrt(x) r = Reciprocal(s)", "s = Sqrt(x) r = Div(ones, s)"])
def test_the_inverse_root_of_zero_is_infinite(root):
    """A graph network normalizes by degree, and then zeroes the isolated nodes."""
    text = f"(float[3] x) => (y) {{ {root} lone = IsInf(r) y = Where(lone, zero, r) }}"
    model = parse(text, half=np.float32(-0.5), ones=np.ones((2, 3), np.float32), zero=ZERO)
    check(model, {"x": np.float32([4, 0, 3])})


@pytest.mark.parametrize("guard", ["Add(square, eps)", "Add(eps, square)", "Max(x, eps)", "Clip(x, eps)"])
def test_an_epsilon_allows_one_operator_for_the_inverse_root(guard):
    nodes = f"square = Mul(x, x) g = {guard} s = Sqrt(g) y = Reciprocal(s)"
    model = parse(f"(float[3] x) => (y) {{ {nodes} }}", eps=np.float32(1e-6))
    assert check(model, {"x": np.float32([4, 0, 3])})["RSQRT"] == 1


@pytest.mark.parametrize(
    "masking",
    [
        "hide = Greater(m, zero) z = Where(hide, huge, x)",
        "bias = Mul(m, huge) z = Add(x, bias)",
        "bias = Mul(m, huge) sum = Sub(x, bias) z = Transpose(sum)",
        "z = Pad(x, pads, huge)",
        """top = ReduceMax<keepdims=0>(m) any = Greater(top, zero)
           z = If(any) <then_branch = t () => (float[2,2] a) { a = Mul(m, huge) },
                        else_branch = e () => (float[2,2] b) { b = Neg(x) }>""",
    ],
)
@pytest.mark.parametrize("huge", [-1e30, 1e33])
def test_the_sigmoid_of_masked_scores(masking, huge):
    text = f"(float[2,2] x, float[2,2] m) => (y) {{ {masking} y = Sigmoid(z) }}"
    model = parse(text, huge=np.float32(huge), zero=ZERO, pads=[0, 1, 0, 1])
    assert check(model, {"x": floats(2, 2), "m": np.float32([[0, 1], [1, 0]])})["MINIMUM"] == 1


def test_a_mask_ends_at_the_softmax():
    text = "(float[2,2] x) => (y) { z = Add(x, mask) p = Softmax(z) y = Sigmoid(p) }"
    assert check(parse(text, mask=np.float32([0, -1e30]))) == {"ADD": 1, "SOFTMAX": 1, "LOGISTIC": 1}


@pytest.mark.parametrize("number", [1e300, -1e39, 1e-100])
@pytest.mark.parametrize("size", [1, 5000])
def test_a_float64_constant_outside_float32_is_refused(number, size):
    model = parse(f"(double[{size}] x) => (y) {{ y = Mul(x, scale) }}", scale=np.full(size, number))
    assert f"tensor 'scale' reaches {abs(number):.3g}" in refusal(model)


def test_the_lowest_float64_still_masks():
    text = "(double[2,2] x, double[2,2] m) => (y) { bias = Mul(m, lowest) z = Add(x, bias) y = Softmax(z) }"
    check(parse(text, lowest=np.finfo(float).min), {"x": np.eye(2), "m": np.float64([[0, 1], [0, 0]])}, float32=True)


def test_negligible_and_unused_float64_numbers_do_no_harm():
    check(parse("(double[2] x) => (y) { y = Mul(x, w) }", w=[2, 1e-100], unused=1e300))
