"""The calibration data as a graph takes it. It is read and checked once, and kept on disk for any number of passes."""

import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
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

    def move_to_end(self, places: range) -> None:
        self._offsets = [self._offsets[place] for place in sorted(range(len(self)), key=places.__contains__)]

    def read(self, part: slice) -> Iterator[Sample]:
        for offset in self._offsets[part]:
            self._file.seek(offset)
            yield pickle.load(self._file)


def samples_for(graph: Graph, data: Data, states: Collection[int] = ()) -> Iterator[Sample]:
    """The data has the ONNX layout. States start as zeros, and are read only if no other input tells their sizes."""
    told = {size for place, x in enumerate(graph.inputs) if place not in states for size in x.shape}
    zeroed = [x for x in map(graph.inputs.__getitem__, states) if all(isinstance(n, int) or n in told for n in x.shape)]
    read = [x for x in graph.inputs if x not in zeroed]
    for feeds in read_samples(data, list(map(_as_in_onnx, read)), calibrating=True):
        arrays = {
            x: np.transpose(array, x.order) if x.order else array for x, array in zip(read, feeds.values(), strict=True)
        }
        sizes = {size: number for x, array in arrays.items() for size, number in zip(x.shape, array.shape, strict=True)}
        arrays |= {x: np.zeros([n if isinstance(n, int) else sizes[n] for n in x.shape], x.dtype) for x in zeroed}
        yield [arrays[x] for x in graph.inputs]


def _as_in_onnx(x: Value) -> Input:
    sizes = [x.shape[axis] for axis in inverse(x.order or range(x.rank))]
    return Input(x.name or "", x.dtype, [size if isinstance(size, int) else None for size in sizes])
