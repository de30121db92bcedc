"""An operator that has no lowering: `--define`, `--keep-custom`, and the refusal that names them."""

import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from onnx import TensorProto, helper

import encircle
from encircle.backends.flatbuffer import container
from helpers.checks import assert_same, floats, parse, refusal, run_litert
from helpers.foreign_models import converted_results, foreign

X = floats(2, 3)
SOFT = """
# One of these two functions calls the other.
<domain: "acme", opset_import: ["": 21, "acme": 1]>
Warp <gain: float = 2.0> (x) => (y) { g = Constant<value_float: float = @gain>()  s = acme.Square(x)  y = Mul(s, g) }
<domain: "acme", opset_import: ["": 21]>
Square (x) => (y) { y = Mul(x, x) }
"""


def warped(attributes=""):
    model = parse(f"(float[2,3] x) => (float[2,3] y) {{ r = Relu(x)  w = acme.Warp{attributes}(r)  y = Neg(w) }}")
    model.opset_import.append(helper.make_opsetid("acme", 1))
    return model


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "acme.txt").write_text(SOFT)
    return tmp_path / "acme.txt"


def test_the_refusal_names_every_way_on():
    message = refusal(warped())
    assert all(words in message for words in ("acme::Warp", "--define FILE", "--keep-custom", "--outputs r ends"))


@pytest.mark.parametrize(("attributes", "gain"), [("", 2), ("<gain = 0.5>", 0.5)])
def test_definitions_as_text(attributes, gain, text_file, tmp_path):
    got = converted_results(warped(attributes), {"x": X}, tmp_path, definitions=text_file, verify=True)
    assert_same(got, [-gain * np.maximum(X, 0) ** 2])
    encircle.verify(warped(attributes), tmp_path / "model.tflite", definitions=[text_file])


@pytest.mark.parametrize("form", ["file", "text", "functions"])
def test_definitions_in_a_model(form, tmp_path):
    text = f'<ir_version: 10, opset_import: ["": 21]> library () => () {{}} {SOFT}'
    library = onnx.parser.parse_model(text)
    onnx.save(library, tmp_path / "acme.onnx")
    (tmp_path / "acme.txt").write_text(text)
    given = {"file": [tmp_path / "acme.onnx"], "text": [tmp_path / "acme.txt"], "functions": list(library.functions)}
    assert_same(converted_results(warped(), {"x": X}, tmp_path, definitions=given[form]), [-2 * np.maximum(X, 0) ** 2])


def test_an_aten_operator_is_defined_by_its_name(tmp_path):
    function = onnx.parser.parse_function('<domain: "ATen", opset_import: ["": 17]> sqr (x) => (y) { y = Mul(x, x) }')
    assert_same(converted_results(*foreign("ATen", X, operator="sqr"), tmp_path, definitions=function), [X * X])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no function"),
        (SOFT.replace("=>", "->"), "not in ONNX's text syntax"),
        ("\0\xff" * 9, "not in ONNX's text syntax"),
        (SOFT.replace("2.0", "1e999"), "not in ONNX's text syntax"),
        (SOFT.replace("Warp", "Wrap").replace("acme.Square", "Abs"), "uses none of the functions"),
        (SOFT.replace("acme.Square", "acme.Warp"), "calls itself"),
        (SOFT.replace("Mul(x, x)", "Mul(x, z)"), "nothing gives tensor 'z'"),
        (SOFT.replace('["": 21]', '["": 11]').replace("Mul(x, x)", "Softmax(x)"), "for opset 21, in which Softmax"),
        ("f (" + "seq(" * 50_000, "nests brackets"),
        (" " * (2 << 20), "at most 1 MiB"),
    ],
    ids=lambda text: text[-20:].strip(),
)
def test_bad_definitions(text, words, text_file):
    text_file.write_text(text)
    assert words in refusal(warped(), definitions=[text_file])


def test_an_attribute_that_the_function_lacks_is_not_dropped(text_file):
    assert "lacks the attribute 'mode'" in refusal(warped("<mode = 1>"), definitions=[text_file])


def test_no_output_replaces_a_definition(text_file):
    with pytest.raises(encircle.ConversionError):
        encircle.convert(warped(), text_file, target="litert", definitions=[text_file])
    assert text_file.read_text() == SOFT
    assert "absent.txt" in refusal(warped(), definitions=["absent.txt"])


def spectrogram(samples=16, frames=2):
    """LiteRT registers a custom kernel of this name by itself."""
    node = "s = acme.AudioSpectrogram<window_size = 8, stride = 8, magnitude_squared = 1>(r)"
    model = parse(f"(float[{samples},1] x) => (float[1,?,5] y) {{ r = Relu(x)  {node}  y = Sqrt(s) }}")
    model.graph.value_info.append(helper.make_tensor_value_info("s", TensorProto.FLOAT, [1, frames, 5]))
    return model


@pytest.mark.parametrize(
    ("declared", "options"),
    [((16, 2), {}), (("N", "frames"), {}), (("N", 2), {"sizes": {"N": 16}}), ((16, 2), {"target": "gpu"})],
)
def test_a_custom_operator_reaches_its_kernel(declared, options, tmp_path):
    x, path = floats(16, 1), tmp_path / "model.tflite"
    report = encircle.convert(spectrogram(*declared), path, keep_custom=["acme::AudioSpectrogram"], **options)
    assert any("register a kernel" in note for note in report.notes)
    want = np.abs(np.fft.rfft(np.maximum(x, 0).reshape(1, 2, 8) * np.hanning(9)[:8]))
    assert_same(run_litert(path, {"x": x}), [np.float32(want)], 1e-4)


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_attributes_become_a_flexbuffer(suffix, tmp_path):
    attributes = {"gain": 0.5, "mode": "édge", "axes": [1, -2], "names": ["a"], "weights": [0.25]}
    model, _ = foreign("acme::Warp", X, table=onnx.numpy_helper.from_array(np.int32([[1, 2]])), **attributes)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y0", TensorProto.INT64, [7]))
    encircle.convert(model, tmp_path / f"model{suffix}", keep_custom="acme::Warp")
    [operator] = container.read(tmp_path / f"model{suffix}")[1].subgraphs[0].operators
    assert flexbuffers.Loads(bytes(operator.customOptions)) == attributes | {"table": [[1, 2]]}


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (warped(), {"keep_custom": ["acme::Warp"]}, "needs the type and shape of 'w'"),
        (warped(), {"keep_custom": ["Warp"]}, "nearest: 'acme::Warp'"),
        (spectrogram(), {"keep_custom": ["acme::AudioSpectrogram"], "verify": True}, "only your app has the kernel"),
        (
            spectrogram(),
            {"keep_custom": ["acme::AudioSpectrogram"], "route": "savedmodel"},
            "--route savedmodel does not take --keep-custom",
        ),
    ],
)
def test_what_cannot_be_kept(model, options, words):
    assert words in refusal(model, **options)
