"""Random operators, by the mean and spread of many seeded draws."""

import numpy as np
import pytest

import encircle
from helpers.checks import load_litert, parse, run_litert


@pytest.mark.parametrize(
    ("node", "mean", "spread"),
    [
        ("RandomUniform<shape = [2, 5000], low = 1.0, high = 3.0, seed = 1.5>()", 2, 3**-0.5),
        ("RandomUniformLike<seed = 0.0>(x)", 0.5, 12**-0.5),
        ("RandomNormal<shape = [2, 5000], mean = -1.0, scale = 0.5, seed = -2.0>()", -1, 0.5),
        ("RandomNormalLike<seed = 3.0>(x)", 0, 1),
        ("Bernoulli<seed = 4.0>(x)", 0.2, 0.4),
        ("Multinomial<sample_size = 5000, seed = 5.0>(logits)", 0.8, 0.4),
    ],
)
def test_distribution(node, mean, spread, tmp_path):
    model = parse(f"(float[N,5000] x) => (y) {{ y = {node} }}", logits=np.log(np.float32([[1, 4], [2, 8]])))
    path, feeds = tmp_path / "m.tflite", {"x": np.full((2, 5000), 0.2, np.float32)}
    encircle.convert(model, path)
    interpreter = load_litert(path)
    [draws] = run_litert(interpreter, feeds)
    assert draws.shape == (2, 5000)
    np.testing.assert_allclose([draws.mean(), draws.std()], [mean, spread], atol=0.03)
    np.testing.assert_array_equal(run_litert(path, feeds)[0], draws)
    interpreter.invoke()
    assert (interpreter.get_tensor(interpreter.get_output_details()[0]["index"]) != draws).any()
