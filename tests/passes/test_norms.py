"""INSTANCE_NORM and RMS_NORM are written where the target and its schema have them, however the source spells them."""

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.one_import_onnx import main as one_import_onnx
from helpers.checks import assert_same, check, feeds_for, floats, parse, run_litert, run_onert, run_onnx

ROOT = "v = ReduceMean(sq, axes) g = Add(v, epsilon) root = Sqrt(g)"
DEVIATIONS = "m = ReduceMean(x, axes) d = Sub(x, m) sq = Mul(d, d)"
RMS = {
    "operator": "y = RMSNormalization(x, gamma)",
    "divided": f"sq = Pow(x, two) {ROOT} n = Div(x, root) y = Mul(gamma, n)",
    "reciprocal": f"sq = Mul(x, x) {ROOT} r = Reciprocal(root) n = Mul(x, r) y = Mul(n, gamma)",
    "without_a_scale": f"sq = Pow(x, two) {ROOT} y = Div(x, root)",
}
SPELLED = f"{DEVIATIONS} {ROOT} n = Div(d, root) s = Mul(n, gamma) y = Add(s, beta)"
TENSORFLOW = f"""{DEVIATIONS} {ROOT} r = Reciprocal(root) f = Mul(r, gamma)
    s = Mul(x, f) moved = Mul(m, f) shift = Sub(beta, moved) y = Add(s, shift)"""
INSTANCE = "y = InstanceNormalization(x, gamma, beta)"


def normalizing(shape, nodes, axes=(-1,), scale=(4,)):
    constants = {"gamma": floats(*scale), "beta": floats(*scale, seed=1), "w": floats(4, 4, 1, 1), "axes": axes}
    return parse(
        f"(float[{shape}] x) => (y) {{ {nodes} }}", 23, two=np.float32(2), epsilon=np.float32(0.1), **constants
    )


@pytest.mark.parametrize("shape", ["3,4", "2,3,4", "2,2,3,4", "2,2,1,3,4"])
@pytest.mark.parametrize("spelling", RMS)
def test_rms_norm(spelling, shape):
    operators = check(normalizing(shape, RMS[spelling]), suffix=".circle")
    assert operators.keys() - {"RESHAPE"} == {"RMS_NORM"}


@pytest.mark.parametrize("target", ["onert", "circle"])
@pytest.mark.parametrize("shape", ["3,4", "2,2,3,4", "N,L,4"])
def test_onert_runs_rms_norm(shape, target, tmp_path):
    pytest.importorskip("onert")
    model = normalizing(shape, RMS["divided"])
    path, feeds = encircle.convert(model, tmp_path / "m.circle", target=target).output, feeds_for(model, N=2, L=5)
    assert_same(run_onert(path, [feeds["x"]]), run_onnx(model, feeds))


@pytest.mark.parametrize(
    ("shape", "nodes", "axes", "scale"),
    [
        *((shape, INSTANCE, [2], [4]) for shape in ("2,4,5", "2,4,3,5", "2,4,3,2,5")),
        ("2,4,3,5", SPELLED, [2, 3], [4, 1, 1]),
        ("2,4,5", SPELLED, [2], [4, 1]),
        ("2,3,5,4", SPELLED, [1, 2], [4]),
        ("2,3,5,4", TENSORFLOW, [1, 2], [4]),
        ("2,5,4", TENSORFLOW, [1], [4]),
    ],
)
def test_instance_norm(shape, nodes, axes, scale):
    operators = check(normalizing(shape, nodes, axes, scale), suffix=".circle")
    assert operators.keys() - {"RESHAPE", "TRANSPOSE"} == {"INSTANCE_NORM"}


def test_instance_norm_between_convolutions_needs_no_transposes():
    nodes = "c = Conv(x, w) n = InstanceNormalization(c, gamma, beta) y = Conv(n, w)"
    operators = check(normalizing("1,4,3,5", nodes), suffix=".circle")
    assert operators == {"TRANSPOSE": 2, "CONV_2D": 2, "INSTANCE_NORM": 1}


@pytest.mark.parametrize(
    ("shape", "nodes", "options"),
    [
        ("2,4,4", "y = LayerNormalization(x, gamma, beta)", {}),
        ("2,4,4", SPELLED, {}),
        ("N,4,3,5", INSTANCE, {}),
        ("2,4,5", INSTANCE, {"target": "onert"}),
        ("2,3,4", RMS["operator"], {"circle_schema": "0.8"}),
        ("2,3,4", RMS["operator"], {"quantize": "float16", "tolerance": 1e-3}),
        ("2,3,4", RMS["operator"], {"suffix": ".tflite"}),
    ],
)
def test_what_stays_spelled_out(shape, nodes, options):
    model = normalizing(shape, nodes)
    operators = check(model, feeds_for(model, N=2), **{"suffix": ".circle"} | options)
    assert not operators.keys() & {"INSTANCE_NORM", "RMS_NORM"}


@pytest.mark.parametrize(("shape", "nodes"), [("2,3,4", RMS["operator"]), ("2,4,5", INSTANCE), ("2,4,3,5", INSTANCE)])
def test_verification_and_tflite_copies_spell_them_out(shape, nodes, tmp_path):
    model, circle = normalizing(shape, nodes), tmp_path / "m.circle"
    onnx.save(model, tmp_path / "m.onnx")
    assert one_import_onnx(["-i", str(tmp_path / "m.onnx"), "-o", str(circle), "--save_intermediate"]) == 0
    encircle.verify(model, circle)
    encircle.rewrite(circle, tmp_path / "copy.tflite")
    encircle.rewrite(circle, tmp_path / "for_litert.tflite", target="litert")
    feeds = feeds_for(model)
    for name in ("m", "copy", "for_litert"):
        assert_same(run_litert(tmp_path / f"{name}.tflite", feeds), run_onnx(model, feeds))


def test_a_normalized_vector_is_left_spelled_out():
    assert "INSTANCE_NORM" not in check(normalizing("4", SPELLED), suffix=".circle")
