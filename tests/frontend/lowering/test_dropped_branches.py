"""A branch is dropped only when it is proven to fail, and the file then fails where the source does."""

import numpy as np
import pytest

import encircle
from encircle.errors import InternalError, InvalidModelError, UnsupportedError
from encircle.ir import Builder
from helpers.checks import assert_same, feeds_for, floats, parse, run_litert, run_micro, run_onert, run_onnx

CONSTANTS = {"five": [5], "two": 2, "half": np.float32([0.5])}


def either(then, otherwise="b = Neg(x)", result="r"):
    branches = f"then_branch = t () => (float[] a) {{{then}}}, else_branch = e () => (float[] b) {{{otherwise}}}"
    return f"{result} = If(c) <{branches}>"


def model(nodes):
    return parse(f"(float[2,3] x, bool c) => (float[] y) {{ {nodes} }}", **CONSTANTS)


def feeds(condition):
    return {"x": floats(2, 3), "c": np.array(condition)}


FAILS = "a = Reshape(x, five)"
ONLY_ITS_SIZE = "n = Size(r) f = Cast<to=1>(n) y = Mul(x, f)"
NESTED = f"""d = Not(c) r = If(d) <then_branch = i () => (float[] p) {{p = Abs(x)}},
    else_branch = j () => (float[] q) {{ {either(FAILS, result="q")} }}>"""
LOOPED = f"""r = Loop(two, "", x) <body = k (int64 i, bool go, float[2,3] s) => (go, float[] q) {{
    {either(FAILS, "b = Neg(s)", result="q")} }}>"""
GRAPHS = {
    "computed": either(FAILS, result="y"),
    "constant": either(FAILS, "b = Identity(half)", result="y"),
    "only its size is used": f"{either(FAILS)} {ONLY_ITS_SIZE}",
    "in a branch": f"{NESTED} {ONLY_ITS_SIZE}",
    "in a loop": f"{LOOPED} {ONLY_ITS_SIZE}",
}


@pytest.mark.parametrize("target", ["litert", "onert", "micro", "gpu"])
@pytest.mark.parametrize("name", GRAPHS)
def test_file_fails_where_the_source_does(name, target, tmp_path):
    graph, path = model(GRAPHS[name]), tmp_path / ("model.circle" if target == "onert" else "model.tflite")
    assert "cannot take its then branch" in encircle.convert(graph, path, target=target).summary()

    def run(given):
        runner = {"onert": run_onert, "micro": run_micro}.get(target)
        return runner(path, list(given.values())) if runner else run_litert(path, given)

    assert_same(run(feeds(False)), run_onnx(graph, feeds(False)))
    with pytest.raises(Exception, match="Reshape"):
        run_onnx(graph, feeds(True))
    with pytest.raises(RuntimeError, match=r"reshape|NNFW_STATUS_ERROR|Division by 0|invocation failed"):
        run(feeds(True))


def test_loop_that_may_not_run_is_no_proof(tmp_path):
    never = """n = Cast<to=7>(c) m = Sub(n, n)
        a = Loop(m, "", x) <body = k (int64 i, bool go, float[] s) => (go, float[] u) {u = Reshape(s, five)}>"""
    with pytest.raises(UnsupportedError, match="not proven to fail"):
        encircle.convert(model(either(never, result="y")), tmp_path / "model.tflite")


def test_what_we_cannot_convert_is_no_proof(tmp_path):
    graph = parse(
        f"""(float[2,3] x, bool[3] keep, bool c) => (float y) {{
            {either("s = Compress(sizes, keep) r = Reshape(x, s) a = ReduceSum<keepdims=0>(r)", "b = Identity(z)", "y")}
        }}""",
        sizes=[3, 1, 2],
        z=np.float32(0),
    )
    with pytest.raises(UnsupportedError, match="length of a list of sizes must be known"):
        encircle.convert(graph, tmp_path / "model.tflite")
    given = feeds_for(graph) | {"keep": np.array([True, False, True]), "c": np.array(True)}
    assert_same(run_onnx(encircle.legalize(graph, input_shapes={"x": [2, 3]}), given), run_onnx(graph, given))


@pytest.mark.parametrize(("raised", "refusal"), [(TypeError, InternalError), (InvalidModelError, UnsupportedError)])
def test_our_own_fault_is_no_proof(raised, refusal, tmp_path, monkeypatch):
    def broken(*_):
        raise raised("ours")

    monkeypatch.setattr(Builder, "concat", broken)
    graph = model(either("u = Concat<axis=0>(x) a = Identity(u)", result="y"))
    with pytest.raises(refusal, match="Concat node that makes 'u'"):
        encircle.convert(graph, tmp_path / "model.tflite")
    legal = encircle.legalize(graph, input_shapes={"x": [2, 3]})
    assert_same(run_onnx(legal, feeds(True)), [feeds(True)["x"]])
