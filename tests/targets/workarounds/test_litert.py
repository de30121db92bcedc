"""Graphs that LiteRT gets wrong if they are written plainly."""

import numpy as np
import pytest

import encircle
from helpers.checks import assert_same, check, feeds_for, floats, load_litert, parse, run_litert, run_onnx


def check_without_xnnpack(model, feed, folder):
    path = encircle.convert(model, folder / "model.tflite").output
    assert_same(run_litert(load_litert(path, xnnpack=False, threads=2), feed), run_onnx(model, feed))


@pytest.mark.parametrize("width", ["2", "W"])
def test_window_as_large_as_the_image(width, tmp_path):
    model = parse(f"(float[3,3,{width}] x) => (y) {{ y = Conv<pads=[0,1]>(x, w) }}", w=floats(4, 3, 2))
    check_without_xnnpack(model, feeds_for(model, W=2), tmp_path)


@pytest.mark.parametrize(
    ("dtype", "overwriting"),
    [("float", "Softmax(view)"), ("float", "Div(z, view)"), ("int32", "Sub(view, z)")],
)
def test_view_of_a_tensor_that_is_read_again(dtype, overwriting, tmp_path):
    model = parse(
        f"""({dtype}[2,4] x, {dtype}[4,2] z) => (y) {{
            first = Neg(x) shared = Sub(first, x) view = Reshape(shared, turned) changed = {overwriting}
            late = Transpose(changed) y = Max(late, shared)
        }}""",
        turned=[4, 2],
    )
    check_without_xnnpack(model, feeds_for(model), tmp_path)


@pytest.mark.parametrize("product", ["Mul(x, zero)", "Div(zero, x)"])
@pytest.mark.parametrize("then", ["Mul(first, x)", "Add(first, ones)"])
@pytest.mark.parametrize("node", ["Max(known, row)", "Min(row, known)"])
def test_product_of_zero_keeps_its_shape(product, then, node):
    text = f"(float[4,8] x, float[1,8] row) => (y) {{ first = {product} known = {then} y = {node} }}"
    check(parse(text, zero=np.float32(0), ones=np.ones((4, 1), np.float32)))
