"""Decides on a quantized model, or on a run in float16, whose results are noisy by design."""

from collections.abc import Sequence
from dataclasses import dataclass

from encircle.runtimes.runner import RunError
from encircle.verification.converted_file import Converted
from encircle.verification.difference import Difference, measure
from encircle.verification.fault_location import Layer, greatest_losses, held_by_file, upstream
from encircle.verification.source_model import Source
from encircle.verification.trial import Series, Trial
from encircle.verification.verdict import Verdict
from encircle.verification.wording import outputs_in_words

LOWEST_SQNR = 10.0
GOOD_SQNR = 20.0
_LOSSES_SHOWN = 5
_CHANGED_SHARE = 0.1  # This share of an output's decisions may change.


@dataclass(frozen=True)
class QuantizedRules:
    """An output must be within the user's `tolerance` if there is one, and else keep `lowest_sqnr`.

    Indices and truth values are called decisions. Noise may tip those, so they are judged by the scores behind them.
    """

    source: Source
    converted: Converted
    tolerance: float | None
    lowest_sqnr: float
    excusable_sqnr: float
    """From here up to `lowest_sqnr`, an output is left unjudged instead of failing."""

    def badness(self, trial: Trial) -> tuple[float, ...]:
        """Rank a trial that fails worst, and next one with a changed decision, which needs tracing."""
        numeric = [each for name, each in trial.outputs.items() if not self._is_decision(name, each)]
        is_changed = any(not each.agrees for name, each in trial.outputs.items() if self._is_decision(name, each))
        return any(map(self._complaint, numeric)), is_changed, max(map(self._noise, numeric), default=0)

    def decide(self, verdict: Verdict, series: Series) -> None:
        """Give the verdict its failure, or notes on the noise."""
        verdict.losses = greatest_losses(verdict.layers, _LOSSES_SHOWN)
        decisions = [name for name, each in verdict.outputs.items() if self._is_decision(name, each)]
        verdict.decisions = decisions
        excused = self._excuse(verdict)
        numeric = [(name, "", each) for name, each in verdict.outputs.items() if name not in decisions + excused]
        for name in decisions:
            scores = _scores_behind(name, verdict.layers, self.source)
            numeric += [(name, f" in the scores '{layer.tensor}'", layer.difference) for layer in scores]
        if numeric:
            self._judge_numbers(verdict, *max(numeric, key=lambda entry: self._noise(entry[-1])))
        for name in decisions:
            if not verdict.failure:
                self._judge_decision(verdict, name, series)

    def _excuse(self, verdict: Verdict) -> list[str]:
        """Leave the outputs unjudged whose noise may come from 4-bit weights as well as from a fault."""
        lowest = self.lowest_sqnr
        excused = [name for name, each in verdict.outputs.items() if self.excusable_sqnr <= each.sqnr < lowest]
        if self.tolerance or not excused:
            return []
        cause = f"keeps less than {lowest:.0f} dB of SQNR, which weights of 4 bits can cause"
        advice = "check the model's answers, or round its weights less"
        verdict.leave_unjudged(excused, f"{outputs_in_words(excused)} {cause}: {advice}")
        return excused

    def _judge_numbers(self, verdict: Verdict, output: str, where: str, difference: Difference) -> None:
        if complaint := self._complaint(difference):
            verdict.failure = f"output '{output}' differs from the source{where}: {complaint}"
            if losses := greatest_losses(upstream(verdict.layers, output), 1):
                verdict.culprit = losses[0]
                verdict.failure += f"; most is lost at {verdict.culprit}"
        elif difference.sqnr < GOOD_SQNR:
            figure = f"{difference.sqnr:.1f} dB of SQNR{where}"
            verdict.notes.append(f"output '{output}' has only {figure}: check the task's accuracy")

    def _judge_decision(self, verdict: Verdict, output: str, series: Series) -> None:
        share, allowed = series.mean_share(output), self.tolerance or _CHANGED_SHARE
        changed = f"output '{output}' differs from the source in {100 * share:.3g}% of its values"
        if share > allowed:
            scores = _scores_behind(output, verdict.layers, self.source)
            if _share_unexplained(output, scores, self.source, self.converted, series.worst) > allowed:
                verdict.failure = f"{changed}, above {100 * allowed:.3g}%"
                return
            changed += ", where noise tips a close call"
        if share:
            verdict.notes.append(changed)

    def _is_decision(self, name: str, difference: Difference) -> bool:
        """Tell whether an output holds indices or truth values. One of a wrong shape fails like any other."""
        return name in self.source.decisions and difference.is_numeric

    def _noise(self, difference: Difference) -> float:
        return difference.error if self.tolerance else -difference.sqnr

    def _complaint(self, difference: Difference) -> str | None:
        if not difference.is_numeric:
            return difference.description
        if self.tolerance and difference.error > self.tolerance:
            return f"error {difference.error:.1e}, above --tolerance {self.tolerance:g}"
        if not self.tolerance and difference.sqnr < self.lowest_sqnr:
            return f"SQNR {difference.sqnr:.1f} dB, below {self.lowest_sqnr:.0f} dB"
        return None


def _scores_behind(output: str, layers: Sequence[Layer], source: Source) -> list[Layer]:
    """Return the last layers before `output` that hold the scores from which its decisions are made."""
    found = upstream(layers, output, through=lambda layer: layer.tensor in source.decisions)
    return [layer for layer in found if layer.tensor not in source.decisions]


def _share_unexplained(output: str, scores: Sequence[Layer], source: Source, file: Converted, trial: Trial) -> float:
    """Return the share of `output` that still differs when the source decides from the file's `scores`."""
    if not scores:
        return 1
    try:
        held = held_by_file([output, *(layer.tensor for layer in scores)], source, file, trial.feeds, trial.inputs)
        decided = held.pop(output)
        (expected,) = source.fed_with(held).run([{**trial.feeds, **held}], [output])
    except RunError:
        return 1
    return measure(decided, expected, 0).share
