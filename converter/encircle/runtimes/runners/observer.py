"""LiteRT, with statistics of the outputs in place of the outputs. Nothing grows with the number of runs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runs
from encircle.runtimes.runners.litert import LiteRT


class Statistic(Protocol):
    """Is pickled to the child process and back, so its module should import little."""

    def add(self, array: Array) -> None:
        """Take in one run's tensor. The array is the runtime's own memory: copy what is to be kept."""


class Observer(LiteRT):
    """`watched` pairs the place of an output with a statistic. `feedback` gives an input the last run's output."""

    def __init__(self, watched: Sequence[tuple[int, Statistic]], feedback: Mapping[int, int]) -> None:
        super().__init__(xnnpack=True)
        self.watched, self.feedback = watched, feedback
        self.threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

    def run(self, model: str, runs: Runs) -> Iterator[Any]:
        interpreter = self.load(model)
        outputs = [slot["index"] for slot in interpreter.get_output_details()]
        state: dict[int, Array] = {}
        for inputs in runs:
            self.invoke(interpreter, [state.get(place, array) for place, array in enumerate(inputs)])
            for place, statistic in self.watched:
                statistic.add(_view(interpreter, outputs[place]))
            state = {entry: interpreter.get_tensor(outputs[exit_]) for entry, exit_ in self.feedback.items()}
        yield from (statistic for _, statistic in self.watched)


def _view(interpreter: Any, index: int) -> Array:
    try:
        array: Array = interpreter.tensor(index)()
    except ValueError:  # an empty tensor has no memory to view
        array = interpreter.get_tensor(index)
    return array
