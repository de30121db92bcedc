"""Each operator of the IR, in many types and ranks, is right on each target's own runtime, or is refused."""

import dataclasses

import numpy as np
import pytest

from encircle.targets.loading import load_target
from helpers.checks import assert_same
from helpers.operator_kinds import INTEGERS, KINDS, fits_exactly, types_of
from helpers.operator_samples import LITERT, expected, graph_of, run, sample


def assert_right(samples, target, folder):
    want = [result for each in samples for result in expected(each, folder)]
    assert_same(run(*graph_of(*samples), target, folder), want, 1e-4 if target.runtime == "gpu" else 1e-5)


# The types in which a target must have every operator, and the operators that it may refuse.
DEMANDS = {
    "litert": (["float32", "bool", *INTEGERS[:-1]], set()),
    "circle": (["float32", "bool", "int32", "int8", "uint8", "int16"], set()),
    "onert": (["float32", "bool", "int32"], {"WHERE"}),
    "gpu": (["float32", "bool", "int32"], {"WHERE"}),
    "micro": (["float32", "bool"], {"WHERE", "POW", "TOPK_V2"}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DEMANDS)
def test_operator_on_target(name, kind, tmp_path):
    target = load_target(name)
    pytest.importorskip({"onert": "onert", "micro": "tflite_micro"}.get(target.runtime, "ai_edge_litert"))
    dtypes, (demanded, excused) = types_of(kind), DEMANDS[name]
    if (name, kind) == ("gpu", "RANGE"):  # A RANGE of known length is lowered in int32, so none is left to the CPU.
        dtypes = [dtype for dtype in dtypes if dtype not in ("int64", "uint32", "uint64")]
    ranks = [rank for rank in (2, 4, 6, 9) if rank <= target.tensors.rank]
    forms = [(dtype, 3) for dtype in dtypes] + [(dtypes[0], rank) for rank in ranks]
    samples = {form: sample(kind, *form) for form in forms}
    fitting = {form: each for form, each in samples.items() if fits_exactly(each, target)}
    if fitting:
        assert_right(fitting.values(), target, tmp_path)
    if kind not in excused:
        assert [form for form in forms if form[0] in demanded and form not in fitting] == []


def lacking(*kinds, **changes):
    operators = {kind: kernel for kind, kernel in LITERT.operators.items() if kind not in kinds}
    return dataclasses.replace(LITERT, operators=operators, **changes)


IRREPLACEABLE = {
    "ADD", "AVERAGE_POOL_2D", "CONCATENATION", "CONV_2D", "COS", "DEPTHWISE_CONV_2D", "DIV", "EQUAL", "EXP", "FLOOR",
    "FLOOR_MOD", "GATHER", "LOG", "MAX_POOL_2D", "MUL", "POW", "RANGE", "RESHAPE", "ROUND", "SELECT_V2", "SIN", "SQRT",
    "TOPK_V2", "TRANSPOSE", "ARG_MAX",
}  # fmt: skip


@pytest.mark.parametrize("kind", sorted(set(KINDS) - IRREPLACEABLE))
def test_operator_is_replaced_where_only_it_is_lacking(kind, tmp_path):
    assert_right([sample(kind, types_of(kind)[0], rank) for rank in (3, 4)], lacking(kind), tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_any_subset_of_operators_ends_right_or_refused(seed, tmp_path):
    """Decompositions lead to each other in circles, and a target file may open any of them."""
    rng = np.random.default_rng(seed)
    target = lacking(*rng.choice(KINDS, 10 + 5 * seed, replace=False), activations=())
    samples = [sample(kind, rng.choice(types_of(kind))) for kind in KINDS]
    assert_right([each for each in samples if fits_exactly(each, target)], target, tmp_path)
