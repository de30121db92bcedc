"""int8 with int16 or float where the outputs need it."""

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


def convert(model, tmp_path, data=DATA[1:], target="micro", **options):
    path = tmp_path / "model.tflite"
    return encircle.convert(model, path, target=target, quantize="mixed", calibration=data, **options)


def types_of(path, kind):
    interpreter = load_litert(path, xnnpack=False)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    return {tensors[op["outputs"][0]]["dtype"] for op in interpreter._get_ops_details() if op["op_name"] == kind}


def layer_weights(path):
    """Return the type in which each FULLY_CONNECTED reads its weights."""
    interpreter = load_litert(path, xnnpack=False)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    layers = [op for op in interpreter._get_ops_details() if op["op_name"] == "FULLY_CONNECTED"]
    return [tensors[op["inputs"][1]]["dtype"] for op in layers]


@pytest.mark.parametrize("target", ["litert", "tflite-2.14", "gpu"])
def test_a_cpu_or_gpu_widens_to_float(tmp_path, target):
    report = convert(CANCELLING, tmp_path, target=target, min_decibels=25)
    assert least_sqnr(report.output, CANCELLING, {"x": DATA[0]}) > 25
    assert np.int8 in types_of(report.output, "FULLY_CONNECTED")
    assert types_of(report.output, "SUB") == {np.float32}
    assert "float32 activations in" in report.summary()
    assert "for want of" not in report.summary()


def test_a_huge_channel_is_not_rounded_and_the_weights_stay_small(tmp_path):
    weights, data = floats(2, 256, 256) / 16, floats(13, 16, 256, seed=1)
    weights[0, 0], data[..., 0] = 0, 200_000
    model = parse(
        "(float[16,256] x) => (y) { a = MatMul(x, w)  t = Tanh(a)  y = MatMul(t, v) }", w=weights[0], v=weights[1]
    )
    report = convert(model, tmp_path, data[1:], "litert")
    assert least_sqnr(report.output, model, {"x": data[0]}) > 20
    assert layer_weights(report.output) == [np.float32, np.int8]
    assert (tmp_path / "model.tflite").stat().st_size < weights.nbytes / 3


@pytest.mark.parametrize(("rows", "read_as"), [(16, np.int8), (128, np.float32)])
def test_a_float_layer_with_few_rows_gets_a_hybrid_kernel(tmp_path, rows, read_as):
    model = parse(f"(float[{rows},64] x) => (y) {{ a = MatMul(x, w)  y = Tanh(a) }}", w=WEIGHTS["w"])
    data = floats(13, rows, 64)
    data[:, 0] *= 1000
    report = convert(model, tmp_path, data[1:], "litert")
    assert least_sqnr(report.output, model, {"x": data[0]}) > 20
    assert types_of(report.output, "FULLY_CONNECTED") == {np.float32}
    assert layer_weights(report.output) == [read_as]


def test_a_table_has_a_scale_for_each_row_once_it_is_widened(tmp_path):
    table = floats(512, 64)
    table[0] *= 1000
    model = parse("(int64[16] x) => (y) { rows = Gather(table, x)  y = Tanh(rows) }", table=table)
    data = np.random.default_rng(0).integers(1, 512, (13, 16))
    report = convert(model, tmp_path, data[1:], "litert")
    assert least_sqnr(report.output, model, {"x": data[0]}) > 30
    assert (tmp_path / "model.tflite").stat().st_size < table.nbytes / 3


@pytest.mark.parametrize(("target", "dtype"), [("litert", np.float32), ("micro", np.int8)])
def test_an_int8_kernel_that_is_slower_than_float_is_avoided(tmp_path, target, dtype):
    text = "(float[16,64] x) => (y) { a = MatMul(x, w)  h = HardSwish(a)  y = MatMul(h, w) }"
    report = convert(parse(text, w=WEIGHTS["w"]), tmp_path, target=target)
    assert types_of(report.output, "FULLY_CONNECTED") == {np.int8}
    assert types_of(report.output, "HARD_SWISH") == {dtype}


def test_a_layer_that_saves_less_than_its_conversions_take_stays_in_float(tmp_path):
    text = "(float[512,4] x) => (y) { g = HardSwish(x)  a = MatMul(g, w)  y = HardSwish(a) }"
    report = convert(parse(text, w=floats(4, 4)), tmp_path, floats(8, 512, 4), "litert")
    assert types_of(report.output, "FULLY_CONNECTED") == {np.float32}


def test_integer_inputs_and_outputs_beside_float_operators_have_16_bits(tmp_path):
    model = parse("(float[16,64] x) => (y) { y = Softmax(x) }")
    report = convert(model, tmp_path, target="litert", integer_io=True)
    assert load_litert(report.output, xnnpack=False).get_output_details()[0]["dtype"] == np.int16
    assert least_sqnr(report.output, model, {"x": DATA[0]}) > 40


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [("", np.float32), ("operators.SIN = false", np.int16), ('mixed.widen_to = "int16"', np.int16)],
)
def test_a_target_file_for_another_consumer_widens_to_int16(tmp_path, keys, dtype):
    (tmp_path / "mine.toml").write_text(f'extends = "litert"\n{keys}')
    assert types_of(convert(CANCELLING, tmp_path, target=tmp_path / "mine.toml").output, "SUB") == {dtype}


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


@pytest.mark.parametrize("target", ["micro", "litert"])
def test_a_target_out_of_reach_names_the_noisiest_layer(tmp_path, target):
    model = parse("(float[16,64] x) => (y) { [dense] a = MatMul(x, w)  y = Tanh(a) }", w=WEIGHTS["w"])
    with pytest.raises(encircle.ConversionError, match=r"less than 90 dB of SQNR: 'y' 4\d.*'dense'"):
        convert(model, tmp_path, target=target, min_decibels=90)


def test_held_out_samples_give_no_range(tmp_path):
    model, data = parse("(float[16,64] x) => (y) { y = Add(x, x) }"), DATA[:4].copy()
    data[3] *= 100
    assert "out of reach" in convert(model, tmp_path, data).summary()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": None, "calibration": None, "min_decibels": 20}, "needs --quantize"),
        ({"min_decibels": np.nan}, "a number"),
    ],
)
def test_a_bad_sqnr_target_is_refused(tmp_path, options, cause):
    with pytest.raises(encircle.ConversionError, match=cause):
        encircle.convert(CANCELLING, tmp_path / "model.tflite", **{"quantize": "mixed", "calibration": DATA} | options)
