"""Runs a copy of a graph on the samples, in a child process, and gathers statistics of its tensors there."""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from encircle.backends.flatbuffer.encode import write_graph
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.errors import StageError
from encircle.files import writing
from encircle.ir.copying import GraphCopy
from encircle.ir.graph import Graph, Value
from encircle.quantization.calibration.samples import Sample, Samples
from encircle.runtimes.litert import Observer, Statistic
from encircle.runtimes.runner import RunError

SomeStatistic = TypeVar("SomeStatistic", bound=Statistic)
_SHARE_ASIDE, _MOST_ASIDE = 4, 16


class Bench:
    """`finish` takes a graph from here to where LiteRT can run it. `states` are places of inputs and their outputs."""

    def __init__(self, samples: Samples, finish: Callable[[Graph], None], states: Mapping[int, int]) -> None:
        self.samples, self.states, self._finish = samples, states, finish
        self.learned = len(samples)
        """How many samples, from the first, ranges and other choices may come from."""

    def set_aside(self) -> None:
        """Keeps a quarter of the samples for judging. Unless they are a sequence, they come from all over the data."""
        count = min(len(self.samples) // _SHARE_ASIDE, _MOST_ASIDE)
        self.learned -= count
        if count and not self.states:
            stride = len(self.samples) // count
            self.samples.move_to_end(range(stride - 1, stride * count, stride))

    @property
    def aside(self) -> slice:
        """All of the samples, if there are too few to spare one."""
        return slice(self.learned, None) if self.learned < len(self.samples) else slice(self.learned)

    def measure(
        self, graph: Graph, probes: Sequence[tuple[Value, SomeStatistic]], part: slice | None = None
    ) -> list[SomeStatistic]:
        """The statistics, once they have seen their tensors of the main graph on that part, or on all not set aside."""
        if not probes:
            return []
        carried = {entry: graph.outputs[exit_] for entry, exit_ in self.states.items()}
        exposed = dict.fromkeys([*(value for value, _ in probes), *carried.values()])
        places = {value: place for place, value in enumerate(exposed)}
        observer = Observer(
            [(places[value], statistic) for value, statistic in probes],
            {entry: places[value] for entry, value in carried.items()},
        )
        with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
            path = Path(folder, "probed.tflite")
            self._write(graph, exposed, path)
            try:
                return list(observer.execute(path, self._shown(part or slice(self.learned))))
            except RunError as error:
                raise StageError(f"the model fails on the calibration data: {error}") from error

    def _write(self, graph: Graph, exposed: Iterable[Value], path: Path) -> None:
        twin = GraphCopy(graph)
        twin.graph.sink.set_inputs([twin(value) for value in exposed])
        twin.graph.output_names = [f"probe {place}" for place in range(len(twin.graph.outputs))]
        twin.graph.prune()
        self._finish(twin.graph)
        with writing(path), path.open("wb") as file:
            write_graph(twin.graph, file, TFLITE)

    def _shown(self, part: slice) -> Iterable[Sample]:
        """With a progress bar, on a terminal."""
        samples = self.samples.read(part)
        if not (logging.getLogger("encircle").isEnabledFor(logging.INFO) and sys.stderr.isatty()):
            return samples
        from tqdm import tqdm

        total = len(range(len(self.samples))[part])
        bar: Iterable[Sample] = tqdm(samples, desc="calibrating", total=total, unit="sample", leave=False)
        return bar
