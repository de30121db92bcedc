"""Matches the inputs and outputs of a file with those of its source, and finds whether their channels come last."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from encircle.errors import VerificationError
from encircle.frontend.onnx.shape_inference import Dims, dims_of
from encircle.ir import Array, DType
from encircle.ir.interface import ImageInput
from encircle.runtimes.samples import Feeds, show_dims
from encircle.verification.converted_file import Tensor
from encircle.verification.difference import Difference, incomparable, measure

ChannelsLast = bool | Sequence[str] | None
"""This is the value of --channels-last. None means that it is not known, so both layouts are tried."""
_MOST_PAIRINGS = 720
_MOST_ARRANGEMENTS = 8


@dataclass(frozen=True)
class Binding:
    """The file's input `port` takes the source's input `name`. `dims` is what both allow, in ONNX's order."""

    port: Tensor
    name: str
    channels_last: bool
    dims: Dims
    image: ImageInput | None = None

    def feed(self, feeds: Feeds) -> Array:
        if self.image:
            return self.port.stored(self.image.pixels(feeds[self.name]).astype(np.float32))
        return self.port.stored(_laid_out(feeds[self.name], self.channels_last))


def arrangements(
    ports: Sequence[Tensor], declared: Sequence[ValueInfoProto], channels_last: ChannelsLast, image: ImageInput | None
) -> list[tuple[Binding, ...]]:
    """Return the ways to feed the file that names and shapes allow, the likeliest first.

    A file may lack inputs that are not used.
    """
    by_name = {value.name: value for value in declared}
    named = _pair_by_name(ports, list(by_name))
    unnamed = [index for index in range(len(ports)) if index not in named]
    free = [name for name in by_name if name not in named.values()]

    def each() -> Iterator[tuple[Binding, ...]]:
        for chosen in itertools.islice(itertools.permutations(free, len(unnamed)), _MOST_PAIRINGS):
            names = named | dict(zip(unnamed, chosen, strict=True))
            choices = (_bindings(port, by_name[names[index]], channels_last, image) for index, port in enumerate(ports))
            yield from itertools.product(*choices)

    if found := list(itertools.islice(each(), _MOST_ARRANGEMENTS)):
        return found
    taken = ", ".join(f"'{port.name}' {show_dims(port.shape)}" for port in ports)
    given = ", ".join(f"'{value.name}' {show_dims(dims_of(value.type) or ())}" for value in declared)
    raise VerificationError(f"the inputs do not match: the file takes {taken}, the source {given or 'none'}")


def _bindings(
    port: Tensor, declared: ValueInfoProto, channels_last: ChannelsLast, image: ImageInput | None
) -> Iterator[Binding]:
    dims = dims_of(declared.type)
    dims = [None] * len(port.shape) if dims is None else dims
    image = image if image and image.name == port.name else None
    if len(dims) != len(port.shape) or (image and (len(dims) < 3 or port.shape[-1] != len(image.mean))):
        return
    layouts = [image.channels_first] if image else _layouts(port, channels_last)
    for last in layouts:
        sizes = list(port.shape)
        if last:
            sizes.insert(-2 if image else 1, sizes.pop())
        pairs = list(zip(dims, sizes, strict=True))
        if all(size is None or not isinstance(dim, int) or dim == size for dim, size in pairs):
            yield Binding(port, declared.name, last, [dim if size is None else size for dim, size in pairs], image)


class Match(NamedTuple):
    """The file's counterpart of one output. `values` are dequantized and in the source's layout, if it has one."""

    difference: Difference
    values: Array | None = None


def match_outputs(
    ports: Sequence[Tensor], results: Sequence[Array], expected: Feeds, channels_last: ChannelsLast, tolerance: float
) -> dict[str, Match]:
    """Compare each output of the source with the file's output of that name, or else with the nearest unpaired one."""

    def nearest_layout(index: int, want: Array) -> Match:
        port, matches = ports[index], []
        values = as_source_values(port, results[index], want.dtype)
        for last in _layouts(port, channels_last if want.ndim > 2 else False):
            found = compare(port, results[index], _laid_out(want, last), tolerance)
            if last:
                found = replace(found, description=f"{found.description}, channels last")
            matches.append(Match(found, np.moveaxis(values, -1, 1) if last and values.ndim > 2 else values))
        return min(matches, key=lambda match: match.difference.error)

    named = {name: index for index, name in _pair_by_name(ports, list(expected)).items()}
    free = [index for index, port in enumerate(ports) if index not in named.values() and port.name not in named]
    matched = {name: nearest_layout(index, expected[name]) for name, index in named.items()}
    pairs = {(name, index): nearest_layout(index, expected[name]) for name in expected.keys() - named for index in free}
    for name, index in sorted(pairs, key=lambda pair: (pairs[pair].difference.error, pair)):
        if name not in matched and index in free:
            matched[name] = pairs[name, index]
            free.remove(index)
    return {name: matched.get(name) or Match(incomparable("the file has no such output")) for name in expected}


def compare(tensor: Tensor, stored: Array, want: Array, tolerance: float) -> Difference:
    """Measure the difference of a file's tensor from the source's, in the source's type."""
    got = as_source_values(tensor, stored, want.dtype)
    if tensor.scale is not None and want.dtype.kind != "f" and got.shape == want.shape:
        # A zero point of 128 would count as signal, and hide any noise.
        zero = as_source_values(tensor, tensor.zero_point.astype(stored.dtype), want.dtype).astype(np.int64)
        got, want = got - zero, want - zero
    return measure(got, want, tolerance)


def as_source_values(tensor: Tensor, stored: Array, dtype: DType) -> Array:
    """Dequantize the values of a file's tensor, unless the source gives integers too."""
    if dtype.kind == "f":
        return tensor.real(stored)
    if tensor.scale is not None and (dtype.name, stored.dtype.name) == ("uint8", "int8"):
        return stored.astype(np.int16) + 128  # The scale is the same, and the zero point has moved.
    return stored


def _layouts(port: Tensor, channels_last: ChannelsLast) -> list[bool]:
    """Return the layouts to try for a tensor, where True stands for channels last."""
    if channels_last is None:
        return [False, True] if len(port.shape) > 2 else [False]
    if isinstance(channels_last, bool):
        return [channels_last and len(port.shape) in (4, 5)]
    return [port.name in channels_last]


def _laid_out(array: Array, channels_last: bool) -> Array:
    return array.transpose(0, *range(2, array.ndim), 1) if channels_last else array


def _pair_by_name(ports: Sequence[Tensor], names: Sequence[str]) -> dict[int, str]:
    """Pair the indices of ports with names: first equal names, then those equal but for prefix and punctuation."""
    pairs: dict[int, str] = {}
    for spelling in (str, _plain):
        free = {spelling(name): name for name in reversed(names) if name not in pairs.values()}
        for index, port in enumerate(ports):
            for key in map(spelling, filter(None, (port.signature_key, port.name))):
                if key in free and index not in pairs:
                    pairs[index] = free.pop(key)
    return pairs


def _plain(name: str) -> str:
    return re.sub(r"^serving_default_|:0$|[\W_]", "", name).lower()
