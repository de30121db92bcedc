"""How far the source differs from itself, which no file can be asked to beat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Feeds
from encircle.verification.difference import Difference, measure
from encircle.verification.source import Source

_FACTOR = 4  # a spread is itself one draw of noise
_DECIBELS = 12  # the same factor
_NUDGE = 2.0**-22

Spreads = dict[str, list[Difference]]
"""For each tensor, what each disturbance did to it."""


def spreads_of(
    source: Source, runs: Callable[[], Iterable[Feeds]], names: Sequence[str], tolerance: float
) -> Iterator[Spreads]:
    """For each sample, the effect of onnxruntime's optimizations and of a rounding-sized change of the inputs."""
    plain = source.run(runs(), names)
    disturbed = [source.run(runs(), names, optimizes=True), source.run(map(_nudged, runs()), names)]
    while wanted := dict(zip(names, plain, strict=False)):
        spreads: Spreads = {name: [] for name in names}
        for results in disturbed:
            try:
                for name, got in zip(names, islice(results, len(names)), strict=False):
                    spreads[name].append(measure(got, wanted[name], tolerance))
            except RunError:  # then this disturbance excuses nothing
                continue
        yield spreads


def is_within(difference: Difference, spreads: Iterable[Difference]) -> bool:
    """Both the largest error and the noise count, so that one unstable value does not excuse the others."""

    def covers(spread: Difference) -> bool:
        if not (difference.is_numeric and spread.is_numeric):
            return not (difference.has_right_shape or spread.has_right_shape)
        return difference.error <= _FACTOR * spread.error and difference.snr >= spread.snr - _DECIBELS

    return difference.agrees or any(map(covers, spreads))


@np.errstate(all="ignore")
def _nudged(feeds: Feeds) -> Feeds:
    """Round numbers stay as they are: a mask, a count or a half is meant exactly."""
    rng = np.random.default_rng(0)

    def nudge(array: Array) -> Array:
        moved = array * rng.choice([1 - _NUDGE, 1 + _NUDGE], array.shape)
        is_round = (array.astype(np.float16) == array) | (np.rint(array) == array)
        return np.where(is_round, array, moved).astype(array.dtype)

    return {name: nudge(array) if array.dtype.kind == "f" else array for name, array in feeds.items()}
