"""The summary, the JSON report and the page."""

import json
from html.parser import HTMLParser
from pathlib import Path

import jsonschema
import onnx
import pytest

import encircle
from encircle.driver.verify import verify
from encircle.errors import OutputError
from helpers.checks import floats, parse, refusal

SCHEMA = json.loads((Path(encircle.__file__).parent / "schemas" / "report.schema.json").read_text())
ODD_NAME = '</td><script>alert("x")</script>&amp;\x1b[2J\n'


def model(name="x"):
    result = parse("(float[N,3,8,8] x) => (y) { a = Conv(x, w) y = Relu(a) }", w=floats(4, 3, 3, 3))
    result.graph.input[0].name = result.graph.node[0].input[0] = result.graph.node[0].name = name
    return result


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_summary(tmp_path):
    lines = encircle.convert(model(), tmp_path / "model.tflite").summary().splitlines()
    assert lines[0].startswith(f"wrote {tmp_path / 'model.tflite'}: ")
    assert lines[1:] == [
        "  input  x: float32[?,3,8,8]",
        "  output y: float32[?,4,6,6]",
        "  2 ONNX nodes -> 3 operators, 2 transposes among them",
        "  min_runtime_version: 1.6.0",
    ]


def test_reports_follow_the_schema(tmp_path):
    output, path = tmp_path / "model.circle", tmp_path / "report.json"
    plain = encircle.convert(model(), output).to_dict()
    encircle.convert(model(), output, report=path)
    written = json.loads(path.read_text())
    for report in (plain, written, verify(model(), output).to_dict()):
        jsonschema.validate(report, SCHEMA)
        assert report.keys() == SCHEMA["properties"].keys() - {"error", "targets"}
        assert report["source"]["operators"] == {"Conv": 1, "Relu": 1}
        assert report["source"]["weight_bytes"] == 4 * 4 * 3 * 3 * 3
        assert report["result"]["operators"] == {"TRANSPOSE": 2, "CONV_2D": 1}
        assert report["result"]["inputs"] == [{"name": "x", "type": "float32", "shape": [None, 3, 8, 8]}]
        assert report["result"]["file_bytes"] == output.stat().st_size


def test_names_stay_text_and_the_page_stands_alone(tmp_path):
    report = encircle.convert(model(ODD_NAME), tmp_path / "m.tflite", verify=True, report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    shown = '</td><script>alert("x")</script>&amp;\\x1b[2J\\n'
    assert f"Conv node '{shown}' (fused with Relu)" in page.text
    assert "svg" in page.tags
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert shown in report.summary()


@pytest.mark.parametrize(
    ("text", "reasons"),
    [
        ("y = Conv(x, w)", ["the input keeps ONNX's layout", "the output keeps ONNX's layout; --channels-last"]),
        ("a = Conv(x, w) b = Flatten(a) y = Softmax(b)", ["the input keeps", "RESHAPE regroups"]),
        ("y = Transpose<perm=[0,1,3,2]>(x)", ["the source transposes"]),
    ],
)
def test_each_transpose_has_its_reason(tmp_path, text, reasons):
    source = parse(f"(float[1,3,8,8] x) => (y) {{ {text} }}", w=floats(4, 3, 3, 3))
    transposes = encircle.convert(source, tmp_path / "model.tflite").to_dict()["transposes"]
    assert [entry["reason"][: len(start)] for entry, start in zip(transposes, reasons, strict=True)] == reasons


def test_a_report_that_cannot_be_written_is_refused(tmp_path):
    assert ".json or .html" in refusal(model(), report=tmp_path / "report.txt")
    assert "folder does not exist" in refusal(model(), report=tmp_path / "missing" / "report.json")


@pytest.mark.parametrize("kept", ["model.onnx", "model.tflite"])
def test_a_report_never_replaces_a_model(tmp_path, kept):
    onnx.save(model(), source := tmp_path / "model.onnx")
    (link := tmp_path / "report.json").symlink_to(kept)
    with pytest.raises(OutputError, match="take the place of a model"):
        encircle.convert(source, tmp_path / "model.tflite", report=link)
    assert onnx.load(source) == model()
