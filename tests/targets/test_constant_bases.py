"""POW of a constant base on a target that has no POW."""

import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse, run_micro, run_onnx

INF, NAN = np.inf, np.nan
WHOLE = [0, 1, 2, 3, 7, 10, 23, 127, 128, 151, 1e9, -1, -2, -3, -10, -126, -200]
EXPONENTS = np.float32([*WHOLE, -0.0, 0.5, -0.5, 1.6, -1.6, 30.25, INF, -INF, NAN, *floats(20) * 5])[:, None]


def powers_on_micro(bases, folder):
    model = parse(f"(float[{len(EXPONENTS)},1] x) => (y) {{ y = Pow(bases, x) }}", bases=np.float32(bases))
    encircle.convert(model, folder / "model.tflite", target="micro")
    return run_micro(folder / "model.tflite", [EXPONENTS])[0], run_onnx(model, {"x": EXPONENTS})[0]


@pytest.mark.parametrize(
    "bases", [2, 10000, 0.9, 1.0001, 1e20, 1, 0, -0.0, -1, -2.5, INF, [3, -2, 0, 1, -1, 0.5, 3, -INF, NAN, 1e-30]]
)
def test_every_base_and_exponent(bases, tmp_path):
    got, want = powers_on_micro(bases, tmp_path)
    limits = np.finfo(np.float32)  # the arithmetic of this consumer gives the largest float for infinity
    got, want = np.clip([got, want], limits.min, limits.max)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=limits.tiny)


@pytest.mark.parametrize(("base", "count"), [(2, 8), (10, 6), (-3, 6), (0.5, 7)])
def test_whole_powers_are_exact(base, count, tmp_path):
    """A Floor or a Cast after the power would show the least error."""
    got, want = powers_on_micro(base, tmp_path)
    np.testing.assert_array_equal(got[:count], want[:count])
