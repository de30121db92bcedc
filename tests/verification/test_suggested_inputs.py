"""Seeded inputs also lie where the model's own constants suggest, so a fault that shows only there is found."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import encircle
from encircle.frontend.onnx.reading import read
from encircle.report.report import MismatchError
from encircle.verification.regions import Kind
from encircle.verification.source_model import Source
from encircle.verification.suggested_inputs import suggested_regions
from helpers.checks import floats, parse

f32 = np.float32
MEAN, STD = f32([1013, 20, -5e4]), f32([5, 0.01, 300])
SCALED = "(float[32,3] x) => (y) { a = Sub(x, mean)  b = Div(a, std)  y = %s }"


def regions(model, on_gpu=False):
    source = Source(read(model))
    shapes = {each.name: tuple(dim.dim_value or 2 for dim in each.type.tensor_type.shape.dim) for each in source.inputs}
    return suggested_regions(source, shapes, on_gpu=on_gpu)


def of_ml(op_type, **attributes):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", size]) for name, size in (("x", 3), ("y", "M"))
    )
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x"], ["y"], domain="ai.onnx.ml", **attributes)], "g", [x], [y]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def verified(source, other, folder, **keywords):
    """The report on a file that was made from another model."""
    return encircle.verify(source, encircle.convert(other, folder / "model.tflite").output, **keywords)


def samples(report):
    return report.to_dict()["verification"]["samples"]


NORMALIZING = {
    "shift and scale": parse(SCALED % "Tanh(b)", mean=MEAN, std=STD),
    "scale and shift": parse("(float[N,3] x) => (y) { a = Mul(k, x)  y = Sub(c, a) }", k=1 / STD, c=MEAN / STD),
    "a computed scale": parse(
        "(float[N,3] x) => (y) { s = Sqrt(v)  a = Sub(x, m)  y = Div(a, s) }", m=MEAN, v=STD * STD
    ),
    "channels last": parse(
        """(float[N,4,5,3] x) => (y) {
            t = Transpose<perm=[0,3,1,2]>(x)  y = BatchNormalization<epsilon=0.0>(t, one, one, m, v) }""",
        one=np.ones(3, f32),
        m=MEAN,
        v=STD * STD,
    ),
    "columns apart": parse(
        """(float[N,3] x) => (y, z) {
            p = Gather<axis=1>(x, ends)  a = Sub(p, m)  y = Div(a, s)
            q = Gather<axis=1>(x, middle)  b = Sub(q, n)  z = Div(b, t) }""",
        ends=[2, 0],
        m=MEAN[[2, 0]],
        s=STD[[2, 0]],
        middle=[1],
        n=MEAN[1],
        t=STD[1],
    ),
    "Scaler": of_ml("Scaler", offset=MEAN.tolist(), scale=(1 / STD).tolist()),
    "support vectors": of_ml(
        "SVMRegressor",
        kernel_type="RBF",
        n_supports=2,
        support_vectors=[*(MEAN - STD).tolist(), *(MEAN + STD).tolist()],
        coefficients=[1.0, -1.0],
        rho=[0.0],
    ),
    "tree thresholds": of_ml(
        "TreeEnsembleRegressor",
        nodes_featureids=[0, 1, 2, 0, 1, 2, 0],
        nodes_values=[*(MEAN - STD).tolist(), *(MEAN + STD).tolist(), 0.0],
        nodes_modes=["BRANCH_LEQ"] * 6 + ["LEAF"],
    ),
}


@pytest.mark.parametrize("name", NORMALIZING)
def test_each_channel_gets_its_own_mean_and_spread(name):
    [found] = regions(NORMALIZING[name])["x"]
    np.testing.assert_allclose(found.centre.reshape(-1, 3)[-1], MEAN, rtol=1e-5)
    np.testing.assert_allclose(found.spread.reshape(-1, 3)[-1], STD, rtol=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        parse("(float[N,1] x) => (y) { p = MatMul(x, w)  y = Add(p, b) }", w=f32([[-15, 15]]), b=f32([15150, -15150])),
        parse("(float[N,1] x) => (y) { y = Gemm<transB=1>(x, w, b) }", w=f32([[2], [3]]), b=f32([-2020, -3030])),
        parse("(float[N,2,9] x) => (y) { y = Conv<group=2>(x, w, b) }", w=np.ones((2, 1, 3), f32), b=f32([-3030] * 2)),
        parse("(float[N] x) => (y) { y = Greater(x, limit) }", limit=f32(1010)),
        parse("(float[N] x) => (y) { y = Clip(x, low, high) }", low=f32(-np.inf), high=f32(1010)),
    ],
    ids=["MatMul", "Gemm", "Conv", "Greater", "Clip"],
)
def test_inputs_lie_on_both_sides_of_a_boundary(model):
    [found] = regions(model)["x"]
    assert found.kind is Kind.LIMIT
    np.testing.assert_allclose(found.centre, 1010, rtol=1e-5)


def test_the_range_of_a_quantizer_is_carried_back():
    text = "(float[N] x) => (y) { a = Sub(x, start)  y = QuantizeLinear(a, step) }"
    spans = [(each.centre, each.spread) for each in regions(parse(text, start=f32(900), step=f32(2)))["x"]]
    assert (900 + 255, 85) in spans


@pytest.mark.parametrize(
    "model",
    [
        parse(SCALED % "Tanh(b)", mean=f32([0.485, 0.456, 0.406]), std=f32([0.229, 0.224, 0.225])),
        parse(
            """(float[1,3,8,8] x) => (y) {
                c = Conv(x, w, b)  r = Clip(c, zero, six)  y = MaxPool<kernel_shape=[2,2]>(r) }""",
            w=floats(4, 3, 3, 3) / 30,
            b=floats(4),
            zero=f32(0),
            six=f32(6),
        ),
        parse("(int64[4] i) => (y) { a = Div(i, n)  y = Gather(table, a) }", n=np.int64(1000), table=floats(9, 2)),
        parse("(float n) => (y) { a = Div(n, k)  y = Range(zero, a, one) }", k=f32(1e6), zero=f32(0), one=f32(1)),
    ],
    ids=["an image's statistics", "a first layer", "an index", "a size"],
)
def test_ordinary_constants_and_settings_suggest_nothing(model):
    assert not regions(model, on_gpu=True)


def test_only_the_gpu_gets_low_values_for_a_maximum():
    model = parse("(float[1,2,4,4] x) => (y) { y = MaxPool<kernel_shape=[2,2]>(x) }")
    assert not regions(model)
    assert regions(model, on_gpu=True)["x"][0].centre < -1e4


def test_a_model_that_suggests_nothing_runs_once(tmp_path):
    model = parse("(float[2,3] x, float[2,3] mask) => (y) { a = Mul(mask, k)  y = Add(x, a) }", k=f32(-1e4))
    assert samples(verified(model, model, tmp_path)) == 1


def test_a_classifier_that_always_gives_one_class_fails(tmp_path):
    text = "(float[1,1] x) => (y) { p = MatMul(x, w)  s = Add(p, b)  y = ArgMax<axis=1>(s) }"
    source, other = (parse(text, w=f32([[-15, 15]]), b=f32([bias, -bias])) for bias in (15150, 1e9))
    assert verified(source, source, tmp_path).summary().startswith("verified on")
    with pytest.raises(MismatchError, match=r"1 of 1 values differ.*constants suggest: 'x' from 10\d\d"):
        verified(source, other, tmp_path, outputs_only=True)


def test_digits_that_only_the_file_cancels_are_no_instability(tmp_path):
    mean, std, weights = np.full(16, 48.137, f32), f32(0.002), floats(16, 4)
    source = parse(SCALED.replace("32,3", "32,16") % "MatMul(b, w)", mean=mean, std=std, w=weights)
    folded = parse("(float[32,16] x) => (y) { y = Gemm(x, w, c) }", w=weights / std, c=-(mean / std) @ weights)
    with pytest.raises(MismatchError, match=r"MatMul node.*'x' from 48\.1"):
        verified(source, folded, tmp_path)


def test_an_output_that_is_blank_on_ordinary_inputs_is_judged_on_suggested_ones(tmp_path):
    source = parse(SCALED % "Relu(b)", mean=f32(1013), std=f32(5))
    report = verified(source, source, tmp_path)
    assert (report.inconclusive, report.notes) == (None, [])
    with pytest.raises(MismatchError):
        verified(source, parse(SCALED % "Relu(b)", mean=f32(1013), std=f32(6)), tmp_path, outputs_only=True)


def test_integers_get_the_size_that_their_divisor_suggests(tmp_path):
    text = "(int64[2] x) => (y) { %s  a = Div(t, hour)  y = Mod(a, day) }"
    source, wrapped = (
        parse(text % start, hour=np.int64(3600000), day=np.int64(24))
        for start in ("t = Identity(x)", "n = Cast<to=6>(x)  t = Cast<to=7>(n)")
    )
    with pytest.raises(MismatchError, match=r"'x' from .*e\+1\d"):
        verified(source, wrapped, tmp_path)
    assert samples(encircle.convert(source, tmp_path / "small.tflite", int32=True, verify=True)) == 1


def test_a_divisor_gets_zeros_where_the_model_guards_against_them(tmp_path):
    text = "(float[4] x, float[4] d) => (y) { q = Div(x, d)  bad = %s(q)  y = Where(bad, zero, q) }"
    guarded, open_to_infinity = (parse(text % test, zero=f32(0)) for test in ("IsInf", "IsNaN"))
    with pytest.raises(MismatchError, match="suggest: 'd' from"):
        verified(guarded, open_to_infinity, tmp_path, outputs_only=True)
    assert samples(verified(open_to_infinity, open_to_infinity, tmp_path)) < 4


@pytest.mark.parametrize("start", ["a = Sub(x, start)", "h = Mul(x, half)  s = Add(h, h)  a = Sub(s, start)"])
def test_float64_in_float32_fails_unless_it_is_allowed(tmp_path, start):
    text = f"(double[4] x) => (y, z) {{ {start}  y = Div(a, unit)  z = Sub(x, start) }}"
    source = parse(text, start=np.float64(1.7e9 + 30), unit=np.float64(10), half=np.float64(0.5))
    path = encircle.convert(source, tmp_path / "model.tflite", float32=True, verify=True).output
    assert encircle.verify(source, path, float32=True).summary().startswith("verified on")
    with pytest.raises(MismatchError, match=r"output 'y' differs.*Sub node"):
        encircle.verify(source, path)


def test_a_calibrated_file_is_not_asked_for_more_than_its_range(tmp_path):
    model = parse(SCALED % "MatMul(b, w)", mean=f32(0), std=f32(255), w=floats(3, 8))
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration={"x": floats(32, 3)}).output
    assert samples(encircle.verify(model, path)) == 1
