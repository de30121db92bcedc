"""`encircle build` gives the bytes of separate conversions, skips only what is up to date, and loses nothing."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest

import encircle
from encircle.cli.main import main
from encircle.driver.building.settings import read_settings
from encircle.errors import OptionError, OutputError
from encircle.quantization.measuring.sharing import sharing_in
from encircle.quantization.measuring.statistics import Extremes
from encircle.runtimes.litert import Observer
from example_decoder import write_example_decoder
from helpers.checks import floats, parse

VERSION_1 = Path(__file__).with_name("build_version_1.toml")
SCHEMA = Path(encircle.__file__).parent / "schemas/build.schema.json"
NETWORK = "(float[batch,width] x) => (float[batch,32] y) { hidden = MatMul(x, w) y = Relu(hidden) }"
COMMON = 'version = 1\n[common]\nsource = "models/m.onnx"\nsizes = { batch = 1, width = 4 }\n'
PLAIN = '[outputs.a]\noutput = "a.tflite"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The settings lie in `project`, which is not the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)
    for folder in ("models", "samples"):
        Path("project", folder).mkdir(parents=True)
    model = parse(NETWORK, w=floats(4, 32))
    encircle.save_onnx(model, "project/models/m.onnx", external_data=True, size_threshold=0)
    for seed in range(3):
        np.save(f"project/samples/{seed}.npy", np.random.default_rng(seed).normal(size=(1, 4)).astype(np.float32))
    return Path("project")


def settings(text):
    path = Path("project/encircle.toml")
    path.write_text(text, encoding="utf-8")
    return path


def statuses(*arguments, **keywords):
    return [outcome.status for outcome in encircle.build(*arguments, **keywords).outputs.values()]


def test_a_stored_file_gives_the_bytes_of_separate_conversions(project, capsys):
    shutil.copy(VERSION_1, project / "encircle.toml")
    command = ["build", "project/encircle.toml", "android", "board", "float", "two.signatures"]
    assert main(command) == 0
    source = project / "models/m.onnx"
    int8 = {"quantize": "int8", "calibration": project / "samples", "sizes": {"batch": 1}}
    encircle.convert(source, "android.tflite", **int8)
    encircle.convert(
        source, "board.cc", **int8 | {"sizes": {"batch": 1, "width": 4}}, integer_io=True, max_arena="700K"
    )
    encircle.convert(source, "float.circle", sizes={"batch": 1, "width": 4}, outputs=["hidden"])
    signatures = {"open": {"input_shapes": {"x": [None, 4]}}, "fixed": {"input_shapes": {"x": [2, 4]}}}
    encircle.convert(source, "two.tflite", quantize="float16", signatures=signatures)
    for name in ("android.tflite", "board.cc", "board.h", "float.circle", "two.tflite"):
        assert (project / "out" / name).read_bytes() == Path(name).read_bytes(), name
    assert json.loads((project / "out/reports/android.json").read_text())["source"]["path"] == "models/m.onnx"

    capsys.readouterr()
    project.rename("moved")
    for path in Path("moved").rglob("*"):
        os.utime(path, (1, 1))
    assert main(["build", "moved/encircle.toml", *command[2:]]) == 0
    table = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-4:]]
    size = Path("android.tflite").stat().st_size
    assert table[0] == f"android litert moved/out/android.tflite {size:,} up to date, verified"
    assert all(line.endswith("up to date") for line in table[1:])


def test_the_schema_is_current_and_takes_a_stored_file(capsys):
    assert main(["build", "--schema"]) == 0
    assert SCHEMA.read_text() == capsys.readouterr().out, "run: encircle build --schema > schemas/build.schema.json"
    jsonschema.validate(tomllib.loads(VERSION_1.read_text()), json.loads(SCHEMA.read_text()))


def test_a_byte_order_mark_and_crlf_change_nothing():
    Path("saved.toml").write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_text().replace("\n", "\r\n").encode())
    assert read_settings(Path("saved.toml")) == read_settings(VERSION_1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (COMMON + PLAIN + "quantise = 1\ntargt = 2", r"a.quantise is no key \(the nearest is quantize\); .* is target"),
        (COMMON + PLAIN + "input-shape.x = [1]", "the nearest is input_shapes"),
        (COMMON + PLAIN + "signatures.s.szes.n = 1", r"outputs.a.signatures.s.szes is no key \(the nearest is sizes"),
        (COMMON + '[output.a]\noutput = "a.tflite"', "the nearest is outputs"),
        ("int32 = true\n" + COMMON + PLAIN, r"int32 belongs under \[common\]"),
        (COMMON + PLAIN + 'verify = "no"', "outputs.a.verify takes true or false, not 'no'"),
        (COMMON + PLAIN + "context = true", "context takes an integer, not true"),
        (COMMON + PLAIN + "circle_schema = 0.10", "circle_schema takes a string"),
        (COMMON + PLAIN + 'quantize = "int7"', 'quantize takes .*"int8"'),
        (COMMON + PLAIN + "input_shapes.x = [1.5]", r'an item of outputs.a.input_shapes.x takes an integer or "\?"'),
        (COMMON.replace("version = 1", "version = 2") + "new = 1", "has version 2 of the format"),
        (COMMON.replace("version = 1", "") + PLAIN, "version = 1 is missing"),
        (COMMON, "there is no table"),
    ],
)
def test_a_mistake_is_named_and_the_schema_finds_it_too(text, complaint):
    with pytest.raises(OptionError, match=complaint):
        encircle.build(settings(text))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(text), json.loads(SCHEMA.read_text()))


def test_other_mistakes_are_named():
    with pytest.raises(OptionError, match=r"cannot read encircle\.toml"):
        encircle.build()
    with pytest.raises(OptionError, match=r"is not valid TOML: .* line 1"):
        encircle.build(settings("version 1"))
    with pytest.raises(OptionError, match=r"outputs\.a has no output"):
        encircle.build(settings(COMMON + "[outputs.a]"))
    with pytest.raises(OptionError, match=r"has no output 'aa' \(the nearest is a\)"):
        encircle.build(settings(COMMON + PLAIN), ["aa"])


def test_the_others_are_built_after_a_failure(project, monkeypatch, capsys):
    settings(COMMON + '[outputs.bad]\noutput = "bad.tflite"\noutputs = ["nothing"]\n' + PLAIN)
    monkeypatch.chdir(project)
    assert main(["build", "--jobs", "1"]) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith("encircle: error: output 'bad': ") and "nothing" in printed.err
    assert Path("a.tflite").exists() and " failed" in printed.out.splitlines()[-2]
    assert main(["build", "--json"]) == 1
    outputs = json.loads(capsys.readouterr().out)["outputs"]
    assert [each["status"] for each in outputs.values()] == ["failed", "up to date"]
    assert outputs["bad"]["report"]["error"]["code"] == "bad_option"


def test_each_change_of_content_builds_again(project, monkeypatch):
    (project / "base.toml").write_text('extends = "micro"\n')
    (project / "board.toml").write_text('extends = "base.toml"\n')
    text = COMMON + '[outputs.a]\noutput = "a.cc"\ntarget = "board.toml"\nquantize = "int8"\ncalibration = "samples"\n'
    path = settings(text)
    assert statuses(path) == ["built"]
    started = []
    with monkeypatch.context() as patch:
        patch.setattr("encircle.driver.build.run_jobs", lambda jobs, *_: started.extend(jobs) or 1 / 0)

        def is_due(**keywords):
            started.clear()
            try:
                encircle.build(path, **keywords)
            except encircle.ConversionError:
                assert started
            return bool(started)

        for name in ("models/m.onnx", "models/m.onnx.data", "samples/1.npy", "base.toml", "a.cc", "a.h"):
            content, status = (file := project / name).read_bytes(), file.stat()
            file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
            assert is_due(), name
            file.write_bytes(content)
            assert not is_due(), name
        shutil.copy(project / "samples/0.npy", project / "samples/new.npy")
        assert is_due()
        (project / "samples/new.npy").unlink()
        (project / "a.cc.log").unlink()
        settings(text + "# a comment\n" + '[outputs.b]\noutput = "b.tflite"\n')
        assert not is_due(names=["a"])
        assert is_due(names=["a"], force=True)
        settings(text + "per_tensor = true")
        assert is_due()
        settings(text)
        patch.setattr("encircle.driver.building.records._digest_of_the_program", lambda: "another release")
        assert is_due()


def test_a_new_file_beside_a_decoder_builds_its_bundle_again(project):
    pytest.importorskip("litert_lm_builder")
    source = write_example_decoder(project / "decoder").relative_to(project)
    path = settings(f'version = 1\n[outputs.a]\nsource = "{source}"\noutput = "a.litertlm"\ncontext = 32\n')
    assert statuses(path) + statuses(path) == ["built", "up to date"]
    (project / "decoder/special_tokens_map.json").write_text("{}")
    assert statuses(path) == ["built"]


@pytest.mark.parametrize(
    "other",
    [
        'output = "models/../a.tflite"',
        'output = "b.tflite"\nreport = "r.json"',
        'output = "b.tflite"\nlabels = "a.tflite"',
        'source = "other.onnx"\noutput = "models/m.onnx.data"\ntarget = "litert"',
        'output = "link.tflite"',
    ],
)
def test_no_output_replaces_a_file_of_another(project, other):
    onnx.save(parse(NETWORK, w=floats(4, 32)), project / "other.onnx")
    (project / "link.tflite").symlink_to("encircle.toml")
    path = settings(f'{COMMON}{PLAIN}report = "r.json"\n[outputs.b]\n{other}\n')
    before = {each: each.read_bytes() for each in project.rglob("*.*")}
    with pytest.raises(OutputError, match="nothing may take the place"):
        encircle.build(path, ["b"])
    assert {each: each.read_bytes() for each in project.rglob("*.*")} == before


def test_a_side_file_does_not_take_the_name_of_another_output(project):
    path = settings(f'{COMMON}[outputs.a]\noutput = "a.cc"\n[outputs.b]\noutput = "b.tflite"\nlabels = "a.h"\n')
    with pytest.raises(encircle.ConversionError, match=r"cannot write a\.h: it is an input of 'b'"):
        encircle.build(path, ["a"])


def test_only_equal_measurements_are_shared(project, tmp_path, monkeypatch):
    runs, execute = [], Observer.execute
    monkeypatch.setattr(Observer, "execute", lambda *arguments: runs.append(1) or execute(*arguments))

    def convert(name, samples):
        runs.clear()
        encircle.convert(project / "models/m.onnx", name, quantize="int8", calibration=samples, sizes={"batch": 1})
        return Path(name).read_bytes(), len(runs)

    with sharing_in(tmp_path / "shared"):
        first, count = convert("first.tflite", floats(4, 4))
        assert count and convert("second.tflite", floats(4, 4)) == (first, 0)
        other, other_count = convert("third.tflite", floats(4, 4) * 3)
    assert other != first and other_count == count


def test_targets_that_spell_a_graph_differently_share_its_ranges(tmp_path, monkeypatch):
    text = """(float[1,6,8] x) => (float[1,4,8] y, float[1,2,8] z) <int64[2] sizes = {4, 2}> {
        product = MatMul(x, w) first, second = Split <axis = 1> (product, sizes) y = Mul(first, k) z = Tanh(second) }"""
    model, samples = parse(text, w=floats(8, 8), k=floats(1, 8)), floats(4, 6, 8)
    observers, execute = [], Observer.execute
    monkeypatch.setattr(Observer, "execute", lambda self, *rest: observers.append(self) or execute(self, *rest))
    with sharing_in(tmp_path / "shared"):
        for target, output in (("litert", "a.tflite"), ("gpu", "b.tflite"), ("one-npu", "c.circle")):
            encircle.convert(model, output, target=target, quantize="int8", calibration=samples)
    assert sum(any(isinstance(each, Extremes) for _, each in observer.watched) for observer in observers) == 1
