"""Random graphs give what onnxruntime gives, and the same with the passes on and off.

scripts/differential.py runs any number of them, and reduces those that fail.
"""

import pytest

from encircle.pipeline.passes import STAGES
from fuzz.cases import TOLERANCE, random_case
from support import assert_same


@pytest.mark.parametrize("seed", range(60))
def test_against_onnxruntime(seed):
    random_case(seed).check()


@pytest.mark.parametrize("seed", range(15))
def test_on_the_gpu_accelerator(seed):
    random_case(seed, ["gpu"]).check()


@pytest.mark.parametrize("seed", range(60, 90))
def test_passes_change_no_value(seed, monkeypatch):
    case = random_case(seed)
    optimized = case.results()
    monkeypatch.setitem(STAGES, "optimize", lambda options, target: [])
    for got, want in zip(optimized, case.results(), strict=True):
        assert_same(got, want, TOLERANCE)
