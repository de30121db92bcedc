"""Draws seeded inputs that suit their use: sizes that the model takes, indices in range, and masks of 0 and 1."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TypeProto, helper

from encircle.frontend.onnx.shape_inference import Dims, dims_of
from encircle.frontend.onnx.walk import all_tensors
from encircle.ir import Array, DType
from encircle.ir.interface import ImageInput
from encircle.runtimes.samples import Feeds
from encircle.verification.source_model import KEEPS_VALUES, Source, UnverifiableError

Shapes = dict[str, tuple[int, ...]]
Bounds = Mapping[str, tuple[float, float]]


class _Guess(NamedTuple):
    """Sizes for the batch, an input's first other dynamic dimension, its later ones, and the length of a cache."""

    batch: int
    first: int
    later: int
    past: int | None = None


# Unequal sizes above 1 show the most faults. The later guesses are for models that take only some sizes.
_GUESSES = [_Guess(2, 64, 96), *(_Guess(1, size, size) for size in (64, 224, 256, 512, 16, 1))]
_DECODER_GUESSES = [_Guess(2, 5, 64, past=7), _Guess(1, 5, 64, past=7), _Guess(1, 1, 64, past=7)]
_MOST_VALUES = 2**25
_INDEXED_BY_SECOND = (
    *("Gather", "GatherBlockQuantized", "GatherElements", "GatherND"),
    *("Scatter", "ScatterElements", "ScatterND"),
)
_TABLES = {op_type: {1: 0} for op_type in _INDEXED_BY_SECOND} | {
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
}
"""This maps each operator's inputs that hold indices to the input which they index, both by position."""


def guess_shapes(declared: Mapping[str, Dims]) -> list[Shapes]:
    """Return input shapes to try in turn, until the source runs."""
    found: list[Shapes] = []
    guesses = _DECODER_GUESSES + _GUESSES if _has_cache(declared) else _GUESSES
    for guess in guesses:
        shapes = _shapes(declared, guess)
        if shapes not in found and sum(map(math.prod, shapes.values())) <= _MOST_VALUES:
            found.append(shapes)
    smallest = {name: _shape(dims, _GUESSES[-1], {}, True) for name, dims in declared.items()}
    return found or [smallest]


def opening_shapes(declared: Mapping[str, Dims], shapes: Shapes) -> Shapes | None:
    """Return the shapes of a decoder's first run, which has no cache and leaves the one of `shapes` behind."""
    if not _has_cache(declared):
        return None
    for guess in _DECODER_GUESSES:
        if _shapes(declared, guess) == shapes:
            return _shapes(declared, guess._replace(first=guess.past or 0, past=0))
    return None


def own_cache(feeds: Feeds, opening: Feeds, results: Feeds) -> Feeds:
    """Return the results of the `opening` run for the inputs that it left empty: `present.3.key` for `past.3.key`."""

    def layer(name: str) -> str:
        return re.sub(r"^\D*", "", name)

    pairs = ((past, present) for past in feeds if not opening[past].size for present in results)
    return {
        past: results[present].astype(feeds[past].dtype)
        for past, present in pairs
        if layer(past) == layer(present) and feeds[past].shape == results[present].shape
    }


def _has_cache(declared: Mapping[str, Dims]) -> bool:
    return any("past" in str(dim).lower() for dims in declared.values() for dim in dims)


def _shapes(declared: Mapping[str, Dims], guess: _Guess) -> Shapes:
    named: dict[str, int] = {}
    return {name: _shape(dims, guess, named, position == 0) for position, (name, dims) in enumerate(declared.items())}


def _shape(dims: Dims, guess: _Guess, named: dict[str, int], is_first_input: bool) -> tuple[int, ...]:
    shape, size = [], guess.first
    for axis, dim in enumerate(dims):
        if isinstance(dim, int):
            shape.append(dim)
            continue
        label = (dim or "").lower()
        # A recurrent state has its layers first and its batch second.
        is_state_batch = axis == 1 and len(dims) == 3 and isinstance(dims[0], int) and not is_first_input and not label
        if "batch" in label or is_state_batch or (axis == 0 and len(dims) > 1):
            chosen = guess.batch
        elif "+" in label or "total" in label:  # This counts the cached tokens and the new ones.
            chosen = (guess.first if guess.past is None else guess.past) + guess.first
        elif "past" in label and guess.past is not None:
            chosen, size = guess.past, guess.later  # Some exporters leave the size of a head dynamic.
        else:
            chosen, size = size, guess.later
        shape.append(chosen if label in ("", "?", "none") else named.setdefault(label, chosen))
    return tuple(shape)


class Sampler:
    """A source of seeded inputs, which draws the same values at every call."""

    def __init__(self, source: Source, image: ImageInput | None = None) -> None:
        self._source, self._image = source, image

    def draw(self, shapes: Shapes, bounds: Bounds) -> Feeds:
        """Draw one sample. Floats are uniform within their `bounds` if they have any, and else normal."""
        rng, feeds = np.random.default_rng(0), {}
        for value in self._source.inputs:
            name, shape = value.name, shapes[value.name]
            if not value.type.tensor_type.elem_type:
                raise UnverifiableError(f"input '{name}' of the source is not a tensor")
            dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            if self._image and name == self._image.name:
                numbers = self._image.for_source(rng.integers(0, 256, self._image.in_file_order(shape)))
            elif is_mask(name):
                numbers = _mask(shape)
            elif dtype.kind in "iu":
                numbers = rng.integers(*self._integer_range(name, dtype, math.prod(shape)), shape)
            elif dtype.kind == "b":
                numbers = rng.integers(0, 2, shape) if math.prod(shape) > 1 else np.ones(shape)
            else:
                numbers = rng.uniform(*bounds[name], shape) if name in bounds else rng.normal(size=shape)
            feeds[name] = np.asarray(numbers).astype(dtype)
        return feeds

    def _integer_range(self, name: str, dtype: DType, count: int) -> tuple[int, int]:
        """Return the lowest value and one above the highest that an integer input can safely take."""
        uses = list(self._uses(name))
        tables = [(node, _TABLES.get(node.op_type, {}).get(position)) for node, position in uses]
        if limits := [self._index_limit(node, table) for node, table in tables if table is not None]:
            return 0, min(*limits, np.iinfo(dtype.name).max)
        for node, position in uses:
            if (node.op_type, position) == ("OneHot", 0) and (depth := self._integers(node.input[1])):
                return 0, min(max(depth[0], 1), np.iinfo(dtype.name).max)
            # One number that is tested against a constant picks a branch, as a sample rate does. Many that are tested
            # against many are made one-hot.
            tested = self._integers(node.input[1 - position]) if node.op_type == "Equal" else []
            if tested and (count == 1 or len(set(tested)) > 2):
                return min(tested), max(tested) + 1
        if dtype.itemsize == 1:  # These are pixels or quantized values.
            return np.iinfo(dtype.name).min, np.iinfo(dtype.name).max + 1
        return 1, 3  # Both 1 and 2 are safe as a divisor, a length or a count.

    def _uses(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """Yield each node that reads the values of an input, with the position at which it does."""
        pending, seen = [name], {name}
        while pending:
            for node, position in self._readers[pending.pop()]:
                yield node, position
                if position == 0 and node.op_type in KEEPS_VALUES and node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])

    def _index_limit(self, node: NodeProto, table: int) -> int:
        dims = dims_of(self._source.types.get("".join(node.input[table : table + 1]), TypeProto())) or []
        axis = next((attribute.i for attribute in node.attribute if attribute.name in ("axis", "gather_axis")), 0)
        indexed = dims if node.op_type.endswith("ND") or not -len(dims) <= axis < len(dims) else [dims[axis]]
        return min((max(dim, 1) if isinstance(dim, int) else 1 for dim in indexed), default=1)

    def _integers(self, name: str) -> list[int]:
        """Return the finite values of a constant as integers, or none if the tensor is no constant."""
        model = self._source.model
        held = (model.array(tensor) for known, tensor in all_tensors(model.proto) if known == name)
        return next(([int(number) for number in array.flat if np.isfinite(number)] for array in held), [])

    @cached_property
    def _readers(self) -> dict[str, list[tuple[NodeProto, int]]]:
        readers = defaultdict(list)
        for node in self._source.all_nodes:
            for position, name in enumerate(node.input):
                readers[name].append((node, position))
        return readers


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _mask(shape: tuple[int, ...]) -> Array:
    """Return ones, with zeros for padding in the last quarter of each row."""
    mask = np.ones(shape)
    if shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask
