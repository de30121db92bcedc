"""`-o model.cc`: both files compile, hold the model, and register just its operators."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest

import encircle
from encircle.backends.c_source import _method
from encircle.errors import OutputError, UnsupportedError
from encircle.targets.loading import load_target
from helpers.checks import assert_same, feeds_for, floats, parse, refusal, run_onnx

NETWORK = parse(
    "(float[1,3,8,8] x) => (y) { c = Conv(x, w) p = MaxPool<kernel_shape=[2,2]>(c) d = Conv(p, v) y = CumSum(d, one) }",
    w=floats(4, 3, 3, 3),
    v=floats(2, 4, 1, 1),
    one=1,
)
PROGRAM = """
#include <cstdint>
#include <cstdio>
#include "{header}"
#include "{header}"

enum TfLiteStatus {{ kTfLiteOk, kTfLiteError }};
struct Resolver {{
  unsigned int room, calls;
  TfLiteStatus Add() {{ return ++calls <= room ? kTfLiteOk : kTfLiteError; }}
  {methods}
}};

int main() {{
  Resolver fitting{{{prefix}_operator_count, 0}}, small{{{prefix}_operator_count - 1, 0}};
  if (!{prefix}_register_operators(fitting) || {prefix}_register_operators(small)) return 1;
  if (reinterpret_cast<std::uintptr_t>({prefix}_data) % 16) return 2;
  std::fprintf(stderr, "%u %lu", fitting.calls, {arena});
  std::fwrite({prefix}_data, 1, {prefix}_size, stdout);
}}
"""


def built(source, prefix, methods, arena=None):
    """The embedded model, how many operators were registered, and the arena's size."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    declared = " ".join(f"TfLiteStatus Add{name}() {{ return Add(); }}" for name in methods.split())
    main, program = source.with_name("main.cpp"), source.with_name("program")
    names = {"header": source.with_suffix(".h").name, "prefix": prefix, "arena": arena or f"{prefix}_arena_size"}
    main.write_text(PROGRAM.format(**names, methods=declared))
    subprocess.run(["c++", "-std=c++11", "-Wall", "-Wextra", "-Werror", main, source, "-o", program], check=True)
    done = subprocess.run([program], check=True, capture_output=True)
    return done.stdout, *map(int, done.stderr.split())


def test_compiled_model_runs_in_its_arena(tmp_path):
    runtime = pytest.importorskip("tflite_micro").runtime
    report = encircle.convert(NETWORK, tmp_path / "net.cc", verify=True, report=tmp_path / "net.json")
    content, count, arena = built(report.output, "net", "Conv2D CumSum MaxPool2D Transpose")
    assert count == 4
    assert f"arena: {arena:,} bytes" in report.summary()
    assert json.loads((tmp_path / "net.json").read_text())["result"]["arena_bytes"] == arena

    interpreter, feeds = runtime.Interpreter.from_bytes(content, arena_size=arena), feeds_for(NETWORK)
    interpreter.set_input(feeds["x"], 0)
    interpreter.invoke()
    assert_same([interpreter.get_output(0)], run_onnx(NETWORK, feeds))
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_bytes(content, arena_size=arena - 256)


def test_velas_result_is_embedded_as_it_is(tmp_path):
    pytest.importorskip("ethosu")
    model = parse("(float[1,8] x) => (y) { y = MatMul(x, w) }", w=floats(8, 4))
    encircle.convert(model, tmp_path / "m.tflite", quantize="int8", calibration=feeds_for(model))
    subprocess.run([sys.executable, "-m", "ethosu.vela", tmp_path / "m.tflite", "--output-dir", tmp_path], check=True)
    encircle.rewrite(tmp_path / "m_vela.tflite", tmp_path / "npu.cc")
    content, count, _ = built(tmp_path / "npu.cc", "npu", "Dequantize EthosU Quantize", arena="0ul")
    assert (content, count) == ((tmp_path / "m_vela.tflite").read_bytes(), 3)


def test_names_stay_text(tmp_path):
    pytest.importorskip("tflite_micro")
    model = parse("(float[2] x) => (y) { y = Abs(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = 'a */\n#error no\r#error "no" {0} é\u2028 ??/'
    model.graph.output[0].name = model.graph.node[0].output[0] = "b\\"
    assert built(encircle.convert(model, tmp_path / "2 my-net.v1.cc").output, "model_2_my_net_v1", "Abs")[1] == 1


def test_each_operator_of_micro_has_its_method():
    """The names are those of MicroMutableOpResolver."""
    irregular = {
        "BATCH_MATMUL": "BatchMatMul",
        "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
        "L2_POOL_2D": "L2Pool2D",
        "PADV2": "PadV2",
        "RELU6": "Relu6",
        "SELECT_V2": "SelectV2",
        "SPACE_TO_BATCH_ND": "SpaceToBatchNd",
    }
    assert {kind: _method(kind) for kind in irregular} == irregular
    assert all(_method(kind).isalnum() for kind in load_target("micro").operators)


def test_no_arena_is_stated_for_a_kernel_whose_needs_are_not_known(tmp_path):
    (target := tmp_path / "mine.toml").write_text('extends = "micro"\n[operators]\nSIGN = true\n')
    report = encircle.convert(parse("(float[2] x) => (y) { y = Sign(x) }"), tmp_path / "net.cc", target=target)
    assert report.notes == ["the arena's size is not stated: the memory that tflite-micro needs for SIGN is not known"]
    assert "arena" not in (tmp_path / "net.h").read_text()


def test_a_finished_file_gets_its_arena_too(tmp_path):
    report = encircle.convert(NETWORK, tmp_path / "net.tflite", target="micro")
    encircle.rewrite(report.output, tmp_path / "net.cc")
    assert f"net_arena_size = {report.to_dict()['result']['arena_bytes']};" in (tmp_path / "net.h").read_text()


def test_both_files_are_whole_or_as_they_were(tmp_path):
    source, header = tmp_path / "net.cc", tmp_path / "net.h"
    source.write_text("old")
    header.mkdir()
    with pytest.raises(OutputError, match=r"net\.h: it is a folder"):
        encircle.convert(NETWORK, source)
    header.rmdir()
    onnx.save(NETWORK, header)
    with pytest.raises(OutputError, match="it is the source"):
        encircle.convert(header, source)
    assert onnx.load(header) == NETWORK
    header.unlink()
    with pytest.raises(UnsupportedError):
        encircle.convert(parse("(float[N] x) => (y) { y = Abs(x) }"), source)
    assert source.read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.cc", "net.cc.log"]


def test_what_is_refused(tmp_path):
    assert "does not write .cc files: use --target micro" in refusal(NETWORK, ".cc", target="litert")
    with pytest.raises(OutputError, match="cannot include a header of that name"):
        encircle.convert(NETWORK, tmp_path / 'a"b.cc')
    for suffix, complaint in ((".tflite", "target 'micro' has no SIGN"), (".circle", "is no TFLite file")):
        source = encircle.convert(parse("(float[2] x) => (y) { y = Sign(x) }"), tmp_path / f"m{suffix}").output
        with pytest.raises(UnsupportedError, match=complaint):
            encircle.rewrite(source, tmp_path / "m.cc")
