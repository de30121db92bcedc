"""Finding inputs that both models take, and comparing their outputs on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean

import numpy as np

from encircle.errors import OptionError
from encircle.frontend.onnx.shape_inference import Dims, dims_of
from encircle.ir.dtypes import Array
from encircle.runtimes.runner import LoadError, RunError
from encircle.runtimes.samples import Data, Feeds, Input, read_samples
from encircle.verification.converted_file import Converted
from encircle.verification.difference import Difference, lack_of_signal
from encircle.verification.io_matching import Binding, ChannelsLast, arrangements, match_outputs
from encircle.verification.seeded_inputs import Sampler, guess_shapes, opening_shapes, own_cache
from encircle.verification.source_model import Source, UnverifiableError

_POSITIVE = (0.05, 0.95)  # within the domain of roots, logarithms and inverse sines
_Samples = tuple[Callable[[], Iterable[Feeds]], Iterable[Feeds]]
"""A function that goes through the samples anew at each call, and what the source gives for each."""


@dataclass(frozen=True)
class Trial:
    """One sample. `inputs` are the `feeds` as the file takes them; `expected` is what the source gave."""

    feeds: Feeds
    inputs: list[Array]
    expected: Feeds
    outputs: dict[str, Difference]

    @property
    def agrees(self) -> bool:
        return all(difference.agrees for difference in self.outputs.values())

    @property
    def noise(self) -> float:
        """One figure for all outputs, by which trials can be ranked."""
        return -sum(min(max(each.snr, -1000), 1000) for each in self.outputs.values())


Badness = Callable[[Trial], tuple[float, ...]]


@dataclass(frozen=True)
class Feeding:
    """One way in which the file's inputs and outputs stand for the source's."""

    source: Source
    converted: Converted
    bindings: Sequence[Binding]
    channels_last: ChannelsLast

    def inputs_for(self, feeds: Feeds) -> list[Array]:
        return [binding.feed(feeds) for binding in self.bindings]

    def trials(self, samples: _Samples, tolerance: float) -> Iterator[Trial]:
        (runs, expectations), ports = samples, self.converted.outputs
        results = self.converted.run(map(self.inputs_for, runs()))
        for feeds, expected in zip(runs(), expectations, strict=True):
            outputs = match_outputs(ports, list(islice(results, len(ports))), expected, self.channels_last, tolerance)
            yield Trial(feeds, self.inputs_for(feeds), expected, _without_random_values(outputs, self.source))


@dataclass(frozen=True)
class Series:
    """All samples. `blind_spots` has the outputs that showed nothing on any of them, each with the reason."""

    worst: Trial
    differences: list[dict[str, Difference]]
    blind_spots: dict[str, str]
    runs: Callable[[], Iterable[Feeds]]
    feeding: Feeding

    def mean_share(self, output: str) -> float:
        return fmean(each[output].share for each in self.differences)


def run_trials(
    source: Source,
    converted: Converted,
    data: Data | None,
    channels_last: ChannelsLast,
    tolerance: float,
    badness: Badness,
    *,
    is_rounded: bool,
) -> Series:
    """Where names and shapes allow several ways to feed the file, the best way counts."""
    found: list[Series] = []
    failures: list[RunError | UnverifiableError | OptionError] = []
    for way in arrangements(converted.inputs, source.inputs, channels_last, converted.edge.image):
        try:
            samples = (
                _seeded(source, converted, way, is_rounded) if data is None else _given(source, converted, data, way)
            )
            found.append(summed_up(Feeding(source, converted, way, channels_last), samples, tolerance, badness))
        except (RunError, UnverifiableError, OptionError) as error:
            failures.append(error)
            continue
        if found[-1].worst.agrees:
            break
    if not found:
        raise failures[0]
    return min(found, key=lambda series: (not series.worst.agrees, series.worst.noise))


def summed_up(feeding: Feeding, samples: _Samples, tolerance: float, badness: Badness) -> Series:
    """Only the worst sample's arrays are kept."""
    trials, source = feeding.trials(samples, tolerance), feeding.source
    worst = next(trials)
    differences, blind_spots = [worst.outputs], dict(_blind_spots(worst, source))
    for trial in trials:
        worst = max(worst, trial, key=badness)
        differences.append(trial.outputs)
        blind_spots = {name: reason for name, reason in _blind_spots(trial, source) if name in blind_spots}
    return Series(worst, differences, blind_spots, samples[0], feeding)


def _blind_spots(trial: Trial, source: Source) -> Iterator[tuple[str, str]]:
    for name, array in trial.expected.items():
        if name in source.random:
            yield name, "comes from a random operator, so its values cannot be compared"
        elif lack := lack_of_signal(array, is_constant=name not in source.live):
            yield name, f"{lack} on these inputs, so they show little; try --data"


def _without_random_values(outputs: dict[str, Difference], source: Source) -> dict[str, Difference]:
    random = Difference(0, np.inf, 0, "random, so only its shape is compared")
    return {name: random if name in source.random and each.has_right_shape else each for name, each in outputs.items()}


def _declared(source: Source, way: Sequence[Binding]) -> dict[str, Dims]:
    dims = {value.name: dims_of(value.type) or [] for value in source.inputs}
    return dims | {binding.name: binding.dims for binding in way}


def _given(source: Source, converted: Converted, data: Data, way: Sequence[Binding]) -> _Samples:
    dims = _declared(source, way)
    inputs = [replace(Input.declared_by(value, converted.edge.image), dims=dims[value.name]) for value in source.inputs]
    runs = partial(read_samples, data, inputs)

    def expectations() -> Iterator[Feeds]:
        try:
            yield from expected_of(source, runs())
        except RunError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error

    return runs, expectations()


def _seeded(source: Source, converted: Converted, way: Sequence[Binding], is_rounded: bool) -> _Samples:
    sampler, failures = Sampler(source, converted.edge.image), []
    bounds = {binding.name: found for binding in way if (found := converted.calibrated_range(binding.port))}
    for shapes in guess_shapes(_declared(source, way)):
        feeds = sampler.draw(shapes, bounds)
        if is_rounded and (first := opening_shapes(_declared(source, way), shapes)):
            # A seeded cache lacks the first token that attention rests on. Outliers follow, and ruin what is rounded.
            with suppress(RunError):
                opening = sampler.draw(first, bounds)
                feeds = {**feeds, **own_cache(feeds, opening, *expected_of(source, [opening]))}
        try:
            (expected,) = expected_of(source, [feeds])
            if _count_nan(expected):
                positive = sampler.draw(shapes, dict.fromkeys(shapes, _POSITIVE) | bounds)
                (other,) = expected_of(source, [positive])
                if _count_nan(other) < _count_nan(expected):
                    feeds, expected = positive, other
            return [feeds].copy, [expected]
        except LoadError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error
        except RunError as error:
            failures.append(error)
    raise UnverifiableError(f"the source does not run on seeded inputs, so give some with --data: {failures[0]}")


def expected_of(source: Source, runs: Iterable[Feeds]) -> Iterator[Feeds]:
    results = source.run(runs)
    while expected := dict(zip(source.outputs, results, strict=False)):
        for name, array in expected.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise UnverifiableError(f"output '{name}' of the source is not a tensor of numbers")
        yield expected


def _count_nan(arrays: Feeds) -> int:
    return sum(int(np.isnan(array).sum()) for array in arrays.values())
