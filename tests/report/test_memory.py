"""The summary and the page say what a model costs a microcontroller, and what other inputs and outputs would save."""

import json
from pathlib import Path

import jsonschema
import pytest

from helpers.checks import floats, parse
from helpers.micro import for_micro, result_of

MODEL = parse("(float[1,8,32,32] x) => (y) { y = Conv<strides=[4,4]>(x, w) }", w=floats(2, 8, 3, 3))


def arena_of(report):
    return result_of(report)["arena_bytes"]


def test_the_savings_are_those_of_the_options(tmp_path):
    def converted(**options):
        return for_micro(MODEL, tmp_path / "m.tflite", **{"channels_last": False, "integer_io": False} | options)

    plain, both = converted(), converted(channels_last=True, integer_io=True)
    saved = {key: arena_of(plain) - arena_of(converted(**{key: True})) for key in ("channels_last", "integer_io")}
    saved["both"] = arena_of(plain) - arena_of(both)
    stated = result_of(plain)["arena_savings"]
    assert stated == pytest.approx(saved, abs=1000)  # The options also spare the runtime's data for a few operators.
    assert (
        f"--integer-io would save {stated['integer_io']:,} bytes; both would save {stated['both']:,}" in plain.summary()
    )
    assert "would save" not in both.summary()


def test_the_summary_and_the_page_show_memory_and_work(tmp_path):
    report = for_micro(MODEL, tmp_path / "m.tflite", "float", report=[tmp_path / "r.json", tmp_path / "r.html"])
    assert f"flash: {report.output.stat().st_size:,} bytes; {8 * 8 * 2 * 8 * 9:,} multiply-adds" in report.summary()
    assert "peak: 33,280 bytes of tensors, at Conv node that makes 'y'" in report.summary()
    assert "as CONV_2D: 33,280 bytes</title>" in (tmp_path / "r.html").read_text(encoding="utf-8")
    schema = json.loads((Path(__file__).parents[2] / "schemas/report.schema.json").read_text())
    jsonschema.validate(json.loads((tmp_path / "r.json").read_text()), schema)
