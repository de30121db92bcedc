"""Implements `encircle.check`, which says what each target would refuse, narrow or leave to a fallback."""

import inspect
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from encircle.driver.boundary import public
from encircle.driver.checking.attempt import Attempt
from encircle.driver.checking.cures import WITH_EXAMPLES, as_flags, can_be_tried, is_followed
from encircle.driver.checking.diagnosis import Diagnosis, Problem, read_once
from encircle.driver.entries import Source
from encircle.errors import Caution, UnsupportedError, is_warning
from encircle.files import StrPath
from encircle.options import NOT_FOR_CHECK, Options
from encircle.report.check_report import CheckReport
from encircle.report.facts import Facts
from encircle.targets.fit.final_check import LeftToCpu
from encircle.targets.loading import built_in_names, load_target


def _check(source: Source, *, target: StrPath | Sequence[StrPath] | None = None, **keywords: Any) -> CheckReport:
    """List what each target would refuse, narrow or leave to a fallback, with the flags that cured it in a trial.

    `target` is one or several, and by default all that are built in. The other keywords are those of `convert`.
    Nothing is written, and only a bad source or option raises a `ConversionError`.
    """
    options = Options(**keywords)
    options.check_needs()
    if isinstance(options.calibration, Iterator):  # Each target reads the samples again.
        options = replace(options, calibration=list(options.calibration))
    names = [target] if isinstance(target, str | os.PathLike) else list(dict.fromkeys(target or ()))
    targets = [load_target(name, options.circle_schema) for name in names or built_in_names()]
    model, found, mistakes = read_once(source), [], []
    for each in targets:
        diagnosis = Diagnosis(Attempt(model, options, each))
        first = diagnosis.first
        if not first.entries and not isinstance(first.refusals[0], UnsupportedError):
            mistakes.append(first.refusals[0])
        diagnosis.drop_needless_cures()
        found.append(_of_target(diagnosis))
    if len(mistakes) == len(targets):  # No target is to blame for what stops them all before the lowering ends.
        raise mistakes[0]
    return CheckReport(found, are_named=bool(names), strict=bool(options.strict))


def _with_keywords_of_convert() -> inspect.Signature:
    own, shared = inspect.signature(_check), inspect.signature(Options).parameters
    taken = [each for name, each in shared.items() if name not in ("target", *NOT_FOR_CHECK)]
    return own.replace(parameters=[*list(own.parameters.values())[:-1], *taken])


vars(_check)["__signature__"] = _with_keywords_of_convert()
_check.__name__ = _check.__qualname__ = "check"
check = public(_check)


def _of_target(diagnosis: Diagnosis) -> Facts:
    refusals = diagnosis.problems.values()
    problems = [_of_problem("refused", each, diagnosis) for each in refusals]
    problems += [_of_problem("fallback", each, diagnosis) for each in diagnosis.fallbacks().values()]
    return {
        "name": diagnosis.first.target.name,
        "converts": not refusals,
        "flags": as_flags(diagnosis.keywords),
        "has_example_numbers": not diagnosis.keywords.keys().isdisjoint(WITH_EXAMPLES),
        "converts_with_flags": diagnosis.is_complete and not diagnosis.attempt.refusals,
        "is_complete": diagnosis.is_complete,
        "problems": problems + list(_of_cautions(diagnosis)),
    }


def _of_problem(effect: str, problem: Problem, diagnosis: Diagnosis) -> Facts:
    error, options = problem.error, diagnosis.attempt.options
    untried = [hint for hint in error.hints if not (can_be_tried(hint) or is_followed(hint, options))]
    if error.size_flags and effect == "refused" and not diagnosis.has_tried_sizes:
        untried.insert(0, error.advice[0])  # No example fits, but the user's own sizes may.
    return {
        "effect": effect,
        "cause": error.reason,
        "nodes": list(problem.nodes),
        "flags": as_flags(problem.cure),
        "untried": [] if problem.cure else list(map(str, untried)),
        "is_warning": effect == "fallback",
    }


def _of_cautions(diagnosis: Diagnosis) -> Iterator[Facts]:
    """Yield the warnings and the narrowings of the last attempt, but for the sum of its fallbacks."""
    attempt = diagnosis.attempt
    notes: dict[str, dict[str, None]] = {}
    for entry in attempt.entries:
        for note, nodes in entry.graph.notes.items() if entry.graph else ():
            notes.setdefault(note, {}).update(dict.fromkeys(map(str, nodes)))
    for run in (attempt.run, *(entry.run for entry in attempt.entries)):
        for note in run.notes:
            notes.setdefault(note, {})
    for note, names in notes.items():
        if not isinstance(note, Caution) or isinstance(note, LeftToCpu):
            continue
        if not (diagnosis.stand_ins and note.is_asked and note.effect == "warning"):  # A stand-in needs no kernel.
            problem = {"effect": note.effect, "cause": str(note), "nodes": list(names), "flags": [], "untried": []}
            yield problem | {"is_warning": is_warning(note)}
