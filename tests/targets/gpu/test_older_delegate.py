"""The limits of the OpenCL and OpenGL delegate. It runs on no machine without a GPU, so these read the graph."""

import numpy as np
import pytest

import encircle
from encircle.driver import passes
from helpers.checks import floats, parse

MODEL = """(float[2,3,4] x, float[2,3,4] k, float[2,3,4,4] image, int32[3] ids) => (a, b, c, d, e, f, g, h) {
    t = Transpose<perm=[0,2,1]>(k) a = MatMul(x, t) b = MatMul(stack, x)
    c = Gather(table, ids) d = Gather(slope, ids) e = Slice(x, one, three, one) f = Add(image, images)
    total = ReduceSum<keepdims=0>(x) root = Exp(total) g = Mul(x, root) h = PRelu(x, slope)
}"""


@pytest.fixture(scope="module")
def operators(tmp_path_factory):
    constants = {
        "stack": floats(2, 5, 3),
        "table": floats(2000, 4),
        "images": floats(2, 3, 4, 4),
        "slope": floats(3, 1),
    }
    model, run_pass, seen = parse(MODEL, one=np.int64([1]), three=np.int64([3]), **constants), passes.run_pass, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "run_pass", lambda each, graph: (run_pass(each, graph), seen.append(graph)))
        encircle.convert(model, tmp_path_factory.mktemp("gpu") / "model.tflite", target="gpu")
    return seen[-1].ops


def of_kind(operators, kind):
    found = [op for op in operators if op.kind == kind]
    assert found
    return found


def test_products_transpose_nothing_and_have_no_constant(operators):
    for op in of_kind(operators, "BATCH_MATMUL"):
        assert not (op.attrs["adj_x"] or op.attrs["adj_y"])
        assert all(x.shape[0] == 1 and not x.constant for x in op.inputs)


def test_no_gather_reads_a_constant_table(operators):
    assert not any(op.inputs[0].constant for op in of_kind(operators, "GATHER"))
    assert len(of_kind(operators, "EMBEDDING_LOOKUP")) == 1


def test_slices_have_four_axes(operators):
    assert {op.output.rank for op in of_kind(operators, "STRIDED_SLICE")} == {4}


def test_no_constant_has_a_batch_or_is_a_slope_off_the_channels(operators):
    constants = [x for op in operators if op.kind in ("ADD", "MUL") for x in op.inputs if x.constant]
    assert all(x.shape[0] == 1 for x in constants if x.rank > 1)
    assert "PRELU" not in {op.kind for op in operators}


def test_no_tensor_is_a_computed_scalar(operators):
    assert all(x.rank for op in operators for x in op.outputs)
