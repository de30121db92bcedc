"""Shapes, slices, pads, generators and sequences, with their arguments constant and given at run time."""

import itertools

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, parse, refusal, single

X = floats(2, 3, 4)
MOST, LEAST = 2**63 - 1, -(2**63)
NONE = np.zeros(0, np.int64)

CONSTANT = [
    ("Shape", (X,), {"start": -2, "end": 9}),
    ("Size", (X,), {}),
    ("Reshape", (X, [0, -1, 2]), {}),
    ("Reshape", (floats(1, 1), NONE), {}),
    ("Reshape", (floats(2, 0, 3), [3, 0]), {"allowzero": 1}),
    ("Flatten", (X,), {"axis": 3}),
    ("Flatten", (X,), {"axis": -3}),
    ("Squeeze", (floats(1, 3, 1),), {}),
    ("Squeeze", (floats(1, 3, 1),), {"axes": [-1], "opset": 11}),
    ("Unsqueeze", (X, [-1, 0]), {}),
    ("Transpose", (X,), {}),
    ("Concat", (X, floats(2, 0, 4), floats(2, 1, 4)), {"axis": -2}),
    ("Split", (X,), {"axis": 2, "split": [1, 3], "outputs": 2, "opset": 11}),
    ("Split", (floats(7),), {"num_outputs": 4, "outputs": 4}),
    ("Slice", (X,), {"starts": [1, -2], "ends": [9, -1], "opset": 9}),
    ("Slice", (X, [0], [MOST], [2], [MOST]), {}),
    ("Slice", (X, [MOST], [LEAST], [2], [LEAST]), {}),
    ("Gather", (X, [[-1, 0], [1, -3]]), {"axis": 1}),
    ("Gather", (X, NONE), {"axis": 1}),
    ("Expand", (floats(3, 1), [2, 1, 4]), {}),
    ("Tile", (X, [2, 1, 0]), {}),
    ("Pad", (X,), {"pads": [0, 1, 2, 1, 0, -1], "value": 1.5, "opset": 10}),
    ("CenterCropPad", (X, [6, 1]), {"axes": [1, -1]}),
    ("ReverseSequence", (X, [1, 2, 2]), {}),
]


@pytest.mark.parametrize(("op_type", "arguments", "keywords"), CONSTANT)
def test_constant_arguments(op_type, arguments, keywords):
    check_op(op_type, *arguments, **keywords)


RUN_TIME = [
    ("Reshape", (X,), [[[4, 3, 2]], [[0, -1, 2]], [[-1, 0, 0]], [[1, 1, -1]]], {}),
    ("Expand", (floats(3, 1),), [[[2, 1, 4]], [[1, 3, 1]]], {}),
    ("Tile", (X,), [[[2, 1, 3]], [[1, 1, 1]]], {}),
    ("Split", (X,), [[[1, 3]], [[4, 0]], [[2, 2]]], {"axis": 2, "outputs": 2}),
    ("Slice", (X,), [[[0, 1], [1, MOST]], [[-1, LEAST], [5, -1]], [[1, 2], [0, 1]]], {}),
    ("Gather", (X,), [[[0, -1]], [[-4, 3]]], {"axis": 2}),
    ("Pad", (X,), [[[0, 1, 2, 1, 0, 0]], [[0, -1, 0, 0, 2, -3]]], {}),
    ("Pad", (X,), [[[0, 1, 2, 1, 0, 0]], [[0, -1, 0, 0, 1, 3]]], {"mode": "reflect"}),
    ("Pad", (X,), [[[0, 1, 2, 1, 0, 0]], [[0, -1, 0, 0, 5, 3]]], {"mode": "edge"}),
    ("CenterCropPad", (X,), [[[5, 2, 1]], [[1, 4, 4]]], {}),
    ("ReverseSequence", (X,), [[[1, 2, 2]], [[2, 1, 1]]], {}),
    ("ConstantOfShape", (), [[[2, 3]], [[0, 1]], [[1, 4]]], {}),
    ("Range", (), [[1, 9, 3], [5, 1, 1], [2**40 + 9, 2**40, -4], [1, 5, -1]], {}),
    ("Range", (), [np.float32([0.5, 2.25, 0.5]), np.float32([1, 0, 1])], {}),
]


@pytest.mark.parametrize(("op_type", "data", "arguments", "keywords"), RUN_TIME)
def test_run_time_arguments(op_type, data, arguments, keywords):
    cases = [single(op_type, *data, *(Fed(np.array(each)) for each in given), **keywords) for given in arguments]
    check(cases[0][0], *(feeds for _, feeds in cases))


BOUNDS = (LEAST, -7, -5, -2, -1, 0, 1, 4, 5, 8)


def test_every_slice_of_an_axis():
    model = parse(
        "(float[5] x, int64[1] a, int64[1] z, int64[1] step) => (y) { y = Slice(x, a, z, axis, step) }", axis=[0]
    )
    spans = itertools.product(BOUNDS, BOUNDS, (-3, -1, 1, 2))
    check(
        model, *({"x": floats(5), "a": np.array([a]), "z": np.array([z]), "step": np.array([s])} for a, z, s in spans)
    )


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
def test_every_constant_slice_of_a_dynamic_axis(step):
    spans = list(itertools.product((LEAST, -3, -1, 0, 2, MOST), repeat=2))
    nodes = " ".join(f"y{n} = Slice(x, a{n}, z{n}, axis, step)" for n in range(len(spans)))
    bounds = {f"{side}{n}": [bound] for n, span in enumerate(spans) for side, bound in zip("az", span, strict=True)}
    outputs = ", ".join(f"y{n}" for n in range(len(spans)))
    model = parse(f"(float[N] x) => ({outputs}) {{ {nodes} }}", axis=[0], step=[step], **bounds)
    check(model, *({"x": floats(n)} for n in (5, 1, 2, 3, 0)))


@pytest.mark.parametrize("pads", [[1, 1], [2, 0], [-1, 1], [0, -2]])
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode, pads):
    check_op("Pad", X, pads, np.float32(2), [-1], mode=mode)


@pytest.mark.parametrize(
    ("op_type", "arguments", "cause"),
    [
        ("Reshape", (X, [5, -1]), "cannot reshape"),
        ("Reshape", (X, [-1, -1]), "more than one -1"),
        ("Squeeze", (X, [1]), "not of size 1"),
        ("Squeeze", (X, Fed(np.array([1]))), "axes must be constant"),
        ("Gather", (X, [2]), "index 2 is outside"),
        ("Slice", (X, [0], [1], [0], [0]), "step is 0"),
    ],
)
def test_refusals(op_type, arguments, cause):
    assert cause in refusal(single(op_type, *arguments)[0])


SEQUENCES = [
    "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)",
    "s = SplitToSequence<axis=2>(x, three) y = SequenceAt(s, last)",
    "s = SplitToSequence<axis=2>(x, sizes) t = SequenceErase(s) y = ConcatFromSequence<axis=2>(t)",
    "s = SplitToSequence<axis=1>(x) y = SequenceAt(s, i)",
    "n = Neg(x) s = SequenceConstruct(x, x) t = SequenceInsert(s, n, last) y = ConcatFromSequence<axis=0>(t)",
    "s = SequenceEmpty() t = SequenceInsert(s, x) y = SequenceLength(t)",
    """s = SplitToSequence<axis=1>(x)
       t = SequenceMap(s, x) <body = b (float[] p, float[] q) => (float[] r) {r = Add(p, q)}>
       y = ConcatFromSequence<axis=1>(t)""",
    """o = Optional(x) c = OptionalHasElement(o)
       y = If(c) <then_branch = t () => (a) {a = OptionalGetElement(o)}, else_branch = e () => (b) {b = Neg(x)}>""",
    """c = Less(i, one) n = Neg(x)
       s = If(c) <then_branch = t () => (a) {a = SequenceConstruct(x)},
                  else_branch = e () => (b) {b = SequenceConstruct(n, x)}>
       y = ConcatFromSequence<axis=0>(s)""",
]


@pytest.mark.parametrize("nodes", SEQUENCES)
def test_sequences_and_optionals(nodes):
    model = parse(f"(float[2,3,4] x, int64 i) => (y) {{ {nodes} }}", one=1, three=3, last=-1, sizes=[1, 2, 1])
    check(model, *({"x": X, "i": np.array(i)} for i in (-1, 2)))
