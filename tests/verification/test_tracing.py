"""The inner comparison costs one more run of each model, and still finds what it must."""

import numpy as np
import onnx
import pytest

import encircle
from encircle.report.report import MismatchError
from encircle.runtimes.runner import Runner
from encircle.verification import source_model, tracing
from encircle.verification.difference import measure
from helpers.checks import floats, parse

ATTENTION = """(float[1100,8] x) => (y) {
    q = MatMul(x, w)
    k = Transpose(x)
    scores = MatMul(q, k)
    [map] shares = %s(scores)
    mixed = MatMul(shares, x)
    y = MatMul(mixed, v)
}"""


def attention(kind="Sigmoid"):
    return parse(ATTENTION % kind, w=floats(8, 8), v=floats(8, 8, seed=1))


@pytest.fixture
def started(monkeypatch):
    titles, execute = [], Runner.execute
    monkeypatch.setattr(Runner, "execute", lambda self, *rest: titles.append(self.title) or execute(self, *rest))
    return titles


def test_attention_maps_are_compared_only_once_something_differs(tmp_path, started):
    report = encircle.convert(attention(), tmp_path / "model.tflite", verify=True)
    compared = {layer["tensor"] for layer in report.to_dict()["verification"]["layers"]}
    assert compared >= {"q", "mixed"}
    assert not compared & {"scores", "shares"}
    assert started == ["onnxruntime", "LiteRT"] * 2
    with pytest.raises(MismatchError, match="Tanh node 'map'"):
        encircle.verify(attention("Tanh"), report.output)


def test_the_number_of_runs_does_not_grow_with_the_model():
    assert len(list(tracing._batches({str(name): 2**28 for name in range(1000)}))) == 4


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_read_where_they_lie(tmp_path, monkeypatch, external):
    text = "(float[1,600] x) => (y) { a = MatMul(x, w)  b = Tanh(a)  y = Reshape(b, shape) }"
    model = parse(text, w=floats(600, 600) / 20, shape=[2, 300])
    onnx.save(model, source := tmp_path / "model.onnx", save_as_external_data=external, size_threshold=0)
    monkeypatch.delattr(source_model, "as_file")
    report = encircle.convert(source, tmp_path / "model.tflite", verify=True)
    assert report.summary().count("verified on") == 1
    assert len(report.to_dict()["verification"]["layers"]) == 3


@pytest.mark.parametrize("scale", [1e-20, 1e-4, 1, 1e20])
def test_float32_is_measured_as_float64_is(scale):
    want = floats(50, 40) * np.float32(scale)
    got = want + floats(50, 40, seed=1) * np.float32(scale / 100)
    quick, exact = measure(got, want, 1e-4), measure(got.astype(float), want.astype(float), 1e-4)
    assert (quick.error, quick.sqnr, quick.share) == pytest.approx((exact.error, exact.sqnr, exact.share), rel=1e-3)
