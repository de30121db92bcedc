"""Runs a model on a consumer in a child process, so that a crash there becomes a one-line error here."""

import itertools
import logging
import pickle
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encircle.errors import StageError, VerificationError
from encircle.runtimes import child
from encircle.runtimes.process import Ending, run_process

Array = NDArray[Any]
"""A child process would take longer to start if it imported this name from the IR."""
logger = logging.getLogger("encircle")

Runs = Iterable[Sequence[Array]]
"""This gives the inputs of each run of a model, in order."""


class Signature(NamedTuple):
    """One of a file's models, with the keys of its inputs and outputs in order."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class States:
    """The outputs that one run hands to the next as inputs. The first run takes those inputs from its caller."""

    def __init__(self, feedback: Mapping[int, int]) -> None:
        """`feedback` maps the index of an input to the index of the output that feeds it."""
        self._feedback, self.outputs = feedback, list(feedback.values())
        self.held: dict[int, Array] = {}

    def fed_into(self, inputs: Sequence[Array]) -> list[Array]:
        """Return `inputs` with the states that are `held` from the last run."""
        carried = {index: self.held[output] for index, output in self._feedback.items() if output in self.held}
        return [carried.get(index, array) for index, array in enumerate(inputs)]


class RunError(VerificationError):
    """A runtime refused a model, or crashed on it."""


class LoadError(RunError):
    """The runtime refused the model before it saw the inputs."""


class Runner(ABC):
    """A runtime with its options. The object is pickled to the child process, which calls `run`."""

    title: str
    package: str
    """`pip install` takes this if the runtime is missing."""
    remark = ""
    """The summary mentions this option of the runtime."""
    cause_lines = 1
    """So many of the last printed lines explain a failure. Some runtimes print the cause, then a vague error."""
    reads_circle = False
    reuses_outputs = False
    """This says whether an output's memory is reused once the last operator has read it."""
    tolerance = 0.0
    """Its float32 arithmetic may have this error, if that is more than the usual tolerance."""
    half = False
    """This says whether it computes floats in float16."""

    @abstractmethod
    def run(self, model: str, runs: Runs) -> Iterator[Any]:
        """Load the model, then go through `runs`. A runtime yields each output of each run; any picklable will do."""

    def at(self, signature: Signature) -> "Runner | None":
        """Return a runner for another signature than the first, if this runtime can run one."""
        return None

    def for_inner_tensors(self) -> "Runner":
        """Return a runner for a copy whose outputs have not had the workarounds that a real output gets."""
        return self

    def execute(self, model: Path, runs: Runs) -> Iterator[Any]:
        """Call `run` in a child process, and yield its results one at a time once that process has ended."""
        contiguous = ([np.array(array, order="C") for array in inputs] for inputs in runs)
        with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
            results = Path(folder, "results")
            command = [sys.executable, "-P", child.__file__, str(model), str(results)]
            ending = run_process(command, Path(folder), self._log, itertools.chain([self], contiguous))
            if ending.code:
                ending.last_lines = [line.replace(str(model), model.name) for line in ending.last_lines]
                raise self.failure(ending)
            with results.open("rb") as file:
                while file.peek(1):
                    yield pickle.load(file)

    def _log(self, line: str) -> None:
        logger.debug("%s: %r", self.title, line)

    def failure(self, ending: Ending) -> RunError | StageError:
        """Return the error for a child process that ended badly."""
        if ending.code == child.NOT_INSTALLED:
            return StageError(f"running the model needs {self.title}: pip install {self.package}")
        if ending.code < 0:
            return RunError(f"{self.title} crashed with {ending.signal_text}")
        if ending.code == child.CANNOT_LOAD:
            return LoadError(f"{self.title} cannot load it: {ending.last_words(self.cause_lines)}")
        return RunError(f"{self.title} cannot run it: {ending.last_words(self.cause_lines)}")
