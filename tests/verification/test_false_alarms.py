"""What is the source's fault is not blamed on the file, and excuses no wrong file."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

import encircle
from encircle.cli.main import main
from encircle.report.report import MismatchError
from support import floats, parse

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
    with pytest.raises(encircle.ConversionError, match=r"^not verifiable.*Max") as caught:
        encircle.convert(model, tmp_path / "model.tflite", verify=True, report=reports)
    assert not isinstance(caught.value, MismatchError)
    verification = json.loads(reports[0].read_text())["verification"]
    assert (verification["passed"], verification["verifiable"]) == (False, False)


def test_a_note_that_outputs_share_is_said_once(tmp_path):
    nodes = "  ".join(f"{name} = RandomUniformLike(x)" for name in "abcde")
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
    with pytest.raises(encircle.ConversionError, match="--outputs-only says what --verify compares"):
        encircle.convert(chaos(), tmp_path / "model.tflite", outputs_only=True)
