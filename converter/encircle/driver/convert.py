"""Drives every conversion: sources become entries, which go through the passes, a writer, the judge and the report."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, Protocol

import flatbuffers
import numpy as np
import onnx

from encircle.driver.boundary import public
from encircle.driver.conclusion import conclude
from encircle.driver.entries import Entry, Source, naming_the_signature
from encircle.driver.formats import FORMATS, Format, format_of, refuse_other_format, target_for
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.opening import open_entries, stages_of
from encircle.driver.passes import run_passes
from encircle.driver.preparation import suggesting_flags
from encircle.driver.run import Run, start_run
from encircle.errors import Cure, UnsupportedError
from encircle.files import StrPath, claim, replacing, starting_with
from encircle.frontend.onnx.model import Model
from encircle.ir import Graph
from encircle.options import Options
from encircle.report.publishing import check_reports, refuse_warnings
from encircle.report.report import Report
from encircle.targets.spec.target import Target

Keywords = ParamSpec("Keywords")


class _Convert(Protocol[Keywords]):
    def __call__(self, source: Source, output: StrPath, *_: Keywords.args, **keywords: Keywords.kwargs) -> Report: ...


def _with_keywords_of(
    make_options: Callable[Keywords, Options],
) -> Callable[[Callable[[Source, StrPath, Options], Report]], _Convert[Keywords]]:
    """Replace a function's last parameter by the fields of `Options`, for type checkers and for `help` alike."""

    def decorate(function: Callable[[Source, StrPath, Options], Report]) -> _Convert[Keywords]:
        def with_keywords(source: Source, output: StrPath, *rest: Keywords.args, **keywords: Keywords.kwargs) -> Report:
            return function(source, output, make_options(*rest, **keywords))

        own = inspect.signature(function)
        parameters = [*list(own.parameters.values())[:-1], *inspect.signature(make_options).parameters.values()]
        functools.update_wrapper(with_keywords, function)
        vars(with_keywords)["__signature__"] = own.replace(parameters=parameters)
        return public(with_keywords, folder_suffixes=[suffix for suffix, each in FORMATS.items() if each.is_folder])

    return decorate


@_with_keywords_of(Options)
def convert(source: Source, output: StrPath, options: Options) -> Report:
    """Convert an ONNX model to the format that the suffix of `output` stands for, such as .circle or .tflite.

    The keywords are the flags of `encircle convert`. Every refusal is a `ConversionError`, and leaves an existing
    output as it was.
    """
    output = Path(output)
    with start_run(output, options) as run:
        target = target_for(output.suffix, options.target, options.circle_schema)
        if output.suffix not in FORMATS:
            refuse_other_format(output)
        check_reports(options.report)
        try:
            return run_conversion(run, source, target, format_of(output.suffix))
        except UnsupportedError as error:
            _complete_refusal(error, run, source, target)
            raise


def run_conversion(run: Run, source: Source | Model, target: Target, output_format: Format) -> Report:
    _log_the_request(run, source, target)
    entries, target = open_entries(run, source, target, output_format)
    with output_format.open(run, entries, target) as write:
        for entry in entries:
            with collector_paused(), naming_the_signature(entry.name), suggesting_flags(entry.model):
                _run_stages(entry, target)
        if output_format.is_folder and run.options.strict:  # A folder has no draft, so it is refused beforehand.
            refuse_warnings(run.notes)
        return conclude(run, entries, write(), target)


def _complete_refusal(error: UnsupportedError, run: Run, source: Source, target: Target) -> None:
    """Drop the hints that the user has followed already, and count the target's other problems."""
    from encircle.driver.checking.cures import is_followed
    from encircle.driver.checking.diagnosis import count_other_problems

    error.hints = [hint for hint in error.hints if not is_followed(hint, run.options)]
    has_cure = error.size_flags or any(isinstance(hint, Cure) for hint in error.hints)
    # Without a cure, a lowering would only end at the same node again.
    if run.options.is_direct and "write" not in run.stages and (has_cure or "optimize" in run.stages):
        error.more_problems = count_other_problems(error, source, run.options, target)


def _run_stages(entry: Entry, target: Target) -> None:
    run, graph, options = entry.run, entry.graph, entry.run.options
    if graph is None:
        return
    for number, (stage, passes) in enumerate(stages_of(entry, target), 1):
        with run.stage(stage):
            run_passes(graph, passes)
        if options.save_intermediate and options.is_direct and stage != "check":
            _keep_text(run, graph, f"{number}-{stage}")
    for note in graph.notes:
        run.note(note)


def _keep_text(run: Run, graph: Graph, label: str) -> None:
    from encircle.ir.printer import text_of

    path = run.output.with_name(f"{run.output.name}.{label}.txt")
    claim(path, "the printed graph", starting_with(rb"graph\((%0|\):)"))
    with replacing(path) as file:
        file.write(text_of(graph).encode())


def _log_the_request(run: Run, source: Source | Model, target: Target) -> None:
    run.log(f"onnx {onnx.__version__}, numpy {np.__version__}, flatbuffers {flatbuffers.__version__}")
    run.log(f"source: {source if isinstance(source, str | os.PathLike) else 'in memory'}")
    run.log(f"output: {run.output}, target {target.name}")
    run.log(f"options: {run.options}")
