"""The norms of a finished Circle file run on LiteRT, also in forms that only other converters write."""

import pytest

import encircle
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.schema import operator_names, vector
from helpers.checks import assert_same, floats, parse, run_litert, run_onnx


def instance_norm(shape, ending):
    text = f"(float[{shape}] x) => (y) {{ n = InstanceNormalization(x, g, b)  y = {ending}(n) }}"
    return parse(text, g=floats(4), b=floats(4, seed=1))


@pytest.mark.parametrize("sizes", [(5,), (3, 5)])
def test_an_instance_norm_with_a_dynamic_batch_and_a_fused_relu(sizes, tmp_path):
    spatial, edited = ",".join(map(str, sizes)), tmp_path / "edited.circle"
    path = encircle.convert(instance_norm(f"2,4,{spatial}", "Identity"), tmp_path / "m.circle").output
    schema, model, buffers = container.read(path)
    [main], names = model.subgraphs, operator_names(schema, model)
    [norm] = [each for each in main.operators if names[each.opcodeIndex] == "INSTANCE_NORM"]
    norm.builtinOptions.fusedActivationFunction = schema.number("ActivationFunctionType", "RELU")
    for tensor in main.tensors:
        if not tensor.buffer:
            tensor.shapeSignature = [-1, *vector(tensor.shape)[1:]]
    with edited.open("wb") as file:
        container.write(file, schema, model, buffers)
    for batch in (1, 3):
        feeds = {"x": floats(batch, 4, *sizes)}
        assert_same(run_litert(edited, feeds), run_onnx(instance_norm(f"N,4,{spatial}", "Relu"), feeds))
