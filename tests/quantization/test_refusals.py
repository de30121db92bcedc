"""Tests that no ruined file is written and no good one is refused, by the SQNR or by the user's own metric."""

import re

import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse

DENSE = parse("(float[16,64] x) => (y) { [dense] y = MatMul(x, w) }", w=floats(64, 32))
CANCELLING = parse(
    """(float[16,64] x) => (y) {
        [first] a = MatMul(x, w)  [second] b = MatMul(x, v)  [scaled] c = Mul(a, a)
        [sum] d = Add(c, b)  [rest] y = Sub(d, c)
    }""",
    w=floats(64, 32),
    v=floats(64, 32, seed=1) / 30,
)
DATA = floats(12, 16, 64, seed=2)


@pytest.fixture
def convert(tmp_path):
    def run(model, **options):
        return encircle.convert(model, tmp_path / "m.tflite", **{"quantize": "int8", "calibration": DATA} | options)

    return run


def largest_error(got, want):
    return -max(np.abs(a["y"] - b["y"]).max() for a, b in zip(got, want, strict=True))


def test_a_ruined_model_is_refused_with_advice_that_works(convert, tmp_path):
    with pytest.raises(encircle.ConversionError, match=r"less than 10 dB of SQNR: 'y'.*most noise arises at") as caught:
        convert(CANCELLING)
    assert not (tmp_path / "m.tflite").exists()
    message = str(caught.value)
    kept = re.search(r"--keep-float (\S+) gave", message)
    assert kept or "--quantize mixed gave" in message
    convert(CANCELLING, verify=True, **{"keep_float": kept[1].split(",")} if kept else {"quantize": "mixed"})
    convert(CANCELLING, min_decibels=int(re.search(r"--min-decibels (-?\d+) accepts", message)[1]))


def test_advice_that_does_not_help_is_not_given(convert):
    with pytest.raises(encircle.ConversionError, match="less than 70 dB") as caught:
        convert(DENSE, min_decibels=70)
    assert "mixed" not in str(caught.value)


def test_the_bar_holds_for_verification_too(convert):
    path = convert(DENSE, quantize="dynamic-int8", calibration=None, min_decibels=30, verify=True).output
    with pytest.raises(encircle.ConversionError, match="below 70 dB"):
        encircle.verify(DENSE, path, min_decibels=70)


def test_a_bar_that_nothing_would_check_is_refused(convert):
    with pytest.raises(encircle.ConversionError, match="--min-decibels needs --verify"):
        convert(DENSE, quantize="dynamic-int8", calibration=None, min_decibels=30)


def test_verification_sees_scores_that_share_a_scale_with_boxes(tmp_path):
    text = "(float[1,4,50] b, float[1,2,50] s) => (y) { p = Sigmoid(s)  %s }"
    in_integers = """
        qb = QuantizeLinear(b, step)  rb = DequantizeLinear(qb, step)
        qp = QuantizeLinear(p, step)  rp = DequantizeLinear(qp, step)
        j = Concat<axis=1>(rb, rp)  q = QuantizeLinear(j, step)  y = DequantizeLinear(q, step)"""
    path = encircle.convert(parse(text % in_integers, step=np.float32(2.5)), tmp_path / "m.tflite").output
    data = {"b": np.abs(floats(1, 4, 50)) * 150, "s": floats(1, 2, 50)}
    with pytest.raises(encircle.ConversionError, match=re.escape("below 10 dB in 'y[:, 4:6]' 1.3 dB")):
        encircle.verify(parse(text % "y = Concat<axis=1>(b, p)"), path, data=data)


@pytest.mark.parametrize("pad_outputs", [False, True])
def test_a_box_at_the_threshold_may_come_or_go(convert, pad_outputs):
    model = parse(
        """(float[1,64,4] boxes, float[1,64,8] x) => (y) {
            p = MatMul(x, w)  q = Sigmoid(p)  scores = Transpose<perm=[0,2,1]>(q)
            y = NonMaxSuppression(boxes, scores, most, half, half)
        }""",
        w=floats(8, 1) / 3,
        most=np.array([64]),
        half=np.float32([0.5]),
    )
    boxes = np.float32(np.arange(64)[:, None] * 2 + [0, 0, 1, 1])[None]
    samples = [{"boxes": boxes, "x": floats(1, 64, 8, seed=seed)} for seed in range(8)]
    assert "\nverified on" in convert(model, calibration=samples, pad_outputs=pad_outputs, verify=True).summary()


def test_a_length_that_rounding_changes_is_no_fault(convert):
    model = parse(
        """(float[16,64] x) => (y) {
            a = MatMul(x, w)  b = Abs(a)  c = Ceil(b)  total = ReduceSum<keepdims=0>(c)  n = Cast<to=7>(total)
            steps = Range(zero, n, one)  y = Gather(wave, steps)
        }""",
        w=floats(64, 32) / 4,
        zero=np.int64(0),
        one=np.int64(1),
        wave=np.sin(np.arange(4000, dtype=np.float32) / 7),
    )
    assert "\nverified on" in convert(model, verify=True).summary()


@pytest.mark.parametrize("quantize", ["int8", "mixed"])
def test_a_metric_takes_the_place_of_the_sqnr(convert, quantize):
    report = convert(CANCELLING, quantize=quantize, metric=largest_error, min_metric=-1e3, verify=True)
    assert "metric on calibration data: -" in report.summary()
    assert "metric on 12 verified samples: -" in report.summary()
    with pytest.raises(encircle.ConversionError, match="below min_metric -1e-09"):
        convert(DENSE, quantize=quantize, metric=largest_error, min_metric=-1e-9)
    with pytest.raises(encircle.ConversionError, match="below min_metric 0"):
        encircle.verify(CANCELLING, report.output, metric=largest_error, min_metric=0)


def test_a_metric_gets_the_layout_of_the_source(convert):
    shapes = set()

    def metric(got, want):
        shapes.update(sample["y"].shape for sample in got + want)
        return 1

    model = parse("(float[1,3,4,5] x) => (y) { y = Conv(x, w) }", w=floats(2, 3, 1, 1))
    convert(model, calibration=floats(4, 3, 4, 5), channels_last=True, metric=metric, min_metric=1, verify=True)
    assert shapes == {(1, 2, 4, 5)}


def test_what_a_metric_raises_reaches_the_caller(convert):
    with pytest.raises(KeyError, match="absent"):
        convert(DENSE, metric=lambda got, want: got[0]["absent"], min_metric=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": largest_error}, "need each other"),
        ({"metric": "accuracy", "min_metric": 0}, "wrong type"),
        ({"metric": lambda got, want: got, "min_metric": 0}, "must return one number"),
        ({"metric": lambda got, want: np.nan, "min_metric": 0}, "below min_metric"),
        ({"metric": largest_error, "min_metric": 0, "min_decibels": 5}, "only one of them"),
        ({"metric": largest_error, "min_metric": 0, "quantize": "float16", "calibration": None}, "or verify"),
    ],
)
def test_a_bad_metric_is_refused(convert, options, cause):
    with pytest.raises(encircle.ConversionError, match=cause):
        convert(DENSE, **options)
