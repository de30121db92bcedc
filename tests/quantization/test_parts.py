"""Parts of different size share no scale, and the fill of a mask enters no range."""

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from helpers.checks import parse, run_onnx
from helpers.quantized import float_operators, run_on_floats, sqnr

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


SAMPLES = [{"x": normal(64, 8)} for _ in range(8)]
HEADS = "b = MatMul(x, w)  r = Relu(b)  boxes = Mul(r, pixels)  c = MatMul(x, v)  scores = Sigmoid(c)"
CONSTANTS = {
    "w": normal(8, 4),
    "v": normal(8, 4) / 2,
    "both": normal(8, 8),
    "pixels": np.float32(50),
    "units": np.float32([640] * 4 + [1] * 4),
    "places": np.stack(np.meshgrid(np.arange(64), np.arange(4), indexing="ij"), -1),
    "order": np.arange(64)[::-1].copy(),
    "behind": np.int64([0, 0, 0, 4]),
    "before": np.int64([0, 4, 0, 0]),
    "halves": np.int64([4, 4]),
}
JOINS = {
    "concat": "y = Concat<axis = 1>(boxes, scores)",
    "moved": "j = Concat<axis = 1>(boxes, scores)  y = Gather(j, order)",
    "scattered": "j = Concat<axis = 1>(scores, scores)  y = ScatterND(j, places, boxes)",
    "padded": "p = Pad(boxes, behind)  q = Pad(scores, before)  y = Add(p, q)",
    "channels of a layer": "p = MatMul(x, both)  y = Mul(p, units)",
    "scaled": "s = Sigmoid(b)  j = Concat<axis = 1>(s, scores)  y = Mul(j, units)",
}


def convert(folder, body, outputs="y", suffix=".tflite", **options):
    model = parse(f"(float[64,8] x) => ({outputs}) {{ {HEADS} {body} }}", **CONSTANTS)
    options = {"quantize": "int8", "calibration": SAMPLES} | options
    return model, encircle.convert(model, folder / f"model{suffix}", **options)


def worst_part(model, report):
    got, want = (np.hstack(each) for each in (run_on_floats(report.output, SAMPLES[0]), run_onnx(model, SAMPLES[0])))
    return min(sqnr(got[:, part], want[:, part]) for part in (slice(4), slice(4, 8)))


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(("output_type", "written"), [("float32", "float32"), ("int8", "int16")])
def test_each_part_keeps_its_accuracy(tmp_path, join, output_type, written):
    model, report = convert(tmp_path, JOINS[join], output_type=output_type)
    assert worst_part(model, report) > 28
    assert describe(report.output)["outputs"][0]["type"] == written
    assert "FULLY_CONNECTED" not in float_operators(report.output)
    assert any("parts" in note for note in report.notes)


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85", "micro"])
def test_only_the_join_leaves_the_integers(tmp_path, target):
    model, report = convert(tmp_path, JOINS["concat"], target=target)
    assert float_operators(report.output) == ["CONCATENATION"]
    assert worst_part(model, report) > 28
    model, report = convert(tmp_path, JOINS["concat"], target=target, integer_io=True)
    assert not float_operators(report.output)
    assert worst_part(model, report) > 28


def test_parts_that_are_split_again_keep_the_type_that_was_asked_for(tmp_path):
    body = "j = Concat<axis = 1>(boxes, scores)  g = Gather(j, order)  y, z = Split<axis = 1>(g, halves)"
    model, report = convert(tmp_path, body, "y, z", output_type="int8")
    assert [port["type"] for port in describe(report.output)["outputs"]] == ["int8", "int8"]
    assert worst_part(model, report) > 28


def test_parts_of_like_size_stay_in_integers(tmp_path):
    _, report = convert(tmp_path, "y = Concat<axis = 1>(b, c)")
    assert not float_operators(report.output)


def test_a_target_without_int16_refuses_with_flags_that_help(tmp_path):
    target = tmp_path / "narrow.toml"
    target.write_text('extends = "micro"\n[tensors]\noutputs = ["float32", "int8"]\n')
    with pytest.raises(encircle.ConversionError, match=r"output 'y'.*--output-type float32.*--outputs boxes,scores"):
        convert(tmp_path, JOINS["concat"], target=target, output_type="int8")
    model, report = convert(tmp_path, JOINS["concat"], target=target, output_type="int8", outputs="boxes, scores")
    assert worst_part(model, report) > 28


MASKS = {
    "added": "s = Add(p, hidden)",
    "chosen": "s = Where(shown, p, fill)",
    "computed": "m = Greater(other, zero)  h = Where(m, zero, fill)  s = Add(p, h)",
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("reader", "fill"), [("ArgMax", -np.inf), ("ArgMax", -1e4), ("ArgMax", -1e9), ("ArgMin", 1e4), ("TopK", -1e4)]
)
def test_a_masked_class_costs_the_others_nothing(tmp_path, mask, reader, fill):
    search = "top, y = TopK(s, one)" if reader == "TopK" else f"y = {reader}<axis = 1>(s)"
    shown = np.arange(10) != 0
    model = parse(
        f"(float[400,8] x, float[400,10] other) => (y) {{ p = MatMul(x, w)  {MASKS[mask]}  {search} }}",
        w=np.random.default_rng(1).normal(size=(8, 10)).astype(np.float32) / 8,
        hidden=np.where(shown, 0, fill).astype(np.float32),
        shown=shown,
        fill=np.float32(fill),
        zero=np.float32(0),
        one=np.int64([1]),
    )
    samples = [{"x": normal(400, 8), "other": np.where(shown, 1, -1) * np.ones((400, 1), "f4")} for _ in range(3)]
    samples = [{name: array.astype(np.float32) for name, array in sample.items()} for sample in samples]
    path = encircle.convert(model, tmp_path / "model.tflite", quantize="int8", calibration=samples).output
    [got], [want] = run_on_floats(path, samples[0]), run_onnx(model, samples[0])
    assert got.all()
    assert np.mean(got == want) > 0.95
