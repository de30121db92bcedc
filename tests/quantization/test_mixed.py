"""int8 with int16 where the outputs need it."""

import re

import numpy as np
import pytest

import encircle
from helpers.checks import floats, load_litert, parse
from helpers.quantized import float_operators, least_sqnr

WEIGHTS = {"w": floats(64, 64) / 8, "v": floats(64, 8, seed=1) / 8, "k": np.float32(300)}
CANCELLING = parse(
    """(float[16,64] x) => (y) {
        a = MatMul(x, w)  t = Tanh(a)  far = Add(t, k)  near = Sub(far, k)  r = Tanh(near)  y = MatMul(r, v)
    }""",
    **WEIGHTS,
)
"""One tensor in its middle is far from 0, and int8 has too coarse a scale for it."""
DATA = floats(13, 16, 64)


def convert(model, tmp_path, data=DATA[1:], **options):
    return encircle.convert(model, tmp_path / "model.tflite", quantize="mixed", calibration=data, **options)


def types_of(path, kind):
    interpreter = load_litert(path, xnnpack=False)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    return {tensors[op["outputs"][0]]["dtype"] for op in interpreter._get_ops_details() if op["op_name"] == kind}


def test_only_what_needs_it_gets_16_bits(tmp_path):
    report = convert(CANCELLING, tmp_path, min_decibels=25, integer_io=True)
    assert least_sqnr(report.output, CANCELLING, {"x": DATA[0]}) > 25
    assert types_of(report.output, "FULLY_CONNECTED") == {np.int8}
    assert types_of(report.output, "SUB") == {np.int16}
    assert not float_operators(report.output)
    assert float(re.search(r"SQNR on 3 held-out samples: 'y' ([\d.]+) dB", report.summary())[1]) >= 25
    assert "warning" not in report.summary()


def test_a_model_that_keeps_enough_stays_int8(tmp_path):
    report = convert(parse("(float[16,64] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS["w"]), tmp_path, DATA[0])
    assert types_of(report.output, "FULLY_CONNECTED") == {np.int8}
    assert "int16 activations in no node" in report.notes


def test_a_target_that_is_barely_met_gets_a_reserve(tmp_path):
    def kept(wanted):
        summary = convert(CANCELLING, tmp_path, min_decibels=wanted).summary()
        return float(re.search(r"held-out samples: 'y' (-?[\d.]+) dB", summary)[1])

    plain = kept(-20)
    assert kept(plain - 1) >= plain + 1


def test_a_target_out_of_reach_names_the_noisiest_layer(tmp_path):
    model = parse("(float[16,64] x) => (y) { [dense] a = MatMul(x, w)  y = Tanh(a) }", w=WEIGHTS["w"])
    report = convert(model, tmp_path, min_decibels=90)
    [warning] = [note for note in report.notes if note.startswith("warning")]
    assert "90 dB is out of reach" in warning
    assert "'dense'" in warning
    assert least_sqnr(report.output, model, {"x": DATA[0]}) > 40


def test_held_out_samples_give_no_range(tmp_path):
    model, data = parse("(float[16,64] x) => (y) { y = Add(x, x) }"), DATA[:4].copy()
    data[3] *= 100
    assert "out of reach" in convert(model, tmp_path, data).summary()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "int8", "min_decibels": 20}, "--quantize mixed"), ({"min_decibels": np.nan}, "a number")],
)
def test_a_bad_sqnr_target_is_refused(tmp_path, options, cause):
    with pytest.raises(encircle.ConversionError, match=cause):
        encircle.convert(CANCELLING, tmp_path / "model.tflite", **{"quantize": "mixed", "calibration": DATA} | options)
