"""What is the source's fault is not blamed on the file, and excuses no wrong file."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

import encircle
from encircle.cli.main import main
from encircle.report.report import MismatchError
from helpers.checks import floats, parse, single

CHAOS = "(float[256] x) => (y, z) { a = Mul(x, near)  b = Mul(a, huge)  y = Sin(b)  z = %s(x) }"


def chaos(near=1.5, other="Neg"):
    return parse(CHAOS % other, near=np.float32(near), huge=np.float32(1e5))


def written(model, folder):
    return encircle.convert(model, folder / "model.tflite").output


def test_an_unstable_output_is_judged_against_its_spread_and_not_called_verified(tmp_path):
    report = encircle.verify(chaos(), written(chaos(1.5000001), tmp_path))
    assert report.summary().startswith("verified in part")
    assert report.to_dict()["verification"]["unjudged"] == ["y"]
    [note] = report.notes
    assert "the source is unstable" in note
    assert "--data" in note


@pytest.mark.parametrize(("wrong", "output"), [({"near": 1.6}, "y"), ({"near": 1.5000001, "other": "Abs"}, "z")])
def test_instability_excuses_no_wrong_file(tmp_path, wrong, output):
    with pytest.raises(MismatchError, match=f"output '{output}' differs"):
        encircle.verify(chaos(), written(chaos(**wrong), tmp_path))


BYTES = """(int32[1,512,1] bytes) => (y) {
    same = Equal(bytes, all)  hot = Cast<to = 1>(same)  x = MatMul(hot, table)
    mean = ReduceMean(x, axis)  squares = Mul(x, x)  power = ReduceMean(squares, axis)  lost = Mul(mean, mean)
    variance = Sub(power, lost)  size = Abs(variance)  guarded = Add(size, tiny)  spread = Sqrt(guarded)
    normal = Div(mean, spread)  y = Neg(normal) }"""


def of_bytes():
    constants = {"all": np.arange(257, dtype=np.int32), "axis": [1], "tiny": np.float32(1e-6)}
    return parse(BYTES, table=floats(257, 64), **constants)


def test_a_model_of_bytes_gets_all_of_them(tmp_path):
    report = encircle.verify(of_bytes(), written(of_bytes(), tmp_path))
    assert report.summary().startswith("verified on")


def test_rounding_that_the_source_magnifies_excuses_only_a_file_whose_layers_are_right(tmp_path, monkeypatch):
    monkeypatch.setattr("encircle.verification.float_rules.is_within", lambda *_: False)  # as if the spread were small
    report = encircle.verify(chaos(), written(chaos(1.5000001), tmp_path))
    assert report.to_dict()["verification"]["unjudged"] == ["y"]
    assert "though each layer agrees by itself" in report.notes[0]
    with pytest.raises(MismatchError, match="output 'y' differs"):
        encircle.verify(chaos(), written(chaos(1.501), tmp_path))


def test_a_fault_behind_an_unstable_layer_is_named(tmp_path):
    text = "(float[256] x) => (y) { a = Mul(x, near)  b = Mul(a, huge)  s = Sin(b)  t = %s(s)  y = Exp(t) }"
    source = parse(text % "Tanh", near=np.float32(1.5), huge=np.float32(1e5))
    wrong = parse(text % "Abs", near=np.float32(1.5000001), huge=np.float32(1e5))
    with pytest.raises(MismatchError, match="the first node to differ is Tanh node"):
        encircle.verify(source, written(wrong, tmp_path))


def test_a_strict_tolerance_is_not_excused_as_rounding(tmp_path):
    source, other = (parse("(float[64] x) => (y) { y = Mul(x, w) }", w=np.float32(w)) for w in (1, 1.00001))
    with pytest.raises(MismatchError, match="Mul node"):
        encircle.verify(source, written(other, tmp_path), tolerance=1e-6)


def test_a_source_without_float_inputs_has_a_spread_too(tmp_path):
    def model(factor):
        text = "(int64[8] i) => (y) { a = Gather(table, i)  b = Mul(a, huge)  y = Sin(b) }"
        return parse(text, table=floats(9, 32) * np.float32(factor), huge=np.float32(1e5))

    [note] = encircle.verify(model(1), written(model(1.0000001), tmp_path), outputs_only=True).notes
    assert "the source is unstable" in note


@pytest.mark.parametrize(
    "node", ["RandomNormalLike<mean = 1.0, scale = %s>(x)", "RandomUniform<shape = [3], high = %s>()"]
)
def test_what_follows_a_random_operator_is_compared_on_a_fixed_draw(tmp_path, node):
    source, other = (parse(f"(float[N,3] x) => (y) {{ r = {node % size}  y = Mul(x, r) }}") for size in (2.0, 3.0))
    report = encircle.verify(source, written(source, tmp_path))
    assert report.summary().startswith("verified on")
    assert "drew a fixed number" in report.notes[0]
    with pytest.raises(MismatchError):
        encircle.verify(source, written(other, tmp_path))


def test_an_empty_inner_tensor_does_not_stop_the_tracing(tmp_path):
    text = """(float[N] x) => (y) {
        far = Greater(x, huge)  few = Compress(x, far)  e = Exp(few)  y = Concat<axis = 0>(e, x) }"""
    report = encircle.convert(parse(text, huge=np.float32(99)), tmp_path / "model.tflite", verify=True)
    assert "e" in [layer["tensor"] for layer in report.to_dict()["verification"]["layers"]]


def test_an_operator_that_onnxruntime_lacks_is_compared_through_its_definition(tmp_path):
    def model(factor):
        return single("GroupedMatMul", floats(2, 4), floats(3, 4, 5) * factor, np.int64([[0, 2], [1, 1]]), opset=29)[0]

    assert encircle.verify(model(1), written(model(1), tmp_path)).summary().startswith("verified on")
    with pytest.raises(MismatchError):
        encircle.verify(model(1), written(model(2), tmp_path))


def test_whole_numbers_do_not_make_a_step_look_unstable(tmp_path):
    text = "(float[64] x) => (y) { y = %s(x, one) }"
    source, other = (parse(text % kind, one=np.float32(1)) for kind in ("Greater", "GreaterOrEqual"))
    with pytest.raises(MismatchError):
        encircle.verify(source, written(other, tmp_path), data={"x": np.ones(64)})


def test_an_opset_that_onnxruntime_has_dropped_is_upgraded(tmp_path):
    def old(kind):
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3]) for name in "xy")
        nodes = [helper.make_node("Tanh", ["x"], ["a"]), helper.make_node(kind, ["a", "x"], ["y"])]
        graph = helper.make_graph(nodes, "old", [x], [y])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 6)], ir_version=3)

    report = encircle.convert(old("Add"), tmp_path / "model.tflite", verify=True)
    assert [layer["tensor"] for layer in report.to_dict()["verification"]["layers"]] == ["a", "y"]
    with pytest.raises(MismatchError, match="Mul node"):
        encircle.verify(old("Mul"), report.output)


def test_a_source_that_onnxruntime_lacks_a_kernel_for_is_no_mismatch(tmp_path):
    model = parse("(int16[4] x, int16[4] z) => (y) { y = Max(x, z) }")
    reports = [tmp_path / "report.json", tmp_path / "report.html"]
    with pytest.raises(encircle.ConversionError, match=r"^not verifiable.*load it: Could not find .* Max") as caught:
        encircle.convert(model, tmp_path / "model.tflite", verify=True, report=reports)
    assert not isinstance(caught.value, MismatchError)
    verification = json.loads(reports[0].read_text())["verification"]
    assert (verification["passed"], verification["verifiable"]) == (False, False)


def test_a_note_that_outputs_share_is_said_once(tmp_path):
    nodes = "  ".join(f"{name} = Bernoulli(x)" for name in "abcde")
    model = parse(f"(float[4] x) => (a, b, c, d, e) {{ {nodes} }}")
    [note] = encircle.verify(model, written(model, tmp_path)).notes
    assert note.startswith("each of the outputs 'a', 'b', 'c' and 2 more comes from a random operator")


def test_the_outputs_can_be_compared_alone(tmp_path):
    model = parse("(float[1,4] x) => (y) { a = MatMul(x, w)  y = Sin(a) }", w=floats(4, 4))
    (source := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    report = tmp_path / "report.json"
    assert main(["verify", str(source), str(written(model, tmp_path)), "--outputs-only", f"--report={report}"]) == 0
    verification = json.loads(report.read_text())["verification"]
    assert (len(verification["outputs"]), verification["layers"]) == (1, [])


def test_convert_compares_the_outputs_alone_only_with_verify(tmp_path):
    report = encircle.convert(chaos(), tmp_path / "model.tflite", outputs=["z"], verify=True, outputs_only=True)
    assert report.to_dict()["verification"]["layers"] == []
    with pytest.raises(encircle.ConversionError, match="--outputs-only needs --verify"):
        encircle.convert(chaos(), tmp_path / "model.tflite", outputs_only=True)


CANCELLED = "(float[256] x) => (y) { a = Mul(x, near)  b = Mul(x, same)  zero = Sub(a, b)  %s }"


@pytest.mark.parametrize(
    ("end", "node"),
    [
        ("q = Div(zero, x)  above = Greater(zero, nought)  up = Add(q, one)  y = Where(above, up, q)", "Greater"),
        ("s = Sign(zero)  t = Add(s, x)  y = Tanh(t)", "Sign"),
        ("f = Floor(zero)  t = Add(f, x)  y = Tanh(t)", "Floor"),
    ],
)
@pytest.mark.parametrize("data", [None, {"x": floats(256)}], ids=["seeded", "given"])
def test_the_node_that_magnifies_rounding_is_named(tmp_path, end, node, data):
    def model(near):
        return parse(
            CANCELLED % end, near=np.float32(near), same=np.float32(1.5), nought=np.float32(0), one=np.float32(1)
        )

    report = encircle.verify(model(1.4999999), written(model(1.5000001), tmp_path), data=data)
    assert report.to_dict()["verification"]["unstable_at"]["op_type"] == node
    assert report.inconclusive.startswith(f"the source is unstable at {node} node")
    assert ("--data" in report.inconclusive) == (data is None)
