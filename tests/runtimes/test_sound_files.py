"""WAV files as --data and --calibration."""

import numpy as np
import pytest

import encircle
from encircle.errors import OptionError
from encircle.runtimes.samples import Input, read_samples
from helpers.checks import floats, parse

soundfile = pytest.importorskip("soundfile")
STEREO = np.random.default_rng(0).integers(-9000, 9000, (100, 2), np.int16) * np.int16(2)
MONO = STEREO.mean(1) / 2**15


def samples(path, dims, dtype="float32"):
    return [each["x"] for each in read_samples(path, [Input("x", np.dtype(dtype), dims)])]


@pytest.fixture
def sound(tmp_path):
    soundfile.write(tmp_path / "a.WAV", STEREO, 16000)
    return tmp_path / "a.WAV"


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("dims", [["T"], ["N", "T"], [1, 1, 100], [1, "T", 1]])
def test_a_sound_is_mixed_down_and_scaled(dims, subtype, tmp_path):
    soundfile.write(tmp_path / "a.wav", STEREO / 2**15, 16000, subtype)
    [sample] = samples(tmp_path, dims)
    assert sample.ndim == len(dims)
    np.testing.assert_allclose(sample.ravel(), MONO, atol=2**-15)


def test_a_fixed_length_cuts_windows(sound):
    np.testing.assert_allclose(samples(sound, [1, 40]), np.pad(MONO, (0, 20)).reshape(3, 1, 40))
    np.testing.assert_array_equal(samples(sound, [1, 2, 50], "int16"), [STEREO[:50].T[None], STEREO[50:].T[None]])


def test_what_is_no_waveform_or_no_sound_is_refused(sound):
    with pytest.raises(OptionError, match=r"\[1, 80, 30\], which is no such waveform"):
        samples(sound, [1, 80, 30])
    sound.write_bytes(b"RIFF")
    with pytest.raises(OptionError, match="not a readable WAV file"):
        samples(sound, [1, 30])


def test_sounds_calibrate_and_verify(sound, tmp_path):
    model = parse("(float[1,1,50] x) => (y) { y = Conv(x, w) }", w=floats(4, 1, 5))
    options = {"quantize": "int8", "calibration": tmp_path, "verify": True, "data": sound}
    assert "the worst of 2 samples" in encircle.convert(model, tmp_path / "m.tflite", **options).summary()
