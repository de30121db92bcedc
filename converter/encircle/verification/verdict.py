"""Whether a converted file computes what its source computes, and if not, why. docs/verification.md has the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from encircle.onnx_tools.model import Model
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Data, check_source
from encircle.verification.converted import Converted
from encircle.verification.difference import SMALLEST_SCALE, Difference
from encircle.verification.layers import Layer, first_wrong_weights, greatest_losses, origin_of, trace
from encircle.verification.matching import ChannelsLast
from encircle.verification.source import Source
from encircle.verification.trial import Trial, run_trial

TOLERANCE = 2e-4
FLOAT16_TOLERANCE = 1e-2
LOWEST_SNR = 10.0
_GOOD_SNR = 20.0
_LOSSES_SHOWN = 5
_TIED_SHARE = 1e-3
_STEPS = (
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less"),
    *("LessOrEqual", "Round", "Sign", "ThresholdedRelu", "TopK"),
)


@dataclass
class Verdict:
    """`limit` is the lowest signal-to-noise if `quantized`, else the largest error. `failure` is one line."""

    runtime: str
    quantized: bool
    limit: float
    samples: int = 1
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: Mapping[str, Difference] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    losses: list[Layer] = field(default_factory=list)
    culprit: Layer | None = None
    failure: str | None = None
    notes: list[str] = field(default_factory=list)


def judge(
    model: Model,
    converted: Converted,
    *,
    data: Data | None = None,
    channels_last: ChannelsLast = None,
    tolerance: float | None = None,
    by_layer: bool = True,
) -> Verdict:
    """`by_layer` needs a file whose tensors bear the names that encircle gives them."""
    if data is not None:
        check_source(data, "--data")
        data = list(data) if isinstance(data, Iterator) else data  # the samples are read more than once
    source = Source(model)
    is_half = source.has_float16()
    tolerance = (FLOAT16_TOLERANCE if is_half else TOLERANCE) if tolerance is None else tolerance
    quantized = converted.computes_quantized() or source.quantizes() or (converted.holds_float16() and not is_half)
    verdict = Verdict(converted.runtime_title, quantized, LOWEST_SNR if quantized else tolerance)
    try:
        trial = run_trial(source, converted, data, channels_last, tolerance)
    except RunError as error:
        verdict.failure = f"the converted model fails: {error}"
        return verdict
    verdict.shapes, verdict.outputs = {name: array.shape for name, array in trial.feeds.items()}, trial.outputs
    verdict.samples = trial.samples
    verdict.notes += _blind_spots(source, trial)
    if by_layer:
        try:
            verdict.layers = trace(source, converted, trial.feeds, trial.inputs, trial.outputs, tolerance)
        except RunError as error:
            verdict.notes.append(f"only the outputs are compared, as the inner tensors cannot be exposed: {error}")
    if quantized:
        _judge_noise(verdict, trial, seeded=data is None)
    else:
        _judge_errors(verdict)
    return verdict


def _judge_errors(verdict: Verdict) -> None:
    wrong = {name: difference for name, difference in verdict.outputs.items() if not difference.agrees}
    first = next((layer for layer in verdict.layers if not layer.difference.agrees), None)
    if not wrong:
        if culprit := first_wrong_weights(verdict.layers):
            verdict.culprit = culprit
            verdict.failure = f"{_blame(culprit)}, though the outputs hide it on these inputs"
    elif first and _is_tie(first) and all(difference.share <= _TIED_SHARE for difference in wrong.values()):
        verdict.notes.append(f"a few values differ where rounding tips a close call of {first}")
    else:
        name, difference = next(iter(wrong.items()))
        verdict.failure = f"output '{name}' differs from the source: {difference.description}"
        if first:
            verdict.culprit = origin_of(first)
            verdict.failure += f"; {_blame(verdict.culprit)}"


def _is_tie(layer: Layer) -> bool:
    """Whether a step function, given values that agree but for rounding, has jumped for very few of them."""
    is_step = any(node.op_type in _STEPS for node in layer.nodes)
    return is_step and layer.error_before > 0 and layer.difference.share <= _TIED_SHARE


def _blame(layer: Layer) -> str:
    return f"the first node to differ is {layer}, at tensor '{layer.tensor}': {layer.difference.description}"


def _judge_noise(verdict: Verdict, trial: Trial, *, seeded: bool) -> None:
    verdict.losses = greatest_losses(verdict.layers, _LOSSES_SHOWN)
    # Indices and truth values have no signal-to-noise: one that is off is no nearer for being off by one.
    judged = {
        name: difference
        for name, difference in verdict.outputs.items()
        if trial.expected[name].dtype.name not in ("int64", "bool") or not difference.is_numeric
    }
    name, worst = min(judged.items(), key=lambda item: item[1].snr, default=("", None))
    if worst and worst.snr < LOWEST_SNR:
        low = f"signal-to-noise {worst.snr:.1f} dB, below {LOWEST_SNR:.0f} dB"
        verdict.failure = f"output '{name}' differs from the source: {low if worst.is_numeric else worst.description}"
        if verdict.losses:
            verdict.culprit = verdict.losses[0]
            verdict.failure += f"; most is lost at {verdict.culprit}"
        verdict.failure += "; these inputs are seeded, and real ones (--data) may do better" if seeded else ""
    elif worst and worst.snr < _GOOD_SNR:
        verdict.notes.append(
            f"output '{name}' has only {worst.snr:.1f} dB of signal-to-noise: check the task's accuracy"
        )
    if seeded:
        verdict.notes.append("seeded inputs say little about a quantized model's accuracy: give real ones with --data")


def _blind_spots(source: Source, trial: Trial) -> list[str]:
    notes = []
    for name, array in trial.expected.items():
        if name in source.random:
            notes.append(f"output '{name}' comes from a random operator, so its values cannot be compared")
        elif not np.isfinite(array).any():  # an empty one too
            notes.append(f"output '{name}' has no finite value on these inputs, so they show little; try --data")
        elif 0 < np.abs(array).max() < SMALLEST_SCALE / 100:
            notes.append(f"output '{name}' is almost zero on these inputs, so they show little; try --data")
    return notes
