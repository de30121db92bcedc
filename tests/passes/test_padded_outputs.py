"""--pad-outputs: the rows in use are the source's, the others are zero, and no dimension is dynamic."""

import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse, refusal, run_litert, run_onert
from helpers.gpu import need_adapter
from helpers.padded import check_padded, is_static

SELECTION = """
    s = Gather<axis=1>(x, zero)
    keep = Greater(s, limit)
    rows = Compress<axis=0>(x, keep)
    others = Compress<axis=0>(x, other_keep)
    t = Gather<axis=1>(x, one)
    other_keep = Greater(t, limit)
    column = Gather<axis=1>(rows, one)
"""
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "limit": np.float32(0),
    **{name: [number] for name, number in {"v0": 0, "v1": 1, "v2": 2, "v3": 3, "back": -1, "end": 2**62}.items()},
    "last_two": [-2],
    "pairs": [-1, 2],
    "wide": [4, -1],
    "margins": [1, 0, 2, 1],
    "seven": np.float32(7),
    "w": floats(4, 3),
    "kernel": floats(2, 1, 2, 2),
    "images": [-1, 1, 2, 2],
    "two_axes": [0, 1],
    "fixed_image": [1, 1, 5, 4],
}
FEEDS = [{"x": floats(6, 4, seed=seed)} for seed in range(4)]
FEEDS += [{"x": np.abs(floats(6, 4))}, {"x": np.eye(6, 4, dtype=np.float32) - 0.5}]
NOTHING = {"x": -np.abs(floats(6, 4))}


def selecting(body, outputs="y"):
    return parse(f"(float[6,4] x) => ({outputs}) {{ {SELECTION} {body} }}", **CONSTANTS)


FOLLOWERS = {
    "selection": "y = Identity(rows)",
    "nonzero": "m = Greater(x, limit) y = NonZero(m)",
    "selection of a selection": "m = Greater(column, limit) y = Compress<axis=0>(rows, m)",
    "nonzero of a selection": "m = Less(rows, limit) y = NonZero(m)",
    "arithmetic": "e = Exp(rows) y = Div(e, rows)",
    "integer division": "i = Cast<to=6>(keep) d = Compress(i, keep) y = Div(d, d)",
    "two lengths at once": "c = Gather<axis=1>(others, one) u = Unsqueeze(column, v1) y = Mul(u, c)",
    "join": "y = Concat<axis=0>(rows, x, others, rows)",
    "join beside": "y = Concat<axis=1>(rows, rows)",
    "head": "y = Slice(rows, v0, v2)",
    "every other": "y = Slice(rows, v1, end, v0, v2)",
    "tail": "y = Slice(rows, last_two, end)",
    "flatten": "y = Reshape(rows, back)",
    "more rows": "y = Reshape(rows, pairs)",
    "other rows": "y = Reshape(rows, wide)",
    "flatten columns": "c = Transpose(rows) y = Reshape(c, back)",
    "pad": "y = Pad(rows, margins, seven)",
    "sum": "y = ReduceSum(rows, v0)",
    "product": "y = ReduceProd(rows, v0)",
    "running sum": "y = CumSum(rows, zero)",
    "mean of each row": "y = ReduceMean(rows, v1)",
    "mean": "y = ReduceMean(rows, v0)",
    "softmax": "y = Softmax<axis=0>(rows)",
    "running sum from the end": "y = CumSum<reverse=1>(rows, zero)",
    "product over the rows": "y = Gemm<transA=1>(rows, rows)",
    "reverse": "start = Neg(end) y = Slice(rows, back, start, v0, back)",
    "repeat": "times = Concat<axis=0>(v2, v3) y = Tile(rows, times)",
    "layer": "m = MatMul(rows, w) y = Softmax(m)",
    "convolution": "i = Reshape(rows, images) y = Conv<pads=[1,1,0,0]>(i, kernel)",
    "sort": "n = Shape(column) k = Min(n, v3) y, i = TopK(column, k)",
    "length as a number": "n = Size(column) f = Cast<to=1>(n) y = Mul(x, f)",
    "range": "n = Size(column) y = Range(zero, n, one)",
    "write back": "i = NonZero(keep) p = Transpose(i) e = Exp(rows) y = ScatterND(x, p, e)",
    "unique": "r = Round(x) y = Unique(r)",
    "branch": """n = Size(column) none = Equal(n, zero)
        y = If(none) <then_branch = a () => (float[?,4] p) { p = Identity(x) },
                      else_branch = b () => (float[?,4] q) { m = ReduceMax(rows) q = Add(rows, m) }>""",
}


@pytest.mark.parametrize("body", FOLLOWERS.values(), ids=FOLLOWERS)
def test_what_follows_a_selection(body, tmp_path):
    feeds = FEEDS if "Conv" in body or "Slice(rows, v1" in body else [*FEEDS, NOTHING]
    assert is_static(check_padded(selecting(body), feeds, tmp_path / "m.tflite"))


@pytest.mark.parametrize("kind", ["ReduceMax(rows, v0)", "ReduceMin(rows, v0)", "ArgMin(rows)", "ArgMax(rows)"])
def test_an_unused_row_is_no_extreme(kind, tmp_path):
    described = check_padded(selecting(f"y = {kind}"), FEEDS, tmp_path / "m.tflite")
    assert len(described["outputs"]) == 1


def test_a_length_that_turns_out_to_be_one_is_broadcast(tmp_path):
    x = np.abs(floats(6, 4))
    x[1:, 1] *= -1
    check_padded(selecting("y = Add(rows, others)"), [{"x": x}, FEEDS[4]], tmp_path / "m.tflite")


def test_outputs_of_one_length_share_their_count(tmp_path):
    model = selecting("again = Compress<axis=0>(t, keep)", "rows, again, others")
    described = check_padded(model, FEEDS, tmp_path / "m.tflite")
    assert described["counts"] == {"rows": {0: "rows_count"}, "again": {0: "rows_count"}, "others": {0: "others_count"}}
    assert described["outputs"][3:] == [
        {"name": f"{name}_count", "type": "int32", "shape": [1]} for name in ("rows", "others")
    ]


def test_what_the_unused_rows_would_change_is_refused():
    body = 'i = Unsqueeze(rows, two_axes) [culprit] y = Resize<mode="linear">(i, , , fixed_image)'
    message = refusal(selecting(body), pad_outputs=True)
    assert "node 'culprit'" in message and "unused rows" in message


def test_a_length_without_a_bound_is_refused():
    model = parse("(int64 n) => (y) { [culprit] y = Range(zero, n, one) }", **CONSTANTS)
    message = refusal(model, pad_outputs=True)
    assert "node 'culprit': the length of output 'y' has no known bound" in message and "--max-length" in message


def test_the_bound_follows_a_dynamic_input(tmp_path):
    model = parse(f"(float[N,4] x) => (y) {{ {SELECTION} y = Concat<axis=0>(rows, others) }}", **CONSTANTS)
    check_padded(model, [{"x": floats(size, 4)} for size in (3, 9)], tmp_path / "m.tflite")


@pytest.mark.parametrize(
    "model",
    [
        parse("(float[6,4] x) => (y) { y = Relu(x) }"),
        parse("(float[1,4,H,W] x) => (y) { y = Resize(x, , scales) }", scales=np.float32([1, 1, 1.5, 0.7])),
    ],
    ids=["fixed", "resized"],
)
def test_a_model_whose_sizes_follow_from_its_inputs_stays_as_it_is(model, tmp_path):
    for name, padded in (("a", False), ("b", True)):
        report = encircle.convert(model, tmp_path / f"{name}.tflite", pad_outputs=padded)
    assert "--pad-outputs had nothing to do" in report.summary()
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()


def detector(batch, classes):
    text = f"""(float[{batch},24,4] boxes, float[{batch},{classes},24] scores) => (picks, kept) {{
        picks = NonMaxSuppression(boxes, scores, most, overlap, least)
        indices = Gather<axis=1>(picks, two)
        kept = Gather<axis=1>(boxes, indices)
    }}"""
    model = parse(text, most=[5], overlap=np.float32([0.2]), least=np.float32([0.5]), two=2)
    boxes = floats(batch, 24, 4, low=0, high=1)
    boxes[:, 3, 2:] = boxes[:, 3, :2]
    scores = floats(batch, classes, 24, low=0, high=1).round(1)
    return model, [{"boxes": boxes, "scores": scores * scale} for scale in (1, 0.55, 0)]


@pytest.mark.parametrize(("batch", "classes"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("target", ["litert", "gpu", "circle", "onert"])
def test_detections_on_each_target(target, batch, classes, tmp_path):
    model, feeds = detector(batch, classes)
    path, run = tmp_path / ("m.circle" if target in ("circle", "onert") else "m.tflite"), run_litert
    if target == "onert":
        pytest.importorskip("onert")
        run = lambda path, feed: run_onert(path, list(feed.values()))  # noqa: E731
    described = check_padded(model, feeds, path, run, target=target, int32=True)
    assert [output["shape"] for output in described["outputs"]] == [
        [5 * batch * classes, 3],
        [batch, 5 * batch * classes, 4],
        [1],
    ]


def test_onert_runs_on_after_a_image_without_detections(tmp_path):
    pytest.importorskip("onert")
    model, feeds = detector(1, 1)
    data = [feeds[2], feeds[2], feeds[0]]
    report = encircle.convert(model, tmp_path / "m.circle", target="onert", pad_outputs=True, verify=True, data=data)
    assert "onert" in report.summary()


def test_the_gpu_loads_a_branch_on_selected_indices(tmp_path):
    need_adapter()
    body = """i = NonZero(keep) n = Size(i) none = Equal(n, zero)
        y = If(none) <then_branch = a () => (float[1,?] p) { c = Cast<to=1>(i) p = Neg(c) },
                      else_branch = b () => (float[1,?] q) { d = Cast<to=1>(i) q = Mul(d, seven) }>"""
    options = {"target": "gpu", "pad_outputs": True, "int32": True, "verify": True, "data": [FEEDS[4], NOTHING]}
    assert "GPU accelerator" in encircle.convert(selecting(body), tmp_path / "m.tflite", **options).summary()


def test_verify_compares_the_counted_rows_of_a_stored_file(tmp_path):
    model, feeds = detector(1, 1)
    encircle.convert(model, tmp_path / "m.tflite", pad_outputs=True, verify=True, data=feeds)
    encircle.verify(model, tmp_path / "m.tflite", data=feeds)
    next(each for each in model.graph.initializer if each.name == "most").raw_data = np.int64(4).tobytes()
    with pytest.raises(encircle.ConversionError, match="shape"):
        encircle.verify(model, tmp_path / "m.tflite", data=feeds)
