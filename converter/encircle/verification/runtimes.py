"""Running a model on its runtime in a child process, so that a crash there is one line here."""

import logging
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from encircle.errors import StageError, VerificationError
from encircle.files import writing
from encircle.ir.dtypes import Array
from encircle.verification import runner

logger = logging.getLogger("encircle")

TITLES = {"onnxruntime": "onnxruntime", "litert": "LiteRT", "onert": "onert", "micro": "LiteRT for Microcontrollers"}
_PACKAGES = {"litert": "ai-edge-litert", "onert": "--pre onert", "micro": "--pre tflite-micro"}
_LONGEST_CAUSE = 300


class RunError(VerificationError):
    """A runtime refused a model, or crashed on it."""


class LoadError(RunError):
    """The runtime refused the model before it saw the inputs."""


def execute(runtime: str, model: Path, runs: Iterable[Sequence[Array]]) -> Iterator[Array]:
    """The outputs for each list of inputs in turn, read back one at a time once the process has ended."""
    with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
        given, results = Path(folder, "inputs"), Path(folder, "results")
        with writing(given), given.open("wb") as inputs:
            for run in runs:
                pickle.dump([np.array(array, order="C") for array in run], inputs)
        process = subprocess.run(
            [sys.executable, "-P", runner.__file__, runtime, model, given, results],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="backslashreplace",
            check=False,
        )
        if process.returncode:
            logger.debug("%s: %r", runtime, process.stderr)
            raise _failure(runtime, process.returncode, process.stderr)
        with results.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def _failure(runtime: str, code: int, printed: str) -> RunError | StageError:
    title = TITLES[runtime]
    if code == runner.NOT_INSTALLED:
        return StageError(f"verification needs {title}: pip install {_PACKAGES.get(runtime, runtime)}")
    if code < 0:
        return RunError(f"{title} crashed with signal {-code} ({signal.strsignal(-code)})")
    # onert and LiteRT for Microcontrollers raise vague errors, and print the cause just before.
    cause = "; ".join(printed.strip().splitlines()[-2 if runtime in ("onert", "micro") else -1 :])[:_LONGEST_CAUSE]
    if code == runner.CANNOT_LOAD:
        return LoadError(f"{title} cannot load it: {cause}")
    return RunError(f"{title} cannot run it: {cause}")
