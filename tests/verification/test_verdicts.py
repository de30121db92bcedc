"""A verdict rests on what was judged: each output of each sample, decisions by their scores, and --tolerance."""

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer import container
from encircle.report.report import MismatchError
from helpers.checks import floats, parse

CLASSIFIER = """(float[%d,16] x) => (y) {
    q = QuantizeLinear(x, step, zero)
    a = DequantizeLinear(q, step, zero)
    v = DequantizeLinear(w, fine, nought)
    [dense] b = MatMul(a, v)
    r = QuantizeLinear(b, step, zero)
    scores = DequantizeLinear(r, step, zero)
    %s
}"""
ARG_MAX = "y = ArgMax<axis=1>(scores)"
WEIGHTS = np.round(20 * floats(16, 10))
OTHER_WEIGHTS = np.round(20 * floats(16, 10, seed=1))


def classifier(end, weights=WEIGHTS, rows=1):
    scales = {"step": np.float32(0.05), "zero": np.uint8(128), "fine": np.float32(0.01), "nought": np.int8(0)}
    return parse(CLASSIFIER % (rows, end), w=weights.astype(np.int8), limit=np.float32(2), **scales)


@pytest.fixture
def verify(tmp_path):
    """Verify `source` against a file made from another model. `rename` edits the file's tensor names."""

    def run(source, other, rename=None, foreign=False, **keywords):
        path = encircle.convert(other, tmp_path / "model.tflite").output
        if rename or foreign:
            schema, model, buffers = container.read(path)
            model.description = "another converter" if foreign else model.description
            for tensor in model.subgraphs[0].tensors:
                tensor.name = (rename or {}).get(tensor.name, tensor.name)
            with (path := tmp_path / "edited.tflite").open("wb") as file:
                container.write(file, schema, model, buffers)
        try:
            report = encircle.verify(source, path, **keywords)
        except MismatchError as error:
            report = error.report
        return report.to_dict()["verification"] | {"summary": report.summary()}

    return run


@pytest.mark.parametrize("rename", [None, {b"used": b"unused"}], ids=["as written", "as the first release wrote it"])
def test_an_unused_part_of_a_split_is_not_blamed(verify, rename):
    text = "(float[2,8] x) => (y) { unused, used = Split<axis=1, num_outputs=2>(x)  t = Tanh(used)  y = %s(t) }"
    found = verify(parse(text % "Sin"), parse(text % "Cos"), rename)
    assert found["first_difference"]["op_type"] == "Sin"
    assert [layer["tensor"] for layer in found["layers"]] == (["t", "y"] if rename else ["used", "t", "y"])


def test_the_blamed_node_leads_to_the_output_that_is_named(verify):
    text = "(float[8] x) => (y, z) { z = %s(x)  y = %s(x) }"
    failure = verify(parse(text % ("Sin", "Abs")), parse(text % ("Cos", "Neg")))["failure"]
    assert "output 'y' differs" in failure
    assert "Abs node" in failure


def test_a_close_call_in_one_output_does_not_excuse_another(verify):
    text = "(float[2000] x) => (y, z) { a = Mul(x, c)  y = Floor(a)  z = Max(x, low) }"
    data = {"x": np.float32([1, -0.5, *[0.5] * 1998])}
    source = parse(text, c=np.float32(1.00001), low=np.float32(-1))
    assert "close call" in verify(source, parse(text, c=np.float32(0.99999), low=np.float32(-1)), data=data)["summary"]
    data["x"][1] = -5.5
    wrong = parse(text, c=np.float32(0.99999), low=np.float32(-2))
    assert "output 'z' differs" in verify(source, wrong, data=data)["failure"]


@pytest.mark.parametrize(
    "end",
    [
        ARG_MAX,
        "i = ArgMax<axis=1>(scores)  y = Cast<to=6>(i)",
        "y = Greater(scores, limit)",
        "y = QuantizeLinear(scores, step, zero)",
    ],
)
def test_other_weights_fail_whatever_the_model_ends_in(verify, end):
    assert verify(classifier(end), classifier(end))["summary"].startswith("verified on")
    found = verify(classifier(end), classifier(end, OTHER_WEIGHTS))
    assert "below 10 dB; most is lost at MatMul node 'dense'" in found["failure"]


def test_other_weights_fail_even_if_the_class_is_the_same(verify):
    found = verify(classifier(ARG_MAX), classifier(ARG_MAX, WEIGHTS // 2))
    assert found["outputs"][0]["description"] == "equal"
    assert "in the scores" in found["failure"]


def test_another_decision_from_the_same_scores_fails(verify):
    found = verify(classifier(ARG_MAX), classifier("y = ArgMin<axis=1>(scores)"))
    assert "output 'y' differs from the source in 100% of its values" in found["failure"]


def test_a_close_call_that_noise_tips_passes_with_a_note(verify):
    first, second = np.zeros((2, 16, 10))
    first[:, :2], second[:, :2] = (20, 19), (19, 20)
    found = verify(classifier(ARG_MAX, first), classifier(ARG_MAX, second), data={"x": np.ones((1, 16))})
    assert found["passed"]
    assert "100% of its values, where noise tips a close call" in found["summary"]


def test_without_scores_decisions_are_counted_over_all_samples(verify):
    data = {"x": floats(200, 16)}
    near = verify(classifier(ARG_MAX), classifier(ARG_MAX, WEIGHTS + np.eye(16, 10) * 3), foreign=True, data=data)
    assert near["passed"]
    assert "% of its values" in near["summary"]
    assert (
        "above 10%"
        in verify(classifier(ARG_MAX), classifier(ARG_MAX, OTHER_WEIGHTS), foreign=True, data=data)["failure"]
    )


@pytest.mark.parametrize("end", ["y = Identity(scores)", ARG_MAX])
def test_a_tolerance_holds_for_a_quantized_model(verify, end):
    models = classifier(end, rows=4), classifier(end, WEIGHTS + 1, rows=4)
    assert verify(*models)["passed"]
    assert verify(*models, tolerance=0.5)["passed"]
    strict = verify(*models, tolerance=1e-3)
    assert "above --tolerance 0.001" in strict["failure"]
    assert (strict["quantized"], strict["limit"]) == (False, 1e-3)


def test_a_failing_sample_is_not_hidden_by_an_output_that_is_exact_on_it(verify):
    text = """(float[1,2] x) => (y, z) {
        q = QuantizeLinear(x, step)  a = DequantizeLinear(q, step)  y = Max(a, low)  z = Min(a, high)
    }"""
    source, other = (parse(text, step=np.float32(1), low=np.float32(low), high=np.float32(100 + low)) for low in (1, 3))
    assert "output 'y'" in verify(source, other, data={"x": [[1, 1], [1, 200]]})["failure"]


@pytest.mark.parametrize(
    ("outputs", "outcome"), [("y", "verification inconclusive on"), ("y, z", "verified in part on")]
)
@pytest.mark.parametrize("node", ["Bernoulli(x)", "Sqrt(z)", "Mul(x, tiny)"])
def test_outputs_that_show_nothing_are_not_called_verified(verify, node, outputs, outcome):
    model = parse(f"(float[4] x) => ({outputs}) {{ z = Neg(x)  y = {node} }}", tiny=np.float32(1e-9))
    found = verify(model, model, data={"x": np.ones(4)})
    assert (found["passed"], found["unjudged"]) == (True, ["y"])
    assert found["summary"].startswith(outcome)


def test_one_sample_that_shows_an_output_is_enough(verify):
    model = parse("(float[1] x) => (y) { y = Mul(x, x) }")
    found = verify(model, model, data=iter([{"x": [1e-4]}, {"x": [1.0]}, {"x": [1e-4]}]))
    assert (found["samples"], found["unjudged"]) == (3, [])
