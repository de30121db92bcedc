"""If, Loop and Scan, each on several inputs through one interpreter."""

import numpy as np
import onnx
import pytest

import encircle
from helpers.checks import check, feeds_for, floats, load_litert, parse, refusal, run_litert

SCALARS = {"zero": 0, "one": 1, "two": 2, "four": 4, "yes": True, "no": False, "half": np.float32(0.5)}
VECTORS = {"v0": [0], "v1": [1], "empty": np.zeros((0, 3), np.float32), "row": floats(1, 3)}


def model(text, opset=21):
    return parse(text, opset, **SCALARS, **VECTORS)


def either(then, otherwise, outputs="y", shape="2,3"):
    """Return an If on `c`. Each branch is `(outputs) { nodes }`."""
    return model(f"""(bool c, float[{shape}] x, float[{shape}] z) => ({outputs}) {{
        {outputs} = If(c) <then_branch = t () => {then}, else_branch = e () => {otherwise}>
    }}""")


def both_ways(graph, sizes=({},)):
    choices = (True, False, False, True)
    return [feeds_for(graph, seed, **each) | {"c": np.array(c)} for each in sizes for seed, c in enumerate(choices)]


BRANCHES = {
    "plain": ("(a) {a = Add(x, z)}", "(b) {b = Relu(x)}"),
    "passed through": ("(a) {a = Identity(x)}", "(b) {b = Identity(z)}"),
    "constant": ("(a) {a = Identity(row)}", "(b) {b = ReduceSum(x, v0)}"),
    "only constants": ("(a) {a = Identity(row)}", "(b) {b = Neg(row)}"),
    "other sizes": ("(a) {a = Concat<axis=0>(x, z)}", "(b) {b = Identity(z)}"),
    "empty": ("(a) {a = Identity(empty)}", "(b) {b = Neg(z)}"),
    "shapes": ("(a) {a = Shape(x)}", "(b) {s = Shape(z) b = Add(s, one)}"),
    "repeated": ("(a, b) {a = Neg(x) b = Identity(a)}", "(d, f) {d = Abs(x) f = Identity(x)}"),
    "crossed": ("(a, b) {a = Identity(z) b = Identity(x)}", "(d, f) {d = Identity(x) f = Identity(x)}"),
    "nested": (
        "(a) {n = Not(c) a = If(n) <then_branch = i () => (p) {p = Neg(x)}, else_branch = j () => (q) {q = Abs(z)}>}",
        "(b) {b = Mul(x, half)}",
    ),
}


@pytest.mark.parametrize("shape", ["2,3", "N,3"])
@pytest.mark.parametrize("name", BRANCHES)
def test_if(name, shape):
    graph = either(*BRANCHES[name], outputs="y, w" if name in ("repeated", "crossed") else "y", shape=shape)
    assert check(graph, *both_ways(graph, [{"N": 2}, {"N": 5}, {"N": 1}]))["IF"]


def test_constant_condition_folds():
    graph = model("""(float[2,3] x) => (y) {
        n = Size(x) c = Greater(n, four)
        y = If(c) <then_branch = t () => (a) {a = Neg(x)}, else_branch = e () => (b) {b = Abs(x)}>
    }""")
    assert check(graph) == {"NEG": 1}


def test_branch_that_fits_only_some_sizes():
    graph = model("""(float[N] x, float[M] z) => (y) {
        n = Size(x) m = Size(z) c = Equal(n, m)
        y = If(c) <then_branch = t () => (a) {a = Add(x, z)}, else_branch = e () => (b) {b = Concat<axis=0>(x, z)}>
    }""")
    check(graph, *(feeds_for(graph, N=n, M=m) for n, m in [(3, 3), (2, 5), (4, 4), (4, 3)]))


SQUEEZE_IF_ONE = """
    s = Shape<start=1, end=2>(x) c = Equal(s, v1)
    r = If(c) <then_branch = t () => (a) {a = Squeeze(x, v1)}, else_branch = e () => (b) {b = Identity(x)}>
"""


def test_ranks_that_agree_again():
    graph = model(f"(float[2,N,3] x) => (float[] y) {{ {SQUEEZE_IF_ONE} m = Softmax<axis=1>(r) y = Flatten(m) }}")
    check(graph, *(feeds_for(graph, N=n) for n in (1, 4, 1, 2)))


def test_only_one_rank_is_valid(tmp_path):
    graph = model(f"(float[2,N,3] x) => (float[] y) {{ {SQUEEZE_IF_ONE} y = Transpose<perm=[1,0]>(r) }}")
    check(graph, feeds_for(graph, N=1))
    encircle.convert(graph, tmp_path / "model.tflite")
    with pytest.raises(RuntimeError):
        run_litert(load_litert(tmp_path / "model.tflite"), feeds_for(graph, N=2))


def test_ranks_that_never_agree():
    message = refusal(model(f"(float[2,N,3] x) => (float[] y) {{ {SQUEEZE_IF_ONE} y = Neg(r) }}"))
    assert "If node that makes 'r'" in message
    assert "--input-shape" in message


def looping(body, state="x", outputs="y", trips="n", proceed='""', shape="2,3"):
    """`body` reads `i`, `go` and one of `s`, `t` for each of `state`."""
    carried = "".join(f", {name}" for name in "st"[: len(state.split())])
    return model(f"""(int64 n, bool c, float[{shape}] x, float[{shape}] z) => ({outputs}) {{
        {outputs} = Loop({trips}, {proceed}, {", ".join(state.split())})
            <body = b (int64 i, bool go{carried}) => {body}>
    }}""")


LOOPS = {
    "outer value": {"body": "(go, a) {a = Add(s, z)}"},
    "index": {"body": "(go, a) {f = Cast<to=1>(i) a = Add(s, f)}"},
    "rows": {"body": "(go, a, r) {a = Mul(s, half) r = Add(a, z)}", "outputs": "y, w"},
    "row is the state": {"body": "(go, a, r) {a = Neg(s) r = Identity(s)}", "outputs": "y, w"},
    "constant row": {"body": "(go, a, r) {a = Neg(s) r = Identity(row)}", "outputs": "y, w"},
    "index as row": {"body": "(go, a, r) {a = Neg(s) r = Identity(i)}", "outputs": "y, w"},
    "swap": {"body": "(go, a, d) {a = Identity(t) d = Identity(s)}", "state": "x z", "outputs": "y, w"},
    "shift": {"body": "(go, a, d) {a = Add(s, t) d = Identity(s)}", "state": "x z", "outputs": "y, w"},
    "repeated": {"body": "(go, a, d) {a = Add(s, t) d = Identity(a)}", "state": "x x", "outputs": "y, w"},
    "unchanged": {"body": "(go, a, d) {a = Identity(s) d = Add(s, t)}", "state": "x z", "outputs": "y, w"},
    "unread": {"body": "(go, a) {a = Neg(z)}"},
    "outer as state": {"body": "(go, a) {a = Identity(z)}"},
    "constant state": {"body": "(go, a) {a = Identity(row)}"},
    "grows": {"body": "(go, a) {a = Concat<axis=0>(s, z)}"},
    "grows from empty": {"body": "(go, a) {a = Concat<axis=0>(s, row)}", "state": "empty"},
    "shrinks": {"body": "(go, a) {l = Shape<end=1>(s) a = Slice(s, v1, l)}"},
    "slices by index": {"body": "(go, a) {u = Unsqueeze(i, v0) p = Slice(z, v0, u) q = ReduceSum(p) a = Add(s, q)}"},
    "early exit": {
        "body": "(g, a, r) {a = Add(s, half) r = ReduceMax<keepdims=0>(s) f = Cast<to=1>(two) g = Less(r, f)}",
        "outputs": "y, w",
        "proceed": "c",
    },
    "no count": {"body": "(g, a) {a = Neg(s) g = Less(i, two)}", "trips": '""', "proceed": "yes"},
    "nested": {
        "body": "(go, a) {a = Loop(i, yes, s) <body = k (int64 j, bool h, u) => (h, v) {v = Add(u, z)}>}",
    },
    "branching": {
        "body": """(go, a) {l = Less(i, two)
            a = If(l) <then_branch = p () => (u) {u = Add(s, z)}, else_branch = q () => (v) {v = Neg(s)}>}"""
    },
}


def loop_feeds(graph, trips, sizes):
    return [
        feeds_for(graph, seed, N=size) | {"n": np.array(n), "c": np.array(True)}
        for size in sizes
        for seed, n in enumerate(trips)
    ]


@pytest.mark.parametrize("shape", ["2,3", "N,3"])
@pytest.mark.parametrize("name", LOOPS)
def test_loop(name, shape):
    graph = looping(**LOOPS[name], shape=shape)
    trips = (3, 1, 4) if "r" in LOOPS[name]["body"].split(")")[0] else (3, 0, 1, 4, -1)
    check(graph, *loop_feeds(graph, trips, [2, 5, 1]))


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_loop_of_known_count(name, unroll):
    graph = looping(**{"trips": "four"} | LOOPS[name])
    operators = check(graph, *loop_feeds(graph, (0, 0), [2]), unroll=unroll)
    assert not unroll or name == "early exit" or "WHILE" not in operators


@pytest.mark.parametrize(("trips", "proceed"), [("zero", "yes"), ("four", "no"), ("n", "yes"), ("four", "c")])
def test_no_step_runs(trips, proceed):
    graph = looping("(go, a, float[2,3] r) {a = Neg(s) r = Abs(s)}", outputs="y, w", trips=trips, proceed=proceed)
    check(graph, feeds_for(graph) | {"n": np.array(0), "c": np.array(False)})


def test_rows_whose_shape_the_data_decide():
    graph = looping("(go, a, r) {a = Identity(s) p = Greater(s, half) r = NonZero(p)}", outputs="y, w")
    check(graph, *loop_feeds(graph, (2, 3), [2]))


COLLECT = """(float[{length},3] x) => (float[] y) {{
    l = Shape<end=1>(x) n = Squeeze(l, v0) none = SequenceEmpty()
    all = Loop(n, yes, none) <body = b (int64 i, bool go, seq(float) s) => (go, seq(float) a) {{
        r = Gather(x, i) q = Tanh(r) a = SequenceInsert(s, q)
    }}>
    y = ConcatFromSequence<axis=1, new_axis=1>(all)
}}"""


def test_loop_carries_a_sequence():
    check(model(COLLECT.format(length=4)))
    check(model(COLLECT.format(length="N")), {"x": floats(5, 3)}, {"x": floats(1, 3)})


def test_unrolled_weights_are_stored_once(tmp_path):
    graph = parse(
        """(float[1,128] x) => (y) { y = Loop(n, "", x) <body = b (int64 i, bool go, s) => (go, a) {
            m = MatMul(s, w) a = Tanh(m) }> }""",
        n=20,
    )
    weights = floats(128, 128) / 16
    graph.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    graph.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(graph, unroll=True)
    encircle.convert(graph, tmp_path / "model.tflite", unroll=True)
    assert (tmp_path / "model.tflite").stat().st_size < 1.5 * weights.nbytes


def nested_loops(depth, trips):
    nodes = f"y{depth} = Neg(x{depth})"
    for level in reversed(range(depth)):
        body = f"(int64 i{level}, bool g{level}, x{level + 1}) => (g{level}, y{level + 1}) {{ {nodes} }}"
        nodes = f'y{level} = Loop(n, "", x{level}) <body = b {body}>'
    return parse(f"(float[2] x0) => (float[2] y0) {{ {nodes} }}", n=trips)


@pytest.mark.parametrize(("depth", "trips"), [(1, 10**9), (3, 1000), (25, 2)])
def test_unrolling_is_bounded(depth, trips):
    assert "limit" in refusal(nested_loops(depth, trips), unroll=True)


SUM_BODY = "body = b (s, p, q) => (a, r, u) {m = Mul(p, half) a = Add(s, m) r = Sub(a, q) u = ReduceSum(p)}"


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("length", [4, "N"])
@pytest.mark.parametrize(
    "attributes",
    ["", "scan_input_directions=[1,0], scan_output_directions=[0,1], scan_output_axes=[-1,1],"],
)
def test_scan(attributes, length, unroll):
    graph = model(f"""(float[3] h, float[{length},3] x, float[3,{length}] z) => (y, w, v) {{
        y, w, v = Scan(h, x, z) <num_scan_inputs=2, scan_input_axes=[0,-1], {attributes} {SUM_BODY}>
    }}""")
    operators = check(graph, *(feeds_for(graph, N=n) for n in (4, 1, 7)), unroll=unroll)
    assert operators["WHILE"] == (not unroll or length == "N")


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("lengths", ['""', "n"])
def test_scan_of_opset_8(lengths, unroll):
    text = f"""(int64[2] n, float[2,3] h, float[2,4,3] x, float[2,4,3] z) => (y, w, v) {{
        y, w, v = Scan({lengths}, h, x, z) <num_scan_inputs=2, directions=[1,0], {SUM_BODY}>
    }}"""
    graph = model(text, opset=8)
    check(graph, *(feeds_for(graph) | {"n": np.array(n)} for n in ([4, 2], [1, 3])), unroll=unroll)
