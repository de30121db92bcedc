"""What is left to the CPU is what the summary says, and no model is refused that the two can run together."""

import numpy as np
import pytest

import encircle
from helpers.checks import check, floats, parse
from helpers.gpu import check_on_gpu

CONSTANTS = {
    "w": floats(1, 16, 4),
    "r": floats(1, 16, 4),
    "k": [2],
    "three": 3,
    "zero": np.float32(0),
    "prime": 1_000_003,
}
LOOP = '"", x) <body = step (int64 i, bool go, float[2,4] v) => (go, u) { u = Sin(v) }>'
TWICE = "arm () => (a, b) { a = Sin(x) b = Identity(a) }"
LEFT = {
    "branch that gives one tensor twice": (
        f"(bool c, float[2,4] x) => (y, z) {{ y, z = If(c) <then_branch = {TWICE}, else_branch = {TWICE}> }}",
        {"IF"},
    ),
    "branch that gives five axes twice": (
        f"(bool c, float[2,1,2,3,1] x) => (y, s) {{ y, z = If(c) <then_branch = {TWICE}, else_branch = {TWICE}> "
        "s = Cos(z) }",
        {"IF", "PAD", "RESHAPE"},
    ),
    "branch that gives a scalar twice": (
        f"(bool c, float x) => (y, s) {{ y, z = If(c) <then_branch = {TWICE}, else_branch = {TWICE}> s = Cos(z) }}",
        {"BROADCAST_TO", "IF", "SQUEEZE"},
    ),
    "five axes": ("(float[1,2,3,2,2] x) => (y) { y = Tanh(x) }", {"RESHAPE"}),
    "int64": ("(int64[2,3] i) => (y) { y = Add(i, three) }", {"ADD"}),
    "int64 that overflows int32": ("(int64[3] i) => (y) { m = Mul(i, prime) y = Mul(m, prime) }", {"MUL"}),
    "scalars": (
        "(float s, float[3] x) => (y) { m = Mul(x, s) y = ReduceSum<keepdims=0>(m) }",
        {"BROADCAST_TO", "SQUEEZE"},
    ),
    "ties in TopK": (
        "(float[1,5000] x) => (y) { s = Sign(x) v, i = TopK(s, k) y = Cast<to=6>(i) }",
        {"RESHAPE", "TOPK_V2"},
    ),
    "recurrent layer": ("(float[3,1,4] x) => (y) { y = LSTM<hidden_size=4>(x, w, r) }", set()),
    "counted loop": (f"(float[2,4] x) => (y) {{ y = Loop(three, {LOOP} }}", set()),
    "long loop": (
        f"(float[2,4] x) => (y) {{ n = Constant<value_int=6000>() y = Loop(n, {LOOP} }}",
        {"SQUEEZE", "WHILE"},
    ),
}


@pytest.mark.parametrize(("text", "left"), LEFT.values(), ids=LEFT)
def test_summary_lists_what_the_accelerator_declines(text, left):
    assert check_on_gpu(parse(text, **CONSTANTS)) == left


def test_summary_counts_what_the_largest_part_holds(tmp_path):
    model = parse("(float[1,5000] x) => (y) { a = Sin(x) v, i = TopK(a, k) c = Cos(v) y = Tanh(c) }", k=[2])
    [note] = encircle.convert(model, tmp_path / "model.tflite", target="gpu").notes
    assert note.endswith("2 of 6 operators")


def test_int64_that_is_only_moved_keeps_its_high_bits():
    model = parse("(int64[2] i) => (y) { y = Concat<axis=0>(i, i) }")
    assert check_on_gpu(model, {"i": np.int64([2**50 + 1, -3])}) == {"CONCATENATION"}


MASKED_ASSIGNMENT = """(float[2,3,4] x) => (y) {
    above = Greater(x, zero) found = NonZero(above) places = Transpose(found)
    ones = Cast<to=7>(above) flat = Reshape(ones, all) count = ReduceSum(flat)
    copies = Expand(zero, count) updates = Reshape(copies, all) y = ScatterND(x, places, updates)
}"""


@pytest.mark.parametrize(("target", "suffix"), [("gpu", ".tflite"), ("onert", ".circle"), ("micro", ".tflite")])
def test_masked_assignment_is_one_select(target, suffix):
    operators = check(parse(MASKED_ASSIGNMENT, zero=np.float32(0), all=[-1]), target=target, suffix=suffix)
    assert (operators["SELECT_V2"], operators.total()) == (1, 2)


@pytest.mark.parametrize(
    "text",
    [
        "extends = 'gpu'\n[operators]\nARG_MAX = true\nTILE = false\nMUL = { without = ['broadcast_both'] }",
        "fallback = 'litert'\n[format]\nbindings = 'ai_edge_litert.schema_py_generated'\nidentifier = 'TFL3'\n"
        "[tensors]\nrank = 4\n[operators]\nADD = true\nMUL = true",
    ],
    ids=["extends", "fallback"],
)
def test_released_target_files_still_convert(text, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    model = parse(
        "(float[3,1] a, float[1,4] b) => (y, i) { m = Mul(a, b) y = Add(m, c) i = ArgMax(y) }", c=floats(3, 4)
    )
    check(model, target=tmp_path / "mine.toml")
