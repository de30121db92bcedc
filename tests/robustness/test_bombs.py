"""A small file that asks for terabytes ends within seconds and 2 GB."""

import onnx
import pytest

import encircle
from robustness.bombs import BOMBS
from robustness.confinement import confined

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
