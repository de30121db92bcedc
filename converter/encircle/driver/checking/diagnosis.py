"""Finds each cause for which one target refuses a model, by trying the cures of one refusal after another."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce

from encircle.driver.checking.attempt import Attempt, Position
from encircle.driver.checking.cures import SIZES, Keywords, cured, cures_for, merged
from encircle.driver.entries import Source
from encircle.driver.preparation import is_folder
from encircle.errors import ConversionError, UnsupportedError
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read
from encircle.ir import Origin
from encircle.options import Options
from encircle.targets.spec.target import Target


@dataclass
class Problem:
    """Holds one cause with the nodes that have it, and the keywords that removed it in a trial."""

    error: ConversionError
    """This is the first refusal for the cause."""
    nodes: dict[str, None] = field(default_factory=dict)
    cure: Keywords = field(default_factory=dict)


def _is_gone(cause: str, before: dict[str, Problem], after: dict[str, Problem]) -> bool:
    """Return whether a trial has removed a cause. Its nodes may only have got another one, for which no flag helps."""
    new = [after[other] for other in after.keys() - before.keys()]
    moved = {node for each in new if not (each.error.hints or each.error.size_flags) for node in each.nodes}
    return cause not in after and not (moved and before[cause].nodes.keys() <= moved)


def by_cause(errors: Iterable[ConversionError]) -> dict[str, Problem]:
    problems: dict[str, Problem] = {}
    for error in errors:
        problem = problems.setdefault(error.reason, Problem(error))
        if places := [f"signature '{error.signature}'"] * bool(error.signature) + error.nodes:
            problem.nodes[": ".join(map(str, places))] = None
    return problems


def read_once(source: Source) -> Source | Model:
    """Return the model, for all attempts to share. An encoder-decoder's folder is read by each."""
    return source if is_folder(source) else read(source)


def count_other_problems(error: ConversionError, source: Source, options: Options, target: Target) -> int:
    """Return how many other causes the target has to refuse the model, as far as that shows without quantizing."""
    with suppress(ConversionError):  # The refusal at hand matters more than its count.
        problems = Diagnosis(Attempt(read_once(source), options, target, quantizes=False)).problems
        others = [each.error for cause, each in problems.items() if cause != error.reason]
        return sum(isinstance(other, UnsupportedError) for other in others)
    return 0


class Diagnosis:
    """Holds the refusals of one target. `attempt` is the one that came furthest, and has all `cures` applied."""

    def __init__(self, first: Attempt) -> None:
        self.first = self.attempt = first
        self.problems: dict[str, Problem] = {}
        self.cures: list[Keywords] = []
        self.stand_ins: Keywords = {}
        """These keywords put a custom operator in place of one that has no lowering, to see what lies behind it."""
        self.has_tried_sizes = False
        """This is true once the model has taken a set of example sizes, whether or not that cured anything."""
        self._failed: list[tuple[str, Keywords]] = []
        while True:
            found = by_cause(self.attempt.refusals)
            self.problems |= found  # A cause that comes up again loses the cure that seemed to have removed it.
            if self._cure_one_of(found) or self._look_behind():
                continue
            if self.attempt.has_ended:
                break
            self.attempt.go_to_next_refusal()

    @property
    def keywords(self) -> Keywords:
        return reduce(merged, self.cures, {})

    @property
    def is_complete(self) -> bool:
        return self.attempt.is_complete and not self.stand_ins

    def _attempt_with(self, keywords: Keywords) -> Attempt:
        first = self.first
        options = cured(first.options, merged(keywords, self.stand_ins))
        return Attempt(first.source, options, first.target, quantizes=first.quantizes)

    def _cure_one_of(self, found: dict[str, Problem]) -> bool:
        for cause, problem in found.items():
            for cure, trial in self._trials(problem.error, {}, self.attempt.position):
                if _is_gone(cause, found, by_cause(trial.refusals)):
                    for each in found.values():
                        each.cure = cure
                    self.attempt, self._failed = trial, []
                    self.cures.append(cure)
                    return True
        return False

    def _trials(self, error: ConversionError, begun: Keywords, goal: Position) -> Iterator[tuple[Keywords, Attempt]]:
        """Yield each cure with which an attempt comes as far as `goal`. One flag may need another for that."""
        options, has_run = cured(self.attempt.options, begun), []
        for step in cures_for(error, self.first.source, options):
            cure = merged(begun, step)
            if (error.reason, cure) in self._failed or step.keys() in has_run:  # Other sizes would do no better.
                continue
            self._failed.append((error.reason, cure))  # The list is emptied if this one succeeds.
            trial = self._attempt_with(merged(self.keywords, cure))
            has_come = trial.go_past(goal)
            if not all(isinstance(each, UnsupportedError) for each in trial.refusals):
                continue  # The model does not take these sizes, or the flag conflicts with another.
            if has_come:
                has_run.append(step.keys())
                self.has_tried_sizes |= not step.keys().isdisjoint(SIZES)
                yield cure, trial
                if lasting := by_cause(trial.refusals).get(error.reason):
                    yield from self._trials(lasting.error, cure, goal)
            elif trial.refusals:
                yield from self._trials(trial.refusals[-1], cure, goal)

    def _look_behind(self) -> bool:
        """Go on behind a node whose lowering is refused, if its results have known shapes."""
        if self.attempt.entries or not self.attempt.refusals:
            return False
        error, before = self.attempt.refusals[-1], self.stand_ins
        kept = list(self.attempt.options.keep_custom or ())
        node = error.nodes[-1] if error.nodes else None
        if not (isinstance(error, UnsupportedError) and isinstance(node, Origin)) or node.op_type in kept:
            return False
        self.stand_ins = {"keep_custom": [*kept, node.op_type]}
        trial = self._attempt_with(self.keywords)
        trial.go_past(Position())
        if trial.refusals and "lower" not in trial.run.stages:  # The stand-in itself is refused.
            self.stand_ins = before
            return False
        self.attempt = trial
        return True

    def drop_needless_cures(self) -> None:
        """Leave out each cure that a later one has made needless, or whose problem has come back."""
        for cure in list(self.cures):
            if cure is self.cures[-1] and any(problem.cure == cure for problem in self.problems.values()):
                return
            others = [each for each in self.cures if each is not cure]
            trial, lasting = self._attempt_with(reduce(merged, others, {})), by_cause(self.attempt.refusals).keys()
            while not trial.has_ended and by_cause(trial.refusals).keys() <= lasting:
                trial.go_to_next_refusal()
            if trial.is_complete and by_cause(trial.refusals).keys() <= lasting:
                later: Keywords = reduce(merged, self.cures[self.cures.index(cure) + 1 :], {})
                self.attempt, self.cures = trial, others
                for problem in self.problems.values():
                    if problem.cure == cure:
                        problem.cure = later

    def fallbacks(self) -> dict[str, Problem]:
        """Return what the target leaves to its fallback once the refusals are cured, with the cures for that too."""
        problems = _fallbacks_of(self.attempt)
        trials: list[tuple[Keywords, Attempt]] = []
        for cause, problem in problems.items():
            for cure in cures_for(problem.error, self.first.source, self.attempt.options):
                trial = next((trial for tried, trial in trials if tried == cure), None)
                if trial is None:
                    trial = self._attempt_with(merged(self.keywords, cure))
                    trial.go_to_next_refusal()
                    trials.append((cure, trial))
                if trial.is_complete and not trial.refusals and _is_gone(cause, problems, _fallbacks_of(trial)):
                    problem.cure = cure
                    break
        return problems


def _fallbacks_of(attempt: Attempt) -> dict[str, Problem]:
    findings = [entry.graph.findings for entry in attempt.entries if entry.graph and entry.graph.findings]
    return by_cause(error for each in findings for error in each.fallbacks)
