"""Named metadata entries, and the runtime version that every TFLite file states."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tfl

import encircle
from encircle.backends.flatbuffer.encode import write_module
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.cli.main import main
from encircle.ir import FLOAT32, Builder, Graph, Origin
from encircle.ir.graph import Module
from helpers.checks import floats, parse, run_litert
from helpers.tflite_files import product_model, saved


def entries(path):
    model = tfl.ModelT.InitFromPackedBuf(path.read_bytes())
    return [(entry.name.decode(), model.buffers[entry.buffer].data.tobytes()) for entry in model.metadata]


def runtime_entry(version):
    return "min_runtime_version", version.encode().ljust(16, b"\0")


def test_entries_of_a_module_are_written(tmp_path):
    graph = Graph()
    x = graph.add_input(FLOAT32, (3,))
    x.name, graph.output_names = "x", ["y"]
    graph.sink.set_inputs([Builder(graph, Origin("", "", "y")).add(x, 1)])
    with (tmp_path / "m.tflite").open("wb") as file:
        write_module(Module({"main": graph}, {"author": b"\0me"}), file, TFLITE)
    assert entries(tmp_path / "m.tflite") == [("author", b"\0me"), runtime_entry("1.5.0")]
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", {"x": floats(3)})[0], floats(3) + 1)


@pytest.mark.parametrize(("body", "version"), [("y = Add(x, x)", "1.5.0"), ("t = Gelu(x) y = Sign(t)", "2.11.0")])
@pytest.mark.parametrize("reported", [False, True])
def test_file_summary_and_inspect_name_the_oldest_runtime(tmp_path, capsys, body, version, reported):
    path, report_path = tmp_path / "m.tflite", tmp_path / "m.json" if reported else None
    report = encircle.convert(parse(f"(float[3] x) => (y) {{ {body} }}"), path, report=report_path)
    assert entries(path) == [runtime_entry(version)]
    assert f"min_runtime_version: {version}" in report.summary()
    assert main(["inspect", str(path)]) == 0
    assert f"min_runtime_version: {version}" in capsys.readouterr().out


def test_circle_states_no_runtime(tmp_path):
    report = encircle.convert(parse("(float[3] x) => (y) { y = Abs(x) }"), tmp_path / "m.circle")
    assert "min_runtime_version" not in report.summary()
    assert encircle.inspect(report.output)["min_runtime_version"] is None


@pytest.mark.parametrize(("stated", "written"), [(None, "2.3.0"), ("2.16.1", "2.16.1"), ("1.14.0", "2.3.0")])
def test_rewrite_keeps_adds_or_raises_the_version(tmp_path, stated, written):
    model = product_model()
    if stated:
        name, content = runtime_entry(stated)
        model.metadata = [tfl.MetadataT(name, len(model.buffers))]
        model.buffers.append(tfl.BufferT(np.frombuffer(content, np.uint8)))
    encircle.rewrite(saved(model, tmp_path / "m.tflite"), tmp_path / "again.tflite")
    assert entries(tmp_path / "again.tflite") == [runtime_entry(written)]
