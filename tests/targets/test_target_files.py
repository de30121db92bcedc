"""Target files: a vendor's own schema, files that extend others, and mistakes."""

import importlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import encircle
from encircle.driver.formats import target_for
from encircle.errors import OptionError
from encircle.targets.loading import BUILT_IN, built_in_names, load_target
from encircle.targets.spec.target import FORMS
from helpers.checks import check, floats, parse, refusal

VENDOR_SCHEMA = Path(__file__).with_name("npu.fbs")
VENDOR_TARGET = """
activations = ["RELU"]

[format]
bindings = "{bindings}"
identifier = "NPU1"
version = 7

[operators]
ADD = true
CONV_2D = true
MUL = true
RELU6 = true
TRANSPOSE = {{ rank = 4 }}
"""
NETWORK = parse(
    "(float[1,3,8,8] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) d = Conv<strides=[2,1]>(r, v) "
    "y = HardSwish(d) }",
    w=floats(4, 3, 3, 3),
    v=floats(2, 4, 2, 2),
)


def written(folder, text, name="mine.toml"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.skipif(not shutil.which("flatc"), reason="needs flatbuffers-compiler")
@pytest.mark.parametrize(("flags", "bindings"), [([], "npu"), (["--gen-onefile"], "npu_generated.py")])
def test_vendor_schema_is_written_by_name(tmp_path, flags, bindings):
    subprocess.run(["flatc", "--python", "--gen-object-api", *flags, "-o", tmp_path, VENDOR_SCHEMA], check=True)
    target = written(tmp_path, VENDOR_TARGET.format(bindings=bindings))
    encircle.convert(NETWORK, tmp_path / "model.npu", target=target, verify=True)

    decode = ["flatc", "--json", "--strict-json", "--defaults-json", "-o", tmp_path, VENDOR_SCHEMA, "--", "model.npu"]
    subprocess.run(decode, check=True, cwd=tmp_path)
    model = json.loads((tmp_path / "model.json").read_text())
    operators = model["subgraphs"][0]["operators"]
    kinds = [model["operator_codes"][operator["opcode_index"]]["builtin_code"] for operator in operators]
    convolutions = [op["builtin_options"] for op, kind in zip(operators, kinds, strict=True) if kind == "CONV_2D"]
    assert model["version"] == 7
    assert set(kinds) == {"TRANSPOSE", "CONV_2D", "ADD", "MUL", "RELU6"}
    assert convolutions == [
        {"stride_h": 1, "stride_w": 1, "fused_activation_function": "RELU", "padding": "SAME"},
        {"stride_h": 2, "stride_w": 1, "fused_activation_function": "NONE", "padding": "VALID"},
    ]


def test_files_extend_each_other_from_their_own_folders(tmp_path):
    (tmp_path / "family").mkdir()
    written(tmp_path, 'extends = "litert"\n[operators]\nHARD_SWISH = false\nADD.rank = 2', "family/base.toml")
    written(tmp_path, 'extends = "base.toml"\nactivations = []', "family/middle.toml")
    target = written(tmp_path, '\ufeffextends = "family/middle.toml"\r\n')
    operators = check(NETWORK, target=target)
    assert (operators["HARD_SWISH"], operators["RELU"], operators["RELU6"]) == (0, 1, 1)
    inherited, changed = (load_target(name).operators["ADD"] for name in ("litert", target))
    assert (changed.rank, changed.types) == (2, inherited.types)


def test_refusal_names_the_node_and_the_target(tmp_path):
    target = written(tmp_path, 'extends = "litert"\noperators.SIN = false')
    model = parse("(float[2] x) => (y) { [wave] y = Sin(x) }")
    assert refusal(model, target=target) == "Sin node 'wave': target 'mine' has no SIN"


def test_target_without_shape_arithmetic_asks_for_input_shapes(tmp_path):
    target = written(tmp_path, 'extends = "litert"\noperators.SHAPE = false')
    assert "--input-shape x=" in refusal(parse("(float[N] x) => (y) { y = Shape(x) }"), target=target)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("operator.ADD = true", "'operator' is none of the keys"),
        ("operators = 3", "'operators' must be a table"),
        ("operators.CONV2D = true", "'operators.CONV2D' is no builtin operator; did you mean CONV_2D?"),
        ("operators.ADD = 'yes'", "'operators.ADD' must be a table"),
        ("operators.ADD.ranks = 4", "'operators.ADD.ranks' is none of the keys"),
        ("operators.ADD.rank = true", "'operators.ADD.rank' must be an integer"),
        ("operators.ADD.rank = 0", "'operators.ADD.rank' must be an integer"),
        ("operators.ADD.types = 'float32'", "'operators.ADD.types' must be a list"),
        ("operators.ADD.types = ['float']", "'operators.ADD.types' takes bool, "),
        ("operators.ADD.without = [[]]", "'operators.ADD.without' must be a string"),
        ("tensors.open_sizes = 'false'", "'tensors.open_sizes' must be true or false"),
        ("format = []", "'format' must be a table"),
        ("format.identifier = 'NPU'", "'format.identifier' must be four ASCII characters"),
        ("format.bindings = 'absent.py'", "'format.bindings' names 'absent.py', which is neither"),
        ("format.bindings = 'absent'", "'format.bindings' names 'absent', which is neither"),
        ("runtime = 'npu'", "'runtime' takes litert, onert, micro"),
        ("fallback = 'cpu'", "'fallback' names 'cpu', which is neither a file nor one of circle, "),
        ("fallback = 'mine.toml'", "'fallback' leads back to mine.toml"),
        ("[operators", "cannot read the target file"),
    ],
)
def test_mistake_is_reported_with_its_key(tmp_path, text, complaint):
    message = refusal(NETWORK, target=written(tmp_path, f"extends = 'litert'\n{text}"))
    assert complaint in message
    assert "mine.toml" in message


def test_missing_key_and_circle_of_files_are_reported(tmp_path):
    assert "'format.bindings' is missing" in refusal(NETWORK, target=written(tmp_path, ""))
    written(tmp_path, "extends = 'mine.toml'", "other.toml")
    assert "'extends' leads back to mine.toml" in refusal(NETWORK, target=written(tmp_path, "extends = 'other.toml'"))


@pytest.mark.parametrize("form", FORMS)
def test_any_form_may_be_ruled_out_for_any_operator(tmp_path, form):
    rows = [f"{kind}.without = ['{form}']" for kind in load_target("litert").operators]
    target = written(tmp_path, "\n".join(["extends = 'litert'", "[operators]", *rows]))
    try:
        check(NETWORK, target=target)
    except encircle.ConversionError as error:
        assert FORMS[form].text in str(error)


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_file_passes_the_checks_of_a_user_file(tmp_path, name):
    copy = shutil.copy(BUILT_IN / f"{name}.toml", tmp_path)
    assert load_target(copy) == load_target(name)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"target": "onert"}, "target 'onert' does not write .tflite files: its output takes .circle"),
        ({"target": "gpu", "suffix": ".circle"}, "its output takes .tflite"),
        ({"target": "npu"}, "--target names 'npu', which is neither a file nor one of circle, "),
        ({"circle_schema": "0.7"}, "--circle-schema does not apply to target 'litert'"),
        ({"circle_schema": "0.1", "suffix": ".circle"}, "--circle-schema takes 0.6, 0.7, 0.8, 0.9, 0.10"),
    ],
)
def test_contradicting_options_are_refused(options, complaint):
    assert complaint in refusal(NETWORK, **options)


def test_unknown_suffix_needs_a_target():
    with pytest.raises(OptionError, match=r"must end in \.circle"):
        target_for(".bin")


@pytest.mark.parametrize("version", ["0.6", "0.7", "0.8", "0.9", "0.10"])
def test_each_circle_schema_gives_a_file_that_runs(version):
    assert load_target("circle", version).large_files == (version != "0.6")
    assert check(NETWORK, suffix=".circle", circle_schema=version)["CONV_2D"] == 2


def test_no_two_forms_share_a_name():
    spec = Path(encircle.__file__).parent / "targets/spec"
    modules = [importlib.import_module(f"encircle.targets.spec.{path.stem}") for path in spec.glob("*forms.py")]
    names = [name for module in modules for name in module.FORMS]
    assert len(names) == len(set(names)) > 50
