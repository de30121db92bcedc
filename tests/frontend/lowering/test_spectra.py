"""Fourier transforms, windows and mel filters."""

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, assert_same, check, check_op, floats, refusal, run_litert, single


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
