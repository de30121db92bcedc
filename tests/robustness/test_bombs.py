"""A small file that asks for terabytes ends within seconds and 2 GB."""

import os
import zipfile

import onnx
import pytest
from PIL import Image

import encircle
from example_model import example_model
from helpers.robustness.bombs import BOMBS
from helpers.robustness.confinement import confined

MOST_WRITTEN = 300 << 20


def convert(source, output):
    return encircle.convert(source, output, unroll=True).output.stat().st_size


@pytest.mark.parametrize("name", BOMBS)
def test_it_is_refused_or_left_to_the_runtime(name, tmp_path):
    onnx.save(BOMBS[name](), tmp_path / "bomb.onnx")
    kind, detail = confined(convert, tmp_path / "bomb.onnx", tmp_path / "bomb.tflite")
    (tmp_path / "bomb.tflite").unlink(missing_ok=True)
    assert kind in ("done", "refused"), detail
    assert detail < MOST_WRITTEN if kind == "done" else "more memory" not in detail


@pytest.mark.parametrize("name", ["functions", "heavy function"])
@pytest.mark.parametrize("form", ["library.onnx", "library.txt"])
def test_functions_from_a_file_have_the_same_limits(name, form, tmp_path):
    model, library = BOMBS[name](), tmp_path / form
    library.write_bytes(model.SerializeToString() if form.endswith("onnx") else onnx.printer.to_text(model).encode())
    model.ClearField("functions")
    kind, detail = confined(lambda: encircle.convert(model, tmp_path / "m.tflite", definitions=library))
    assert kind == "refused" and "functions expand" in detail, detail


def test_a_huge_label_file_is_refused(tmp_path):
    (labels := tmp_path / "labels.txt").touch()
    os.truncate(labels, 1 << 32)
    kind, detail = confined(lambda: encircle.convert(example_model(), tmp_path / "m.tflite", labels=labels))
    labels.unlink()
    assert kind == "refused" and "passes the limit" in detail


def test_a_image_of_too_many_pixels_is_refused(tmp_path):
    Image.new("1", (14_000, 14_000)).save(photo := tmp_path / "photo.png")
    options = {"image_mean": 0, "image_std": 255, "quantize": "int8", "calibration": photo}
    kind, detail = confined(lambda: encircle.convert(example_model(), tmp_path / "m.tflite", **options))
    assert kind == "refused" and "too many pixels" in detail


def test_packed_files_that_unpack_to_too_much_are_refused(tmp_path):
    encircle.convert(example_model(), path := tmp_path / "m.tflite")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("labels.txt", bytes(65 << 20))
    kind, detail = confined(encircle.inspect, path)
    assert kind == "refused" and "pass the limit" in detail
