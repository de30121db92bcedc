#!/usr/bin/env python3
"""Prints a digest of each output over models, targets and modes, to show that a change leaves the files as they were.

    scripts/output_digests.py [FOLDER ...] >before.txt

Run it again after the change, and compare the two with diff. It converts the example models, and each
FOLDER/*/model.onnx for every target. A model with a data.npz beside it, whose arrays in_0, in_1, ... are its inputs, is
converted at those sizes, and in every mode of --quantize too.
"""

import argparse
import hashlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import encircle
from example_decoder import write_example_decoder
from example_model import example_detector, example_model, example_speech_models

TARGETS = {"litert": ".tflite", "gpu": ".tflite", "micro": ".tflite", "tflite-2.14": ".tflite"}
TARGETS |= {"circle": ".circle", "onert": ".circle"}
WEIGHT_MODES = ("float16", "dynamic-int8", "int4")
CALIBRATED_MODES = ("int8", "int16x8", "mixed")


class Conversion(NamedTuple):
    label: str
    source: Any
    suffix: str
    keywords: dict[str, Any]


def of_model(name: str, source: Any, feeds: dict[str, np.ndarray]) -> Iterator[Conversion]:
    fixed = {"input_shapes": {key: array.shape for key, array in feeds.items()}}
    yield Conversion(f"{name} dynamic", source, ".tflite", {})
    for target, suffix in TARGETS.items():
        yield Conversion(f"{name} {target}", source, suffix, fixed | {"target": target})
    if not feeds:
        return
    for mode in WEIGHT_MODES:
        yield Conversion(f"{name} {mode}", source, ".tflite", fixed | {"quantize": mode})
    calibrated = fixed | {"calibration": [feeds]}
    for mode in CALIBRATED_MODES:
        yield Conversion(f"{name} {mode}", source, ".tflite", calibrated | {"quantize": mode})
    yield Conversion(f"{name} ethos-u85", source, ".tflite", calibrated | {"quantize": "int8", "target": "ethos-u85"})


def of_examples(scratch: Path) -> Iterator[Conversion]:
    classifier, image = example_model(), np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)
    yield from of_model("classifier", classifier, {"image": image})
    yield Conversion("classifier pixels", classifier, ".tflite", {"image_mean": 127.5, "image_std": 64})
    yield Conversion("classifier cc", classifier, ".cc", {"channels_last": True})
    yield Conversion("detector padded", example_detector(), ".tflite", {"pad_outputs": True, "int32": True})
    encoder, speech_decoder = example_speech_models()
    signatures = {"encode": {}, "decode": {"source": speech_decoder}}
    yield Conversion("speech signatures", encoder, ".tflite", {"signatures": signatures})
    decoder = write_example_decoder(scratch / "decoder")
    for target in ("litert", "gpu", "onert"):
        yield Conversion(f"decoder {target}", decoder, TARGETS[target], {"context": 32, "target": target})
    for mode in WEIGHT_MODES:
        yield Conversion(f"decoder {mode}", decoder, ".tflite", {"context": 32, "quantize": mode})


def feeds_beside(path: Path) -> dict[str, np.ndarray]:
    if not path.with_name("data.npz").exists():
        return {}
    graph = onnx.load(path, load_external_data=False).graph
    held = {tensor.name for tensor in graph.initializer}
    names = [value.name for value in graph.input if value.name not in held]
    with np.load(path.with_name("data.npz")) as data:
        return {name: data[f"in_{index}"] for index, name in enumerate(names)}


def digest(conversion: Conversion, scratch: Path) -> str:
    output = scratch / f"model{conversion.suffix}"
    try:
        encircle.convert(conversion.source, output, **conversion.keywords)
    except encircle.ConversionError as error:
        return type(error).__name__
    return hashlib.sha256(output.read_bytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the lines whose model and setting match")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        conversions = list(of_examples(Path(scratch)))
        for path in (path for folder in arguments.folders for path in sorted(folder.glob("*/model.onnx"))):
            conversions += of_model(path.parent.name, path, feeds_beside(path))
        for conversion in conversions:
            if re.search(arguments.k, conversion.label):
                print(conversion.label, digest(conversion, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
