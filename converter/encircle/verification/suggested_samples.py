"""Seeded samples in the regions that the model's constants suggest, as far as the file is meant to take them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from encircle.ir.dtypes import Array
from encircle.runtimes.litert_gpu import Accelerator
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Feeds
from encircle.verification.io_matching import Binding
from encircle.verification.regions import Kind, Region
from encircle.verification.seeded_inputs import is_mask
from encircle.verification.suggestions import suggested_regions
from encircle.verification.trial import Feeding, Series, Trial, expected_of

_MOST_OF_A_KIND = 4
_ENOUGH_VALUES = 256  # a smaller input is drawn several times, so that it falls on both sides of a limit
_MOST_DRAWS = 8
_FINEST_COARSE_SPREAD = 2**-7  # of the centre; float16 then leaves 24 dB
_WIDEST = 6  # spreads from the centre


@dataclass(frozen=True)
class Demands:
    """What a file has to get right, beyond ordinary inputs."""

    is_noisy: bool
    """Rounded weights and float16 suit real data, so only typical inputs are fair."""
    is_half: bool
    """One side computes in float16, which has few digits and a small range."""
    narrows_float64: bool
    """The source has float64, and the user lets the file compute that in float32."""


def suggested_samples(series: Series, demands: Demands) -> list[tuple[Feeds, Feeds]]:
    """Each sample with what the source gives for it. One that the source refuses or overflows on is left out."""
    source, ordinary = series.feeding.source, series.worst
    found: list[tuple[Feeds, Feeds]] = []
    for regions in _combinations(_regions(series.feeding, ordinary.feeds, demands)):
        size = max(min(ordinary.feeds[name].size for name in regions), 1)
        count = 1 if demands.is_noisy else min(max(_ENOUGH_VALUES // size, 1), _MOST_DRAWS)
        samples = [_drawn(ordinary.feeds, regions, number) for number in range(count)]
        with suppress(RunError):
            found += zip(samples, list(expected_of(source, samples)), strict=True)
    usual = _count_not_finite(ordinary.expected)
    return [(feeds, expected) for feeds, expected in found if _count_not_finite(expected) <= usual]


def _regions(feeding: Feeding, feeds: Feeds, demands: Demands) -> dict[str, list[Region]]:
    source, file = feeding.source, feeding.converted
    if file.has_calibrated_tensors() and not source.quantizes():
        return {}  # its ranges come from the user's data, which knows better than the constants
    free = [binding.name for binding in feeding.bindings if _is_free(binding, feeds[binding.name], feeding)]
    shapes = {name: feeds[name].shape for name in free}
    regions = suggested_regions(source, shapes, on_gpu=isinstance(file.runner, Accelerator))
    return {name: [each for each in own if _is_fair(each, feeds[name], demands)] for name, own in regions.items()}


def _is_free(binding: Binding, values: Array, feeding: Feeding) -> bool:
    """Whether an input may take any number. Masks, pixels, bytes and quantized inputs have all their values already."""
    if binding.image or is_mask(binding.name) or feeding.converted.calibrated_range(binding.port):
        return False
    if values.dtype.kind in "iu":  # with --int32 the user vouches that all integers are small
        return 1 < values.itemsize <= binding.port.dtype.itemsize
    return values.dtype.kind == "f"


def _is_fair(region: Region, values: Array, demands: Demands) -> bool:
    if (demands.is_noisy or demands.is_half) and region.kind is not Kind.TYPICAL:
        return False
    if values.dtype.kind != "f" and not (np.abs(region.centre) + region.spread > 2).any():
        return False  # ordinary integers are as small as they can be
    if demands.is_half and (np.abs(region.centre) + _WIDEST * region.spread > np.finfo(np.float16).max).any():
        return False
    is_coarse = demands.is_half or demands.narrows_float64
    return not (is_coarse and (region.spread < _FINEST_COARSE_SPREAD * np.abs(region.centre)).any())


def _combinations(regions: Mapping[str, list[Region]]) -> Iterator[dict[str, Region]]:
    """The first typical regions of all inputs go together, then the second ones, and so on for each kind."""
    for kind in Kind:
        of_kind = {name: [each for each in own if each.kind is kind] for name, own in regions.items()}
        for place in range(_MOST_OF_A_KIND):
            if combination := {name: own[place] for name, own in of_kind.items() if place < len(own)}:
                yield combination


def _drawn(ordinary: Feeds, regions: Mapping[str, Region], number: int) -> Feeds:
    """An odd draw mirrors the one before it. Inputs without a region keep their ordinary values."""
    rng, feeds = np.random.default_rng(number // 2), dict(ordinary)
    for name, region in regions.items():
        dtype = ordinary[name].dtype
        noise = rng.normal(size=ordinary[name].shape) * (-1) ** number
        values = region.centre + region.spread * noise
        if region.kind is Kind.ZERO:
            values = np.where(noise > 0, 0, ordinary[name])
        elif dtype.kind in "iu":
            limits = np.iinfo(dtype.name)
            values = np.clip(np.rint(values), limits.min, limits.max)
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds


def ranges(trial: Trial, ordinary: Trial) -> str:
    """In words, the ranges of the first few inputs that are not the `ordinary` ones."""
    changed = [(name, array) for name, array in trial.feeds.items() if array is not ordinary.feeds[name] and array.size]
    return ", ".join(f"'{name}' from {array.min():.10g} to {array.max():.10g}" for name, array in changed[:3])


def _count_not_finite(arrays: Feeds) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(array))) for array in arrays.values())
