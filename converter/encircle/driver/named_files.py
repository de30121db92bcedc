"""The files that a caller names. They enter the run's ledger before any work, so that a clash is refused at once."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from encircle.errors import OptionError
from encircle.files import claim, note_read, refuse_irregular

_INPUTS = ("source", "converted", "definitions", "labels", "tokenizer")
_SAMPLES = ("calibration", "data")
_OTHER_FORMATS = {
    "C or C++": ".c .c++ .cc .cp .cpp .cxx .h .h++ .hh .hpp .hxx .inc .ino",
    "another kind of model": ".ckpt .gguf .h5 .keras .litertlm .mlmodel .mlpackage .onnx .ort .pb .pbtxt .pt .pte .pth"
    " .safetensors .savedmodel .task",
    "text": ".cfg .csv .htm .html .ini .jinja .json .log .md .mlir .py .sh .toml .tsv .txt .xml .yaml .yml",
    "data": ".bmp .jpeg .jpg .npy .npz .pickle .pkl .png .wav",
    "an archive": ".bz2 .gz .tar .tgz .xz .zip",
}


def enter_named_files(arguments: Mapping[str, Any], *, folder_suffixes: Collection[str] = ()) -> None:
    """`arguments` are those of a public function, by keyword. The files that these lead to enter as they are read."""
    for given in (arguments, *(arguments.get("signatures") or {}).values()):
        for keyword in _INPUTS:
            note_read(*_paths(given.get(keyword)))
        for keyword in _SAMPLES:
            if isinstance(samples := given.get(keyword), str | os.PathLike):
                note_read(*_sample_files(Path(samples)))
    for output in _paths(arguments.get("output")):
        if output.suffix not in folder_suffixes:
            refuse_irregular(output)
        claim(output, "the output")
    for report in _paths(arguments.get("report")):
        claim(report, "the report")


def refuse_other_format(output: Path) -> None:
    """Refuse to write a flatbuffer under a suffix that says something else. An unknown suffix may be a vendor's."""
    for kind, suffixes in _OTHER_FORMATS.items():
        if output.suffix.lower() in suffixes.split():
            raise OptionError(
                f"cannot write {output}: {output.suffix} stands for {kind}, and the result is a binary flatbuffer;"
                " use .tflite or .circle, or .cc for C++"
            )


def _paths(given: object) -> Iterator[Path]:
    for each in given if isinstance(given, Collection) and not isinstance(given, str) else [given]:
        if isinstance(each, str | os.PathLike):
            yield Path(each)


def _sample_files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    from encircle.runtimes.sample_files import array_files, image_files

    return array_files(path) or image_files(path)
