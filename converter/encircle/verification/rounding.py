"""The verdict on a float model, whose results may differ from the source's by rounding only."""

from __future__ import annotations

from typing import TYPE_CHECKING

from encircle.verification.layers import Layer, first_wrong_weights, origin_of, upstream
from encircle.verification.trial import Series, Trial

if TYPE_CHECKING:
    from encircle.verification.verdict import Verdict

_TIED_SHARE = 1e-3
_STEPS = (
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less"),
    *("LessOrEqual", "Round", "Sign", "ThresholdedRelu", "TopK"),
)


class RoundingJudge:
    def badness(self, trial: Trial) -> tuple[float, ...]:
        differences = trial.outputs.values()
        return max((each.share for each in differences), default=0), trial.noise

    def decide(self, verdict: Verdict, series: Series) -> None:
        for name, difference in verdict.outputs.items():
            if difference.agrees:
                continue
            first = next((layer for layer in upstream(verdict.layers, name) if not layer.difference.agrees), None)
            if first and _is_tie(first) and difference.share <= _TIED_SHARE:
                verdict.notes.append(f"a few values of '{name}' differ where rounding tips a close call of {first}")
                continue
            verdict.failure = f"output '{name}' differs from the source: {difference.description}"
            if first:
                verdict.culprit = origin_of(first)
                verdict.failure += f"; {_blame(verdict.culprit)}"
            return
        if culprit := first_wrong_weights(verdict.layers):
            verdict.culprit = culprit
            verdict.failure = f"{_blame(culprit)}, though the outputs hide it on these inputs"


def _is_tie(layer: Layer) -> bool:
    """Whether a step function has jumped for very few values, and its inputs differ by rounding only."""
    is_step = any(node.op_type in _STEPS for node in layer.nodes)
    return is_step and layer.error_before > 0 and layer.difference.share <= _TIED_SHARE


def _blame(layer: Layer) -> str:
    return f"the first node to differ is {layer}, at tensor '{layer.tensor}': {layer.difference.description}"
