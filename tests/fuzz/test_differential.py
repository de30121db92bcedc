"""Random graphs are as near to the truth as `measure.py` demands, on each consumer, and with the passes off.

scripts/differential.py runs any number of them, and reduces those that fail.
"""

import numpy as np
import pytest

from encircle.driver.passes import STAGES
from helpers.fuzz.cases import Case, random_case
from helpers.fuzz.growing import Growing
from helpers.fuzz.measure import Unfit

PACKAGES = {"onert": "onert", "micro": "tflite_micro"}
COUNTS = {"litert": 22, "circle": 8, "onert": 22, "micro": 22, "gpu": 12}


@pytest.mark.parametrize(("target", "seed"), [(target, seed) for target, n in COUNTS.items() for seed in range(n)])
def test_on_the_consumer(target, seed):
    pytest.importorskip(PACKAGES.get(target, "ai_edge_litert"))
    random_case(seed, [target]).check()


@pytest.mark.parametrize("seed", range(60, 80))
def test_without_the_optimizing_passes(seed, monkeypatch):
    monkeypatch.setitem(STAGES, "optimize", lambda graph, context: [])
    random_case(seed).check()


def test_the_measure_sees_a_shift_that_is_folded_into_a_bias():
    g = Growing(0, ordinary=False)
    x, weights = g.add_input([1000 + g.floats(8, 4)]), g.floats(4, 3)
    y = g.add("MatMul", g.add("Sub", x, 1000.0), weights)
    y.measured[0].check((x.values[0] - 1000) @ weights)
    with pytest.raises(AssertionError, match="elements are off"):
        y.measured[0].check(x.values[0] @ weights - 1000 * weights.sum(0))


def test_a_result_that_rounding_decides_is_not_drawn():
    g = Growing(0, ordinary=False)
    x = g.add_input([np.arange(1, 9)])
    Case(g, (g.add("Floor", g.add("Div", x, 4.0)),), "litert", channels_last=False, xnnpack=True).check()
    with pytest.raises(Unfit):
        g.add("Floor", g.add("Mul", g.add("Div", x, 3.0), 3.0))
