"""A file with dynamic dimensions can be allocated before it is resized, at the smallest sizes that work."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, floats, load_litert, parse, run_onnx

CONSTANTS = {
    "wide": floats(2, 1, 256),
    "narrow": floats(2, 2, 5),
    "square": floats(1, 1, 3, 5),
    "matrix": floats(24, 2),
    "block": floats(5, 7, 2),
    "rows": np.int64([-1, 160]),
    "twice": np.float32([1, 1, 2, 2]),
    "margins": np.int64([0, 0, 0, 3]),
    "four": np.int64([4]),
}


@pytest.mark.parametrize(
    ("shape", "nodes", "smallest"),
    [
        ("N,1,T", "y = Conv<strides=[160]>(x, wide)", [1, 1, 256]),
        ("N,1,T", "a = Conv<strides=[160]>(x, wide) y = Conv(a, narrow)", [1, 1, 896]),
        ("N,1,H,W", "y = Conv(x, square)", [1, 1, 3, 5]),
        ("N,1,H,W", "y = Conv<pads=[1,2,1,2]>(x, square)", [1, 1, 1, 1]),
        ("1,1,H,W", "p = MaxPool<kernel_shape=[2,2],strides=[2,2]>(x) u = Resize(p, , twice) y = Concat<axis=1>(u, x)",
         [1, 1, 2, 2]),
        ("N,K", "y = MatMul(x, matrix)", [1, 24]),
        ("A,B,C", "y = Concat<axis=2>(x, block)", [5, 7, 1]),
        ("T", "y = Reshape(x, rows)", [160]),
        ("N,T", 'y = Pad<mode="reflect">(x, margins)', [1, 4]),
        ("N,T", "y, indices = TopK(x, four)", [1, 4]),
    ],
)  # fmt: skip
def test_allocates_and_runs_as_stored(shape, nodes, smallest, tmp_path):
    model = parse(f"(float[{shape}] x) => (y) {{ {nodes} }}", **CONSTANTS)
    interpreter = load_litert(encircle.convert(model, tmp_path / "model.tflite").output)
    interpreter.allocate_tensors()
    [slot] = interpreter.get_input_details()
    assert list(slot["shape"]) == smallest
    interpreter.set_tensor(slot["index"], floats(*smallest))
    interpreter.invoke()
    got = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert_same([got], run_onnx(model, {"x": floats(*smallest)}))
