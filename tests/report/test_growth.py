"""A file that is much larger than its source says why."""

import ml_dtypes
import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse

LAYER = "(float[1,128] x) => (y) { k = Cast<to = 1>(w)  y = MatMul(x, k) }"
SQUARE = "(float[256,256] x) => (y) { square = Mul(rows, columns)  [shift] y = Add(x, square) }"
STEPS = "(float[200,1,2] x) => (y) { [steps] y = RNN<hidden_size = 2>(x, w, u) }"


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (parse(LAYER, w=floats(128, 128).astype(ml_dtypes.bfloat16)), {}, "the source's bfloat16 weights"),
        (parse(LAYER, w=floats(128, 128).astype(np.float16)), {"target": "micro"}, "'micro' cannot keep"),
        (parse(SQUARE, rows=floats(256, 1), columns=floats(256)), {}, "for Add node 'shift', with 256.0 KiB"),
        (parse(STEPS, w=floats(1, 2, 2), u=floats(1, 2, 2)), {"unroll": True}, "and RNN node 'steps' has"),
    ],
)
def test_the_summary_says_why(model, options, reason, tmp_path):
    [note] = encircle.convert(model, tmp_path / "model.tflite", **options).notes
    assert "times as large as its source" in note
    assert reason in note


@pytest.mark.parametrize("depth", [1, 128])
def test_a_file_that_is_tiny_or_has_not_grown_gets_no_note(depth, tmp_path):
    assert not encircle.convert(parse(LAYER, w=floats(128, depth)), tmp_path / "model.tflite").notes
