"""Fourier transforms, windows and mel filters."""

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, assert_same, check, check_op, floats, parse, refusal, run_litert, run_onnx, single
from helpers.gpu import run_gpu
from helpers.old_runtime import PYTHON, run_old


@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
@pytest.mark.parametrize("length", [None, 5, 12, 1200])
def test_dft(parts, inverse, onesided, length, tmp_path):
    x = floats(2, 7, 3, parts)
    model, feeds = single("DFT", x, length and np.int64(length), np.int64(1), inverse=inverse, onesided=onesided)
    encircle.convert(model, tmp_path / "m.tflite")
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    exact = transform(x[..., 0] if parts == 1 else x @ [1, 1j], length, axis=1)
    expected = np.stack([exact] if inverse and onesided else [exact.real, exact.imag], -1)
    assert_same(run_litert(tmp_path / "m.tflite", feeds), [expected.astype(np.float32)], 2e-6)


@pytest.mark.parametrize("opset", [17, 20])
def test_dft_of_a_dynamic_length_along_the_default_axis(opset):
    model, feeds = single("DFT", Fed(floats(1, 8, 6, 2), (1, 2)), opset=opset)
    check(model, feeds, {"x0": floats(1, 3, 16, 2)})


def test_dft_of_a_huge_prime_length_is_refused():
    assert "prime factor 10007" in refusal(single("DFT", floats(1, 10007, 1))[0])


@pytest.mark.parametrize(
    ("step", "window", "length", "onesided"),
    [
        (np.int64(4), floats(16), None, 1),
        (np.int64(3), None, np.int64(8), 0),
        (Fed(np.int64(5)), Fed(floats(8)), None, 1),
    ],
)
def test_stft(step, window, length, onesided):
    model, feeds = single("STFT", Fed(floats(2, 41, 1), (0, 1)), step, window, length, onesided=onesided)
    check(model, feeds, feeds | {"x0": floats(1, 16, 1)})


def spectrogram(length, shape="1,2500", before="signal = Identity(x)"):
    text = f"""(float[{shape}] x) => (y) {{
        {before}  samples = Unsqueeze(signal, last)  window = HannWindow(length)
        z = STFT(samples, step, window, length)  y = ReduceL2<keepdims = 0>(z, last)
    }}"""
    sizes = {"length": np.int64(length), "step": np.int64(160), "last": np.int64([-1])}
    return parse(text, **sizes, w=floats(8, 2500))


@pytest.mark.parametrize(("length", "is_fast"), [(256, False), (400, False), (512, True), (2048, True)])
def test_a_long_power_of_two_is_rfft2d(length, is_fast):
    feeds = [{"x": floats(*shape)} for shape in ((1, 2500), (3, 2048))]
    assert ("RFFT2D" in check(spectrogram(length, "N,T"), *feeds, tolerance=1e-4)) == is_fast


@pytest.mark.parametrize("length", [512, 1024])
def test_rfft2d_along_any_axis_of_a_padded_signal(length, tmp_path):
    x = floats(2, 600, 3, 1)
    model, feeds = single("DFT", x, np.int64(length), np.int64(1), onesided=1)
    path = encircle.convert(model, tmp_path / "m.tflite").output
    exact = np.fft.rfft(x[..., 0], length, axis=1)
    assert_same(run_litert(path, feeds), [np.float32(np.stack([exact.real, exact.imag], -1))], 2e-6)
    assert path.stat().st_size < 4096


def test_tables_serve_behind_a_layer_and_on_targets_without_rfft2d():
    assert "RFFT2D" not in check(spectrogram(512, "1,8", "signal = MatMul(x, w)"), tolerance=1e-4)
    assert "RFFT2D" not in check(spectrogram(512), suffix=".circle", tolerance=1e-4)


@pytest.mark.parametrize("target", ["litert", "gpu"])
def test_a_spectrogram_runs_beside_the_gpu(target, tmp_path):
    model, feeds = spectrogram(512), {"x": floats(1, 2500)}
    path = encircle.convert(model, tmp_path / "m.tflite", target=target).output
    assert ("RFFT2D" in encircle.inspect(path)["operators"]) == (target == "litert")
    assert_same(run_gpu(path, feeds.values())[0], run_onnx(model, feeds), 1e-4)


@pytest.mark.skipif(not PYTHON.exists(), reason="needs ./venv-setup.sh --with-old-runtime")
def test_rfft2d_on_the_old_runtime(tmp_path):
    model, feeds = spectrogram(512), {"x": floats(1, 2500)}
    path = encircle.convert(model, tmp_path / "m.tflite", target="tflite-2.14", verify=True).output
    assert_same(run_old(path, feeds.values())[0], run_onnx(model, feeds), 1e-4)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_window(op, periodic):
    model, feeds = single(op, np.int32(10), periodic=periodic)
    check(model, feeds, {"x0": np.array(33, np.int32)})


@pytest.mark.parametrize(
    ("bands", "length", "rate", "low", "high"), [(8, 16, 8192, 0, 4096), (40, 400, 16000, 20, 7600)]
)
def test_mel_weight_matrix(bands, length, rate, low, high):
    check_op("MelWeightMatrix", *np.int64([bands, length, rate]), *np.float32([low, high]))
