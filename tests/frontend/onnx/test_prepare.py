import numpy as np
import onnx
import pytest

from encircle.driver.annotation import annotate
from encircle.errors import ConversionError
from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.reading import read
from encircle.frontend.onnx.shape_inference import dims_of
from helpers.onnx_models import op_types, parse_as_is, run, uniform

TEXT = """
g (float[N,4] image, float[N,2] extra) => (float[1,2] scores) <float[1,4] hidden> {
    hidden = Mul(image, w)  left, right = Split<axis=1>(hidden)  sum = Add(left, right)  scores = Sub(sum, extra)
}"""


def prepared(text=TEXT, **options):
    source = parse_as_is(text, w=uniform(4))
    before = source.SerializeToString()
    model = prepare(read(source), **options).proto
    assert source.SerializeToString() == before
    onnx.checker.check_model(model, full_check=True)
    return model


def test_nothing_to_do():
    model = read(parse_as_is(TEXT, w=uniform(4)))
    assert prepare(model) is model


@pytest.mark.parametrize("batch", [0, 3])
def test_shapes_override_stale_declarations(batch):
    model = prepared(input_shapes={"image": [batch, 4], "extra": np.array([batch, 2])})
    assert run(model, uniform(batch, 4), uniform(batch, 2))[0].shape == (batch, 2)


def test_cut_between_tensors():
    model = prepared(inputs=["hidden"], outputs=["sum"], input_shapes={"image": [3, 4]})
    assert op_types(model) == ["Split", "Add"]
    assert not model.graph.initializer
    assert [(value.name, dims_of(value.type)) for value in model.graph.input] == [("hidden", [3, 4])]
    x = uniform(3, 4)
    np.testing.assert_allclose(run(model, x)[0], x[:, :2] + x[:, 2:])


def test_cut_at_one_of_two_outputs_keeps_the_inputs_still_needed():
    model = prepared(inputs=["left"], outputs=["sum"])
    assert [value.name for value in model.graph.input] == ["left", "image"]
    left, image = uniform(1, 2), uniform(1, 4)
    np.testing.assert_allclose(run(model, left, image)[0], left + (image * uniform(4))[:, 2:])


def test_cut_where_onnx_cannot_infer_the_shape():
    text = """g (float[6] x) => (float[?] y) {
        size = Shape(x)  two = Constant<value_ints=[2]>()  half = Div(size, two)
        part = Slice(x, two, half)  y = Neg(part) }"""
    assert dims_of(prepared(text, inputs=["part"], annotate=annotate).graph.input[0].type) == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shapes": {"imag": [1, 4]}}, "no input 'imag'; nearest: 'image'"),
        ({"input_shapes": {"image": [4]}}, r"has 2 dimensions, \[N, 4\]"),
        ({"input_shapes": {"image": [1, 5]}}, "fixes dimension 1 at 4"),
        ({"input_shapes": {"image": [-1, 4]}}, "whole number"),
        ({"input_shapes": {"image": [1.5, 4]}}, "whole number"),
        ({"outputs": ["hiden"]}, "--outputs: the model has no tensor 'hiden'; nearest: 'hidden'"),
        ({"inputs": ["left", "left"]}, "twice"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ConversionError, match=message):
        prepared(**options)


@pytest.mark.parametrize(("last", "message"), [("local.f0", "calls itself"), ("Neg", "more than 300,000 nodes")])
def test_functions_that_never_end(last, message):
    text = "g (float[4] x) => (float[4] y) { y = local.f0(x) }"
    for depth in range(40):
        inner = f"local.f{depth + 1}" if depth < 39 else last
        text += '<domain: "local", opset_import: ["": 17, "local": 1]>'
        text += f"f{depth} (x) => (y) {{ t = {inner}(x) y = {inner}(t) }}"
    with pytest.raises(ConversionError, match=message):
        prepared(text)
