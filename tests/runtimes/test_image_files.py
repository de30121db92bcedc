"""Folders of images as samples, in the states in which people have them."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import encircle
from encircle.errors import OptionError
from encircle.ir.interface import ImageInput
from encircle.runtimes.samples import Input, read_samples
from helpers.checks import floats, parse

PLAIN = ImageInput(name="x", mean=(0, 0, 0), std=(1, 1, 1), channels_first=False)
FLOAT32 = np.dtype(np.float32)


def read(data, dims=(1, 4, 6, 3), image=PLAIN, dtype=FLOAT32):
    return [sample["x"] for sample in read_samples(data, [Input("x", dtype, dims, image)], calibrating=True)]


def test_every_kind_of_image_is_read_and_stray_files_are_not(tmp_path):
    (tmp_path / "g").mkdir()
    colour = Image.new("RGB", (31, 17), (204, 102, 51))
    colour.save(tmp_path / "a.JPG", quality=100)
    colour.convert("CMYK").save(tmp_path / "b.jpeg", quality=100)
    colour.convert("RGBA").save(tmp_path / "c.PNG")
    colour.convert("P").save(tmp_path / "d.png", transparency=bytes(8))
    Image.new("L", (2, 3), 77).save(tmp_path / "e.png")
    Image.fromarray(np.full((5, 5), 77 * 257, np.uint16)).save(tmp_path / "f.png")
    Image.new("LA", (9, 9), (77, 200)).save(tmp_path / "g/below.png")
    for stray in ("Thumbs.db", "notes.txt", "._a.JPG", ".DS_Store"):
        (tmp_path / stray).write_bytes(b"\0")
    samples = read(tmp_path)
    assert [sample.shape for sample in samples] == [(1, 4, 6, 3)] * 7
    np.testing.assert_allclose([sample[0, 1, 1] for sample in samples], [(204, 102, 51)] * 4 + [(77,) * 3] * 3, atol=2)


def test_a_image_is_turned_upright(tmp_path):
    upright, exif = np.arange(72, dtype=np.uint8).reshape(4, 6, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path), [[upright]])


def test_a_letterbox_keeps_the_proportions(tmp_path):
    Image.new("RGB", (60, 20), (255,) * 3).save(tmp_path / "a.png")
    [boxed] = read(tmp_path, image=replace(PLAIN, letterbox=True))
    assert boxed[0, :, 0, 0].tolist() == [114, 255, 255, 114] and (boxed == boxed[:, :, :1, :1]).all()
    assert (read(tmp_path)[0] == 255).all()


def test_the_source_gets_its_own_order_and_normalization(tmp_path):
    Image.new("RGB", (5, 7), (10, 20, 30)).save(tmp_path / "a.png")
    image = ImageInput(name="x", mean=(20, 0, 0), std=(2, 4, 5), channels_first=True, bgr=True)
    [sample] = read(tmp_path / "a.png", (2, 3, "height", 4), image)
    assert sample.shape == (2, 3, 7, 4) and sample[1, :, 0, 0].tolist() == [5, 5, 2]


def test_a_normalization_is_never_guessed(tmp_path):
    Image.new("RGB", (5, 7), (10, 20, 30)).save(tmp_path / "a.png")
    with pytest.raises(OptionError, match="--image-mean and --image-std"):
        read(tmp_path, image=None)
    assert read(tmp_path, (1, 3, 2, 2), None, np.dtype(np.uint8))[0][0, :, 0, 0].tolist() == [10, 20, 30]


def test_a_broken_image_is_named(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    with pytest.raises(OptionError, match=r"a\.png: it is not a readable JPEG or PNG file"):
        read(tmp_path)


def test_arrays_hold_pixels_or_normalized_floats():
    image = ImageInput(name="x", mean=(100,) * 3, std=(50,) * 3, channels_first=True)
    samples = read(np.full((2, 4, 6, 3), 200, np.uint8), (1, 3, 4, 6), image)
    samples += read(np.full((1, 3, 4, 6), 2.001), (1, 3, 4, 6), image)
    np.testing.assert_array_equal(samples, np.full((3, 1, 3, 4, 6), 2))
    with pytest.raises(OptionError, match="give raw pixels as uint8"):
        read(np.full((1, 3, 4, 6), 200.0), (1, 3, 4, 6), image)


def test_a_stored_file_is_verified_on_images(tmp_path):
    model = parse("(float[1,3,8,8] x) => (y) { y = Conv(x, w) }", w=floats(2, 3, 3, 3))
    for seed in range(2):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 20, 3), np.uint8)).save(
            tmp_path / f"{seed}.jpg"
        )
    encircle.convert(model, tmp_path / "m.tflite", image_mean=(1, 2, 3), image_std=255, image_bgr=True, letterbox=True)
    assert "2 samples" in encircle.verify(model, tmp_path / "m.tflite", data=tmp_path).summary()


def test_a_crop_keeps_the_centre(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 20, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path, image=replace(PLAIN, crop=0.5)), [[pixels[2:6, 7:13]]])
    model, path = parse("(float[1,4,6,3] x) => (y) { y = Neg(x) }"), tmp_path / "m.tflite"
    encircle.convert(model, path, image_mean=0, image_std=1, center_crop=True, verify=True, data=tmp_path)
    assert encircle.inspect(path)["picture"]["crop"] == 0.875
