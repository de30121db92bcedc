"""The commands under a daemon, in a pipe, on a terminal that hangs up, and with paths in any encoding."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import encircle
from encircle.driver.tensorflow_routes import ONNX_TF_SETTING
from helpers.checks import assert_same, feeds_for, floats, parse, run_litert, run_onnx

MODEL = parse("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=floats(64, 64))
ENCIRCLE = [sys.executable, "-m", "encircle"]
CONVERT = [*ENCIRCLE, "convert", "m.onnx", "-o", "m.tflite"]
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ENCODINGS = [(b"caf\xe9", {"PYTHONIOENCODING": "utf-8:strict"}), ("café".encode(), ASCII_LOCALE)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")


def assert_converted(path):
    Path("plain.tflite").write_bytes(Path(path).read_bytes())
    assert_same(run_litert("plain.tflite", feeds_for(MODEL)), run_onnx(MODEL, feeds_for(MODEL)))


def test_closed_standard_streams():
    assert subprocess.run([*CONVERT, "--verify", "-v"], preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    assert_converted("m.tflite")
    refused = subprocess.run([*ENCIRCLE, "inspect", "absent"], stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    assert (refused.returncode, refused.stdout) == (1, b"")


def test_what_a_program_prints_to_a_closed_stream_reaches_no_file():
    program = """
import encircle, logging, os
class Handler(logging.Handler):
    def emit(self, record):
        os.write(1, b"printed"), os.write(2, b"printed")
logging.getLogger("encircle").addHandler(Handler()), logging.getLogger("encircle").setLevel(logging.DEBUG)
encircle.convert("m.onnx", "m.tflite")
"""
    subprocess.run([sys.executable, "-c", program], preexec_fn=lambda: os.closerange(0, 3), check=True)
    assert "printed" not in Path("m.tflite.log").read_text()
    assert_converted("m.tflite")


@pytest.mark.parametrize(("command", "code"), [([*CONVERT, "-v"], 0), ([*ENCIRCLE, "inspect", "absent"], 1)])
def test_a_broken_pipe_changes_no_exit_code(command, code):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=pipe).returncode == code


def test_a_result_that_cannot_be_printed_is_an_error():
    with open("/dev/full", "wb") as full:
        result = subprocess.run([*ENCIRCLE, "inspect", "m.onnx"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


def convert_with_signals(number, disposition):
    """The signal comes while the draft is being written, and once more while it is being removed."""
    program = f"""
import os, pathlib
from encircle.backends.flatbuffer import container
def signalled(function):
    return lambda *arguments, **keywords: (os.kill(os.getpid(), {int(number)}), function(*arguments, **keywords))[1]
container.write, pathlib.Path.unlink = signalled(container.write), signalled(pathlib.Path.unlink)
import encircle.__main__"""
    command = [sys.executable, "-c", program, *CONVERT[len(ENCIRCLE) :]]
    return subprocess.run(command, capture_output=True, preexec_fn=lambda: signal.signal(number, disposition))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_leaves_no_draft(number):
    result = convert_with_signals(number, signal.SIG_DFL)
    assert (result.returncode, result.stderr) == (130, b"encircle: interrupted\n")
    assert sorted(os.listdir()) == ["m.onnx", "m.tflite.log"]


def test_a_run_under_nohup_goes_on():
    assert convert_with_signals(signal.SIGHUP, signal.SIG_IGN).returncode == 0
    assert_converted("m.tflite")


def test_a_hangup_leaves_no_child_and_no_scratch_folder(tmp_path):
    Path("temporary").mkdir()
    Path("python").write_text('#!/bin/sh\ntouch "$TMPDIR/litter"; echo $$ >child; kill -HUP $PPID; exec sleep 600\n')
    Path("python").chmod(0o755)
    result = subprocess.run(
        [*CONVERT, "--route", "onnx-tf"],
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary"), ONNX_TF_SETTING: str(tmp_path / "python")},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    assert (result.returncode, os.listdir("temporary")) == (130, [])
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("child").read_text()), 0)


def run_in(setting, *words):
    result = subprocess.run([*ENCIRCLE, *words], env=os.environ | setting, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout


@pytest.mark.parametrize(("name", "setting"), ENCODINGS)
def test_outputs_in_any_encoding(name, setting):
    os.mkdir(name)
    stem = os.fsdecode(name + b"/" + name)
    reports = ["--report", f"{stem}.json", "--report", f"{stem}.html"]
    assert b"verified" in run_in(setting, "convert", "m.onnx", "-o", f"{stem}.tflite", "--verify", *reports)
    assert_converted(f"{stem}.tflite")
    assert json.loads(Path(f"{stem}.json").read_bytes())["verification"]["failure"] is None
    assert "caf" in Path(f"{stem}.html").read_text(encoding="utf-8")
    assert b"verified" in run_in(setting, "verify", "m.onnx", f"{stem}.tflite")

    run_in(setting, "rewrite", f"{stem}.tflite", "-o", f"{stem}.cc")
    assert b'#include "' + name + b'.h"' in Path(f"{stem}.cc").read_bytes()

    run_in(setting, "legalize", "m.onnx", "-o", f"{stem}.onnx", "--external-data")
    run_in(setting, "convert", f"{stem}.onnx", "-o", "again.tflite")
    assert_converted("again.tflite")
    assert encircle.list_tensors(f"{stem}.onnx")[0]["external"].startswith("caf")


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize(("name", "setting"), ENCODINGS)
def test_sources_in_any_encoding(name, setting, external_data, tmp_path):
    os.mkdir(name)
    stem = os.fsdecode(name + b"/" + name)
    encircle.save_onnx(MODEL, f"{stem}.onnx", external_data=external_data)
    setting = setting | {"TMPDIR": str(tmp_path / os.fsdecode(name))}
    assert b"verified" in run_in(setting, "convert", f"{stem}.onnx", "-o", "m.tflite", "--verify", "--report", "r.html")
    assert_converted("m.tflite")
