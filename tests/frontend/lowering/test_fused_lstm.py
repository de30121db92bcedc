"""--fuse-lstm, on each consumer that has the kernel."""

import numpy as np
import pytest

import encircle
from helpers.checks import (
    Fed,
    assert_same,
    check,
    floats,
    load_litert,
    parse,
    refusal,
    run_litert,
    run_micro,
    run_onnx,
    single,
)

KIND = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def lstm(*optional, steps=20, batch=2, outputs=2, **attributes):
    count = 1 + (attributes.get("direction") == "bidirectional")
    parameters = [floats(count, 24, 5) / 3, floats(count, 24, 6) / 3, floats(count, 48) / 3]
    return single("LSTM", floats(steps, batch, 5), *parameters, *optional, outputs=outputs, hidden_size=6, **attributes)


def sqnr(got, want):
    return 10 * np.log10(np.sum(want**2) / np.sum((got - want) ** 2))


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("reverse", 1), ("bidirectional", 2)])
def test_floats_on_litert_and_micro(direction, count, tmp_path):
    pytest.importorskip("tflite_micro")
    model, feeds = lstm(direction=direction)
    assert check(model, feeds, fuse_lstm=True)[KIND] == count
    report = encircle.convert(model, tmp_path / "model.tflite", target="micro", fuse_lstm=True)
    assert_same(run_micro(report.output, [feeds["x0"]]), run_onnx(model, feeds))
    assert any("call Reset()" in note for note in report.notes)


def test_batch_first(tmp_path):
    """onnxruntime lacks this layout, so the loop is the reference."""
    model, feeds = lstm(layout=1, direction="bidirectional", steps=3, batch=4)
    fused, looped = (encircle.convert(model, tmp_path / f"{on}.tflite", fuse_lstm=on).output for on in (True, False))
    assert encircle.inspect(fused)["operators"][KIND] == 2
    assert_same(run_litert(fused, feeds), run_litert(looped, feeds))


def test_zero_state_and_unread_cell_as_exporters_write_them():
    nodes = 'h = Expand(zero, state) rows, last, cell = LSTM<hidden_size=6>(x, w, r, "", "", h, h) y = Relu(rows)'
    constants = {"w": floats(1, 24, 5), "r": floats(1, 24, 6), "zero": np.float32(0), "state": [1, 1, 6]}
    operators = check(parse(f"(float[20,1,5] x) => (y) {{ {nodes} }}", **constants), fuse_lstm=True, unroll=True)
    assert operators[KIND] == 1
    assert operators.total() <= 3


@pytest.mark.parametrize("target", ["litert", "micro"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_verification_resets_the_state_between_samples(target, quantize, tmp_path):
    pytest.importorskip("tflite_micro")
    model, _ = lstm(steps=3)
    data = [{"x0": floats(3, 2, 5, seed=seed)} for seed in range(4)]
    options = {"quantize": quantize, "calibration": quantize and data, "verify": True, "data": data}
    report = encircle.convert(model, tmp_path / "model.tflite", target=target, fuse_lstm=True, **options).to_dict()
    assert (report["verification"]["samples"], report["result"]["operators"][KIND]) == (4, 1)
    assert not quantize or min(output["snr_db"] for output in report["verification"]["outputs"]) > 30


@pytest.mark.parametrize(("target", "steps", "batch"), [("micro", 100, 2), ("ethos-u55", 20, 1), ("ethos-u85", 5, 2)])
def test_int8(target, steps, batch, tmp_path):
    pytest.importorskip("tflite_micro")
    pytest.importorskip("ethosu")
    model, feeds = lstm(steps=steps, batch=batch, outputs=1)
    options = {"target": target, "quantize": "int8", "calibration": feeds, "verify": True}
    report = encircle.convert(model, tmp_path / "model.tflite", fuse_lstm=True, **options)
    result = report.to_dict()["result"]
    assert result["operators"] == {"QUANTIZE": 1, KIND: 1, "RESHAPE": 1, "DEQUANTIZE": 1}
    assert target == "micro" or result["vela"]["cpu_operators"] == 2
    for [got] in (run_micro(report.output, [feeds["x0"]]), run_litert(load_litert(report.output), feeds)):
        assert sqnr(got, run_onnx(model, feeds)[0]) > 30


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (lstm(steps=3, outputs=3), "its last cell state is read"),
        (lstm(None, Fed(floats(1, 2, 6)), steps=3), "its state does not start at zero"),
        (lstm(np.int32([3, 2]), steps=3), "its sequences may differ in length"),
        (lstm(None, None, None, floats(1, 18), steps=3), "it has peepholes"),
        (lstm(steps=3, clip=0.5), "it clips or couples its gates"),
        (lstm(steps=3, activations=["Sigmoid", "Relu", "Tanh"]), "it has other activations"),
    ],
)
def test_what_the_kernel_lacks_stays_as_it_is(source, reason, tmp_path):
    report = encircle.convert(source[0], tmp_path / "model.tflite", fuse_lstm=True)
    assert report.notes == [f"LSTM node that makes 'y0' is not fused, since {reason}"]
    assert_same(run_litert(report.output, source[1]), run_onnx(*source))


def test_layer_in_a_loop_is_not_fused():
    body = "step (int64 i, bool go, float[3,1,6] v) => (go, u) { y = LSTM<hidden_size=6>(v, r, r) u = Squeeze(y, one) }"
    model = parse(
        f'(float[3,1,6] x) => (z) {{ z = Loop(two, "", x) <body = {body}> }}', r=floats(1, 24, 6), one=[1], two=2
    )
    assert KIND not in check(model, fuse_lstm=True)


def test_target_without_the_kernel_gets_the_steps(tmp_path):
    (tmp_path / "mine.toml").write_text(f"extends = 'litert'\n[operators]\n{KIND} = false")
    assert KIND not in check(*lstm(steps=4), fuse_lstm=True, target=tmp_path / "mine.toml")


def test_other_routes_are_refused():
    assert "does not take --fuse-lstm" in refusal(lstm()[0], fuse_lstm=True, route="savedmodel")
    assert "--fuse-lstm" in refusal(lstm()[0], ".savedmodel", fuse_lstm=True)
