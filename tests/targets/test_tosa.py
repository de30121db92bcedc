"""Arm's converter to TOSA, which other NPU compilers start from, takes our files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import encircle
from helpers.checks import feeds_for, floats, parse

pytest.importorskip("tosa_converter_for_tflite")
NETWORK = parse(
    """(float[1,3,16,16] x) => (y) {
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) h = HardSwish(c) d = Conv<group=8>(h, each)
        p = GlobalAveragePool(d) gate = HardSigmoid(p) m = Mul(d, gate) half = Div(m, two)
        u = ConvTranspose<strides=[2,2]>(half, w) r = Relu(u) n = LayerNormalization(r, gain)
        f = Flatten(n) s = MatMul(f, matrix) y = Softmax(s)
    }""",
    w=floats(8, 3, 3, 3),
    each=floats(8, 1, 3, 3),
    two=np.float32(2),
    gain=floats(13),
    matrix=floats(3 * 13 * 13, 10) / 20,
)


@pytest.mark.parametrize(("target", "quantize"), [("litert", None), ("litert", "int8"), ("ethos-u85", "int8")])
def test_every_operator_becomes_tosa(target, quantize, tmp_path):
    calibration = quantize and feeds_for(NETWORK)
    path = encircle.convert(
        NETWORK, tmp_path / "m.tflite", target=target, quantize=quantize, calibration=calibration
    ).output
    converter = Path(sys.executable).with_name("tosa-converter-for-tflite")
    subprocess.run([converter, path, "--text", "-o", tmp_path / "m.mlir"], check=True)
    text = (tmp_path / "m.mlir").read_text()
    assert "tosa.conv2d" in text
    assert "tfl." not in text.replace("tfl.description", "").replace("tfl.schema_version", "").replace(
        "tfl.metadata", ""
    )
