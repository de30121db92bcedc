"""The target `web`, on the real LiteRT.js in Chromium."""

import re
from pathlib import Path

import numpy as np
import pytest

import encircle
from encircle.errors import VerificationError
from encircle.runtimes.browser import Browser, NoBrowserError, find_chromium, litert_js, opened
from example_model import example_model
from helpers.checks import assert_same, feeds_for, floats, parse, refusal, run_onnx

ALL_TYPES = parse(
    """(int64[1,4] ids, bool[1,4] keep, float16[8] gain, int8[4] small, float s) => (y, best, dropped, keep, less) {
        e = Gather(table, ids) g = Cast<to=1>(gain) r = Gather<axis=2>(e, shuffle) m = Mul(r, g) y = Mul(m, s)
        best = ArgMax<axis=2>(y) dropped = Not(keep) less = Neg(small)
    }""",
    table=floats(9, 8),
    shuffle=[5, 0, 3, 3, 7, 1, 6, 2],
)
SELECTION = parse("(float[6] x) => (y) { keep = Greater(x, zero) y = Compress(x, keep) }", zero=np.float32(0))


@pytest.fixture
def browser():
    try:
        return find_chromium(), litert_js()
    except NoBrowserError as error:
        pytest.skip(str(error))


def test_every_type_reaches_the_page_on_both_accelerators(browser, tmp_path):
    feeds = feeds_for(ALL_TYPES) | {"ids": np.int64([[8, 0, -1, 3]])}
    report = encircle.convert(ALL_TYPES, tmp_path / "m.tflite", target="web", verify=True, data=feeds)
    assert "LiteRT.js in Chromium (on WebAssembly and WebGPU)" in report.summary()
    assert "input 'ids' is int32, not int64" in report.summary()
    assert "output 'dropped' is int32, not bool" in report.summary()


def test_a_length_that_depends_on_the_data_needs_padding(browser, tmp_path):
    assert "--pad-outputs" in refusal(SELECTION, target="web")
    encircle.convert(SELECTION, tmp_path / "m.tflite", target="web", pad_outputs=True)
    feeds = feeds_for(SELECTION)
    rows, count = Browser().execute(tmp_path / "m.tflite", [list(feeds.values())])
    assert_same([rows[: count[0]]], run_onnx(SELECTION, feeds))


def test_a_file_that_the_page_cannot_run_fails_the_verification(browser, tmp_path):
    model = parse("(int64[2] x) => (y) { y = Neg(x) }")
    encircle.convert(model, tmp_path / "m.tflite")
    with pytest.raises(VerificationError, match=r"LiteRT\.js in Chromium cannot"):
        encircle.verify(model, tmp_path / "m.tflite", target="web")


def test_the_page_of_the_manual_works(browser, tmp_path):
    (chromium, packages), model = browser, example_model()
    encircle.convert(model, tmp_path / "model.tflite", target="web")
    [page] = re.findall(r"```html\n(.*?)```", (Path(__file__).parents[2] / "docs/web.md").read_text(), re.DOTALL)
    watcher = """<script>
        const post = (body) => fetch("shown", {method: "POST", body}), shown = document.querySelector("output");
        new MutationObserver(() => post(shown.textContent)).observe(shown, {childList: true});
        addEventListener("error", (event) => post(event.message), true);
    </script>"""
    (tmp_path / "index.html").write_text(page + watcher)
    (tmp_path / "node_modules").symlink_to(packages.parent)
    with opened(chromium, tmp_path, "--disable-gpu") as messages:
        _, shown = messages.get(timeout=300)
    [want] = run_onnx(model, {"image": np.full((1, 3, 32, 32), 0.5, np.float32)})
    assert_same([np.float32(shown.split()).reshape(want.shape)], [want])


def test_without_a_browser_compiled_model_stands_in(tmp_path, monkeypatch):
    monkeypatch.setenv("LITERT_JS", str(tmp_path))
    report = encircle.convert(example_model(), tmp_path / "m.tflite", target="web", verify=True)
    assert "the browser was not tried, as LiteRT.js was not found: npm install" in report.summary()
    assert report.to_dict()["verification"]["passed"]


@pytest.mark.parametrize(
    ("text", "options", "advice"),
    [
        ("(int64[2] x) => (y) { y = Mul(x, x) }", {}, "--int32"),
        ("(double[2] x) => (y) { y = Neg(x) }", {}, "--float32"),
        ("(float[N] x) => (y) { y = Tanh(x) }", {}, "--input-shape"),
        (
            "(float[2] x) => (y) { y = Tanh(x) }",
            {"quantize": "int8", "integer_io": True, "calibration": {"x": floats(2)}},
            "--input-type uint8",
        ),
    ],
)
def test_what_the_page_could_not_use_is_refused_with_its_flag(text, options, advice):
    assert advice in refusal(parse(text), target="web", **options)
