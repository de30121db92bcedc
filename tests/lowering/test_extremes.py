"""Zeros under a root, the huge numbers of masks, and float64 constants that float32 cannot hold."""

import numpy as np
import pytest

from support import check, floats, parse, refusal

ZERO = np.float32(0)


@pytest.mark.parametrize("root", ["r = Pow(x, half)", "s = Sqrt(x) r = Reciprocal(s)", "s = Sqrt(x) r = Div(ones, s)"])
def test_the_inverse_root_of_zero_is_infinite(root):
    """As a graph network normalizes by degree, and then zeroes the isolated nodes."""
    text = f"(float[3] x) => (y) {{ {root} lone = IsInf(r) y = Where(lone, zero, r) }}"
    model = parse(text, half=np.float32(-0.5), ones=np.ones((2, 3), np.float32), zero=ZERO)
    check(model, {"x": np.float32([4, 0, 3])})


@pytest.mark.parametrize("guard", ["Add(x, eps)", "Add(eps, x)", "Max(x, eps)", "Clip(x, eps)"])
def test_an_epsilon_allows_one_operator_for_the_inverse_root(guard):
    model = parse(f"(float[3] x) => (y) {{ g = {guard} s = Sqrt(g) y = Reciprocal(s) }}", eps=np.float32(1e-6))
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
