"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

import encircle
import reference_pages
from encircle.cli.commands import COMMANDS
from encircle.cli.main import main, make_parser
from encircle.targets.loading import built_in_names
from example_decoder import write_example_decoder
from example_encoder_decoder import write_example_encoder_decoder
from example_model import example_detector, example_model, example_speech_models
from helpers.detectors import detector

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]


def write_example_files():
    onnx.save(example_model(), "model.onnx")
    onnx.save(example_detector(), "yolo.onnx")
    onnx.helper.set_model_props(plain := detector(shift=3), {"names": str([f"class {number}" for number in range(3)])})
    onnx.save(plain, "yolov8.onnx")
    for name, model in zip(("encoder_model", "decoder_model_merged"), example_speech_models(), strict=True):
        onnx.save(model, f"{name}.onnx")
    write_example_decoder(Path("smollm2"))
    write_example_encoder_decoder(Path("whisper"))
    soundfile.write("speech.wav", np.sin(np.arange(8000) / 9), 16000)
    Path("labels.txt").write_text("".join(f"class {number}\n" for number in range(10)), encoding="utf-8")
    np.savez("samples.npz", image=np.random.default_rng(0).normal(size=(32, 3, 32, 32)).astype(np.float32))
    Path("photos").mkdir()
    for seed, name in enumerate(["cup.jpg", "cat.jpg", "dog.png"]):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)).save(f"photos/{name}")


def run_in_mediapipe(block):
    python = Path(sys.prefix, "mediapipe/bin/python")
    if not python.exists():
        pytest.skip("run ./venv-setup.sh --with-mediapipe")
    run = subprocess.run([python, "-I", "-c", block], capture_output=True, text=True)
    assert run.stdout.startswith("class "), run.stderr


def run_command(program="", *arguments):
    """Any other program installs or downloads something."""
    if program == "encircle":
        assert main(list(arguments)) == 0, arguments
    elif program in ("one-import-onnx", "vela"):
        if not (path := Path(sys.prefix, "bin", program)).exists():
            pytest.skip(f"needs {program}")
        subprocess.run([path, *arguments], check=True)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        assert (page.parent / link).exists(), link
        assert not anchor or anchor in anchors_of(page.parent / link if link else page), anchor

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("encircle.cli.main.set_up", lambda **_: None)  # it would change this process's handlers
    write_example_files()
    names = {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python" and "import mediapipe" in block:
            run_in_mediapipe(block)
        elif language == "python":
            exec(block, names)
        elif language in ("toml", "ini") and (named := re.match(r"# (\S+\.\w+)\n", block)):
            Path(named[1]).write_text(block, encoding="utf-8")
        elif language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                run_command(*shlex.split(line, comments=True))


@pytest.mark.parametrize("name", reference_pages.PAGES)
def test_generated_pages_are_current(name):
    written = (reference_pages.DOCS / name).read_text(encoding="utf-8")
    assert written == reference_pages.page(name), "run scripts/reference_pages.py"


def test_the_readme_names_every_page_command_and_target():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    targets = set(built_in_names()) - {"ethos-u-cpu"}  # It is only the fallback of other targets.
    names = [f"`{name}`" for name in (*COMMANDS, *targets)] + [f"docs/{page.name}" for page in MANUAL]
    assert [name for name in names if name not in readme] == []


def test_every_onnx_operator_is_converted_or_has_a_reason():
    page = reference_pages.page("operators.md")
    schemas = onnx.defs.get_all_schemas_with_history()
    known = {s.name for s in schemas if not s.domain and s.since_version <= reference_pages.NEWEST_OPSET}
    assert not known - set(re.findall(r"\w+", page))


def test_every_public_name_is_documented():
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in encircle.__all__ if getattr(encircle, name) and name not in page] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(command):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = next(a for a in make_parser(command)._actions if isinstance(a, argparse._SubParsersAction))
    assert [
        flag for flag in re.findall(r"--[\w-]+", commands.choices[command].format_help()) if flag not in manual
    ] == []
