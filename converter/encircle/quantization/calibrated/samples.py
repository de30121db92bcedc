"""The calibration data as a graph takes it. It is read and checked once, and kept on disk for any number of passes."""

import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from encircle.files import writing
from encircle.ir.builder import inverse
from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Value
from encircle.quantization.calibrated.batches import rows_are_independent
from encircle.runtimes.samples import Data, Input, read_samples

Sample = list[Array]
"""An array for each input of the graph."""


class Samples:
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._offsets: list[int] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        for sample in samples:
            self._offsets.append(self._file.tell())
            with writing(Path(tempfile.gettempdir())):
                pickle.dump(sample, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets)

    def move_to_end(self, places: range) -> None:
        self._offsets = [self._offsets[place] for place in sorted(range(len(self)), key=places.__contains__)]

    def read(self, part: slice) -> Iterator[Sample]:
        for offset in self._offsets[part]:
            self._file.seek(offset)
            yield pickle.load(self._file)


def samples_for(graph: Graph, data: Data, states: Collection[int] = ()) -> Iterator[Sample]:
    """The data has the ONNX layout, also where the graph's inputs have another. `states` are places among them."""
    is_batch = not states and rows_are_independent(graph)
    inputs = [
        replace(_as_in_onnx(x), is_batch=is_batch, is_state=place in states) for place, x in enumerate(graph.inputs)
    ]
    for feeds in read_samples(data, inputs, calibrating=True):
        pairs = zip(graph.inputs, feeds.values(), strict=True)
        yield [np.transpose(array, x.order) if x.order else array for x, array in pairs]


def _as_in_onnx(x: Value) -> Input:
    sizes = [x.shape[axis] for axis in inverse(x.order or range(x.rank))]
    return Input(x.name or "", x.dtype, [size if isinstance(size, int) else str(size) for size in sizes])
