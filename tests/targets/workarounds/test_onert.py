"""Faults of onert that show only between operators."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, floats, parse, run_onert, run_onnx


def test_a_loop_starts_from_constants_that_kernels_read_too(tmp_path):
    pytest.importorskip("onert")
    text = """(float[3] x) => (y, z) {
        u = Mul(x, p)
        v = Add(u, q)
        y, z = Loop(steps, , p, q) <body = step (int64 i, bool go, float[3] a, float[3] c)
            => (bool again, float[3] next_a, float[3] next_c) {
            again = Identity(go) next_a = Add(a, v) next_c = Mul(c, v)
        }>
    }"""
    model, x = parse(text, steps=2, p=floats(3, seed=1), q=floats(3, seed=2)), np.float32([1, 2, 3])
    encircle.convert(model, tmp_path / "m.circle", target="onert")
    assert_same(run_onert(tmp_path / "m.circle", [x]), run_onnx(model, {"x": x}))
