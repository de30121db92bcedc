"""`--size`, `--constant`, a `?` in `--input-shape`, and the refusals that suggest them."""

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.main import main
from helpers.checks import assert_same, floats, load_litert, parse, refusal, run_litert, run_onnx

DECODER = """(float[batch,new,4] x, float[batch,past,4] keys, float[batch,past,4] values,
    float[batch,"past + new"] mask, bool[1] cached) => (float[batch,?,4] y, float[batch,?] z) {
    z = Neg(mask)
    y = If(cached) <then_branch = a () => (float[?,?,4] all) { all = Concat<axis=1>(keys, values, x) },
                    else_branch = b () => (float[?,?,4] own) { own = Relu(x) }> }"""
FEEDS = {"x": floats(2, 1, 4), "keys": floats(2, 3, 4), "values": floats(2, 3, 4, seed=1), "mask": floats(2, 4)}
SIZES = {"batch": 2, "new": 1, "past": 3}


def signatures(path):
    return [slot["shape_signature"].tolist() for slot in load_litert(path).get_input_details()]


@pytest.mark.parametrize("cached", [False, True])
def test_a_merged_decoder_becomes_one_branch_of_fixed_sizes(cached, tmp_path):
    path, model = tmp_path / "model.tflite", parse(DECODER)
    encircle.convert(model, path, sizes=SIZES, constants={"cached": cached}, verify=True)
    assert signatures(path) == [list(array.shape) for array in FEEDS.values()]
    assert "IF" not in encircle.inspect(path)["operators"]
    assert_same(run_litert(path, FEEDS), run_onnx(model, FEEDS | {"cached": np.array([cached])}))


@pytest.mark.parametrize(("target", "outputs"), [("litert", ["y", "z"]), ("onert", ["y"]), ("gpu", ["y"])])
def test_the_placeholders_of_a_branch_are_left_out_for_devices(target, outputs, tmp_path):
    model = parse(
        """(float[2] x, bool go) => (float[2] y, float[?] z) {
        y, z = If(go) <then_branch = a () => (float[2] p, float[0] q) { p = Relu(x)  q = Identity(nothing) },
                       else_branch = b () => (float[2] r, float[2] s) { r = Neg(x)  s = Abs(x) }> }""",
        nothing=floats(0),
    )
    path = tmp_path / ("model.circle" if target == "onert" else "model.tflite")
    report = encircle.convert(model, path, target=target, constants={"go": True})
    assert [output["name"] for output in encircle.inspect(path)["outputs"]] == outputs
    assert any("left out: z" in note for note in report.notes) == ("z" not in outputs)


def test_the_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    onnx.save(parse(DECODER), "model.onnx")
    flags = ["--size", "batch=2", "--input-shape", "keys=?,3,4", "--constant", "cached=True"]
    assert main(["convert", "model.onnx", "-o", "out.tflite", *flags]) == 0
    np.savez("data.npz", **FEEDS)
    assert main(["verify", "model.onnx", "out.tflite", "--data", "data.npz", *flags]) == 0
    assert signatures("out.tflite") == [[2, -1, 4], [2, 3, 4], [2, -1, 4], [2, -1]]


def test_a_constant_may_be_a_whole_tensor(tmp_path):
    model = parse("(float[2] x, float[N] w) => (y) { y = Mul(x, w) }")
    encircle.convert(model, tmp_path / "model.tflite", constants={"w": [2, 0.5]})
    assert_same(run_litert(tmp_path / "model.tflite", {"x": np.float32([3, 4])}), [np.float32([6, 2])])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": {"bacth": 1}}, "no dynamic dimension 'bacth'; nearest: 'batch'"),
        ({"sizes": {"batch": -1}}, "whole number"),
        ({"sizes": {"past": 2**31 - 1, "new": 5}}, "whole number"),
        ({"sizes": {"batch": 1}, "input_shapes": {"x": [2, 1, 4]}}, "fixes dimension 0 at 1"),
        ({"constants": {"cache": True}}, "nearest: 'cached'"),
        ({"constants": {"cached": 2}}, "cannot hold that value"),
        ({"constants": {"cached": "yes"}}, "must be a number"),
        ({"constants": {"cached": [True, False]}}, "has shape [1], not [2]"),
        ({"constants": {"mask": [[1], [2, 3]]}}, "must be tensors"),
        ({"constants": {"mask": 1}}, "fills only a fixed shape"),
        ({"constants": {"mask": 1}, "sizes": {"batch": 10**6, "past": 10**6, "new": 1}}, "at most"),
    ],
)
def test_mistakes(options, words):
    assert words in refusal(parse(DECODER), **options)


def test_a_refusal_suggests_the_fewest_flags():
    message = refusal(parse(DECODER), target="gpu")
    assert "with --size batch=N --size new=N --size past=N; --constant cached=true" in message
    assert refusal(parse("(float[H,W,3] x) => (y) { y = Neg(x) }"), target="gpu").endswith("--input-shape x=N,N,3")
