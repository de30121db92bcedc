"""`encircle convert` as a shell sees it: exit codes, one-line errors, and outputs that are whole or untouched."""

import os
import pty
import resource
import signal
import subprocess
import sys

import onnx
import pytest

from example_model import example_model
from helpers.checks import assert_same, feeds_for, run_litert, run_onnx

ENCIRCLE = [sys.executable, "-m", "encircle"]
CONVERT = ["convert", "model.onnx", "-o", "out.tflite"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(example_model(), "model.onnx")
    return tmp_path


def encircle(*words, patch=None, **settings):
    """With `patch`, that code runs first in the command's own process."""
    command = [sys.executable, "-c", f"{patch}\nimport encircle.__main__"] if patch else ENCIRCLE
    return subprocess.run([*command, *words], capture_output=True, text=True, **settings)


def assert_converted(path):
    feeds = feeds_for(example_model())
    assert_same(run_litert(path, feeds), run_onnx(example_model(), feeds))


def test_odd_paths_and_two_at_once(folder):
    os.rename("model.onnx", "-mödel one.onnx")
    outputs = ["-résultat 1.tflite", "二.tflite"]
    runs = [
        subprocess.Popen([*ENCIRCLE, "convert", "-q", f"--output={name}", "--", "-mödel one.onnx"]) for name in outputs
    ]
    assert [run.wait() for run in runs] == [0, 0]
    for name in outputs:
        assert_converted(folder / name)


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["convert", "absent.onnx", "-o", "out.tflite"], 1, "absent.onnx"),
        (["convert", "model.onnx", "-o", "nowhere/out.tflite"], 1, "nowhere/out.tflite"),
        (["convert", "model.onnx", "-o", "out.bin"], 1, ".circle"),
        ([*CONVERT, "--input-shape", "imgae=1,3,32,32"], 1, "'image'"),
        ([*CONVERT, "--input-shape", "1,3,32,32"], 2, "NAME=SIZES"),
    ],
)
def test_mistakes(words, code, cause):
    result = encircle(*words)
    lines = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in lines[-1]
    assert code == 2 or len(lines) == 1


def test_quiet_and_summary():
    assert "out.tflite" in encircle(*CONVERT).stdout
    quiet = encircle(*CONVERT, "--quiet")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")


def test_a_full_disk_keeps_the_old_output(folder):
    (folder / "out.tflite").write_text("old")
    result = encircle(*CONVERT, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "cannot write out.tflite" in result.stderr
    assert (folder / "out.tflite").read_text() == "old"
    assert sorted(os.listdir()) == ["model.onnx", "out.tflite", "out.tflite.log"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_the_middle_of_writing_keeps_the_old_output(folder, number):
    (folder / "out.tflite").write_text("old")
    patch = f"""
import os, signal
from encircle.backends.flatbuffer import container
signal.signal(signal.SIGINT, signal.default_int_handler)
def write(file, *_, **__):
    file.write(bytes(100_000))
    os.kill(os.getpid(), {int(number)})
container.write = write"""
    result = encircle(*CONVERT, patch=patch)
    assert (folder / "out.tflite").read_text() == "old"
    if number != signal.SIGKILL:
        assert (result.returncode, result.stderr) == (130, "encircle: interrupted\n")
        assert sorted(os.listdir()) == ["model.onnx", "out.tflite", "out.tflite.log"]


def test_progress_shows_on_a_terminal_only():
    patch = "import encircle.cli.terminal; encircle.cli.terminal.PATIENCE = 0"
    assert encircle(*CONVERT, patch=patch).stderr == ""
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", f"{patch}\nimport encircle.__main__", *CONVERT], stderr=terminal, check=True)
    shown = os.read(reader, 4096).decode()
    assert "encircle: write ..." in shown
    assert "\x1b" not in shown


def test_heavy_packages_are_imported_late():
    patch = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    assert not {"numpy", "onnx"} & set(encircle("convert", "--help", patch=patch).stderr.split())
    heavy = {"onnxruntime", "tensorflow", "tqdm", "circle_schema", "onnx.reference", "ai_edge_litert.interpreter"}
    assert not heavy & set(encircle(*CONVERT, patch=patch).stderr.split())


def test_a_plain_conversion_imports_no_optional_feature():
    result = encircle(*CONVERT, patch="import atexit, sys; atexit.register(lambda: print(*sys.modules))")
    imported = result.stdout.split()
    assert result.returncode == 0
    features = ["frontend.decoder", "frontend.onnx.legalize", "quantization.tuning", "runtimes", "verification"]
    optional = [*(f"encircle.{name}" for name in features), "difflib", "fractions"]
    assert [name for name in imported if name.startswith(tuple(optional))] == []
