import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from encircle.cli.main import main
from encircle.driver.onnx_commands import list_tensors, strip
from encircle.errors import ConversionError
from helpers.onnx_models import op_types, parse_as_is, run, uniform

LONG = f"float[200] {{{', '.join(['3.0'] * 200)}}}"


def large_tensors(model):
    onnx.checker.check_model(model, full_check=True)
    return {tensor["name"] for tensor in list_tensors(model) if np.prod(tensor["shape"]) > 128}


def test_weights_go_wherever_they_are_stored():
    text = f"""
    g (float[200] x, float[200] w) => (float[200] y) {{
        c = Constant<value={LONG}>()  d = Constant<value_floats={[3.0] * 200}>()  f = local.shift(x)
        b = If(yes) <then_branch = t () => (float[200] r) <float[200] inner = {LONG[11:]}> {{ r = Identity(inner) }},
                     else_branch = e () => (float[200] s) {{ s = Identity(x) }}>
        y = Sum(w, c, d, f, b, sparse, small) }}
    <domain: "local", opset_import: ["": 17]>
    shift (x) => (y) {{ c = Constant<value={LONG}>()  y = Add(x, c) }}"""
    model = parse_as_is(text, w=uniform(200), yes=True, small=np.float32([10]))
    values, indices = numpy_helper.from_array(uniform(2), "sparse"), numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [200]))
    result = strip(model)
    assert not large_tensors(result)
    assert len(result.functions) == 1
    np.testing.assert_array_equal(run(result, np.zeros(200, np.float32))[0], np.full(200, 6 * 0.5 + 10))


def test_weights_passed_as_a_function_attribute():
    text = f"""
    g (float[200] x) => (float[200] y) {{ y = local.shift<by={LONG}>(x) }}
    <domain: "local", opset_import: ["": 17]>
    shift <by> (x) => (y) {{ c = Constant<value: tensor = @by>()  y = Add(x, c) }}"""
    assert not large_tensors(strip(parse_as_is(text)))


@pytest.mark.parametrize(
    ("dtype", "opset", "filler"),
    [(np.float16, 9, 0.5), (np.int8, 17, 1), (np.bool_, 17, 1), (ml_dtypes.bfloat16, 17, 0.5), (ml_dtypes.int4, 21, 1)],
)
def test_element_types(dtype, opset, filler):
    result = strip(parse_as_is("g () => (float[200] y) { y = Cast<to=1>(w) }", opset, 10, w=np.zeros(200, dtype)))
    assert not large_tensors(result)
    np.testing.assert_array_equal(run(result)[0], np.full(200, filler))


def test_strings():
    result = strip(parse_as_is("g () => (string[200] y) { y = Identity(w) }", w=np.array(["secret"] * 200, object)))
    assert not large_tensors(result)
    assert run(result)[0].tolist() == [""] * 200


def test_what_decides_indices_stays_and_the_weights_before_it_go():
    text = """
    g (float[200] x, int64[200] ids) => (float[200] a, float[200] b, float[?] c, float[1] d) {
        whole = Cast<to=7>(as_floats)  a = local.pick(x, whole)
        shifted = Add(ids, offsets)  b = Gather(table, shifted)
        c = Compress(x, mask)
        scores = Mul(x, w)  best = ArgMax(scores)  d = Gather(x, best) }
    <domain: "local", opset_import: ["": 17]>
    pick (x, where) => (y) { y = Gather(x, where) }"""
    order = np.arange(200)
    weights = {"as_floats": order.astype(np.float32), "offsets": -order, "mask": order < 7}
    result = strip(parse_as_is(text, table=uniform(200), w=uniform(200), **weights))
    assert large_tensors(result) == weights.keys()
    assert run(result, uniform(200), order)[2].shape == (7,)


def test_zero_points_become_zero():
    text = "g () => (float[200] y) { y = DequantizeLinear<axis=0>(w, scale, zero) }"
    result = strip(parse_as_is(text, w=np.zeros(200, np.int32), scale=uniform(200), zero=np.zeros(200, np.int32)))
    assert not large_tensors(result)
    np.testing.assert_array_equal(run(result)[0], np.full(200, 0.5))


def test_another_operator():
    result = strip(parse_as_is("g () => (float[200] y) { y = Neg(w) }", w=uniform(200)), op_type="Noise", domain="mine")
    assert not large_tensors(result)
    assert (result.graph.node[1].op_type, result.graph.node[1].domain) == ("Noise", "mine")


def test_old_opset():
    with pytest.raises(ConversionError, match="opset 8: ConstantOfShape needs opset 9"):
        strip(parse_as_is("g () => (float[200] y) { y = Neg(w) }", 8, w=uniform(200)))


@pytest.mark.parametrize(("threshold", "replaced"), [(199, 1), (200, 0)])
def test_command(tmp_path, capsys, threshold, replaced):
    source, output = tmp_path / "model.onnx", tmp_path / "out.onnx"
    onnx.save(parse_as_is("g () => (float[200] y) { y = Neg(w) }", w=uniform(200)), source)
    assert main(["strip", str(source), "-o", str(output), "--threshold", str(threshold)]) == 0
    assert f"{replaced} tensors replaced" in capsys.readouterr().out
    assert op_types(onnx.load(output)).count("ConstantOfShape") == replaced
