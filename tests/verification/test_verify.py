"""Verification passes what is right, and traces what is wrong to its node."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import encircle
from encircle.backends.flatbuffer import container
from encircle.cli.main import main
from encircle.driver.flatbuffer_writer import FlatbufferWriter
from encircle.driver.verify import verify
from encircle.errors import OptionError, VerificationError
from encircle.report.report import MismatchError
from helpers.checks import floats, parse

CNN = """(float[1,3,8,8] image) => (scores) {
    [first] a = Conv<pads=[1,1,1,1]>(image, w1)
    b = Relu(a)
    [middle] c = Conv<pads=[1,1,1,1]>(b, w2)
    d = BatchNormalization(c, positive, bias, bias, positive)
    e = Relu(d)
    [last] f = Conv(e, w3)
    g = GlobalAveragePool(f)
    h = Flatten(g)
    scores = Add(h, offset)
}"""


def cnn(offset=0.5, **changed):
    weights = {"w1": floats(4, 3, 3, 3), "w2": floats(5, 4, 3, 3), "w3": floats(6, 5, 1, 1)} | changed
    norm = {"positive": floats(5, low=1, high=2), "bias": floats(5)}
    return parse(CNN, offset=np.full(6, offset, np.float32), **weights, **norm)


def converted(model, folder, suffix=".tflite", **options):
    return encircle.convert(model, folder / f"model{suffix}", **options).output


def overwrite_weight(path, count, value):
    """Change one number of the file's weight that has `count` of them."""
    span = next(span for span in container.read(path)[2] if span and span.nbytes == 4 * count)
    with path.open("r+b") as file:
        file.seek(span.offset + 4 * (count // 2))
        file.write(np.float32(value).tobytes())


def disguise(path):
    """As another converter writes: other names, outputs in another order, and no signature."""
    schema, model, buffers = container.read(path)
    graph = model.subgraphs[0]
    model.description, model.signatureDefs = "another converter", None
    graph.inputs, graph.outputs = graph.inputs[::-1].copy(), graph.outputs[::-1].copy()
    for place, tensor in enumerate(graph.tensors):
        tensor.name = f"tensor_{place}"
    with path.with_stem("foreign").open("wb") as file:
        container.write(file, schema, model, buffers)
    return path.with_stem("foreign")


def failure(*arguments, **keywords):
    with pytest.raises(MismatchError) as caught:
        verify(*arguments, **keywords)
    return caught.value.report.to_dict()["verification"]


def test_a_circle_file_is_verified_layer_by_layer(tmp_path):
    report = encircle.convert(cnn(), tmp_path / "model.circle", verify=True)
    verification = report.to_dict()["verification"]
    assert "verified on LiteRT (read back from disk" in report.summary()
    assert [layer["name"] for layer in verification["layers"][:2]] == ["first", "middle"]
    assert max(layer["error"] for layer in verification["layers"]) < 1e-5


@pytest.mark.parametrize(("suffix", "xnnpack"), [(".tflite", True), (".circle", False)])
def test_without_a_target_only_a_tflite_file_runs_on_xnnpack(tmp_path, caplog, suffix, xnnpack):
    caplog.set_level("DEBUG", "encircle")
    summary = verify(cnn(), converted(cnn(), tmp_path, suffix)).summary()
    assert ("Created TensorFlow Lite XNNPACK delegate" in caplog.text) is xnnpack
    assert ("without XNNPACK" not in summary) is xnnpack


@pytest.mark.parametrize(
    ("target", "package", "suffix"), [("onert", "onert", ".circle"), ("micro", "tflite_micro", ".tflite")]
)
def test_a_target_is_verified_on_its_own_runtime(tmp_path, target, package, suffix):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    verification = encircle.convert(cnn(), tmp_path / f"m{suffix}", target=target, verify=True).to_dict()[
        "verification"
    ]
    assert target in verification["runtime"].lower()
    assert len(verification["layers"]) >= 4


@pytest.mark.parametrize("value", [7.0, np.nan])
def test_the_command_names_the_conv_with_a_changed_weight(tmp_path, capsys, value):
    onnx.save(cnn(), source := tmp_path / "model.onnx")
    overwrite_weight(path := converted(source, tmp_path), 5 * 4 * 3 * 3, value)
    assert main(["verify", str(source), str(path)]) == 1
    printed = capsys.readouterr()
    assert "scores: " in printed.out
    assert printed.err.count("\n") == 1
    assert "Conv node 'middle' (fused with BatchNormalization, Relu)" in printed.err


def test_a_changed_weight_is_found_where_the_outputs_hide_it(tmp_path):
    model = cnn(offset=1e6)
    overwrite_weight(path := converted(model, tmp_path), 5 * 4 * 3 * 3, 3.0)
    verification = failure(model, path)
    assert verification["outputs"][0]["error"] < 1e-4
    assert verification["first_difference"]["name"] == "middle"


def test_a_failed_verification_keeps_the_old_output_and_writes_the_report(tmp_path, monkeypatch):
    write = FlatbufferWriter.write

    def write_wrongly(writer, path):
        draft = write(writer, path)
        overwrite_weight(path, 4 * 3 * 3 * 3, 9.0)
        return draft

    monkeypatch.setattr(FlatbufferWriter, "write", write_wrongly)
    (output := tmp_path / "model.tflite").write_text("old")
    with pytest.raises(VerificationError, match="Conv node 'first'"):
        encircle.convert(cnn(), output, verify=True, report=tmp_path / "report.json")
    assert output.read_text() == "old"
    assert not json.loads((tmp_path / "report.json").read_text())["verification"]["passed"]


def test_a_cut_and_its_layout_are_read_from_the_file(tmp_path):
    report = verify(cnn(), converted(cnn(), tmp_path, inputs=["b"], outputs=["e"], channels_last=True))
    assert "e: error" in report.summary()
    assert "channels last" in report.summary()


def test_a_file_of_another_converter_is_matched_by_shapes_and_values(tmp_path):
    text = "(float[1,3,3,3] x, float[1,3,3,3] y) => (p, q) { p = Sub(x, y) q = Conv(x, w) }"
    model = parse(text, w=floats(3, 3, 1, 1))
    path = disguise(converted(model, tmp_path, channels_last=True))
    assert [output["error"] < 1e-5 for output in verify(model, path).to_dict()["verification"]["outputs"]] == [True] * 2


def test_a_wrong_file_of_another_converter_fails_by_its_outputs(tmp_path):
    verification = failure(cnn(w2=floats(5, 4, 3, 3, seed=1)), disguise(converted(cnn(), tmp_path)))
    assert "output 'scores' differs" in verification["failure"]
    assert verification["layers"] == []


def test_a_file_for_other_inputs_is_refused(tmp_path):
    with pytest.raises(VerificationError, match=r"the file takes 'image' \[1, 3, 8, 8\], the source 'x' \[2\]"):
        verify(parse("(float[2] x) => (y) { y = Neg(x) }"), converted(cnn(), tmp_path))


def test_dynamic_dimensions_indices_and_int32(tmp_path):
    text = """(int64[batch,tokens] ids, int64[batch,tokens] mask) => (y, best) {
        rows = Gather(table, ids)
        kept = Cast<to=1>(mask)
        sums = ReduceSum<keepdims=0>(rows, last)
        y = Mul(sums, kept)
        best = ArgMax<axis=2>(rows)
    }"""
    model = parse(text, table=floats(5, 4), last=[2])
    report = encircle.convert(model, tmp_path / "model.tflite", int32=True, verify=True)
    assert report.to_dict()["verification"]["input_shapes"] == {"ids": [2, 64], "mask": [2, 64]}
    assert "best: equal" in report.summary()


def test_sizes_and_signs_are_tried_until_the_source_gives_numbers(tmp_path):
    model = parse("(float[1,n] x) => (y) { r = Sqrt(x) y = MatMul(r, w) }", w=floats(224, 2))
    report = verify(model, converted(model, tmp_path))
    assert report.to_dict()["verification"]["input_shapes"] == {"x": [1, 224]}
    assert report.notes == []


def test_random_outputs_are_compared_by_shape_alone(tmp_path):
    model = parse("(float[2,3] x) => (y, z) { r = Bernoulli(x) y = Add(x, r) z = Neg(x) }")
    summary = encircle.convert(model, tmp_path / "model.tflite", verify=True).summary()
    assert "y: random" in summary
    assert "z: equal" in summary


def test_given_inputs_are_used(tmp_path):
    np.savez(tmp_path / "data.npz", x=[[-1.0, -2.0]])
    path = converted(parse("(float[1,n] x) => (y) { y = Neg(x) }"), tmp_path)
    absolute = parse("(float[1,n] x) => (y) { y = Abs(x) }")
    assert "y: equal" in verify(absolute, path, data=tmp_path / "data.npz").summary()
    verification = failure(absolute, path, data={"x": [[-1.0], [1.0], [-3.0]]})
    assert (verification["samples"], verification["first_difference"]["op_type"]) == (3, "Abs")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"picture": 0}, r"it has \['picture'\], but not input 'image'"),
        ({"image": np.zeros((1, 8, 8, 3))}, r"has shape \[1, 8, 8, 3\], and the ONNX model takes \[1, 3, 8, 8\]"),
        ({"image": np.array(["text"])}, "the model takes float32"),
        ("missing.npz", "missing.npz does not exist"),
        (__file__, "not a readable .npy or .npz"),
        (7, "data has the wrong type: 7"),
    ],
)
def test_bad_data_is_refused_by_name(tmp_path, data, message):
    with pytest.raises(OptionError, match=message):
        verify(cnn(), converted(cnn(), tmp_path), data=data)


def test_a_runtime_that_crashes_is_one_line(tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert").mkdir()
    (tmp_path / "ai_edge_litert" / "__init__.py").write_text("import os; os.abort()")
    path = converted(cnn(), tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert "LiteRT crashed with signal 6" in failure(cnn(), path)["failure"]


def test_a_quantized_file_is_judged_by_signal_to_noise(tmp_path):
    text = """(float[1,64] x) => (y) {
        q = QuantizeLinear(x, fine, zero)
        a = DequantizeLinear(q, fine, zero)
        [lossy] b = MatMul(a, w)
        r = QuantizeLinear(b, fine, zero)
        y = DequantizeLinear(r, fine, zero)
    }"""

    def model(noise):
        weights = (floats(64, 64) + noise * floats(64, 64, seed=1)) / 8
        return parse(text, fine=np.float32(0.03), zero=np.int8(0), w=weights)

    path = converted(model(0), tmp_path)
    report = verify(model(0.03), path)
    assert 25 < report.to_dict()["verification"]["outputs"][0]["snr_db"] < 35
    assert "layers that lose most:\n    MatMul node 'lossy'" in report.summary()
    assert "below 10 dB; most is lost at MatMul node 'lossy'" in failure(model(1), path)["failure"]
