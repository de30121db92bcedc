"""Damaged tokenizer files and settings are read or refused, and what is read can be written."""

import json
import os
import random
from collections import Counter

import pytest

from encircle.backends.litertlm import Contents, write_bundle
from encircle.errors import OptionError
from encircle.frontend.chat.layout import Chat
from encircle.frontend.decoder.tokenizer import read_tokenizer
from example_decoder import write_example_decoder
from helpers.robustness.mutations import damage_bytes

VALUES = [None, True, -1, 2**40, 1.5, "", "\ud800", "{{", [], [[]], [None], [[[], 1]], {}, {"content": []}, {"id": {}}]


def damage_json(rng, content):
    """Changes one value, at any depth."""
    holder = root = json.loads(content)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.6):
            holder[key] = rng.choice(VALUES)
            return json.dumps(root).encode()
        holder = holder[key]


def test_damaged_files_are_read_or_refused(tmp_path):
    pytest.importorskip("litert_lm_builder")
    source, endings = write_example_decoder(tmp_path / "decoder"), Counter()
    (tmp_path / "empty.tflite").touch()
    for seed in range(600):
        rng = random.Random(seed)
        path = rng.choice(sorted(source.parent.glob("*.json")))
        original = path.read_bytes()
        path.write_bytes(rng.choice([damage_bytes, damage_json])(rng, original))
        try:
            tokenizer = read_tokenizer(None, source)
            contents = Contents(tokenizer, Chat(tokenizer.template, has_start=True), 8)
            write_bundle(tmp_path / "bundle", tmp_path / "empty.tflite", contents, tmp_path)
            endings["read"] += 1
        except OptionError:
            endings["refused"] += 1
        path.write_bytes(original)
    assert min(endings["read"], endings["refused"]) > 50


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("[" * 10**6), "is not JSON"),
        (lambda path: path.write_text("9" * 10**5), "is not JSON"),
        (lambda path: (path.touch(), os.truncate(path, 1 << 30)), "passes the limit"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
    ],
)
def test_bombs(make, cause, tmp_path):
    source = write_example_decoder(tmp_path)
    make(tmp_path / "config.json")
    with pytest.raises(OptionError, match=cause):
        read_tokenizer(None, source)
