"""Runs a copy of a graph on the samples in a child process, which gathers statistics of its tensors."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from encircle.backends.flatbuffer.encode import write_graph
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.errors import StageError
from encircle.files import writing
from encircle.ir import Graph, Value
from encircle.ir.copying import GraphCopy
from encircle.quantization.heuristics import HELD_OUT_DIVISOR, MAX_HELD_OUT, SQNR_SAMPLES, SQNR_SAMPLES_WITH_STATE
from encircle.quantization.measuring.respelling import respell
from encircle.quantization.measuring.samples import Samples
from encircle.quantization.measuring.sharing import measured_once
from encircle.runtimes.litert import Observer, Statistic
from encircle.runtimes.progress import with_progress
from encircle.runtimes.runner import RunError

SomeStatistic = TypeVar("SomeStatistic", bound=Statistic)


class SampleRunner:
    """Runs graphs on the calibration samples.

    `finish` makes a graph ready for LiteRT. `states` maps the index of an input to that of the output that feeds it.
    """

    def __init__(self, samples: Samples, finish: Callable[[Graph], None], states: Mapping[int, int]) -> None:
        self.samples, self.states, self._finish = samples, states, finish
        self.fitting_count = len(samples)
        """Ranges and weights are fitted to this many samples, from the first. The others are held out."""
        self.judged_count = SQNR_SAMPLES_WITH_STATE if states else SQNR_SAMPLES
        """Trials and the summary measure the SQNR on at most this many samples."""

    def hold_out(self) -> None:
        """Reserve some samples for judging. They come from all over the data, unless it is one sequence."""
        count = min(len(self.samples) // HELD_OUT_DIVISOR, MAX_HELD_OUT)
        self.fitting_count -= count
        if count and not self.states:
            stride = len(self.samples) // count
            self.samples.move_to_end(range(stride - 1, stride * count, stride))

    @property
    def held_out(self) -> range:
        """The indices of the held-out samples, or of all samples if there are too few to spare one."""
        return range(self.fitting_count, len(self.samples)) or range(self.fitting_count)

    @property
    def first_few(self) -> range:
        """The indices of the samples on which trials and the summary measure the SQNR."""
        return range(min(self.judged_count, self.fitting_count))

    def measure(
        self, graph: Graph, probes: Sequence[tuple[Value, SomeStatistic]], subset: range | None = None
    ) -> list[SomeStatistic]:
        """Return the statistics, each gathered over its tensor of the main graph.

        The graph runs on the samples of `subset`, or by default on all that are not held out.
        """
        if not probes:
            return []
        fed_back = {input_index: graph.outputs[output_index] for input_index, output_index in self.states.items()}
        exposed = dict.fromkeys([*(value for value, _ in probes), *fed_back.values()])
        indices = {value: index for index, value in enumerate(exposed)}
        observer = Observer(
            [(indices[value], statistic) for value, statistic in probes],
            {input_index: indices[value] for input_index, value in fed_back.items()},
        )
        with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
            path = Path(folder, "probed.tflite")
            self._write(graph, exposed, path)
            indices_read = subset or range(self.fitting_count)
            samples = with_progress("calibrating", partial(self.samples.read, indices_read), len(indices_read))
            try:
                return measured_once(
                    path,
                    lambda: (observer, self.samples.digests(indices_read)),
                    lambda: list(observer.execute(path, samples)),
                )
            except RunError as error:
                raise StageError(f"the model fails on the calibration data: {error}") from error

    def _write(self, graph: Graph, outputs: Iterable[Value], path: Path) -> None:
        copy = GraphCopy(graph)
        copy.graph.sink.set_inputs([copy(value) for value in outputs])
        copy.graph.output_names = [f"probe {index}" for index in range(len(copy.graph.outputs))]
        copy.graph.prune()
        respell(copy.graph)
        self._finish(copy.graph)
        with writing(path), path.open("wb") as file:
            write_graph(copy.graph, file, TFLITE)
