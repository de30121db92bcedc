"""Opening the log of a conversion, without losing a file that happens to have its name."""

import itertools
import os
from pathlib import Path
from typing import BinaryIO

from encircle.files import claim, may_replace, starting_with, writing

# A log starts with the version. Those of release 0.1.0 may start with an early refusal or a line of one-import-onnx.
_starts_as_a_log = starting_with(
    rb"encircle \S+, Python |(refused|stopped): .*\n\Z|note: --(input_arrays|output_arrays|force_ext)"
    rb"|\$ .*one-import-onnx-ext|Traceback .*\n(.*\n)*refused: this is a bug in encircle"
)


def log_path(output: Path, number: int = 0) -> Path:
    return Path(f"{output}.{number}.log" if number else f"{output}.log")


def open_log(output: Path) -> tuple[Path, BinaryIO]:
    """Opens `<output>.log`. If that is a link or someone else's file, `<output>.1.log` is next, and so on."""
    names = (log_path(output, number) for number in itertools.count())
    if not os.path.islink(log_path(output)):
        claim(log_path(output), "the log")
    path = next(path for path in names if not os.path.islink(path) and may_replace(path, _starts_as_a_log))
    claim(path, "the log")
    with writing(output):
        if path.exists() and path.stat().st_nlink > 1:
            path.unlink()  # the file's other names keep the earlier log
        # It is unbuffered, so that closing cannot fail. It appends, since an extension may write to the same log.
        flags = os.O_TRUNC | getattr(os, "O_NOFOLLOW", 0)
        return path, open(path, "ab", buffering=0, opener=lambda name, usual: os.open(name, usual | flags, 0o666))
