"""Reads and checks the calibration data once, and keeps it on disk for any number of passes."""

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from encircle.files import writing
from encircle.ir import Array, Dim, Graph, Op, Value
from encircle.ir.builder import inverse
from encircle.ir.dims import Expr, terms
from encircle.ir.folding import holds_symbols
from encircle.ir.operators import OPERATORS, Axes
from encircle.runtimes.samples import Data, Input, read_samples

Sample = list[Array]
"""A sample has one array for each input of the graph."""
_IMAGE_KINDS = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
)


class Samples:
    """Keeps samples in a temporary file, so that memory does not grow with the data."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._offsets: list[int] = []
        self._digests: dict[int, bytes] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        for sample in samples:
            self._offsets.append(self._file.tell())
            with writing(Path(tempfile.gettempdir())):
                pickle.dump(sample, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets)

    def move_to_end(self, indices: range) -> None:
        others = [index for index in range(len(self)) if index not in indices]
        self._offsets = [self._offsets[index] for index in (*others, *indices)]

    def read(self, indices: range) -> Iterator[Sample]:
        for index in indices:
            self._file.seek(self._offsets[index])
            yield pickle.load(self._file)

    def digests(self, indices: range) -> list[bytes]:
        for index in indices:
            if (offset := self._offsets[index]) not in self._digests:
                [sample] = self.read(range(index, index + 1))
                self._digests[offset] = hashlib.sha256(pickle.dumps(sample, pickle.HIGHEST_PROTOCOL)).digest()
        return [self._digests[self._offsets[index]] for index in indices]


def samples_for(graph: Graph, data: Data, states: Collection[int] = ()) -> Iterator[Sample]:
    """Yield the data, which has the ONNX layout, in the layout of the graph. `states` are indices of inputs."""
    is_batch = not states and rows_are_independent(graph)
    inputs = [
        replace(_as_in_onnx(x), is_batch=is_batch, is_state=index in states) for index, x in enumerate(graph.inputs)
    ]
    for feeds in read_samples(data, inputs, calibrating=True):
        arrays = zip(graph.inputs, feeds.values(), strict=True)
        yield [np.transpose(array, x.order) if x.order else array for x, array in arrays]


def _as_in_onnx(x: Value) -> Input:
    sizes = [x.shape[axis] for axis in inverse(x.order or range(x.rank))]
    return Input(x.name or "", x.dtype, [size if isinstance(size, int) else str(size) for size in sizes])


def rows_are_independent(graph: Graph) -> bool:
    """Return whether the first axis of all inputs is provably a dynamic batch, whose rows may be run separately.

    It is not if any operator mixes the rows, as happens along the length of a sequence.
    """
    sizes = {x.shape[0] if x.rank else 1 for x in graph.inputs}
    if len(sizes) != 1 or not isinstance(batch := sizes.pop(), Expr):
        return False
    axes = dict.fromkeys(graph.inputs, 0)
    for op in graph.ops:
        if any(x.constant and x.constant.symbolic for x in op.inputs):
            return False
        batched = [x for x in op.inputs if x in axes]
        if batched and op.outputs:
            for y in op.outputs:
                found = [axis for axis, size in enumerate(y.shape) if _is_multiple(size, batch)]
                if len(found) != 1 or not all(_keeps_rows(op, x, axes[x], found[0]) for x in batched):
                    return False
                axes[y] = found[0]
        elif op.outputs and holds_symbols(tuple(op.attrs.values())) and op.kind != "BROADCAST_TO":
            return False
    return True


def _is_multiple(size: Dim, batch: Expr) -> bool:
    return [monomial for monomial, _ in terms(size)] == [monomial for monomial, _ in terms(batch)]


def _keeps_rows(op: Op, x: Value, axis: int, result_axis: int) -> bool:
    """Return whether `op` keeps the rows of `x` apart, given that its result still has the whole batch."""
    match OPERATORS[op.kind].axes:
        case Axes.ELEMENTWISE | Axes.SCALED | Axes.EXPANDED | Axes.REDUCED | Axes.SEARCHED | Axes.PERMUTED:
            return True
        case Axes.RESHAPED:
            return axis == result_axis == 0
        case Axes.EACH:
            return x.shape[axis] == op.output.shape[axis]
        case Axes.ONE:
            return bool(op.attrs["axis"] != axis)
        case Axes.REVERSED:
            return axis not in op.attrs["axes"]
        case Axes.GATHERED:
            return x is not op.inputs[0] or op.attrs["axis"] != axis
        case Axes.LAST:
            return x is op.inputs[0] and axis < x.rank - 1
        case Axes.MATRICES:
            return axis < x.rank - 2 or (x is not op.inputs[1] and axis == x.rank - 2 + op.attrs["adj_x"])
    return op.kind in _IMAGE_KINDS and x is op.inputs[0] and axis == 0
