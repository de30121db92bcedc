"""What is particular to each built-in target, on whole models."""

import numpy as np
import pytest

import encircle
from helpers.checks import (
    assert_same,
    check,
    feeds_for,
    floats,
    load_litert,
    parse,
    refusal,
    run_micro,
    run_onert,
    run_onnx,
)


def check_on_onert(model, folder, *feeds, target="onert"):
    pytest.importorskip("onert")
    encircle.convert(model, folder / "model.circle", target=target)
    for feed in feeds or [feeds_for(model)]:
        want = run_onnx(model, feed)
        got = run_onert(folder / "model.circle", list(feed.values()))
        assert_same([y.reshape(()) if x.ndim == 0 else y for y, x in zip(got, want, strict=True)], want)


ONERT_FAULTS = {
    "output read again": "(float[2,8] x) => (a, y) { a = Neg(x) c = Cos(a) s = Sin(c) y = Exp(s) }",
    "output twice": "(float[2,8] x) => (a, z, y) { a = Neg(x) z = Identity(a) c = Cos(x) s = Sin(c) y = Exp(s) }",
    "scalar": "(float[3] x) => (y) { y = MatMul(x, x) }",
    "uneven split": "(float[3,4] x) => (y, z) { y, z = Split<num_outputs=2>(x) }",
    "groups": "(float[1,4,5,5] x) => (y) { c = Conv<group=2>(x, w) y = Relu(c) }",
    "five axes": "(float[2,1,3,1,2] x, float[1,2,1,2,1] z) => (y) { y = Max(x, z) }",
    "five axes compared": "(float[2,1,3,2,2] x) => (y) { a = Abs(x) y = Equal(x, a) }",
    "window as large as the image": "(float[3,3,2] x) => (y) { y = Conv<pads=[0,1]>(x, pair) }",
    "output that is a condition": """(float[2,8] x) => (go, y) {
        most = ReduceMax<keepdims=0>(x) mean = ReduceMean<keepdims=0>(x) go = Greater(most, mean)
        y = If(go) <then_branch = one () => (a) { a = Sin(x) }, else_branch = other () => (b) { b = Cos(x) }>
    }""",
    "output that enters a loop": """(float[2,8] x) => (a, y) {
        a = Neg(x) y = Loop(two, "", a) <body = step (int64 i, bool go, float[2,8] v) => (go, u) { u = Sin(v) }>
    }""",
}


@pytest.mark.parametrize("target", ["onert", "circle"])
@pytest.mark.parametrize("text", ONERT_FAULTS.values(), ids=ONERT_FAULTS)
def test_faults_of_onert_are_avoided(text, target, tmp_path):
    check_on_onert(parse(text, w=floats(6, 2, 3, 3), pair=floats(4, 3, 2), two=2), tmp_path, target=target)


def test_micro_collects_rows_of_five_axes(tmp_path):
    pytest.importorskip("tflite_micro")
    body = "step (int64 i, bool go, float[2,4,6,6,8] v) => (go, u, row) { u = Sin(v) row = Cos(v) }"
    model = parse(f'(float[2,4,6,6,8] x) => (y) {{ last, y = Loop(two, "", x) <body = {body}> }}', two=2)
    path, feed = encircle.convert(model, tmp_path / "model.tflite", target="micro").output, feeds_for(model)
    assert_same(run_micro(path, list(feed.values())), run_onnx(model, feed))


def test_onert_takes_and_gives_bytes(tmp_path):
    model = parse("(int8[4] x) => (y) { s = Mul(x, x) y = Cast<to=2>(s) }")
    check_on_onert(model, tmp_path, {"x": np.array([-128, -13, 12, 127], np.int8)})


@pytest.mark.parametrize(
    "node", ["Flatten(c)", "LogSoftmax(c)", "SpaceToDepth<blocksize=2>(c)", "DepthToSpace<blocksize=2>(c)"]
)
def test_onert_keeps_an_open_batch(node, tmp_path):
    model = parse(f"(float[N,2,4,4] x) => (y) {{ c = Conv(x, w) y = {node} }}", w=floats(4, 2, 3, 3))
    check_on_onert(model, tmp_path, *(feeds_for(model, N=batch) for batch in (1, 3)))


def test_onert_computes_on_fixed_sizes_behind_open_ones(tmp_path):
    nodes = "f = Flatten<axis=2>(x) s = ReduceSum(f) m = Mul(s, w) y = LogSoftmax(m)"
    model = parse(f"(float[N,2,3,M] x) => (y) {{ {nodes} }}", w=floats(2, 3))
    check_on_onert(model, tmp_path, feeds_for(model, N=2, M=3))


SCANNED = """start = ReduceSum(x) last, rows = Scan(start, x) <
    num_scan_inputs = 1, body = step (float[1,1] a, float[3] row) => (b, c) { b = Sin(a) c = Mul(row, a) }
>"""


@pytest.mark.parametrize(
    ("target", "text", "complaint"),
    [
        ("onert", "(float[4] x) => (y) { y = NonZero(x) }", "no outputs whose size is computed while running"),
        ("onert", "(float[0,2] x) => (y) { y = Neg(x) }", "no tensors without elements"),
        ("onert", "(float[N,4] x) => (y) { y, i = TopK(x, k) }", "TOPK_V2 on or behind dynamic dimensions; fix the"),
        ("onert", f"(float[N,3] x) => (y) {{ {SCANNED} y = ReduceMax(rows) }}", "no loop state whose size is computed"),
        ("onert", "(int16[2] x) => (y) { y = Neg(x) }", "input 'x': target 'onert' has no int16 inputs"),
        ("onert", "(uint8[2] x) => (y) { s = Constant<value_float=0.5>() y = DequantizeLinear(x, s) }", "no uint8 in"),
        ("circle", "(float[1,2,H,W] x) => (y) { y = Conv(x, w) }", "dynamic height or width; fix the input sizes with"),
        ("circle", "(float[2] x) => (y) { y = Identity(u) }", "target 'circle' has no uint32 outputs"),
        ("circle", "(double[2] x) => (y) { y = Neg(x) }", "input 'x': target 'circle' has no float64 inputs"),
        (
            "gpu",
            "(float[N] x) => (y) { y = Neg(x) }",
            "no dynamic dimensions; fix the input sizes with --input-shape x=",
        ),
        ("micro", "(float[4] x) => (y) { n = NonZero(x) f = Cast<to=1>(n) y = ReduceSum(f) }", "target 'micro'"),
    ],
)
def test_refusals(target, text, complaint):
    model = parse(text, w=floats(3, 2, 3, 3), u=np.uint32(1), k=[2])
    assert complaint in refusal(model, ".circle" if target in ("circle", "onert") else ".tflite", target=target)


def test_circle_counts_up_to_a_size_that_was_scaled_in_floats():
    model = parse(
        """(float[N] x) => (y) {
            n = Size(x) f = Cast<to=1>(n) scaled = Mul(f, scale) end = Cast<to=7>(scaled) y = Range(zero, end, one)
        }""",
        scale=np.float32(2.5),
        zero=0,
        one=1,
    )
    check(model, feeds_for(model, N=2), feeds_for(model, N=5), suffix=".circle")


DYNAMIC_ATTRIBUTES = {
    "TILE": "s = Shape(x) y = Tile(x, s)",
    "PAD": "s = Shape(x) p = Concat<axis=0>(s, s) y = Pad(x, p)",
    "MIRROR_PAD": 's = Shape(x) t = Sub(s, one) p = Concat<axis=0>(t, t) y = Pad<mode="reflect">(x, p)',
    "TRANSPOSE_CONV": "y = ConvTranspose<strides=[2,2]>(x, w)",
    "RESIZE_BILINEAR": 's = Shape(x) t = Add(s, grown) y = Resize<mode="linear">(x, "", "", t)',
}


@pytest.mark.parametrize(("kind", "nodes"), DYNAMIC_ATTRIBUTES.items(), ids=DYNAMIC_ATTRIBUTES)
def test_circle_computes_what_it_must_not_pass_as_an_attribute(kind, nodes):
    shape = "N,2,3,4" if "Conv" in nodes else "N,2,H,4"
    model = parse(f"(float[{shape}] x) => (y) {{ {nodes} }}", w=floats(2, 3, 3, 3), one=1, grown=[0, 0, 3, 1])
    operators = check(model, feeds_for(model, N=1, H=3), feeds_for(model, N=2, H=5), suffix=".circle")
    assert kind not in operators


def test_gpu_needs_no_tensor_above_four_axes(tmp_path):
    model = parse(
        """(float[2,36,8] x) => (y, best) {
            windows = Reshape(x, split) moved = Transpose<perm=[3,0,2,5,1,4]>(windows) biased = Add(moved, bias)
            scores = MatMul(biased, square) soft = Softmax<axis=2>(scores) y = Reshape(soft, joined)
            top = ArgMax(y) best = Cast<to=1>(top)
        }""",
        split=[2, 2, 3, 3, 2, 8],
        bias=floats(3, 1, 3, 1, 2, 1),
        square=floats(2, 1, 8, 2, 2),
        joined=[6, 96],
    )
    check(model, target="gpu")
    report = encircle.convert(model, tmp_path / "model.tflite", target="gpu")
    assert max(len(tensor["shape"]) for tensor in load_litert(tmp_path / "model.tflite").get_tensor_details()) == 4
    assert not report.notes


@pytest.mark.parametrize(("shapes", "count"), [("[2,3,4] a, float[2,4,5]", 2), ("[2,1,3,4] a, float[3,4,5]", 6)])
def test_batch_matmul_is_unfolded_on_request(shapes, count):
    operators = check(parse(f"(float{shapes} b) => (y) {{ y = MatMul(a, b) }}"), unfold_batch_matmul=True)
    assert (operators["BATCH_MATMUL"], operators["FULLY_CONNECTED"]) == (0, count)


@pytest.mark.parametrize("node", ["ReduceSum(x, axes)", "Concat<axis=1>(x, z)", "MatMul(x, t)", "Exp(x)"])
def test_tensors_without_elements(node):
    check(parse(f"(float[2,0] x, float[2,3] z) => (y) {{ t = Transpose(x) y = {node} }}", axes=[1]))
