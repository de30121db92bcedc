import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from encircle.backends.flatbuffer.describe import describe
from encircle.cli.one_import_onnx import main
from helpers.checks import assert_same, feeds_for, floats, parse, run_litert, run_onnx

PRODUCT = parse("(float[2,3,4] z, float[2,4,5] a) => (y, b) { y = MatMul(z, a) b = Relu(z) }")
WEIGHTED = parse(
    "(float[2,3,4] x) => (y, z) { y = MatMul(x, w) z = MatMul(v, x) }", w=floats(2, 4, 5), v=floats(2, 6, 3)
)
OPEN = parse("(float[N,W] x) => (y) { y = Relu(x) }")
RECURRENT = parse(
    "(float[3,1,2] x) => (y) { y = LSTM<hidden_size=2>(x, w, r) }", w=floats(1, 8, 2), r=floats(1, 8, 2, seed=1)
)
PATHS = ["-i", "in.onnx", "-o", "out.circle"]
SECTION = "[one-import-onnx]\ninput_path=in.onnx\noutput_path=out.circle\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "one-import-onnx")])  # an extension is looked for beside it
    onnx.save(PRODUCT, "in.onnx")


def written(part="operators"):
    return describe(Path("out.circle"))[part]


def assert_right(model, path="out.circle"):
    feeds = feeds_for(model)
    assert_same(run_litert(path, feeds), run_onnx(model, feeds))


def configured(text, *flags):
    Path("m.cfg").write_bytes(text.encode())
    return main(["--config", "m.cfg", *flags])


def test_default_keeps_the_interface_and_products_of_activations(capsys):
    assert main([*PATHS, "--model_format", "saved_model", "--converter_version", "v2"]) == 0
    assert capsys.readouterr() == ("", "")
    assert sorted(os.listdir()) == ["in.onnx", "out.circle", "out.circle.log"]
    assert [each["name"] for each in written("inputs") + written("outputs")] == ["z", "a", "y", "b"]
    assert "BATCH_MATMUL" in written()
    assert_right(PRODUCT)


@pytest.mark.parametrize("flag", ["--unfold_batch_matmul", "--unfold-batch-matmul"])
def test_every_product_is_unfolded_on_request(flag, capsys):
    assert main([*PATHS, flag]) == 0
    assert "note: one-quantize will stop at MatMul node" in capsys.readouterr().out
    assert "BATCH_MATMUL" not in written()
    assert_right(PRODUCT)


@pytest.mark.parametrize(("word", "on"), [("True", 1), ("yes", 1), ("TRUE", 1), ("1", 1), ("False", 0), ("", 0)])
def test_switches_in_a_config(word, on):
    onnx.save(WEIGHTED, "in.onnx")
    assert configured(f"{SECTION}experimental_disable_batchmatmul_unfold={word}\n") == 0
    assert ("BATCH_MATMUL" in written()) == on
    assert_right(WEIGHTED)


@pytest.mark.parametrize(("flags", "loops"), [([], 1), (["--unroll_lstm"], 0), (["--unroll_lstm", "True"], 0)])
def test_unrolling(flags, loops):
    onnx.save(RECURRENT, "in.onnx")
    assert main([*flags, *PATHS]) == 0
    assert written().get("WHILE", 0) == loops
    assert_right(RECURRENT)


def test_intermediate_files():
    assert main([*PATHS, "--save_intermediate", "--keep_io_order"]) == 0
    assert [value.name for value in onnx.load("in~.onnx").graph.input] == ["0001_z", "0002_a"]
    assert [each["name"] for each in written("inputs")] == ["z", "a"]
    assert_right(PRODUCT, "out.tflite")


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ([], [None, None]),
        (["--dynamic_batch_to_single_batch"], [1, None]),
        (["--input_shapes", "[2, 5]", "--output_shapes", "y[2,5]"], [2, 5]),
        (["--input_shapes", "x[3,4]", "--dynamic_batch_to_single_batch"], [3, 4]),
    ],
)
def test_shapes(flags, shape, capsys):
    onnx.save(OPEN, "in.onnx")
    assert main([*PATHS, *flags]) == 0
    assert written("outputs")[0]["shape"] == shape
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags", "output"),
    [
        ("\ufeff" + SECTION.replace("\n", "\r\n"), [], "out.circle"),
        (SECTION.replace("out.circle", "50% é.bin  # a comment"), [], "50% é.bin"),
        ("[DEFAULT]\nstem=net\n" + SECTION.replace("out.circle", "%(stem)s.circle"), [], "net.circle"),
        (SECTION, ["-o", "flag.circle"], "flag.circle"),
        (SECTION + "[other]\ninput_path=in.onnx\noutput_path=other.circle\n", ["-S", "other"], "other.circle"),
    ],
)
def test_configs_as_people_save_them(text, flags, output, capsys):
    assert configured(text, *flags) == 0
    assert describe(Path(output))["format"] == "circle"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("unrol_lstm=True", "did you mean unroll_lstm"),
        ("force_ext=True", "there is no executable one-import-onnx-ext"),
        ("input_arrays=z", "differs from the model's z,a"),
        ("output_shapes=y[2,3,9]", "y has the shape [2, 3, 5]"),
    ],
)
def test_warnings(line, warning, capsys):
    assert configured(SECTION + line) == 0
    assert warning in capsys.readouterr().err
    assert_right(PRODUCT)


@pytest.mark.parametrize(
    ("text", "error", "has_log"),
    [
        (SECTION.replace("in.onnx", "absent.onnx"), "InvalidModelError: cannot read absent.onnx", True),
        (SECTION + "input_shapes=q[1]", "ValueError: --input_shapes: q[1] names none of z, a", True),
        (SECTION + "input_shapes=z[1]", "ValueError: --input_shapes: z has 3 dimensions", True),
        (SECTION + "unroll_lstm=maybe", "OptionError: m.cfg: unroll_lstm", False),
        (SECTION + "  unroll_lstm=True", "OptionError: m.cfg: output_path", False),
        ("[onecc]", "OptionError: m.cfg has no section [one-import-onnx]", False),
        (SECTION.replace("out.circle", "absent/out.circle"), "OutputError", False),
        (SECTION.replace("out.circle", "in.onnx"), "OutputError", False),
    ],
)
def test_failure_gives_255_and_one_line(text, error, has_log, capsys):
    assert configured(text) == 255
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"one-import-onnx: {error}")
    assert set(os.listdir()) == {"in.onnx", "m.cfg", *["out.circle.log"] * has_log}
    assert onnx.load("in.onnx") == PRODUCT


@pytest.mark.parametrize(
    "flags",
    [
        ["-i", "in.onnx"],
        [*PATHS, "--force_ext", "--disable_ext"],
        [*PATHS, "--route=x"],
        [*PATHS, "--unfold_batch_matmul", "--experimental_disable_batchmatmul_unfold"],
    ],
)
def test_usage_error_gives_2(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags)
    assert "one-import-onnx: error: " in capsys.readouterr().err


# What onecc does, in an interpreter without site-packages and so without encircle.
ONECC = """
import importlib.machinery, importlib.util, pathlib, subprocess
assert not importlib.util.find_spec("encircle")
for path in pathlib.Path("bin").glob("one-import-*"):
    loader = importlib.machinery.SourceFileLoader(path.name, str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(path.name, loader))
    loader.exec_module(module)
    if hasattr(module, "get_driver_cfg_section"):
        subprocess.run([path, "--config", "m.cfg", "--section", module.get_driver_cfg_section()], check=True)
"""


def test_onecc_loads_and_runs_the_driver():
    os.mkdir("bin")
    Path("bin/one-import-onnx").write_text("ONE's own")
    Path("m.cfg").write_text("[onecc]\none-import-onnx=True\n" + SECTION)
    for _ in range(2):
        assert main(["--install_driver", "bin", "--install_extension", "bin"]) == 0
    assert Path("bin/original-one-import-onnx").read_text() == "ONE's own"
    subprocess.run([sys.executable, "-I", "-S", "-c", ONECC], check=True)
    assert_right(PRODUCT)


def test_our_extension_follows_the_protocol():
    onnx.save(WEIGHTED, "in.onnx")
    assert main(["--install_extension", "."]) == 0
    command = ["./one-import-onnx-ext", "--experimental_disable_batchmatmul_unfold", "in.onnx", "out.circle"]
    subprocess.run(command, check=True)
    assert "BATCH_MATMUL" in written()
    assert_right(WEIGHTED)
    onnx.save(PRODUCT, "in.onnx")
    assert main([*PATHS, "--force_ext", "--unfold_batch_matmul"]) == 0
    assert "BATCH_MATMUL" not in written()


def test_another_extension_is_called_when_forced_or_after_a_refusal(tmp_path, monkeypatch, capsys):
    extension = tmp_path / "one-import-onnx-ext"
    extension.write_text('#!/bin/sh\necho "called with $1 $(basename "$2") $(basename "$3")"\nexit 7\n')
    extension.chmod(0o755)
    flags = [*PATHS, "--unroll_rnn"]
    assert main(flags) == 0
    assert main([*flags, "--force_ext"]) == 7
    assert capsys.readouterr().out == "called with --unroll_rnn in~.onnx out.circle\n"

    onnx.save(parse("(string[1] x) => (string[2] y) { y = Concat<axis=0>(x, s) }", s=np.array(["a"])), "in.onnx")
    assert main(flags) == 7
    monkeypatch.setenv("ONE_IMPORT_ONNX_EXT_DISABLE", "Y")
    assert main(flags) == 255


def test_a_config_asks_for_a_quantized_file_and_no_extension_writes_floats_instead(tmp_path, capsys):
    (extension := tmp_path / "one-import-onnx-ext").write_text("#!/bin/sh\nexit 7\n")
    extension.chmod(0o755)
    onnx.save(WEIGHTED, "in.onnx")
    np.savez("samples.npz", **feeds_for(WEIGHTED))
    keys = SECTION + "target=one-npu\nquantize=int16x8\ncalibration=samples.npz\ninteger_io=True\n"
    assert configured(keys, "--save_intermediate") == 0
    assert {port["type"] for port in written("inputs") + written("outputs")} == {"int16"}
    assert "BATCH_MATMUL" not in written()
    assert "SQNR on calibration data" in capsys.readouterr().out
    assert configured(keys + "min_decibels=200") == 255
    assert configured(SECTION + "target=one-npu") == 255
    assert "add --quantize int8" in capsys.readouterr().err
