"""How a stage's process is run, with a shell script in the place of the onnx-tf environment."""

import os
import signal
import subprocess
import sys

import onnx
import pytest

import encircle
from encircle.cli import one_import_onnx
from encircle.driver.tensorflow_routes import ONNX_TF_SETTING, publish_saved_model
from encircle.errors import OutputError
from helpers.checks import parse, refusal

MODEL = parse("(float[2] x) => (y) { y = Relu(x) }", opset=13)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    def write(script):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv(ONNX_TF_SETTING, str(path))

    onnx.save(MODEL, tmp_path / "m.onnx")
    return write


@pytest.mark.parametrize(
    ("script", "cause", "code"),
    [
        ("echo 'a.b.ValueError: no good' >&2; echo later; exit 3", "failed with exit code 3: ValueError: no good", 3),
        ("echo later; kill -9 $$", "was killed by signal 9", 137),
    ],
)
def test_failed_stage_names_itself_its_cause_and_the_log(stage, tmp_path, capfd, script, cause, code):
    stage(script)
    flags = ["-i", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.circle"), "--route", "onnx-tf"]
    assert one_import_onnx.main(flags) == code
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert f"stage onnx-tf {cause}" in err
    assert str(tmp_path / "m.circle.log") in err
    log = (tmp_path / "m.circle.log").read_text()
    assert all(part in log for part in (f"$ {tmp_path / 'python'}", "\nlater\n", "stage onnx-tf: "))
    assert not (tmp_path / "m.circle").exists()


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_interruption_leaves_no_child_and_no_file(stage, tmp_path, interruption):
    stage('touch "$TMPDIR/litter"; echo "child $$"; exec sleep 600')
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    command = [sys.executable, "-m", "encircle", "convert", "m.onnx", "-o", "m.circle", "--route=onnx-tf", "--verbose"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        child = next(int(line.split()[-1]) for line in process.stderr if line.startswith("child "))
        process.send_signal(interruption)
        process.stderr.read()
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
    assert {path.name for path in tmp_path.rglob("*")} == {"python", "m.onnx", "m.circle.log", "temporary"}


def test_missing_environment_gives_the_command_that_installs_it(monkeypatch, tmp_path):
    monkeypatch.setenv(ONNX_TF_SETTING, str(tmp_path))
    assert "./venv-setup.sh --with-onnx-tf" in refusal(MODEL, route="onnx-tf")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert "./venv-setup.sh --with-tensorflow" in refusal(MODEL, route="savedmodel")


def test_only_a_saved_model_is_replaced_by_one(tmp_path):
    new, output = tmp_path / "new", tmp_path / "m.savedmodel"
    for folder in (new, output):
        folder.mkdir()
        (folder / "saved_model.pb").write_text(folder.name)
    publish_saved_model(new, output)
    assert (output / "saved_model.pb").read_text() == "new"
    assert sorted(os.listdir(tmp_path)) == ["m.savedmodel", "new"]

    (output / "notes.txt").touch()
    with pytest.raises(OutputError, match=r"holds notes\.txt"):
        encircle.convert(MODEL, output)
    assert sorted(os.listdir(output)) == ["notes.txt", "saved_model.pb"]
