"""No command and no function changes a file that it reads, or one of the user's that it was not told to write."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import encircle
from encircle.cli import one_import_onnx, tflite2circle
from encircle.cli.main import main, make_parser
from encircle.cli.parser import given_options
from encircle.errors import OptionError
from encircle.options import Options
from helpers.checks import assert_same, feeds_for, floats, parse, run_litert, run_onnx

MODEL = parse("(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=floats(32, 32))
MINE = "// This is the user's own file.\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    encircle.save_onnx(MODEL, "split.onnx", external_data=True)
    Path("samples").mkdir()
    for name in ("data.npz", "samples/0.npz"):
        np.savez(name, x=floats(1, 32))
    Path("labels.txt").write_text("label\n" * 32)
    Path("functions.txt").write_text('<domain: "acme", opset_import: ["": 21]> Same (x) => (y) { y = Identity(x) }')
    Path("board.toml").write_text('extends = "base.toml"\nfallback = "host.toml"\n')
    Path("npu.toml").write_text('extends = "circle"\n')
    Path("base.toml").write_text('extends = "litert"\n')
    Path("host.toml").write_text('extends = "litert"\n')
    Path("vendor.toml").write_text('extends = "litert"\n[format]\nbindings = "bindings.py"\n')
    Path("bindings.py").write_text("from ai_edge_litert.schema_py_generated import *\n")
    Path("m.cfg").write_text("[one-import-onnx]\ninput_path=split.onnx\n")
    return tmp_path


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, words, capsys, cause):
    before = contents()
    capsys.readouterr()
    assert command(words.split()) in (1, 255)
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    after = contents()
    assert {path: after[path] for path in before} == before
    assert all(path.suffix == ".log" for path in after.keys() - before.keys())


READ = {
    "m.onnx": "m.onnx",
    "split.onnx.data": "split.onnx",
    "functions.txt": "m.onnx --define functions.txt",
    "labels.txt": "m.onnx --labels labels.txt",
    "board.toml": "m.onnx --target board.toml",
    "base.toml": "m.onnx --target board.toml",
    "host.toml": "m.onnx --target board.toml",
    "bindings.py": "m.onnx --target vendor.toml",
    "data.npz": "m.onnx --verify --data data.npz",
    "samples/0.npz": "m.onnx --quantize int8 --calibration samples",
    "./split.onnx.data": "m.onnx --signature a --signature b=split.onnx",
    "./data.npz": "m.onnx --quantize int8 --signature a --calibration samples --signature b --calibration data.npz",
}


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("written", ["out.tflite", "report.json"])
@pytest.mark.parametrize("read", READ)
def test_convert_writes_to_nothing_that_it_reads(read, written, link, capsys):
    link(read, written)
    assert_refused(main, f"convert {READ[read]} -o out.tflite --report report.json", capsys, "it is the source")


@pytest.mark.parametrize(
    ("command", "words", "read"),
    [
        (main, "verify m.onnx m.tflite --data samples --report out.json", "samples/0.npz"),
        (main, "verify m.onnx m.tflite --target board.toml --report out.json", "base.toml"),
        (main, "verify m.onnx m.tflite --report out.json", "m.tflite"),
        (main, "rewrite m.tflite -o out.tflite --target board.toml", "host.toml"),
        (main, "legalize split.onnx -o out.onnx", "split.onnx.data"),
        (main, "strip split.onnx -o out.onnx", "split.onnx.data"),
        (tflite2circle.main, "m.tflite out.circle", "m.tflite"),
        (one_import_onnx.main, "-C m.cfg -o out.circle", "m.cfg"),
        (one_import_onnx.main, "-C m.cfg -o out.circle", "split.onnx.data"),
        (one_import_onnx.main, "-C m.cfg -o out.circle --target npu.toml", "npu.toml"),
    ],
)
def test_neither_do_the_other_commands(command, words, read, capsys):
    encircle.convert("m.onnx", "m.tflite")
    os.link(read, next(word for word in words.split() if word.startswith("out.")))
    assert_refused(command, words, capsys, "it is the source")


def test_an_output_may_lie_among_the_samples():
    for _ in range(2):
        encircle.convert("m.onnx", "samples/m.tflite", quantize="int8", calibration="samples", report="samples/r.json")
    assert sorted(os.listdir("samples")) == ["0.npz", "m.tflite", "m.tflite.log", "r.json"]


def test_a_saved_model_folder_may_not_hold_a_source(capsys):
    Path("m.savedmodel/assets").mkdir(parents=True)
    shutil.copy("m.onnx", "m.savedmodel/assets")
    assert_refused(main, "convert m.savedmodel/assets/m.onnx -o m.savedmodel", capsys, "it holds the source")


@pytest.mark.parametrize("other", ["out.cc", "out.h", "out.cc.log", "r.html"])
def test_two_results_are_never_one_file(other, capsys):
    os.symlink(other, "r.json")
    assert_refused(main, "convert m.onnx -o out.cc --report r.html --report r.json", capsys, "another output")


@pytest.mark.parametrize(
    ("command", "words", "side_file"),
    [
        (main, "convert m.onnx -o out.cc", "out.h"),
        (main, "rewrite m.tflite -o out.cc", "out.h"),
        (main, "convert m.onnx -o out.tflite --save-intermediate", "out.tflite.1-lower.txt"),
        (main, "legalize m.onnx -o out.onnx --external-data", "out.onnx.data"),
        (one_import_onnx.main, "-i m.onnx -o out.circle --save_intermediate", "out.tflite"),
        (one_import_onnx.main, "-i m.onnx -o out.circle --save_intermediate --keep_io_order", "m~.onnx"),
    ],
)
def test_a_side_file_replaces_only_an_earlier_one(command, words, side_file, capsys):
    encircle.convert("m.onnx", "m.tflite")
    Path(side_file).write_text(MINE)
    assert_refused(command, words, capsys, f"{side_file}: what is there is not encircle's")
    os.remove(side_file)
    assert [command(words.split()), command(words.split())] == [0, 0]
    assert os.path.getsize(side_file)


def test_a_kept_command_of_one_is_not_replaced_by_another(capsys):
    Path("one-import-onnx").write_text("new")
    Path("original-one-import-onnx").write_text("old")
    assert_refused(one_import_onnx.main, "--install_driver .", capsys, "original-one-import-onnx")


@pytest.mark.parametrize("make", [shutil.copy, os.link, os.symlink])
def test_a_foreign_log_is_kept(make):
    Path("mine.txt").write_text(MINE)
    make("mine.txt", "out.tflite.log")
    for _ in range(2):
        assert "the log is out.tflite.1.log" in encircle.convert("m.onnx", "out.tflite").summary()
    assert Path("mine.txt").read_text() == Path("out.tflite.log").read_text() == MINE
    assert Path("out.tflite.1.log").read_text().count("\ndone\n") == 1
    assert_same(run_litert("out.tflite", feeds_for(MODEL)), run_onnx(MODEL, feeds_for(MODEL)))


def test_the_log_is_never_written_through_a_link():
    encircle.convert("m.onnx", "first.tflite")
    earlier = Path("first.tflite.log").read_text()
    os.symlink("first.tflite.log", "a.tflite.log")
    os.link("first.tflite.log", "b.tflite.log")
    os.symlink("absent", "c.tflite.log")
    for name in "abc":
        encircle.convert("m.onnx", f"{name}.tflite")
    assert Path("first.tflite.log").read_text() == earlier
    assert "output: b.tflite" in Path("b.tflite.log").read_text()
    assert not os.path.exists("absent")


@pytest.mark.parametrize("log", ["", "encircle 0.1.0, Python 3.11.7, onnx 1.24.0\ndone\n", "refused: no such target\n"])
def test_the_side_files_of_the_first_release_are_ours(log):
    Path("out.cc.log").write_text(log)
    Path("out.h").write_text("// Written by encircle 0.1.0.\n")
    encircle.convert("m.onnx", "out.cc")
    assert "output: out.cc" in Path("out.cc.log").read_text()
    assert "out_data" in Path("out.h").read_text()


@pytest.mark.parametrize("suffix", [".cpp", ".c", ".h", ".CC", ".onnx", ".npz", ".toml", ".JSON"])
def test_a_suffix_of_another_format_gets_no_flatbuffer(suffix):
    encircle.convert("m.onnx", "m.bin", target="micro")
    assert Path("m.bin").read_bytes()[4:8] == b"TFL3"
    with pytest.raises(OptionError, match="binary flatbuffer"):
        encircle.convert("m.onnx", f"out{suffix}", target="micro")
    with pytest.raises(OptionError, match="binary flatbuffer"):
        encircle.rewrite("m.bin", f"out{suffix}")
    assert not os.path.exists(f"out{suffix}")


def test_a_name_that_no_file_can_have():
    with pytest.raises(OptionError, match="no file can have the name"):
        encircle.convert("m.onnx", "a\0.tflite")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (main, "convert m.onnx -o a.tflite --output b.tflite"),
        (main, "convert m.onnx -o a.tflite --target gpu --target micro"),
        (main, "convert m.onnx -o a.tflite --route direct --route savedmodel"),
        (main, "convert m.onnx -o a.tflite --size n=1 --size n=2"),
        (main, "convert m.onnx -o a.tflite --state h=a --state h=b"),
        (main, "convert m.onnx -o a.tflite --channels-last --channels-last x"),
        (main, "convert m.onnx -o a.tflite --signature a --data one --data other"),
        (main, "convert m.onnx -o a.tflite --signature a --quantize int8 --signature b --quantize int4"),
        (main, "verify m.onnx a.tflite --tolerance 0.1 --tolerance 0.2"),
        (main, "strip m.onnx -o a.onnx -o b.onnx"),
        (one_import_onnx.main, "-i m.onnx -o a.circle --output_path b.circle"),
    ],
)
def test_a_flag_with_two_values_is_refused(command, words, capsys):
    before = contents()
    with pytest.raises(SystemExit, match="2"):
        command(words.split())
    [line] = capsys.readouterr().err.splitlines()
    assert " is given " in line
    assert contents() == before


def test_repeats_that_lose_nothing():
    words = (
        "convert m.onnx -o a.tflite -o a.tflite --keep-float a,b --keep-float c --outputs y --outputs y,z"
        " --channels-last x --channels-last y --calibration all --size n=1"
        " --signature a --calibration one --size n=2 --signature b --calibration other --inputs p --inputs q"
    )
    arguments = Options(**given_options(make_parser("convert").parse_args(words.split())))
    assert (arguments.keep_float, arguments.outputs) == (["a", "b", "c"], ["y", "z"])
    assert (arguments.channels_last, arguments.calibration, arguments.sizes) == (["x", "y"], "all", {"n": 1})
    assert arguments.signatures == {
        "a": {"calibration": "one", "sizes": {"n": 2}},
        "b": {"calibration": "other", "inputs": ["p", "q"]},
    }
