"""Finds inputs that both models take, and compares their outputs on them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from encircle.errors import OptionError
from encircle.frontend.onnx.shape_inference import Dims, dims_of
from encircle.ir import Array
from encircle.runtimes.progress import with_progress
from encircle.runtimes.runner import LoadError, RunError
from encircle.runtimes.samples import Data, Feeds, Input, read_samples
from encircle.verification.converted_file import Converted
from encircle.verification.difference import Difference, lack_of_signal
from encircle.verification.io_matching import Binding, ChannelsLast, arrangements, match_outputs
from encircle.verification.seeded_inputs import Sampler, guess_shapes, opening_shapes, own_cache
from encircle.verification.source_model import Source, UnverifiableError

_POSITIVE = (0.05, 0.95)  # These values lie within the domain of roots, logarithms and inverse sines.
_KEPT_BYTES = 2**30
_Samples = tuple[Callable[[], Iterable[Feeds]], Iterable[Feeds]]
"""This pairs a function that goes through the samples anew at each call with the source's results for each."""


@dataclass(frozen=True)
class Trial:
    """The comparison on one sample. `inputs` are the `feeds` as the file takes them, and `expected` is the source's."""

    feeds: Feeds
    inputs: list[Array]
    expected: Feeds
    outputs: dict[str, Difference]
    results: Feeds = field(default_factory=dict)
    """These are the file's outputs, in the form of the source's."""

    @property
    def agrees(self) -> bool:
        return all(difference.agrees for difference in self.outputs.values())

    @property
    def noise(self) -> float:
        """One figure for all outputs, by which trials can be ranked."""
        return -sum(min(max(each.sqnr, -1000), 1000) for each in self.outputs.values())


Badness = Callable[[Trial], tuple[float, ...]]


@dataclass(frozen=True)
class Feeding:
    """One way in which the file's inputs and outputs stand for the source's."""

    source: Source
    converted: Converted
    bindings: Sequence[Binding]
    channels_last: ChannelsLast
    is_noisy: bool = False
    """The results on all samples are then measured together, and so they are kept."""

    def inputs_for(self, feeds: Feeds) -> list[Array]:
        return [binding.feed(feeds) for binding in self.bindings]

    def trials(self, samples: _Samples, tolerance: float) -> Iterator[Trial]:
        (runs, expectations), ports = samples, self.converted.outputs
        results = self.converted.run(map(self.inputs_for, with_progress("verifying the file", runs)))
        for feeds, expected in zip(runs(), expectations, strict=True):
            matches = match_outputs(ports, list(islice(results, len(ports))), expected, self.channels_last, tolerance)
            outputs = _without_random_values({name: each.difference for name, each in matches.items()}, self.source)
            values = {name: each.values for name, each in matches.items() if each.values is not None}
            yield Trial(feeds, self.inputs_for(feeds), expected, outputs, values)


class Replay(NamedTuple):
    """What it takes to run both models on the samples again, with their inner tensors exposed."""

    feeding: Feeding
    runs: Callable[[], Iterable[Feeds]]


@dataclass(frozen=True)
class Series:
    """The trials on all samples. Only the worst one keeps its inputs."""

    worst: Trial
    differences: list[dict[str, Difference]]
    blind_spots: dict[str, str]
    """These outputs showed nothing on any sample, each for the given reason."""
    replay: Replay | None
    """A decoder has none, since its trial spans many runs."""
    kept: Sequence[Trial] = ()
    """These trials of a noisy model, from the first, keep their outputs."""

    def mean_share(self, output: str) -> float:
        """Return the share of an output's values that differ, over all samples."""
        return fmean(each[output].share for each in self.differences)


class Trials(Protocol):
    """The supplier of the trials that the judge decides on."""

    @property
    def are_seeded(self) -> bool:
        """Whether the inputs are made up, where --data could give real ones."""

    def in_words(self, is_noisy: bool) -> str:
        """Say where the inputs come from."""

    def run(self, converted: Converted, tolerance: float, badness: Badness, *, is_noisy: bool) -> Series:
        """Run the source and the file. `is_noisy` says that the results are judged by their SQNR."""


@dataclass(frozen=True)
class SampleTrials:
    """One trial for each sample of `data`, or for one seeded sample."""

    source: Source
    data: Data | None
    channels_last: ChannelsLast

    @property
    def are_seeded(self) -> bool:
        return self.data is None

    def in_words(self, is_noisy: bool) -> str:
        if isinstance(self.data, str | os.PathLike):
            return os.fspath(self.data)
        return "seeded inputs" if self.data is None else "the given inputs"

    def run(self, converted: Converted, tolerance: float, badness: Badness, *, is_noisy: bool) -> Series:
        """Try each way to feed the file that names and shapes allow, and return the best series."""
        source = self.source
        found: list[Series] = []
        failures: list[RunError | UnverifiableError | OptionError] = []
        for bindings in arrangements(converted.inputs, source.inputs, self.channels_last, converted.interface.image):
            feeding = Feeding(source, converted, bindings, self.channels_last, is_noisy)
            try:
                if self.data is None:
                    samples = _seeded(source, converted, bindings, is_noisy or source.has_float16())
                else:
                    samples = _given(source, converted, self.data, bindings)
                found.append(run_series(feeding, samples, tolerance, badness))
            except (RunError, UnverifiableError, OptionError) as error:
                failures.append(error)
                continue
            if found[-1].worst.agrees:
                break
        if not found:
            raise failures[0]
        return min(found, key=lambda series: (not series.worst.agrees, series.worst.noise))


def run_series(feeding: Feeding, samples: _Samples, tolerance: float, badness: Badness) -> Series:
    """Run the file on each sample, and sum the trials up."""
    trials, source = feeding.trials(samples, tolerance), feeding.source
    worst = next(trials)
    differences, blind_spots, kept = [], dict(_blind_spots(worst, source)), []
    room = _KEPT_BYTES if feeding.is_noisy else 0
    for trial in chain([worst], trials):
        worst = max(worst, trial, key=badness)
        differences.append(trial.outputs)
        blind_spots = {name: reason for name, reason in _blind_spots(trial, source) if name in blind_spots}
        if room > 0:
            kept.append(replace(trial, feeds={}, inputs=[]))
            room -= sum(array.nbytes for array in (*trial.expected.values(), *trial.results.values()))
    return Series(worst, differences, blind_spots, Replay(feeding, samples[0]), kept)


def _blind_spots(trial: Trial, source: Source) -> Iterator[tuple[str, str]]:
    for name, array in trial.expected.items():
        if name in source.random:
            yield name, "comes from a random operator, so its values cannot be compared"
        elif lack := lack_of_signal(array, is_constant=name not in source.live):
            yield name, f"{lack} on these inputs, so they show little; try --data"


def _without_random_values(outputs: dict[str, Difference], source: Source) -> dict[str, Difference]:
    random = Difference(0, np.inf, 0, "random, so only its shape is compared")
    return {name: random if name in source.random and each.has_right_shape else each for name, each in outputs.items()}


def _declared(source: Source, bindings: Sequence[Binding]) -> dict[str, Dims]:
    """Return the dimensions of each input of the source, as far as it and the file fix them."""
    dims = {value.name: dims_of(value.type) or [] for value in source.inputs}
    return dims | {binding.name: binding.dims for binding in bindings}


def _given(source: Source, converted: Converted, data: Data, bindings: Sequence[Binding]) -> _Samples:
    dims = _declared(source, bindings)
    inputs = [
        replace(Input.declared_by(value, converted.interface.image), dims=dims[value.name]) for value in source.inputs
    ]
    runs = partial(read_samples, data, inputs)

    def expectations() -> Iterator[Feeds]:
        try:
            yield from expected_of(source, with_progress("running the source", runs))
        except RunError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error

    return runs, expectations()


def _seeded(source: Source, converted: Converted, bindings: Sequence[Binding], is_rounded: bool) -> _Samples:
    """Draw one sample on which the source runs, with as few NaNs as possible."""
    sampler, failures = Sampler(source, converted.interface.image), []
    bounds = {binding.name: found for binding in bindings if (found := converted.calibrated_range(binding.port))}
    for shapes in guess_shapes(_declared(source, bindings)):
        feeds = sampler.draw(shapes, bounds)
        if is_rounded and (first := opening_shapes(_declared(source, bindings), shapes)):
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
            return partial(list, [feeds]), [expected]
        except LoadError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error
        except RunError as error:
            failures.append(error)
    raise UnverifiableError(f"the source does not run on seeded inputs, so give some with --data: {failures[0]}")


def expected_of(source: Source, runs: Iterable[Feeds]) -> Iterator[Feeds]:
    """Yield the source's outputs for each run."""
    results = source.run(runs)
    while expected := dict(zip(source.outputs, results, strict=False)):
        for name, array in expected.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise UnverifiableError(f"output '{name}' of the source is not a tensor of numbers")
        yield expected


def _count_nan(arrays: Feeds) -> int:
    return sum(int(np.isnan(array).sum()) for array in arrays.values())
