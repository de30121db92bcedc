"""Sequences whose length, sizes or order are known only at run time."""

import numpy as np
import pytest

from helpers.checks import check, floats, parse, refusal

CONSTANTS = {"zero": 0, "one": 1, "two": 2, "last": -1, "yes": True, "v0": [0], "v1": [1], "rows": [-1, 3]}
SIZES = [[2, 1, 3], [1], [0, 4, 0, 1], [2, 2]]


def each_of(sequence, body, start="SequenceEmpty()"):
    """Return a Loop that makes `t`. `body` turns the tensor `p` of `sequence` into `q`, which is appended."""
    return f"""n = SequenceLength({sequence}) none = {start}
        t = Loop(n, yes, none) <body = b (int64 j, bool go, seq(float[]) so_far) => (go, seq(float[]) more) {{
            p = SequenceAt({sequence}, j) {body} more = SequenceInsert(so_far, q) }}>"""


JOIN = "y = ConcatFromSequence<axis=AXIS>(t)"
USES = {
    "at": "y = SequenceAt(s, i)",
    "from the end": "y = SequenceAt(s, last)",
    "length": "n = SequenceLength(s) y = Cast<to=1>(n)",
    "joined again": "y = ConcatFromSequence<axis=AXIS>(s)",
    "inserted": f"t = SequenceInsert(s, x, i) {JOIN}",
    "erased": f"u = SequenceInsert(s, x) t = SequenceErase(u, i) {JOIN}",
    "mapped": "t = SequenceMap(s) <body = b (float[?,?] p) => (float[?,?] q) { q = Mul(p, p) }> " + JOIN,
    "collected": each_of("s", "q = Concat<axis=AXIS>(p, p)") + JOIN,
    "collected after others": each_of("s", "q = Neg(p)", "SequenceConstruct(x, x)") + "y = SequenceAt(t, i)",
    "pooled and stacked": each_of("s", "q = ReduceSum<keepdims=0>(p, along)")
    + "y = ConcatFromSequence<axis=1, new_axis=1>(t)",
    "read while it grows": each_of(
        "s", "o = SequenceAt(so_far, last) m = ReduceSum(o, along) q = Add(p, m)", "SequenceConstruct(x)"
    )
    + JOIN,
}


def split_model(use, axis, shape, count):
    text = f"""(float[{shape}] x, int64[{count}] sizes, int64 i) => (float[] y) {{
        s = SplitToSequence<axis=AXIS>(x, sizes) {use} }}"""
    return parse(text.replace("AXIS", str(axis)), along=[axis], **CONSTANTS)


def split_feeds(axis, sizes, index):
    x = floats(sum(sizes), 3) if axis == 0 else floats(3, sum(sizes))
    return {"x": x, "sizes": np.int64(sizes), "i": np.array(index)}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("axis", [0, 1])
def test_any_number_of_parts_of_any_sizes(axis, use):
    feeds = [split_feeds(axis, sizes, index) for sizes, index in zip(SIZES, [1, 0, -3, -1], strict=True)]
    check(split_model(USES[use], axis, ["N,3", "M,N"][axis], "K"), *feeds)


@pytest.mark.parametrize("use", USES)
def test_fixed_dimensions_and_computed_sizes(use):
    feeds = [split_feeds(1, sizes, index) for sizes, index in [([2, 1, 3], 2), ([1, 4, 1], -2), ([1, 1, 4], 0)]]
    check(split_model(USES[use], 1, "3,6", 3), *feeds)


@pytest.mark.parametrize(
    ("split", "joining"),
    [
        ("<axis=1>(x)", "axis=0"),
        ("<axis=1>(x)", "axis=-1"),
        ("<axis=1>(x)", "axis=2, new_axis=1"),
        ("<axis=1, keepdims=0>(x)", "axis=1"),
        ("<axis=-2, keepdims=0>(x)", "axis=-1, new_axis=1"),
        ("<axis=1>(x, two)", "axis=1"),
        ("<axis=1>(x, size)", "axis=1"),
    ],
)
def test_parts_of_one_size(split, joining):
    model = parse(
        f"""(float[2,N,3] x, int64 size) => (float[] y, float[] z) {{
            s = SplitToSequence{split} y = ConcatFromSequence<{joining}>(s) z = SequenceAt(s, last) }}""",
        **CONSTANTS,
    )
    check(model, *({"x": floats(2, length, 3), "size": np.array(size)} for length, size in [(5, 3), (1, 2), (4, 1)]))


@pytest.mark.parametrize("length", ["N", 4])
def test_repeat_interleave_as_pytorch_writes_it(length):
    body = """c = SequenceAt(each, j) shape = Concat<axis=0>(v1, c, v3) u = Unsqueeze(p, v1)
        e = Expand(u, shape) q = Reshape(e, rows)"""
    model = parse(
        f"""(float[{length},3] x, int64[{length}] counts) => (float[] y) {{
            l = Shape(counts) ones = ConstantOfShape<value = int64[1] {{1}}>(l)
            each = SplitToSequence(counts, ones) s = SplitToSequence(x, ones)
            {each_of("s", body)} y = ConcatFromSequence<axis=0>(t) }}""",
        v3=[3],
        **CONSTANTS,
    )
    counts = [[2, 0, 3, 1], [1, 1, 1, 5], *([[2], [0, 1]] if length == "N" else [])]
    check(model, *({"x": floats(len(each), 3), "counts": np.int64(each)} for each in counts))


def test_a_branch_that_gives_such_a_sequence_is_refused():
    use = """c = Less(i, one)
        t = If(c) <then_branch = a () => (seq(float) u) { u = SequenceErase(s) },
                   else_branch = b () => (seq(float) v) { v = SequenceInsert(s, x) }> """
    assert "--input-shape" in refusal(split_model(use + JOIN, 0, "N,3", "K"))


def test_tensors_of_different_ranks_are_refused():
    assert "one type and rank" in refusal(
        split_model("f = ReduceSum<keepdims=0>(x) t = SequenceInsert(s, f)" + JOIN, 0, "N,3", "K")
    )
