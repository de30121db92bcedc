"""Finding inputs that both models take, and comparing their outputs on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from encircle.errors import OptionError
from encircle.ir.dtypes import Array
from encircle.onnx_tools.graph.infer import Dims, dims_of
from encircle.runtimes.runner import LoadError, RunError
from encircle.runtimes.samples import Data, Feeds, Input, read_samples
from encircle.verification.converted import Converted
from encircle.verification.difference import Difference
from encircle.verification.matching import Binding, ChannelsLast, arrangements, match_outputs
from encircle.verification.seeded import Sampler, guess_shapes
from encircle.verification.source import Source, UnverifiableError

_POSITIVE = (0.05, 0.95)  # within the domain of roots, logarithms and inverse sines


@dataclass(frozen=True)
class Trial:
    """One of `samples` runs. `inputs` are the `feeds` as the file takes them; `expected` is what the source gave."""

    samples: int
    feeds: Feeds
    inputs: list[Array]
    expected: Feeds
    outputs: dict[str, Difference]

    @property
    def agrees(self) -> bool:
        return all(difference.agrees for difference in self.outputs.values())

    def badness(self) -> tuple[bool, float]:
        return not self.agrees, -sum(min(max(each.snr, -1000), 1000) for each in self.outputs.values())


def run_trial(
    source: Source, converted: Converted, data: Data | None, channels_last: ChannelsLast, tolerance: float
) -> Trial:
    """The worst sample. Where names and shapes allow several ways to feed the file, the best way counts."""

    def trials(way: Sequence[Binding]) -> Iterator[Trial]:
        runs, expectations = _seeded(source, converted, way) if data is None else _given(source, data, way)
        count = sum(1 for _ in runs)
        results = converted.run([binding.feed(feeds) for binding in way] for feeds in runs)
        for feeds, expected in zip(runs, expectations, strict=True):
            own = list(islice(results, len(converted.outputs)))
            outputs = match_outputs(converted.outputs, own, expected, channels_last, tolerance)
            inputs = [binding.feed(feeds) for binding in way]
            yield Trial(count, feeds, inputs, expected, _without_random_values(outputs, source))

    worst: list[Trial] = []
    failures: list[RunError | UnverifiableError | OptionError] = []
    for way in arrangements(converted.inputs, source.inputs, channels_last):
        try:
            worst.append(max(trials(way), key=Trial.badness))
        except (RunError, UnverifiableError, OptionError) as error:
            failures.append(error)
            continue
        if worst[-1].agrees:
            break
    if not worst:
        raise failures[0]
    return min(worst, key=Trial.badness)


def _without_random_values(outputs: dict[str, Difference], source: Source) -> dict[str, Difference]:
    random = Difference(0, np.inf, 0, "random, so only its shape is compared")
    return {name: random if name in source.random and each.has_right_shape else each for name, each in outputs.items()}


def _declared(source: Source, way: Sequence[Binding]) -> dict[str, Dims]:
    dims = {value.name: dims_of(value.type) or [] for value in source.inputs}
    return dims | {binding.name: binding.dims for binding in way}


def _given(source: Source, data: Data, way: Sequence[Binding]) -> tuple[list[Feeds], Iterable[Feeds]]:
    dims = _declared(source, way)
    runs = list(read_samples(data, [replace(Input.declared_by(each), dims=dims[each.name]) for each in source.inputs]))

    def expectations() -> Iterator[Feeds]:
        try:
            yield from _expected(source, runs)
        except RunError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error

    return runs, expectations()


def _seeded(source: Source, converted: Converted, way: Sequence[Binding]) -> tuple[list[Feeds], Iterable[Feeds]]:
    sampler, failures = Sampler(source), []
    bounds = {binding.name: found for binding in way if (found := converted.calibrated_range(binding.port))}
    for shapes in guess_shapes(_declared(source, way)):
        draws = [sampler.draw(shapes, bounds), sampler.draw(shapes, dict.fromkeys(shapes, _POSITIVE) | bounds)]
        try:
            (expected,) = _expected(source, draws[:1])
            if _count_nan(expected):
                (other,) = _expected(source, draws[1:])
                if _count_nan(other) < _count_nan(expected):
                    return draws[1:], [other]
            return draws[:1], [expected]
        except LoadError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error
        except RunError as error:
            failures.append(error)
    raise UnverifiableError(f"the source does not run on seeded inputs, so give some with --data: {failures[0]}")


def _expected(source: Source, runs: Sequence[Feeds]) -> Iterator[Feeds]:
    results = source.run(runs)
    for _ in runs:
        expected = dict(zip(source.outputs, results, strict=False))
        for name, array in expected.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise UnverifiableError(f"output '{name}' of the source is not a tensor of numbers")
        yield expected


def _count_nan(arrays: Feeds) -> int:
    return sum(int(np.isnan(array).sum()) for array in arrays.values())
