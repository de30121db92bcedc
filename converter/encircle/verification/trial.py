"""Finding inputs that both models take, and comparing their outputs on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from encircle.ir.dtypes import Array
from encircle.onnx_tools.infer import Dims, dims_of
from encircle.verification.converted import Converted
from encircle.verification.difference import Difference
from encircle.verification.given import misfit
from encircle.verification.matching import Binding, ChannelsLast, arrangements, match_outputs
from encircle.verification.runtimes import LoadError, RunError
from encircle.verification.seeded import Sampler, guess_shapes
from encircle.verification.source import Feeds, Source, UnverifiableError

_POSITIVE = (0.05, 0.95)  # within the domain of roots, logarithms and inverse sines


@dataclass(frozen=True)
class Trial:
    """`inputs` are the `feeds` as the file takes them, and `expected` is what the source gave."""

    feeds: Feeds
    inputs: list[Array]
    expected: Feeds
    outputs: dict[str, Difference]


def best_trial(
    source: Source, converted: Converted, given: Feeds | None, channels_last: ChannelsLast, tolerance: float
) -> Trial:
    """Where names and shapes allow several ways to feed the file, the one whose outputs come nearest."""
    ways = arrangements(converted.inputs, source.inputs, channels_last)
    if given is not None:
        problems = [misfit(given, _declared(source, way)) for way in ways]
        ways = [way for way, problem in zip(ways, problems, strict=True) if problem is None]
        if not ways and problems[0]:
            raise problems[0]

    trials: list[Trial] = []
    failures: list[RunError | UnverifiableError] = []
    for way in ways:
        try:
            feeds, expected = _seeded(source, converted, way) if given is None else _given(source, given)
            inputs = [binding.feed(feeds) for binding in way]
            results = list(converted.run(inputs))
        except (RunError, UnverifiableError) as error:
            failures.append(error)
            continue
        outputs = match_outputs(converted.outputs, results, expected, channels_last, tolerance)
        trials.append(Trial(feeds, inputs, expected, _without_random_values(outputs, source)))
        if all(difference.agrees for difference in trials[-1].outputs.values()):
            return trials[-1]
    if not trials:
        raise failures[0]
    return min(trials, key=lambda trial: sum(min(difference.error, 1e9) for difference in trial.outputs.values()))


def _without_random_values(outputs: dict[str, Difference], source: Source) -> dict[str, Difference]:
    random = Difference(0, np.inf, 0, "random, so only its shape is compared")
    return {name: random if name in source.random and each.has_right_shape else each for name, each in outputs.items()}


def _declared(source: Source, way: Sequence[Binding]) -> dict[str, Dims]:
    dims = {value.name: dims_of(value.type) or [] for value in source.inputs}
    return dims | {binding.name: binding.dims for binding in way}


def _given(source: Source, feeds: Feeds) -> tuple[Feeds, Feeds]:
    try:
        return feeds, _expected(source, feeds)
    except RunError as error:
        raise UnverifiableError(f"cannot verify against the source: {error}") from error


def _seeded(source: Source, converted: Converted, way: Sequence[Binding]) -> tuple[Feeds, Feeds]:
    sampler, failures = Sampler(source), []
    bounds = {binding.name: found for binding in way if (found := converted.calibrated_range(binding.port))}
    for shapes in guess_shapes(_declared(source, way)):
        feeds = sampler.draw(shapes, bounds)
        try:
            expected = _expected(source, feeds)
            if _count_nan(expected):
                positive = sampler.draw(shapes, dict.fromkeys(shapes, _POSITIVE) | bounds)
                draws = (feeds, expected), (positive, _expected(source, positive))
                return min(draws, key=lambda draw: _count_nan(draw[1]))
            return feeds, expected
        except LoadError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error
        except RunError as error:
            failures.append(error)
    raise UnverifiableError(f"the source does not run on seeded inputs, so give some with --data: {failures[0]}")


def _expected(source: Source, feeds: Feeds) -> Feeds:
    expected = dict(zip(source.outputs, source.run(feeds), strict=True))
    for name, array in expected.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise UnverifiableError(f"output '{name}' of the source is not a tensor of numbers")
    return expected


def _count_nan(arrays: Feeds) -> int:
    return sum(int(np.isnan(array).sum()) for array in arrays.values())
