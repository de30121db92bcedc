"""`encircle check` names every problem at once, and its advice works."""

import json
import os
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.main import main
from helpers.checks import floats, parse, refusal, run_micro, run_onnx

SCHEMA = json.loads((Path(encircle.__file__).parent / "schemas/report.schema.json").read_text())
THREE_PROBLEMS = """(float[N,4] x) => (y, found) {
    wide = Cast<to=11>(x)
    square = Mul(wide, wide)
    [wave] waves = Sin(square)
    y = Cast<to=1>(waves)
    found = NonZero(x)
}"""
WIDE_ARITHMETIC = "(int64[4] a, int64[4] b) => (y) { [times] p = Mul(a, b)\n [over] y = Div(p, b) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)


def checked(model, target, **keywords):
    report = encircle.check(model, target=target, **keywords)
    jsonschema.validate(report.to_dict(), SCHEMA)
    return report.targets[Path(target).stem]


def problems(found, effect="refused"):
    return [problem for problem in found["problems"] if problem["effect"] == effect]


def target_without(*kinds):
    Path("small.toml").write_text('extends = "micro"\n[operators]\n' + "".join(f"{kind} = false\n" for kind in kinds))
    return "small.toml"


def test_one_check_names_three_problems_and_its_advice_converts(capsys):
    model = parse(THREE_PROBLEMS)
    onnx.save(model, "model.onnx")
    assert main(["check", "model.onnx", "--target", "micro", "--json"]) == 1
    assert os.listdir() == ["model.onnx"]
    [found] = json.loads(capsys.readouterr().out)["targets"]
    assert [(problem["nodes"][0], problem["flags"]) for problem in problems(found)] == [
        ("Sin node 'wave'", ["--float32"]),
        ("input 'x'", ["--input-shape", "x=1,4"]),
        ("output 'found'", ["--pad-outputs"]),
    ]
    assert (found["converts"], found["converts_with_flags"]) == (False, True)

    assert main(["check", "model.onnx", "--target", "micro", *found["flags"]]) == 0
    assert main(["convert", "model.onnx", "-o", "out.tflite", "--target", "micro", *found["flags"]]) == 0
    x = np.array([[0.5, 0, -1, 2]], np.float32)
    (y, indices, count), (waves, nonzero) = run_micro(Path("out.tflite"), [x]), run_onnx(model, {"x": x})
    np.testing.assert_allclose(y, waves, atol=1e-6)
    np.testing.assert_array_equal(indices[:, : count.item()], nonzero)


def test_a_refused_conversion_counts_the_other_problems():
    model = parse(THREE_PROBLEMS)
    assert refusal(model, target="micro").endswith("`encircle check` lists 2 more problems")
    assert refusal(model, target="micro", float32=True).endswith("`encircle check` lists 1 more problem")
    assert "more problem" not in refusal(model, target="micro", float32=True, sizes={"N": 1})


def test_problems_without_a_cure_are_grouped_by_cause():
    model = parse("(float[4] x) => (y) { [a] p = Floor(x)\n [b] q = Sqrt(p)\n [c] y = Floor(q) }")
    target = target_without("FLOOR", "FLOOR_DIV", "FLOOR_MOD", "CEIL", "ROUND", "CAST", "SQRT", "RSQRT", "LOG")
    found = checked(model, target)
    assert [problem["nodes"] for problem in problems(found)] == [
        ["Floor node 'a'", "Floor node 'c'"],
        ["Sqrt node 'b'"],
    ]
    assert (found["flags"], found["converts_with_flags"], found["is_complete"]) == ([], False, True)


def test_advice_that_fails_or_was_followed_is_not_given():
    model = parse("""(float[4] x, int64 n) => (float[4] y) {
        y = Loop(n, "", x) <body = step (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
            on = Identity(go)
            b = Sin(a)
        }>
    }""")
    target = target_without("WHILE")
    assert "--unroll" in refusal(model, target=target, int32=True)
    assert "--unroll" not in refusal(model, target=target, int32=True, unroll=True)
    report = encircle.check(model, target=target, int32=True)
    assert "WHILE" in report.summary()
    assert "--" not in report.summary()
    assert checked(model, target, constants={"n": 3})["flags"] == ["--unroll"]


def test_a_flag_that_needs_another_comes_with_it():
    model = parse("(int32 n) => (int32[?] y) { y = Range(zero, n, one) }", zero=np.int32(0), one=np.int32(1))
    found = checked(model, "micro")
    assert found["flags"] == ["--pad-outputs", "--max-length", "100"]
    assert found["converts_with_flags"]
    assert found["has_example_numbers"]


def test_other_sizes_are_tried_if_the_model_does_not_take_the_first():
    model = parse("(float[?,?,?] x) => (y) { y = Conv(x, w) }", w=floats(2, 1, 200))
    assert checked(model, "micro")["flags"] == ["--input-shape", "x=1,1,256"]


def test_problems_behind_a_refused_lowering_are_found():
    model = parse("(float[N,4] x) => (float[N,4] y) { [odd] y = Relu(x) }")
    model.graph.node[0].op_type, model.graph.node[0].domain = "Warp", "acme"
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    assert checked(model, "micro")["flags"] == ["--keep-custom", "acme::Warp", "--input-shape", "x=1,4"]


def test_fallbacks_and_narrowings_have_their_nodes_and_cures():
    model = parse(WIDE_ARITHMETIC)
    found = checked(model, "gpu")
    assert found["converts"]
    at_product = [problem for problem in problems(found, "fallback") if "Mul node 'times'" in problem["nodes"]]
    assert at_product
    assert encircle.check(model, target="gpu").error is None
    assert encircle.check(model, target="gpu", strict=True).error.code == "strict"
    [narrowed] = problems(checked(model, "micro", int32=True), "narrowed")
    assert "Div node 'over'" in narrowed["nodes"]
    assert encircle.check(model, target="micro", int32=True, strict=True).error is None


def test_without_targets_there_is_a_table_of_all(capsys):
    onnx.save(parse("(float[N,4] x) => (y) { y = Relu(x) }"), "model.onnx")
    assert main(["check", "model.onnx"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert rows["litert"].endswith("converts")
    assert rows["micro"].endswith("converts with --input-shape x=1,4")
    assert "--quantize int8" in rows["ethos-u55"]


@pytest.mark.parametrize(
    ("keywords", "code"),
    [({"sizes": {"M": 1}}, "bad_option"), ({"target": "none"}, "bad_option"), ({"verify": True}, "bad_option")],
)
def test_a_wrong_option_is_no_problem_of_a_target(keywords, code):
    with pytest.raises(encircle.ConversionError) as caught:
        encircle.check(parse(THREE_PROBLEMS), **{"target": ["micro", "gpu"], **keywords})
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[N,4] x) => (y) { y = Sigmoid(x) }", "dynamic dimensions"),
        ("(float[1,4] x) => (y) { y = NonZero(x) }", "sizes that depend on the data"),
        ("(float[1,4] x, bool[4] a) => (y, z) { y = Sigmoid(x)\n z = Not(a) }", "LOGICAL_NOT"),
    ],
)
def test_a_refusal_comes_before_the_samples_are_read(text, cause):
    def samples():
        raise AssertionError("the calibration has started")
        yield

    target = target_without("LOGICAL_NOT", "SELECT_V2", "EQUAL", "NOT_EQUAL", "CAST")
    assert cause in refusal(parse(text), target=target, quantize="int8", calibration=samples())


def test_each_target_gets_all_samples():
    model = parse("(float[1,4] x) => (y) { y = Sigmoid(x) }")
    samples = ({"x": floats(1, 4, seed=seed)} for seed in range(3))
    report = encircle.check(model, target=["micro", "ethos-u55"], quantize="int8", calibration=samples)
    assert report.error is None
