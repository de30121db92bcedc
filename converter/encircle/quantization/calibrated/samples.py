"""The calibration data as a graph takes it. It is read and checked once, and kept on disk for any number of passes."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from encircle.files import writing
from encircle.ir.builder import inverse
from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Value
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

    def read(self, part: slice) -> Iterator[Sample]:
        for offset in self._offsets[part]:
            self._file.seek(offset)
            yield pickle.load(self._file)


def samples_for(graph: Graph, data: Data) -> Iterator[Sample]:
    """The data has the ONNX layout, also where the graph's inputs have another."""
    for feeds in read_samples(data, [_as_in_onnx(x) for x in graph.inputs], calibrating=True):
        yield [
            np.transpose(array, x.order) if x.order else array
            for x, array in zip(graph.inputs, feeds.values(), strict=True)
        ]


def _as_in_onnx(x: Value) -> Input:
    sizes = [x.shape[axis] for axis in inverse(x.order or range(x.rank))]
    return Input(x.name or "", x.dtype, [size if isinstance(size, int) else None for size in sizes])
