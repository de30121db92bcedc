"""What a wrapper relies on: JSON for each outcome, --strict, no foreign paths, progress and completion."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest

import encircle
from encircle import errors
from encircle.cli.main import main
from helpers.checks import floats, parse

SCHEMA = json.loads((Path(encircle.__file__).parent / "schemas/report.schema.json").read_text())
CONVERT = ["convert", "model.onnx", "-o", "out.tflite"]
PLAIN = "(float[N,4] x) => (y) { y = Sigmoid(x) }"
PARTLY_ON_THE_CPU = "(int64[4] a, int64[4] b) => (y) { p = Mul(a, b)\n y = Div(p, b) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    onnx.save(parse(PLAIN), "model.onnx")


def as_json(capsys, *words):
    try:
        status = main([*words, "--json"])
    except SystemExit as ending:
        status = ending.code
    report = json.loads(capsys.readouterr().out)
    jsonschema.validate(report, SCHEMA)
    return status, report


def test_json_is_the_report(capsys):
    status, report = as_json(capsys, *CONVERT, "--verify", "--strict", "--report", "report.json")
    assert (status, report) == (0, json.loads(Path("report.json").read_text()))
    assert "error" not in report
    assert (report["source"]["path"], report["result"]["path"]) == ("model.onnx", "out.tflite")
    assert '"/' not in json.dumps(report)


def test_a_refusal_has_its_node_and_hint(capsys):
    status, report = as_json(capsys, *CONVERT, "--target", "micro")
    error = report["error"]
    assert (status, error["code"], error["node"]) == (1, "unsupported", "input 'x'")
    assert error["hint"] == "fix the input sizes with --input-shape x=N,4"


@pytest.mark.parametrize(
    ("words", "status", "code"),
    [
        ([*CONVERT, "--unknown"], 2, "usage"),
        ([*CONVERT, "-o", "other.tflite"], 2, "usage"),
        ([*CONVERT, "--size", "M=1"], 1, "bad_option"),
        (["convert", "absent.onnx", "-o", "out.tflite"], 1, "invalid_model"),
        (["convert", "model.onnx", "-o", "absent/out.tflite"], 1, "cannot_write"),
        (["inspect", "absent.onnx"], 1, "invalid_model"),
    ],
)
def test_each_refusal_has_its_code(capsys, words, status, code):
    found, report = as_json(capsys, *words)
    assert (found, report["command"], report["error"]["code"]) == (status, words[0], code)


def test_each_code_is_in_the_schema():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    assert {kind.code for kind in kinds} <= set(SCHEMA["properties"]["error"]["properties"]["code"]["examples"])


def test_a_failed_verification_has_figures_and_a_code(capsys):
    encircle.convert(parse("(float[N,4] x) => (y) { y = Neg(x) }"), "other.tflite")
    status, report = as_json(capsys, "verify", "model.onnx", "other.tflite")
    assert (status, report["error"]["code"], report["verification"]["passed"]) == (1, "verification_failed", False)


def test_a_runtimes_complaint_names_no_folder(capsys):
    model = parse("(float[2,4] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    onnx.save(model, "model.onnx")
    np.savez("data.npz", x=floats(2, 4), shape=np.array([3, 3]))
    status, report = as_json(capsys, *CONVERT, "--verify", "--data", "data.npz")
    assert status == 1
    assert "cannot run it" in report["error"]["reason"]
    assert not re.search(r"[ \"']/\w+/", json.dumps(report))


def test_strict_fails_on_a_warning_and_keeps_the_old_output(capsys):
    onnx.save(parse(PARTLY_ON_THE_CPU), "model.onnx")
    report = encircle.convert("model.onnx", "out.tflite", target="gpu")
    assert "warning: left to the CPU" in report.summary()
    assert report.warnings
    assert set(report.warnings) <= set(report.notes)

    Path("out.tflite").write_text("old")
    status, refused = as_json(capsys, *CONVERT, "--target", "gpu", "--strict")
    assert (status, refused["error"]["code"], refused["warnings"]) == (1, "strict", report.warnings)
    assert main([*CONVERT, "--target", "gpu", "--strict"]) == 1
    assert "wrote" not in capsys.readouterr().out
    assert Path("out.tflite").read_text() == "old"


def test_strict_allows_a_loss_that_was_asked_for():
    report = encircle.convert(parse(PARTLY_ON_THE_CPU), "out.tflite", target="micro", int32=True, strict=True)
    assert "note: int64 is computed in int32" in report.summary()


def test_a_warning_about_one_signature_stays_one():
    signatures = {"plain": {"sizes": {"N": 1}}, "search": {"source": parse(PARTLY_ON_THE_CPU)}}
    report = encircle.convert("model.onnx", "out.tflite", target="gpu", signatures=signatures)
    assert any(warning.startswith("search: left to the CPU") for warning in report.warnings)


def test_calibration_and_verification_show_an_estimate_on_a_terminal():
    np.savez("data.npz", x=floats(3, 1, 4))
    program = "import encircle.runtimes.progress as progress; progress.PATIENCE = 0; import encircle.__main__"
    words = [*CONVERT, "--size", "N=1", "--quantize", "int8", "--calibration", "data.npz", "--verify", "--outputs-only"]
    reader, terminal = pty.openpty()
    size = {"TQDM_NCOLS": "100", "TQDM_NROWS": "20", "TQDM_MININTERVAL": "0"}
    with subprocess.Popen([sys.executable, "-c", program, *words], stderr=terminal, env=os.environ | size) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # Reading fails once the terminal has no writer.
            while True:
                shown += os.read(reader, 4096)
    assert process.returncode == 0
    for label in ("calibrating", "running the source", "verifying the file"):
        assert re.search(rf"{label}:[^\r]* 2/3 \[\d\d:\d\d<\d\d:\d\d", shown.decode())


@pytest.mark.parametrize(("typed", "completed"), [("conv", "convert"), ("convert --quantize mix", "mixed")])
def test_bash_completes(capsys, typed, completed):
    pytest.importorskip("shtab")
    with pytest.raises(SystemExit):
        main(["--print-completion", "bash"])
    call = f'COMP_WORDS=(encircle {typed}); COMP_CWORD={len(typed.split())}; _shtab_encircle; echo "${{COMPREPLY[@]}}"'
    result = subprocess.run(["bash"], input=f"{capsys.readouterr().out}\n{call}", capture_output=True, text=True)
    assert result.stdout.startswith(completed)
