"""The public functions: their signatures, and what they make of wrong arguments and of our own bugs."""

import inspect

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli import one_import_onnx, tflite2circle
from encircle.cli.main import main
from encircle.errors import InternalError, InvalidModelError
from encircle.passes.rewriting import rewrite
from helpers.checks import floats, parse, single

RELEASED = {
    "convert": """source, output, *, input_shapes=None, route='direct', target=None, circle_schema=None, unroll=False,
        unroll_rnn=False, unroll_lstm=False, unroll_gru=False, unfold_batch_matmul=False, int32=False,
        channels_last=False, inputs=None, outputs=None, quantize=None, calibration=None, integer_io=False,
        keep_float=(), verify=False, data=None, report=None, save_intermediate=False""",
    "verify": """source, converted, *, data=None, target=None, tolerance=None, input_shapes=None, inputs=None,
        outputs=None, report=None""",
    "inspect": "source",
    "legalize": """source, output=None, *, input_shapes=None, unroll=False, unroll_rnn=False, unroll_lstm=False,
        unroll_gru=False, int32=False, keep_io_order=False, external_data=False, size_threshold=1024""",
    "strip": "source, output=None, *, threshold=128, op_type='ConstantOfShape', domain=''",
    "rewrite": "source, output, *, target=None",
    "load_onnx": "path, *, external_data=True",
    "list_tensors": "source",
    "load_tensors": "model, names, source",
    "save_onnx": "model, output, *, external_data=False, size_threshold=1024, source=None",
}
MODEL = parse("(float[N,3] x) => (y) { y = Add(x, w) }", w=floats(3))


def spelled(function, keyword_only):
    parameters = inspect.signature(function).parameters.values()
    chosen = [each for each in parameters if (each.kind is each.KEYWORD_ONLY) == keyword_only]
    return [str(each.replace(annotation=each.empty)) for each in chosen]


@pytest.mark.parametrize("name", RELEASED)
def test_released_signature_holds(name):
    positional, _, keywords = (part.replace(",", " ").split() for part in RELEASED[name].partition("*"))
    assert spelled(getattr(encircle, name), False) == positional
    assert set(keywords) <= set(spelled(getattr(encircle, name), True))


@pytest.mark.parametrize("words", [["--quant", "int8"], ["--veri"]])
def test_a_flag_is_not_abbreviated(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a.onnx", "-o", "a.tflite", *words])
    assert f"unrecognized arguments: {words[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "keywords",
    [
        *({"source": wrong} for wrong in (None, 3, b"model", MODEL.graph, ["a.onnx"])),
        *({"output": wrong} for wrong in (None, 3)),
        *({"input_shapes": wrong} for wrong in ([1, 3], "x=1,3", {"x": 3}, {"x": None}, {"x": "13"}, {0: [1, 3]})),
        *({name: 3} for name in ("target", "inputs", "outputs", "report", "calibration", "keep_float", "route")),
        {"outputs": [3]},
        {"unroll": ["LSTM"]},
        {"verfy": True},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_wrong_argument_is_named(keywords, tmp_path):
    with pytest.raises(encircle.ConversionError, match=rf"^convert\(\).*{next(iter(keywords))}") as caught:
        encircle.convert(**{"source": MODEL, "output": tmp_path / "model.tflite"} | keywords)
    assert isinstance(caught.value, TypeError)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", RELEASED)
def test_each_function_checks_its_source(name):
    required = [part for part in spelled(getattr(encircle, name), False) if "=" not in part]
    with pytest.raises(encircle.ConversionError, match=rf"^{name}\(\): {required[0]} has the wrong type: 3$"):
        getattr(encircle, name)(3, *["a"] * (len(required) - 1))


@pytest.mark.parametrize(
    "keywords",
    [
        {"input_shapes": {"x": np.array([2, 3])}, "outputs": "y"},
        {"input_shapes": {"x": (np.int64(2), 3)}, "outputs": {"y"}, "int32": 1, "unroll": np.True_},
        {"keep_float": None, "channels_last": None, "verify": None},
    ],
)
def test_usual_stand_ins_are_taken(keywords, tmp_path):
    assert encircle.convert(MODEL, tmp_path / "model.tflite", **keywords).output.exists()


def test_exception_of_the_callers_samples_passes_through(tmp_path):
    def samples():
        yield {"x": floats(2, 3)}
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        encircle.convert(MODEL, tmp_path / "model.tflite", verify=True, data=samples())


@pytest.mark.parametrize("output", [".", "", "/", "..", "folder", "folder/", "folder.tflite", "absent/.."])
def test_folder_as_output(output, tmp_path, monkeypatch, capsys):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name in ("folder", "folder.tflite"):
        (tmp_path / "here" / name).mkdir()
    onnx.save(MODEL, "model.onnx")
    encircle.convert(MODEL, "model.tflite")
    before = set(tmp_path.rglob("*"))
    for words in (["convert"], ["legalize"], ["legalize", "--external-data"], ["strip"]):
        assert main([*words, "model.onnx", "-o", output]) == 1
    assert main(["rewrite", "model.tflite", "-o", output]) == 1
    assert tflite2circle.main(["model.tflite", output]) == 255
    assert one_import_onnx.main(["-i", "model.onnx", "-o", output or "."]) == 255
    assert ["it is a folder" in line for line in capsys.readouterr().err.splitlines()] == [True] * 7
    assert set(tmp_path.rglob("*")) == before


def broken(*_, **__):
    raise KeyError("ours")


@pytest.mark.parametrize(
    "place", ["ir.builder.Builder.add", "ir.graph.Graph.prune", "driver.flatbuffer_writer.write_module"]
)
def test_bug_says_so_and_leaves_its_traceback(place, tmp_path, monkeypatch, capsys):
    onnx.save(single("Softsign", floats(3))[0], tmp_path / "model.onnx")
    monkeypatch.setattr(f"encircle.{place}", broken)
    assert main(["convert", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "model.tflite")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.count("bug in encircle") == 1
    assert ("Softsign node" in line) == place.endswith("add")
    assert "in broken" in (tmp_path / "model.tflite.log").read_text()
    assert not (tmp_path / "model.tflite").exists()


def test_operands_that_do_not_fit_after_lowering_are_our_bug(tmp_path, monkeypatch):
    def wrong_pass(graph):
        rewrite(graph, lambda b, op: b.reshape(op.inputs[1], [7]))

    monkeypatch.setattr("encircle.driver.passes.choose_layouts", wrong_pass)
    with pytest.raises(InternalError, match=r"Add node that makes 'y'.*cannot reshape"):
        encircle.convert(MODEL, tmp_path / "model.tflite")


def test_malformed_node_is_invalid_by_onnx_rules(tmp_path):
    graph = parse("(float[2,3] x) => (float[] y) { y = DepthToSpace<blocksize=2>(x) }")
    with pytest.raises(InvalidModelError, match="DepthToSpace node"):
        encircle.convert(graph, tmp_path / "model.tflite")
