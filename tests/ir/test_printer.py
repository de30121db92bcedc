"""The printed graphs that --save-intermediate keeps."""

import numpy as np

import encircle
from helpers.checks import floats, parse


def printed(model, folder):
    encircle.convert(model, folder / "m.tflite", save_intermediate=True)
    return {path.name.removeprefix("m.tflite."): path.read_text() for path in sorted(folder.glob("*.txt"))}


def test_each_stage_shows_named_sizes_and_origins(tmp_path):
    text = "(float[batch,2,T] x) => (y) { [first] c = Conv<strides=[2]>(x, w) y = Relu(c) }"
    stages = printed(parse(text, w=floats(4, 2, 3)), tmp_path)
    assert list(stages) == ["1-lower.txt", "2-optimize.txt", "3-quantize.txt", "4-fit.txt", "5-finish.txt"]
    assert stages["1-lower.txt"].startswith("graph(%0 'x': float32[batch,2,T]):\n")
    assert " = RELU(" in stages["1-lower.txt"]
    assert "activation=RELU)  # Conv node 'first'\n" in stages["2-optimize.txt"]
    assert " = floordiv(T+1, 2)\n" in stages["2-optimize.txt"]


def test_quantization_and_subgraphs_are_shown(tmp_path):
    text = """(int8[4] x, bool flag) => (float[4] y) {
        real = DequantizeLinear(x, scale, zero)
        y = If<then_branch = a() => (float[4] p) { p = Sin(real) },
               else_branch = b() => (float[4] q) { q = Cos(real) }>(flag)
    }"""
    last = printed(parse(text, scale=np.float32(0.25), zero=np.int8(3)), tmp_path)["5-finish.txt"]
    assert "'x': int8[4] <scale 0.25, zero 3>" in last
    assert last.index("    then(") < last.index("SIN(") < last.index("    else(") < last.index("COS(")


def test_a_name_stays_on_its_line(tmp_path):
    model = parse("(float[2] x) => (y) { y = Sin(x) }")
    model.graph.node[0].name = "two\nlines"
    assert "# Sin node 'two\\nlines'\n" in printed(model, tmp_path)["1-lower.txt"]
