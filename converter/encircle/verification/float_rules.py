"""Decides on a float model, whose results may differ from the source's by rounding only."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

from encircle.errors import Caution
from encircle.runtimes.runner import RunError
from encircle.verification.fault_location import (
    ROUNDING,
    Layer,
    amplifier_of,
    origin_of,
    unsound_layers,
    upstream,
    wrong_weights,
)
from encircle.verification.source_instability import Spreads, is_within, spreads_of
from encircle.verification.source_model import Source
from encircle.verification.tracing import in_batches
from encircle.verification.trial import Series, Trial
from encircle.verification.verdict import Verdict
from encircle.verification.wording import notes_by_reason, outputs_in_words

_TIED_SHARE = 1e-3
_LAYER_SHARE = 0.2  # One layer may add this share of the tolerance, so that a strict one excuses less.
_STEP_FUNCTIONS = (
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less"),
    *("LessOrEqual", "Round", "Sign", "ThresholdedRelu", "TopK"),
)


@dataclass(frozen=True)
class FloatRules:
    """An output must be within the tolerance, unless rounding tips a close call or the source is unstable."""

    source: Source
    tolerance: float
    is_seeded: bool
    narrows_float64: bool

    def badness(self, trial: Trial) -> tuple[float, ...]:
        """Return the key by which the worst trial is chosen."""
        differences = trial.outputs.values()
        return max((each.share for each in differences), default=0), trial.noise

    def decide(self, verdict: Verdict, series: Series) -> None:
        """Give the verdict its failure, or the notes that excuse the differences."""
        firsts = {name: _first_to_differ(verdict, name) for name in verdict.outputs}
        ties = {}
        for name, first in firsts.items():
            if first and _is_tie(first) and verdict.outputs[name].share <= _TIED_SHARE:
                ties[name] = f"differs in a few values, where rounding tips a close call of {first}"
        verdict.notes += notes_by_reason(ties)
        differing = [name for name, each in verdict.outputs.items() if not each.agrees and name not in ties]
        if differing:  # An excuse for the worst sample says nothing about the others.
            others = (name for sample in series.differences for name, each in sample.items() if not each.agrees)
            differing = [name for name in dict.fromkeys((*differing, *others)) if name not in ties]
        suspects = list(wrong_weights(verdict.layers))
        if not (differing or suspects):
            return

        inner = [layer for layer in (*map(firsts.get, differing), *suspects) if layer]
        unstable, shaky = self._unstable(differing, inner, series)
        unstable = {name: spread for name, spread in unstable.items() if firsts[name] in (None, *shaky)}
        wrong = [name for name in differing if name not in unstable]
        if wrong:
            first = firsts[wrong[0]]
            culprit = first and self._culprit(origin_of(first), verdict.layers, wrong, suspects, series)
            if culprit or not first:
                _fail(verdict, wrong[0], culprit, series)
            else:
                grown = f"it magnifies rounding until {outputs_in_words(differing)} differs"
                self._excuse(verdict, series, differing, f"{grown}, though each layer agrees by itself")
        elif culprit := next((layer for layer in suspects if layer not in shaky), None):
            verdict.culprit = culprit
            verdict.failure = f"{_blame(culprit)}, though the outputs hide it on these inputs"
        elif unstable:
            most = max(unstable.values())
            extent = f"by up to {most:.1e}" if most < math.inf else "in shape"
            changed = f"rounding alone changes {outputs_in_words(list(unstable))} {extent} in onnxruntime"
            self._excuse(verdict, series, unstable, f"{changed}, and the file differs no more than that")
        else:
            verdict.notes.append(
                Caution(f"the source is unstable at {suspects[0]}, so its weights are not judged; try --data")
            )

    def _excuse(self, verdict: Verdict, series: Series, outputs: Collection[str], reason: str) -> None:
        """Leave the outputs of an unstable source unjudged, and name the layer that magnifies the rounding."""
        differing = (layer for layer in verdict.layers if layer.tensor in outputs and not layer.difference.agrees)
        amplifiers = {layer.tensor: amplifier_of(layer) for layer in differing}
        for output, layer in amplifiers.items():
            # To magnify the rounding of float32 is no weakness of a source that computes in float64.
            if not self.narrows_float64 and any(map(self.source.is_float64, layer.node.input)):
                _fail(verdict, output, layer, series)
                return
        verdict.unstable_at = next(iter(amplifiers.values()), None)
        location = f" at {verdict.unstable_at}" if verdict.unstable_at else ""
        advice = "; give real inputs with --data" if self.is_seeded else ""
        verdict.leave_unjudged(outputs, f"the source is unstable{location} on these inputs: {reason}{advice}")

    def _unstable(self, outputs: list[str], inner: list[Layer], series: Series) -> tuple[dict[str, float], list[Layer]]:
        """Return the outputs, with their spread, and the layers that differ only as the source does from itself."""
        if series.replay is None:
            return {}, []
        unstable = {}
        try:
            samples = list(spreads_of(self.source, series.replay.runs, outputs, self.tolerance)) if outputs else []
            for name in outputs:
                spreads = [sample[name] for sample in samples]
                differences = [sample[name] for sample in series.differences]
                if all(map(is_within, differences, spreads)):
                    unstable[name] = max((each.error for each in chain.from_iterable(spreads)), default=0)
            if outputs and not unstable:
                inner = []  # The verdict is a failure anyway.
            names = list(dict.fromkeys(layer.tensor for layer in inner))
            found: Spreads = {}
            if names:
                (found,) = spreads_of(self.source, lambda: [series.worst.feeds], names, self.tolerance)
        except RunError:
            return {}, []
        return unstable, [layer for layer in inner if is_within(layer.difference, found[layer.tensor])]

    def _culprit(
        self, origin: Layer, layers: list[Layer], outputs: list[str], suspects: list[Layer], series: Series
    ) -> Layer | None:
        """Return a layer before `outputs` that is wrong by itself on some sample, or None if there is none."""
        reached = {layer for name in outputs for layer in upstream(layers, name)}.union(suspects)
        if series.replay is None or not {layer.tensor for layer in reached}.issuperset(outputs):
            return origin
        feeding, limit = series.replay.feeding, min(ROUNDING, self.tolerance * _LAYER_SHARE)
        batches = list(in_batches([layer for layer in layers if layer in reached], feeding.converted, series.worst))
        try:
            if any(unsound_layers([origin], feeding, series.worst.feeds, limit)):  # This finds the usual fault cheaply.
                return origin
            for feeds, found in zip(series.replay.runs(), series.differences, strict=True):
                if all(found[name].agrees for name in outputs):
                    continue
                for batch in batches:
                    if unsound := next(unsound_layers(batch, feeding, feeds, limit), None):
                        # An output also differs if only the file with its inner tensors exposed rounds otherwise.
                        return origin if unsound.tensor in self.source.outputs else unsound
        except RunError:
            return origin
        return None


def _first_to_differ(verdict: Verdict, output: str) -> Layer | None:
    layers = () if verdict.outputs[output].agrees else upstream(verdict.layers, output)
    return next((layer for layer in layers if not layer.difference.agrees), None)


def _fail(verdict: Verdict, output: str, culprit: Layer | None, series: Series) -> None:
    difference = next(each[output] for each in (verdict.outputs, *series.differences) if not each[output].agrees)
    verdict.failure, verdict.culprit = f"output '{output}' differs from the source: {difference.description}", culprit
    if culprit:
        verdict.failure += f"; {_blame(culprit)}"


def _is_tie(layer: Layer) -> bool:
    """Tell whether a step function has jumped for very few values, whose inputs differ by rounding only."""
    is_step = any(node.op_type in _STEP_FUNCTIONS for node in layer.nodes)
    return is_step and layer.error_before > 0 and layer.difference.share <= _TIED_SHARE


def _blame(layer: Layer) -> str:
    return f"the first node to differ is {layer}, at tensor '{layer.tensor}': {layer.difference.description}"
