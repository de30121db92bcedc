"""--quantize float16, dynamic-int8 and int4, on each consumer that has them."""

import numpy as np
import pytest

import encircle
from helpers.checks import feeds_for, floats, parse, refusal, run_onnx
from helpers.gpu import left_to_cpu, run_gpu
from helpers.old_runtime import PYTHON, run_old
from helpers.small_weights import CONSUMERS, outcome, source_bytes, sqnr

CNN = parse(
    """(float[2,8,9,9] image) => (scores, features) {
        [stem] a = Conv<pads = [1, 1, 1, 1], group = 2>(image, w, bias)  r = Relu(a)
        d = Conv<pads = [1, 1, 1, 1], group = 64>(r, depthwise)  s = Conv<strides = [2, 2]>(d, pointwise)
        features = ConvTranspose<strides = [2, 2]>(s, up)
        g = GlobalAveragePool(s)  f = Flatten(g)  [head] h = Gemm<transB = 1>(f, dense, shift)  scores = Relu(h)
    }""",
    w=floats(64, 4, 3, 3),
    bias=floats(64),
    depthwise=floats(64, 1, 3, 3),
    pointwise=floats(80, 64, 1, 1),
    up=floats(80, 8, 3, 3),
    dense=floats(300, 80) * floats(300, 1, low=0.1, high=3),
    shift=floats(300) * 50,
)
TIED = parse(
    """(int64[1,5] ids) => (logits, rows) {
        rows = Gather(table, ids)  h = MatMul(rows, w)  t = Transpose(table)  logits = MatMul(h, t)
    }""",
    table=floats(700, 96),
    w=floats(96, 96) / 96,  # The logits then have a usual size, and no close call tips their softmax.
)
IDS = {"ids": np.array([[0, 699, 5, 5, 300]])}


@pytest.mark.parametrize("target", CONSUMERS)
@pytest.mark.parametrize(("model", "feeds"), [(CNN, None), (TIED, IDS)], ids=["cnn", "tied"])
def test_dynamic_int8(model, feeds, target, tmp_path):
    result = outcome(model, feeds, tmp_path, target, quantize="dynamic-int8")
    assert result.decibels > 30
    # onert looks rows up only in another form than its layers read, so it holds a tied table twice.
    assert result.weight_bytes < (0.52 if (model, target) == (TIED, "onert") else 0.33) * source_bytes(model)


@pytest.mark.parametrize("target", ["litert", "circle"])
@pytest.mark.parametrize(("model", "feeds"), [(CNN, None), (TIED, IDS)], ids=["cnn", "tied"])
def test_float16(model, feeds, target, tmp_path):
    result = outcome(model, feeds, tmp_path, target, quantize="float16")
    assert result.decibels > 60
    assert result.weight_bytes < 0.52 * source_bytes(model)


@pytest.mark.parametrize("target", ["litert", "onert"])
@pytest.mark.parametrize(("model", "feeds", "share"), [(CNN, None, 0.25), (TIED, IDS, 0.25)], ids=["cnn", "tied"])
def test_int4(model, feeds, share, target, tmp_path):
    result = outcome(model, feeds, tmp_path, target, quantize="int4")
    assert result.decibels > 15
    # A tied output layer keeps 8 bits, in which onert holds its table twice.
    assert result.weight_bytes < (2 * share if (model, target) == (TIED, "onert") else share) * source_bytes(model)


@pytest.mark.parametrize("mode", ["float16", "dynamic-int8", "int4"])
def test_dynamic_dimensions_and_empty_channels(mode, tmp_path):
    w = floats(64, 48) * np.float32([0, 1e-30, *[1] * 46])
    model = parse("(float[N,T,64] x) => (y) { y = MatMul(x, w) }", w=w)
    assert outcome(model, {"x": floats(2, 3, 64)}, tmp_path, quantize=mode).decibels > 18


def test_a_table_with_infinities_stays_float(tmp_path):
    table = np.where(floats(200, 100) > 2, -np.inf, floats(200, 100, seed=1)).astype(np.float32)
    model = parse("(int64[3] ids) => (y) { rows = Gather(table, ids)  y = Softmax(rows) }", table=table)
    assert outcome(model, None, tmp_path, quantize="dynamic-int8").decibels > 100


def test_nodes_keep_their_float_weights_by_name(tmp_path):
    small, kept = (outcome(CNN, None, tmp_path, quantize="dynamic-int8", keep_float=names) for names in ([], ["he*"]))
    assert kept.weight_bytes - small.weight_bytes == 3 * 300 * 80


@pytest.mark.parametrize(("target", "mode"), [("onert", "float16"), ("micro", "dynamic-int8"), ("circle", "int4")])
def test_a_mode_without_kernels_is_refused(target, mode):
    suffix = ".tflite" if target == "micro" else ".circle"
    assert f"no kernels for --quantize {mode}" in refusal(CNN, suffix, target=target, quantize=mode)


@pytest.mark.parametrize(
    ("target", "mode"),
    [
        ("litert", "float16"),
        ("litert", "int4"),
        ("circle", "dynamic-int8"),
        ("onert", "dynamic-int8"),
        ("onert", "int4"),
    ],
)
@pytest.mark.parametrize("model", [CNN, TIED], ids=["cnn", "tied"])
def test_verification_goes_by_sqnr(model, target, mode, tmp_path):
    if target == "onert":
        pytest.importorskip("onert")
    path = tmp_path / ("model.tflite" if target == "litert" else "model.circle")
    encircle.convert(model, path, target=target, quantize=mode)
    assert encircle.verify(model, path).to_dict()["verification"]["quantized"]


@pytest.mark.skipif(not PYTHON.exists(), reason="needs ./venv-setup.sh --with-old-runtime")
@pytest.mark.parametrize("mode", ["float16", "dynamic-int8"])
@pytest.mark.parametrize("model", [CNN, TIED], ids=["cnn", "tied"])
def test_the_old_runtime_declines_what_it_would_get_wrong(model, mode, tmp_path):
    path, feeds = tmp_path / "model.tflite", feeds_for(model)
    for target in ("tflite-2.14", "litert"):
        encircle.convert(model, path, quantize=mode, target=target)
        if target == "litert" and (mode != "float16" or model is TIED):
            with pytest.raises(RuntimeError, match="Didn't find op for builtin opcode"):
                run_old(path, feeds.values())
            continue
        for xnnpack in (True, False):
            [got] = run_old(path, feeds.values(), xnnpack=xnnpack)
            assert min(map(sqnr, got, run_onnx(model, feeds))) > 30


@pytest.mark.parametrize("mode", ["float16", "dynamic-int8"])
@pytest.mark.parametrize("model", [CNN, TIED], ids=["cnn", "tied"])
def test_on_the_gpu(model, mode, tmp_path):
    path, feeds = tmp_path / "model.tflite", feeds_for(model)
    report = encircle.convert(model, path, quantize=mode, target="gpu", int32=True)
    got, declined = run_gpu(path, [x.astype(np.int32) if x.dtype == np.int64 else x for x in feeds.values()])
    assert min(map(sqnr, got, run_onnx(model, feeds))) > 30
    assert declined == left_to_cpu(report.notes)
    assert path.stat().st_size < 0.6 * source_bytes(model)


@pytest.mark.parametrize("target", ["litert", "onert"])
def test_gptq_gains_on_correlated_inputs(target, tmp_path):
    model = parse("(float[64,80] x) => (y) { y = MatMul(x, w) }", w=floats(80, 48))
    seen, unseen = floats(2, 4, 64, 12) @ floats(12, 80) + floats(2, 4, 64, 80) / 10
    plain, fed_back = (
        outcome(model, {"x": unseen[0]}, tmp_path, target, quantize="int4", calibration=data) for data in (None, seen)
    )
    assert fed_back.decibels > plain.decibels + 6
    assert fed_back.weight_bytes == plain.weight_bytes
