import json

import numpy as np
import pytest
from onnx import helper, numpy_helper

import encircle
from encircle.cli.main import main
from encircle.driver.inspect import inspect
from encircle.driver.onnx_commands import save_onnx
from helpers.onnx_models import parse_as_is, uniform

TEXT = """
g (float[N,64] x, bool which) => (float[N,8] y, float[N,8] odd) {
    wide = MatMul(x, w)
    y = If(which) <then_branch = t () => (r) { r = local.twice<axis=1>(wide) },
                   else_branch = e () => (s) { s = Neg(wide) }>
    odd = local.Mystery(y)
}
<domain: "local", opset_import: ["": 17]>
twice <axis> (a) => (b) { both = Concat<axis: int = @axis>(a, a)  b, rest = Split<axis: int = @axis>(both) }"""


@pytest.fixture
def path(tmp_path):
    """Return a model whose data file is gone."""
    model = parse_as_is(TEXT, w=uniform(64, 8))
    values, indices = numpy_helper.from_array(uniform(2), "few"), numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [9]))
    save_onnx(model, tmp_path / "model.onnx", external_data=True)
    (tmp_path / "model.onnx.data").unlink()
    return tmp_path / "model.onnx"


def test_summary(path):
    found = inspect(path)
    assert found["inputs"][0] == {"name": "x", "type": "float32", "shape": ["N", 64]}
    assert found["opsets"] == {"ai.onnx": 17, "local": 1}
    assert found["operators"]["Neg"] == found["operators"]["Concat"] == 1
    assert found["unsupported"] == {"local::Mystery": 1}
    assert found["weight_bytes"] == 64 * 8 * 4 + 2 * 4 + 2 * 8
    assert [(tensor["name"], tensor["external"]) for tensor in found["external"]] == [("w", "model.onnx.data")]


def test_rows(path):
    rows = inspect(path)["rows"]
    assert len({tuple(row) for row in rows}) == 1
    cells = {(row["kind"], row["name"]): (row["level"], row["type"], row["shape"]) for row in rows}
    assert cells["initializer", "w"] == (0, "float32", [64, 8])
    assert cells["sparse_initializer", "few"] == (0, "float32", [9])
    assert cells["result", "wide"] == (0, "float32", ["N", 8])
    assert cells["output", "s"] == (1, "float32", ["N", 8])
    assert cells["result", "both"] == (2, "float32", ["N", 16])
    nodes = [row["op_type"] for row in rows if row["kind"] == "node"]
    assert nodes == ["MatMul", "If", "twice", "Concat", "Split", "Neg", "Mystery"]


def test_command(path, capsys):
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    for line in (
        "x: float32 [N, 64]",
        "2,048 bytes in model.onnx.data: w",
        "cannot be converted: 1\n       1 local::Mystery",
    ):
        assert line in text
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == inspect(path)


@pytest.mark.parametrize("suffix", ["tflite", "circle"])
def test_converted_files(tmp_path, capsys, suffix):
    output = tmp_path / f"model.{suffix}"
    encircle.convert(parse_as_is("g (float[2,3] x) => (float[2,3] y) { y = Tanh(x) }"), output)
    assert main(["inspect", str(output)]) == 0
    text = capsys.readouterr().out
    for line in (f"format: {suffix}", "x: float32 [2, 3]", "1 TANH"):
        assert line in text
