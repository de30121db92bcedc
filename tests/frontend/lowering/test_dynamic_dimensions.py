"""One file is right at every size: each graph runs at several, through one interpreter, with XNNPACK and without."""

from collections import deque

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import assert_same, feeds_for, floats, load_litert, parse, refusal, run_litert, run_onert, run_onnx

NUMBERS = {f"v{n}".replace("-", "m"): [n] for n in range(-4, 9)} | {f"s{n}".replace("-", "m"): n for n in range(-2, 4)}
CONSTANTS = NUMBERS | {
    "end": [2**63 - 1],
    "start": [-(2**63)],
    "half": np.float32(0.5),
    "w": floats(4, 4),
    "table": floats(16, 4),
}
SIZES = [(2, 3), (1, 1), (3, 7), (1, 2), (4, 4), (2, 3)]
EMPTY = [(2, 0), (3, 5), (0, 2), (1, 1)]
LENGTH = "n = Shape<start=1, end=2>(x)"

GRAPHS = {
    "shape": "y = Shape(x)",
    "size": "y = Size(x)",
    "size as float": "n = Size(x) f = Cast<to=1>(n) y = Mul(x, f)",
    "arithmetic": f"{LENGTH} a = Sub(v3, n) b = Div(a, v2) c = Mod(a, v3) d = Max(b, c) e = Abs(a) y = Mul(d, e)",
    "comparison": f"{LENGTH} c = Less(n, v3) y = Where(c, x, half)",
    "heads": "s = Shape<end=2>(x) t = Concat<axis=0>(s, v2, v2) r = Reshape(x, t) y = Transpose<perm=[0,2,1,3]>(r)",
    "copied axes": "t = Concat<axis=0>(v0, v0, v2, v2) y = Reshape(x, t)",
    "rows": "t = Concat<axis=0>(vm1, v4) y = Reshape(x, t)",
    "flatten": "y = Flatten<axis=2>(x)",
    "unsqueeze": "u = Unsqueeze(x, v1) y = Tanh(u)",
    "concat": "y = Concat<axis=1>(x, x)",
    "split": "a, b = Split<axis=2, num_outputs=2>(x) y = Sub(a, b)",
    "split dynamic axis": "c = Concat<axis=1>(x, x) t = Tanh(c) a, b = Split<axis=1, num_outputs=2>(t) y = Mul(a, b)",
    "head": "y = Slice(x, v0, v2, v1)",
    "tail": "y = Slice(x, vm2, end, v1)",
    "middle": "y = Slice(x, v1, vm1, v1)",
    "from the third": "y = Slice(x, v2, end, v1)",
    "window": "y = Slice(x, v2, v5, v1)",
    "window from the end": "y = Slice(x, vm4, vm2, v1)",
    "crossed bounds": "y = Slice(x, vm2, v3, v1)",
    "strided": "y = Slice(x, v1, end, v1, v2)",
    "backwards": "y = Slice(x, vm1, start, v1, vm1)",
    "backwards strided": "y = Slice(x, v4, v0, v1, vm2)",
    "slices in a row": "a = Slice(x, v1, end, v1) b = Slice(a, v1, vm1, v1) y = Slice(b, v0, v2, v0)",
    "channels": "y = Slice(x, v1, v3, v2)",
    "range that may be empty": f"{LENGTH} l = Squeeze(n) y = Range(s3, l, s2)",
    "range downward": f"{LENGTH} l = Squeeze(n) y = Range(l, s1, sm2)",
    "fill": "s = Shape(x) y = ConstantOfShape<value=float[1]{2}>(s)",
    "expand": "s = Shape(x) y = Expand(half, s)",
    "expand dynamic axis": f"{LENGTH} r = ReduceSum(x, v1) t = Concat<axis=0>(v1, n, v1) y = Expand(r, t)",
    "tile": "t = Concat<axis=0>(v1, v2, v1) y = Tile(x, t)",
    "tile by size": f"{LENGTH} t = Concat<axis=0>(n, v1, v1) y = Tile(x, t)",
    "pad": "p = Concat<axis=0>(v1, v2) y = Pad(x, p, half, v1)",
    "pad to a multiple": f'{LENGTH} d = Neg(n) e = Mod(d, v4) p = Concat<axis=0>(v0, e) y = Pad(x, p, "", v1)',
    "pad or crop": f'{LENGTH} d = Sub(v3, n) p = Concat<axis=0>(v0, d) y = Pad(x, p, "", v1)',
    "centre": "y = CenterCropPad<axes=[1]>(x, v4)",
    "nonzero": "g = Greater(x, half) y = NonZero(g)",
    "product": "m = MatMul(x, w) y = Relu(m)",
}
NEED_ELEMENTS = {
    "positions": f"{LENGTH} p = Slice(table, v0, n) y = Add(x, p)",
    "range": f"{LENGTH} l = Squeeze(n) r = Range(s0, l, s1) p = Gather(table, r) y = Add(x, p)",
    "rest beside dynamic": "t = Concat<axis=0>(v0, vm1) y = Reshape(x, t)",
    "last": "y = Gather<axis=1>(x, sm1)",
    "last and first": "i = Concat<axis=0>(vm1, v0) y = Gather<axis=1>(x, i)",
    "edge": 'p = Concat<axis=0>(v2, v3) y = Pad<mode="edge">(x, p, "", v1)',
    "wrap": 'p = Concat<axis=0>(v1, v1) y = Pad<mode="wrap">(x, p, "", v1)',
}


def run_at_sizes(model, feeds, path, **options):
    encircle.convert(model, path, **options)
    for xnnpack in (True, False):
        interpreter = load_litert(path, xnnpack)
        for feed in feeds:
            assert_same(run_litert(interpreter, feed), run_onnx(model, feed))
    return describe(path)["operators"]


def graph_of(nodes):
    return parse(f"(float[B,S,4] x) => (y) {{ {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
@pytest.mark.parametrize("name", GRAPHS | NEED_ELEMENTS)
def test_every_size(name, suffix, tmp_path):
    model = graph_of((GRAPHS | NEED_ELEMENTS)[name])
    sizes = SIZES + EMPTY * (name in GRAPHS)
    run_at_sizes(model, [feeds_for(model, B=b, S=s) for b, s in sizes], tmp_path / f"model{suffix}")


@pytest.mark.parametrize("name", ["arithmetic", "size", "comparison", "middle", "crossed bounds"])
def test_sizes_on_onert(name, tmp_path):
    model = graph_of((GRAPHS | NEED_ELEMENTS)[name])
    encircle.convert(model, tmp_path / "model.circle", target="onert")
    feeds = feeds_for(model, B=2, S=4)
    assert_same(run_onert(tmp_path / "model.circle", list(feeds.values())), run_onnx(model, feeds))


@pytest.mark.parametrize(
    "name", ["rows", "flatten", "head", "tail", "from the third", "backwards", "channels", "middle"]
)
def test_no_size_is_computed(name, tmp_path):
    encircle.convert(graph_of((GRAPHS | NEED_ELEMENTS)[name]), tmp_path / "model.tflite")
    assert "SHAPE" not in describe(tmp_path / "model.tflite")["operators"]


def test_decoder_with_a_cache(tmp_path):
    model = parse(
        """(float[B,S,4] x, float[B,2,P,2] past) => (float[] y, float[] present) {
            heads = Concat<axis=0>(v0, v0, v2, v2) m = MatMul(x, w) r = Reshape(m, heads)
            q = Transpose<perm=[0,2,1,3]>(r)
            present = Concat<axis=2>(past, q)
            k = Transpose<perm=[0,1,3,2]>(present) scores = MatMul(q, k)
            ps = Shape(past) p = Gather(ps, s2) ts = Shape(present) total = Gather(ts, s2)
            new = Range(p, total, s1) all = Range(s0, total, s1) column = Unsqueeze(new, v1)
            seen = LessOrEqual(all, column) masked = Where(seen, scores, hidden)
            a = Softmax(masked) mixed = MatMul(a, present) t = Transpose<perm=[0,2,1,3]>(mixed)
            s = Shape(x) y = Reshape(t, s)
        }""",
        **CONSTANTS,
        hidden=np.float32(-1e9),
    )
    steps = [(1, 3, 0), (1, 1, 3), (1, 1, 4), (2, 2, 0), (2, 1, 2)]
    run_at_sizes(model, [feeds_for(model, B=b, S=s, P=p) for b, s, p in steps], tmp_path / "model.tflite")


@pytest.mark.parametrize(
    ("batch", "nodes"),
    [
        (1, "new = CumSum(step, s1) kept = Concat<axis=1>(x, new) c = Identity(kept)"),
        (1, "new = CumSum(step, s1) old = CumSum(x, s1) kept = Concat<axis=1>(old, new) c = Identity(kept)"),
        (2, "whole = CumSum(x, s1) kept, c = Split<num_outputs=2>(whole)"),
    ],
)
def test_inputs_that_grow_between_runs(batch, nodes, tmp_path):
    """CumSum stays outside XNNPACK, which then shares the tensors around it with LiteRT."""
    rest = "u = CumSum(c, s1) v = MatMul(u, square) t = Tanh(v) y = MatMul(t, square)"
    text = f"(float[{batch},S,16] x, float[1,1,16] step) => (y, kept) {{ {nodes} {rest} }}"
    model = parse(text, **CONSTANTS, square=floats(16, 16) / 8)
    run_at_sizes(model, [feeds_for(model, seed=size, S=size) for size in (1, 2, 3, 4)], tmp_path / "model.tflite")


def test_xnnpack_gets_no_concat_of_parts_from_different_partitions(tmp_path):
    """It could drop the copy of such a part, but only by an accident of the allocator, which no test can arrange."""
    nodes = "a = Tanh(x) b = CumSum(a, s1) j = Concat<axis=1>(x, b) u = CumSum(j, s1) y = Tanh(u)"
    model, path = parse(f"(float[1,S,16] x) => (y) {{ {nodes} }}", **CONSTANTS), tmp_path / "model.tflite"
    run_at_sizes(model, [feeds_for(model, S=size) for size in (1, 2, 40)], path)
    interpreter = load_litert(path)
    interpreter.allocate_tensors()
    operators = interpreter._get_ops_details()
    [joined] = [op["outputs"][0] for op in operators if op["op_name"] == "CONCATENATION"]
    partitions = [op for op in operators if op["op_name"] == "DELEGATE"]
    [reader] = [op for op in operators if joined in op["inputs"]]
    assert reader["op_name"] == "CUMSUM"
    assert partitions
    assert all(joined not in op["outputs"] for op in partitions)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Reshape(x, rows)",
        "a = CumSum(x, s1) b = CumSum(a, s1) j = Concat<axis=2>(a, b) k = CumSum(j, s1) c = Reshape(k, rows)",
        "j = Concat<axis=1>(x, x) k = CumSum(j, s1) c = Reshape(k, rows)",
        "a, b = Split<axis=2, num_outputs=2>(x) k = CumSum(a, s1) l = CumSum(b, s1) c = Sub(k, l)",
    ],
)
def test_run_after_an_empty_one(nodes, tmp_path):
    rest = "u = CumSum(c, s1) v = MatMul(u, square) t = Tanh(v) y = MatMul(t, square)"
    text = f"(float[1,S,32] x) => (y) {{ {nodes} {rest} }}"
    model = parse(text, **CONSTANTS, rows=[1, -1, 16], square=floats(16, 16) / 8)
    run_at_sizes(model, [feeds_for(model, seed=size, S=size) for size in (1, 0, 9)], tmp_path / "model.tflite")


SCANNED = """(float[S,3] x) => (y) {
    r = Unsqueeze(x, v2) m = MatMul(r, row) first = ReduceMax<keepdims=0>(m, v0)
    last, all = Scan<num_scan_inputs=1, body=step (float[3,3] a, float[3,3] next) => (b, c) {
        t = Tanh(next) b = Sub(t, a) c = Mul(t, b)
    }>(first, m)
    low = Min(first, all) y = Conv<pads=[1,1]>(low, kernel)
}"""
RECURRENT = """(float[S,3,3] x) => (top, y) {
    sums = ReduceSum<keepdims=0>(x, v2) above = Greater(sums, half) ones = Cast<to=6>(above)
    lengths = ReduceSum<keepdims=0>(ones, v0)
    g = GRU<direction="bidirectional", hidden_size=2>(x, W, R, "", lengths) c = Conv<strides=[1,2]>(g, points)
    top, at = TopK<axis=3>(c, v1) y = ScatterElements<axis=3, reduction="max">(top, at, top)
}"""


@pytest.mark.parametrize(
    ("text", "size"), [(SCANNED, 3), (RECURRENT, 2)], ids=["our reshape", "the reshape that XNNPACK adds to a product"]
)
def test_workspace_that_takes_the_place_of_freed_memory(text, size, tmp_path):
    """Where the allocator puts it is chance, so many interpreters are tried, among blocks of other sizes."""
    shapes = {"row": (1, 3), "kernel": (1, 3, 2), "W": (2, 6, 3), "R": (2, 6, 2), "points": (2, 2, 1, 1)}
    model = parse(text, **CONSTANTS, **{name: floats(*shape) for name, shape in shapes.items()})
    path = encircle.convert(model, tmp_path / "model.tflite").output
    small, large = (feeds_for(model, seed=length, S=length) for length in (1, size))
    expected, blocks = run_onnx(model, large), deque(maxlen=20)
    for trial in range(1000):
        blocks.append(np.zeros(trial % 50 * 8))
        interpreter = load_litert(path)
        run_litert(interpreter, small)
        assert_same(run_litert(interpreter, large), expected)


def test_result_that_turns_empty(tmp_path):
    model = parse("(float[5] x) => (y) { g = Greater(x, half) y = Compress(x, g) }", **CONSTANTS)
    run_at_sizes(model, [{"x": np.full(5, fill, np.float32)} for fill in (0, 1, 0)], tmp_path / "model.tflite")


def test_size_that_must_be_known():
    message = refusal(graph_of("y = Squeeze(x)"))
    assert "Squeeze node" in message
    assert "--input-shape" in message
