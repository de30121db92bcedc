"""Random graphs convert in each mode of --quantize to a file that runs, or are refused, but never for a bug of ours.

scripts/differential.py --quantize runs any number of them.
"""

from dataclasses import replace

import pytest

from encircle.errors import AccuracyError, UnsupportedError
from encircle.modes import MODES
from helpers.fuzz.cases import case_to_quantize

COUNT = 6


@pytest.mark.parametrize("seed", range(COUNT))
def test_in_every_mode(seed):
    case, refused = case_to_quantize(seed, ["litert"]), set()
    for mode in MODES:
        try:
            replace(case, quantize=mode).check()
        except (AccuracyError, UnsupportedError):
            refused.add(mode)
    assert refused <= {"float16", "mixed"}, "weights can exceed float16, and only `mixed` is held to an accuracy"
