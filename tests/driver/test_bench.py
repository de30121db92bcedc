"""`bench` measures each file on its consumer, and gives the time to the nodes that spend it."""

import json

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.main import main
from encircle.runtimes.litert_profiler import Event
from encircle.runtimes.xnnpack_kernels import Operator, seconds_by_operator
from example_decoder import write_example_decoder
from helpers.checks import floats, parse

NETWORK = """(float[1,16,H,32] x) => (y) {
    a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = Atan(b) d = Conv<pads=[1,1,1,1]>(c, v) y = Sigmoid(d)
}"""
NAMES = ["<b>first</b>", "relu", "atan", "second", "sigmoid"]
SHAPES = {"x": [1, 16, 32, 32]}


@pytest.fixture
def source(tmp_path):
    model = parse(NETWORK, w=floats(32, 16, 3, 3) / 10, v=floats(16, 32, 3, 3) / 10)
    for node, name in zip(model.graph.node, NAMES, strict=True):
        node.name = name
    onnx.save(model, path := tmp_path / "model.onnx")
    return path


def converted(source, name, **options):
    return encircle.convert(source, source.with_name(name), **{"input_shapes": SHAPES, **options}).output


def rows_of(*files, **keywords):
    return encircle.bench(files, seconds=0, **keywords).to_dict()["rows"]


def timed_nodes(row):
    return {(each["node"], each["operator"]) for each in row["operators"] if each["seconds"]}


def test_one_table_compares_float_int8_and_the_source(source, capsys):
    samples = [{"x": floats(*SHAPES["x"], seed=seed)} for seed in range(2)]
    files = converted(source, "a.tflite"), converted(source, "b.tflite", quantize="int8", calibration=samples)
    page, stored = source.with_name("bench.html"), source.with_name("bench.json")
    words = [*files, "--source", source, "--seconds=0", "--report", page, "--report", stored]
    assert main(["bench", *map(str, words)]) == 0
    printed, (plain, int8, original) = capsys.readouterr().out, json.loads(stored.read_text())["rows"]
    assert all(text in printed for text in ("A phone", "Measured on", "LiteRT's profiler", "onnxruntime", " dB"))
    assert [row["file_bytes"] for row in (plain, int8, original)] == [each.stat().st_size for each in (*files, source)]
    assert all(row["peak_bytes"] > 0 and row["latency"]["runs"] == 5 for row in (plain, int8, original))
    assert plain["outputs"]["outputs"][0]["snr_db"] > 80 > int8["outputs"]["outputs"][0]["snr_db"] > 10
    for row in (plain, int8):
        assert timed_nodes(row) >= {(NAMES[0], "CONV_2D"), ("atan", "ATAN2"), ("second", "CONV_2D")}
    assert "&lt;b&gt;first" in page.read_text(encoding="utf-8") and NAMES[0] not in page.read_text(encoding="utf-8")


def test_a_dynamic_input_needs_its_sizes(source):
    path = converted(source, "a.tflite", input_shapes=None)
    with pytest.raises(encircle.ConversionError, match=r"a\.tflite: input 'x' .* --input-shape"):
        rows_of(path)
    [row] = rows_of(path, input_shapes={"x": [1, 16, 48, 32]})
    assert row["input_shapes"] == {"x": [1, 16, 48, 32]} and ("d", "CONV_2D") in timed_nodes(row)


def test_a_file_that_differs_from_the_source_is_marked(source):
    path = converted(source, "a.tflite")
    other = parse(NETWORK, w=floats(32, 16, 3, 3, seed=1), v=floats(16, 32, 3, 3))
    assert "(fails)" in encircle.bench(path, source=other, seconds=0).summary()


@pytest.mark.parametrize(
    ("name", "target", "package", "runtime"),
    [
        ("a.circle", None, "ai_edge_litert", "without XNNPACK"),
        ("a.circle", "onert", "onert", "onert"),
        ("a.tflite", "micro", "tflite_micro", "Microcontrollers"),
    ],
)
def test_each_target_runs_on_its_consumer(tmp_path, name, target, package, runtime):
    pytest.importorskip(package)
    model = parse("(float[1,16,32,32] x) => (y) { y = Conv(x, w) }", w=floats(16, 16, 3, 3))
    [row] = rows_of(encircle.convert(model, tmp_path / name, target=target).output, target=target)
    assert runtime in row["runtime"] and "CONV_2D" in {kind for _, kind in timed_nodes(row)}
    assert row["profiled_elsewhere"] == ("XNNPACK" in row["method"]) == (target is not None)


def test_a_decoder_has_a_row_for_each_signature(tmp_path):
    source = write_example_decoder(tmp_path / "decoder")
    path = encircle.convert(source, tmp_path / "a.tflite", context=32).output
    *own, original = rows_of(path, source=source)
    assert {row["signature"]: bool(row["outputs"]) for row in own} == {"decode": True, "prefill_16": False}
    assert all(row["operators"] for row in own)
    assert original["is_source"] and original["input_shapes"]["attention_mask"] == [1, 32]


def test_inputs_on_which_a_file_fails_are_replaced_by_data(tmp_path):
    model = parse("(float[1,4] x, int64[2] i) => (float[N,M] y) { y = Reshape(x, i) }")
    path = encircle.convert(model, tmp_path / "a.tflite").output
    with pytest.raises(encircle.ConversionError, match=r"cannot run it.*--data"):
        rows_of(path)
    assert rows_of(path, data={"x": floats(1, 4), "i": np.int64([2, 2])})[0]["latency"]["runs"] == 5


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"files": []}, "at least one file"),
        ({"files": "model.onnx"}, "model.onnx"),
        ({"files": "missing.tflite"}, "missing.tflite"),
        ({"threads": 0}, "--threads"),
        ({"target": ["litert", "gpu"]}, "--target once"),
        ({"signature": "other"}, "no signature 'other'"),
        ({"input_shapes": {"z": [1]}}, "no input 'z'"),
        ({"input_shapes": {"x": [1, 2]}}, "not \\[1, 2\\]"),
        ({"report": "a.tflite"}, "a.tflite"),
    ],
)
def test_bad_arguments_are_refused(source, monkeypatch, keywords, cause):
    monkeypatch.chdir(source.parent)
    before = converted(source, "a.tflite").read_bytes()
    with pytest.raises(encircle.ConversionError, match=cause):
        encircle.bench(**{"files": "a.tflite", **keywords})
    assert source.with_name("a.tflite").read_bytes() == before


def test_kernels_find_their_operators_in_each_partition():
    """The last operator runs in the first partition. XNNPACK fuses the PAD, and adds a kernel to round an input."""
    inputs = {"PAD": [], "CONV_2D": [0], "ATAN2": [1], "FULLY_CONNECTED": [2], "MUL": [3], "TANH": [1]}
    operators = [Operator(kind, earlier, False) for kind, earlier in inputs.items()]
    events = [
        Event("Fully Connected (NC, F32) GEMM", 1, None),
        Event("TanH (NC)", 2, None),
        Event("ATAN2", 4, 2),
        Event("Convert (NC, F32, QD8)", 8, None),
        Event("Fully Connected (NC, QD8, F32, QC8W) GEMM", 16, None),
        Event("A kernel of a later release", 32, None),
    ]
    assert seconds_by_operator(operators, events) == [0, 1, 4, 24, 32, 2]
