"""Every row of the operator table is complete, and agrees with the schema and with its own shape rule."""

import inspect

import numpy as np
import pytest

from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE
from encircle.ir.operators import OPERATORS, Axes, Effect, Scales
from encircle.ir.operators.special import custom
from encircle.ir.operators.table import operator
from encircle.targets.loading import load_target
from helpers.operator_samples import graph_of, sample

NEVER_WRITTEN = {"ERF", "FAIL_IF", "NAME_SHAPE", "NAME_VALUES"}
# The attributes that passes read of an operator that treats its axes so. One of each set must be there.
READ_BY_PASSES = {
    Axes.ONE: [{"axis"}],
    Axes.SEARCHED: [{"axis"}],
    Axes.GATHERED: [{"axis"}],
    Axes.EACH: [{"begin", "multiples", "paddings"}],
    Axes.EXPANDED: [{"shape"}],
    Axes.GENERATED: [{"shape"}],
    Axes.RESHAPED: [{"shape"}],
    Axes.PERMUTED: [{"perm"}],
    Axes.REVERSED: [{"axes"}],
    Axes.REDUCED: [{"axes"}, {"keep_dims"}],
    Axes.MATRICES: [{"adj_y"}],
    Axes.SCALED: [{"quantization"}],
}


def gaps(kind, row):
    parameters = inspect.signature(row.infer).parameters
    attributes = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY or each.default is None}
    tables = [name.removesuffix("Options") for schema in (TFLITE, CIRCLE) for name in schema.members("BuiltinOptions")]
    builtins = TFLITE.members("BuiltinOperator") | CIRCLE.members("BuiltinOperator")
    own_table = next((name for name in tables if name.lower() == kind.replace("_", "").lower()), None)
    has_fields = own_table and kind not in ("CAST", "RESHAPE") and TFLITE.defaults(f"{own_table}Options")
    checks = {
        "builtin": kind in builtins or kind in NEVER_WRITTEN,
        "options": row.options in tables if row.options else not has_fields and not row.implied,
        "axes": all(names & attributes for names in READ_BY_PASSES.get(row.axes, ())),
        "operands": all(name in attributes for name in row.operands if isinstance(name, str)),
        "fuses_clamp": not row.fuses_clamp or "activation" in attributes,
        "channel_axis": (row.scales is Scales.WEIGHTED) == (row.channel_axis is not None),
        "scales": row.scales is not Scales.SHARED or row.effect in (Effect.MOVES, Effect.ORDERS),
        "moves": row.effect is Effect.MOVES or not (row.copies or row.keeps_all),
        "random": not (row.random and row.evaluate),
        "versions": all(map(is_feature, row.versions.values())) and min(row.versions, default=2) > 1,
    }
    return [name for name, holds in checks.items() if not holds]


def is_feature(feature):
    return callable(feature) or all(name == "int4" or np.dtype(name).name == name for name in feature.split())


@pytest.mark.parametrize("kind", OPERATORS)
def test_row_is_complete(kind):
    assert gaps(kind, OPERATORS[kind]) == []


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("GATHER", {"options": None}),
        ("SUM", {"options": "Sum"}),
        ("SOFTMAX", {"axes": Axes.ONE}),
        ("TILE", {"operands": (0, "repeats")}),
        ("CONV_2D", {"channel_axis": None}),
    ],
)
def test_incomplete_row_is_found(kind, change):
    assert gaps(kind, OPERATORS[kind]._replace(**change)) == list(change)


def test_row_needs_its_axes_and_effect_and_takes_no_unknown_trait():
    with pytest.raises(TypeError, match="effect"):
        operator("NEW", Axes.FIXED)
    with pytest.raises(TypeError, match="version"):
        operator("NEW", Axes.FIXED, Effect.OPAQUE, version=2)(custom)


@pytest.mark.parametrize(
    "kind", [kind for kind, row in OPERATORS.items() if row.effect is Effect.MOVES and row.evaluate]
)
def test_what_is_said_to_move_makes_no_new_number(kind):
    each = sample(kind)
    result = OPERATORS[kind].evaluate(*each.arrays, **each.attrs)
    parts = result if isinstance(result, list) else [result]
    assert [part.shape for part in parts] == [value.shape for value in graph_of(each)[0].outputs]
    assert {number for part in parts for number in part.flat} <= {
        0,
        *(number for x in each.arrays for number in x.flat),
    }


def test_target_file_may_name_builtins_that_have_no_row(tmp_path):
    kinds = ["PACK", "ONE_HOT", "GATHER_ND", "COMPLEX_ABS"]
    lines = "".join(f'{kind} = {{ types = ["int8"], rank = 3 }}\n' for kind in kinds)
    (tmp_path / "own.toml").write_text(f'extends = "litert"\n[operators]\n{lines}')
    target = load_target(tmp_path / "own.toml")
    assert [target.rank_limit(kind) for kind in kinds if kind not in OPERATORS] == [3] * 4
