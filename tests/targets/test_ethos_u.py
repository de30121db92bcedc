"""The Ethos-U targets: Vela leaves to the CPU just what the summary predicts, and the rewrites keep the values."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import encircle
from encircle.errors import VerificationError
from helpers.checks import feeds_for, floats, load_litert, parse, refusal, run_litert, run_onnx
from helpers.vela_cases import CASES, side_by_side

pytest.importorskip("ethosu")
TARGETS = ["ethos-u55", "ethos-u85"]
NETWORK = parse("(float[1,3,8,8] x) => (y) { c = Conv(x, w) y = HardSwish(c) }", w=floats(4, 3, 3, 3))


def compiled(model, folder, target, quantize="int8", **options):
    """What the summary says is left to the CPU. Vela must count as many operators there."""
    feeds, path = feeds_for(model), folder / "model.tflite"
    report = encircle.convert(model, path, target=target, quantize=quantize, calibration=feeds, verify=True, **options)
    notes = [note for note in report.notes if note.startswith("left to the CPU")]
    left = {kind: int(count) for note in notes for count, kind in re.findall(r"(\d+) ([A-Z]\w+)", note)}
    assert report.to_dict()["result"]["vela"]["cpu_operators"] == sum(left.values())
    return left


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("target", TARGETS)
def test_all_but_the_edges_runs_on_the_npu(target, part, tmp_path):
    model = side_by_side(CASES[part::3])
    assert set(compiled(model, tmp_path, target)) == {"QUANTIZE", "DEQUANTIZE"}
    feeds = feeds_for(model)
    results = run_litert(load_litert(tmp_path / "model.tflite", xnnpack=False), feeds)
    for case, got, want in zip(CASES[part::3], results, run_onnx(model, feeds), strict=True):
        assert np.sum(want**2) > 10**2.4 * np.sum((got - want) ** 2), case  # 24 dB


@pytest.mark.parametrize(("target", "kinds"), [("ethos-u55", {"ARG_MAX": 2, "TRANSPOSE": 1}), ("ethos-u85", {})])
def test_what_no_rewrite_helps_is_predicted(target, kinds, tmp_path):
    model = parse(
        """(float[2,200] many, float[2,5,3] few, float[2,300,2,300] large, float[1,2,300,2] tall) => (a, b, c, d) {
            m = Abs(many) a = ArgMax<axis=1, keepdims=0>(m) f = Abs(few) b = ArgMax<axis=1, keepdims=0>(f)
            l = Abs(large) c = Transpose<perm=[1,0,3,2]>(l) d = MaxPool<kernel_shape=[300,2]>(tall)
        }"""
    )
    left = compiled(model, tmp_path, target, int32=True, integer_io=True)
    assert left == {"MAX_POOL_2D": 1, **kinds}


NORMS = {
    "lp": "y = LpNormalization<axis=-1>(m)",
    "clamped": "n = ReduceL2(m, last) c = Clip(n, tiny) s = Shape(m) e = Expand(c, s) y = Div(m, e)",
    "shifted": "n = ReduceL2(m, last) c = Add(n, tiny) y = Div(m, c)",
    "response": "n = ReduceL2(m, image) a = ReduceMean(n, last) d = Add(a, tiny) q = Div(n, d) y = Mul(m, q)",
    "scalar": "top = ReduceMax<keepdims=0>(m) t = Tanh(top) y = Mul(m, t)",
    "dilated windows": "y = Gather<axis=3>(m, windows)",
}


@pytest.mark.parametrize("body", NORMS.values(), ids=NORMS)
def test_norms_scalars_and_regular_gathers_run_on_the_npu(body, tmp_path):
    constants = {"last": [-1], "image": [1, 2], "tiny": np.float32(1e-6), "w": floats(8, 24)}
    windows = np.arange(3)[:, None] * 2 + np.arange(0, 18, 2)
    model = parse(f"(float[1,5,5,8] x) => (y) {{ m = MatMul(x, w) {body} }}", windows=windows, **constants)
    assert set(compiled(model, tmp_path, "ethos-u85")) == {"QUANTIZE", "DEQUANTIZE"}
    feeds = feeds_for(model)
    [got], [want] = run_litert(tmp_path / "model.tflite", feeds), run_onnx(model, feeds)
    assert np.sum(want**2) > 10**2.4 * np.sum((got - want) ** 2)  # 24 dB


@pytest.mark.parametrize("size", [1e-3, 100])
def test_a_norm_of_tiny_or_large_rows_keeps_its_accuracy_on_the_npu(size, tmp_path):
    nodes = "m = MatMul(x, w) y = LayerNormalization<epsilon=1e-12>(m, gain)"
    model = parse(f"(float[4,8] x) => (y) {{ {nodes} }}", w=floats(8, 24) * np.float32(size), gain=np.ones(24, "f4"))
    assert set(compiled(model, tmp_path, "ethos-u85", min_decibels=28)) == {"QUANTIZE", "DEQUANTIZE"}


def test_a_scalar_result_is_predicted(tmp_path):
    model = parse("(float[4,16] x) => (y) { y = ReduceSum<keepdims=0>(x) }")
    assert compiled(model, tmp_path, "ethos-u55", integer_io=True) == {"RESHAPE": 1}


@pytest.mark.parametrize(("count", "left"), [(65_536, 0), (65_537, 1)])
def test_too_large_a_sum_of_weights_is_predicted(count, left, tmp_path):
    text = f"""(float[1,{count}] x) => (y) {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(codes, s, z)
        m = MatMul(d, w) r = QuantizeLinear(m, wide, z) y = DequantizeLinear(r, wide, z)
    }}"""
    model = parse(text, codes=np.full((count, 2), 127, np.int8), s=np.float32(0.05), wide=np.float32(50), z=np.int8(0))
    report = encircle.convert(model, tmp_path / "model.tflite", target="ethos-u55", integer_io=True, verify=True)
    assert report.to_dict()["result"]["vela"]["cpu_operators"] == left
    assert ("1 FULLY_CONNECTED" in report.summary()) == bool(left)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("options", [{"quantize": "int16x8"}, {"keep_float": ["h", "y"]}], ids=str)
def test_no_operator_for_which_vela_rejects_the_file(target, options, tmp_path):
    nodes = "c = Conv(x, w) h = HardSwish(c) y = ArgMax<axis=1, keepdims=0>(h)"
    compiled(
        parse(f"(float[1,3,8,8] x) => (y) {{ {nodes} }}", w=floats(4, 3, 3, 3)), tmp_path, target, int32=True, **options
    )


def test_summary_and_report_have_velas_figures(tmp_path):
    (tmp_path / "u65.toml").write_text("extends = 'ethos-u55'\nvela = 'ethos-u65-512'")
    options = {"quantize": "int8", "calibration": feeds_for(NETWORK), "integer_io": True, "verify": True}
    report = encircle.convert(NETWORK, tmp_path / "model.tflite", target=tmp_path / "u65.toml", **options)
    assert re.search(r"Vela for ethos-u65-512: 0 CPU operators, [\d.]+ \w*B of \w+", report.summary())
    schema = json.loads((Path(encircle.__file__).parent / "schemas/report.schema.json").read_text())
    jsonschema.validate(report.to_dict(), schema)


def test_file_that_vela_rejects_fails_the_verification(tmp_path):
    (tmp_path / "mine.toml").write_text("extends = 'litert'\nvela = 'ethos-u55-128'")
    with pytest.raises(VerificationError, match=r"does not compile for ethos-u55-128: .*8bit"):
        encircle.convert(NETWORK, tmp_path / "model.tflite", target=tmp_path / "mine.toml", verify=True)
    assert not (tmp_path / "model.tflite").exists()


def test_without_vela_the_values_are_still_verified(tmp_path, monkeypatch):
    monkeypatch.setattr("encircle.driver.device_facts.find_spec", lambda name: None)
    options = {"quantize": "int8", "calibration": feeds_for(NETWORK), "verify": True}
    report = encircle.convert(NETWORK, tmp_path / "model.tflite", target="ethos-u85", **options)
    assert "the file was not compiled for the NPU: pip install ethos-u-vela" in report.notes
    assert report.to_dict()["verification"]["passed"]


@pytest.mark.parametrize("target", TARGETS)
def test_float_model_is_refused_with_the_flags(target):
    assert refusal(NETWORK, target=target).endswith("add --quantize int8 --calibration DATA")


def test_truth_values_at_the_edge_are_refused():
    model = parse("(float[4] x) => (y) { t = Tanh(x) y = Less(t, x) }")
    assert "has no bool outputs" in refusal(
        model, target="ethos-u85", quantize="int8", min_decibels=0, calibration=feeds_for(model)
    )


@pytest.mark.parametrize("target", TARGETS)
def test_tokens_and_classes_become_int32(target, tmp_path):
    nodes = "e = Gather(table, ids) s = MatMul(e, w) y = ArgMax<axis=2, keepdims=0>(s)"
    model = parse(f"(int64[1,6] ids) => (y) {{ {nodes} }}", table=floats(3, 2048), w=floats(2048, 4))
    assert ("GATHER" in compiled(model, tmp_path, target)) == (target == "ethos-u55")
    described = encircle.inspect(tmp_path / "model.tflite")
    assert [tensor["type"] for tensor in described["inputs"] + described["outputs"]] == ["int32", "int32"]


def test_quantized_source_needs_no_flag(tmp_path):
    nodes = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Add(d, d) r = QuantizeLinear(t, s, z)"
    model = parse(
        f"(float[1,8] x) => (y) {{ {nodes} y = DequantizeLinear(r, s, z) }}", s=np.float32(0.05), z=np.uint8(128)
    )
    report = encircle.convert(model, tmp_path / "model.tflite", target="ethos-u55", verify=True)
    assert report.to_dict()["result"]["vela"]["cpu_operators"] == 2
