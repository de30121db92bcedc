"""`encircle.convert`: the model's edge, the file, the log, and what a refusal leaves behind."""

import logging
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper

import encircle
from example_model import example_model
from helpers.checks import assert_same, check, feeds_for, floats, parse, refusal, run_litert, run_onert, run_onnx


@pytest.fixture
def source(tmp_path):
    onnx.save(example_model(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_circle_runs_on_onert(tmp_path):
    pytest.importorskip("onert")
    text = "(float[1,3,8,8] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) f = Flatten(r) y = Gemm(f, g) }"
    model, path = parse(text, w=floats(4, 3, 3, 3), g=floats(256, 5)), tmp_path / "m.circle"
    encircle.convert(model, path)
    feeds = feeds_for(model)
    assert path.read_bytes()[4:8] == b"CIR0"
    assert_same(run_onert(path, feeds.values()), run_onnx(model, feeds))


def test_the_edge_is_the_models_own(tmp_path):
    text = """(float[2] z, float[2] unused, int64[2] a) => (out, z, twin, float[2] k, b) {
        out = Relu(z) twin = Identity(out) b = Add(a, a) }"""
    model, path = parse(text, k=floats(2)), tmp_path / "m.tflite"
    check(model)
    encircle.convert(model, path)
    interpreter = Interpreter(str(path))
    assert [slot["name"] for slot in interpreter.get_input_details()] == ["z", "unused", "a"]
    assert [slot["name"] for slot in interpreter.get_output_details()] == ["out", "z", "twin", "k", "b"]
    feeds = feeds_for(model)
    signed = interpreter.get_signature_runner("serving_default")(**feeds)
    assert_same([signed[output.name] for output in model.graph.output], run_onnx(model, feeds))


def test_int32_changes_the_edge(tmp_path):
    model, path = parse("(int64[3] a) => (y) { y = Mul(a, k) }", k=[1, 2, 3]), tmp_path / "m.tflite"
    encircle.convert(model, path, int32=True)
    assert_same(run_litert(path, {"a": np.array([4, 5, 6], np.int32)}), [np.array([4, 10, 18], np.int32)])


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_the_same_input_gives_the_same_bytes(source, suffix):
    outputs = [source.with_name(f"{seed}{suffix}") for seed in (1, 2)]
    for output in outputs:
        command = [sys.executable, "-m", "encircle", "convert", source, "-o", output]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": output.stem})
    assert outputs[0].read_bytes() == outputs[1].read_bytes()


def test_all_unsupported_operators_are_listed_at_once():
    model = parse("(float[2] x) => (float[2] y) { [first] a = acme.Warp(x) b = acme.Warp(a) [odd] y = Frobnicate(b) }")
    message = refusal(model)
    assert all(part in message for part in ("acme::Warp x2", "'first'", "Frobnicate x1", "'odd'"))


def test_a_newer_opset_is_not_guessed_at():
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.opset_import[0].version = 99
    assert "opset 99" in refusal(model)


@pytest.mark.parametrize(
    ("attribute", "cause"),
    [(("sharpness", 2), "sharpness"), (("strides", "two"), "Conv node 'stem'"), (("group", 1.5), "'stem'")],
)
def test_odd_attributes_name_their_node(attribute, cause):
    model = example_model()
    model.graph.node[0].attribute.append(helper.make_attribute(*attribute))
    assert cause in refusal(model)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ('Sum(x, "", x)', "one of its inputs has no name"),
        ('Resize<mode="linear">(x, "", "", sizes)', "sizes must not be negative"),
        ("RoiAlign(x, box, image)", "an image outside the batch of 1"),
    ],
)
def test_impossible_operands_are_refused(node, cause):
    constants = {"sizes": [1, 1, 3, -4], "box": floats(1, 4), "image": [6]}
    assert cause in refusal(parse(f"(float[1,1,4,4] x) => (float[] y) {{ y = {node} }}", **constants))


def test_a_dangling_name_is_named():
    assert "'ghost'" in refusal(parse("(float[2] x) => (float[2] y) { y = Add(x, ghost) }"))


def test_the_log_tells_of_success_and_failure(source, caplog, capsys):
    output = source.with_suffix(".circle")
    with caplog.at_level(logging.DEBUG, "encircle"):
        encircle.convert(source, output, int32=True)
    log = source.with_name("model.circle.log").read_text()
    assert all(part in log for part in (f"encircle {encircle.__version__}", "onnx ", "int32=True", "stage write"))
    assert "stage write" in caplog.text
    assert capsys.readouterr() == ("", "")

    before = output.read_bytes()
    source.write_bytes(source.read_bytes()[:500])
    with pytest.raises(encircle.ConversionError) as refused:
        encircle.convert(source, output)
    assert str(refused.value) in source.with_name("model.circle.log").read_text()
    assert output.read_bytes() == before


def test_the_source_is_never_the_output(source):
    before, link = source.read_bytes(), source.with_name("link.tflite")
    link.symlink_to(source)
    for output in (source, link):
        with pytest.raises(encircle.ConversionError, match="is the source"):
            encircle.convert(source, output)
    assert source.read_bytes() == before


def test_a_long_chain_meets_no_recursion_limit():
    model = parse("(float[2] x0) => (float[2] x3000) { x3000 = Abs(x0) }", k0=floats(2, 3000))
    del model.graph.node[:]
    for step in range(3000):  # one chain of tensors, and one of constants too large to fold at once
        model.graph.node.append(helper.make_node("Sin", [f"x{step}"], [f"x{step + 1}"]))
        model.graph.node.append(helper.make_node("Cos", [f"k{step}"], [f"k{step + 1}"]))
    model.graph.output.append(helper.make_tensor_value_info("k3000", onnx.TensorProto.FLOAT, [2, 3000]))
    assert check(model) == {"SIN": 3000}


def test_a_huge_constant_is_left_to_the_runtime(tmp_path):
    text = "(float[1] x) => (y) { c = ConstantOfShape<value=float[1]{1}>(shape) s = Sin(c) y = Add(x, s) }"
    encircle.convert(parse(text, shape=[20_000, 20_000]), tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").stat().st_size < 10_000
