"""Drives every conversion: sources become entries, which go through the passes, a writer, the judge and the report."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ParamSpec, Protocol

import flatbuffers
import numpy as np
import onnx

from encircle.driver.boundary import public
from encircle.driver.conclusion import conclude
from encircle.driver.entries import Entry, Source, entries_of, naming_the_signature
from encircle.driver.formats import FORMATS, Format, format_of, refuse_other_format, target_for
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.passes import Context, run_passes, stages_for
from encircle.driver.preparation import suggesting_flags
from encircle.driver.run import Run, start_run
from encircle.errors import Caution, OptionError
from encircle.files import StrPath, claim, replacing, starting_with
from encircle.flags import Way
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_nodes
from encircle.ir import Graph
from encircle.options import ROUTES, Options
from encircle.report.publishing import check_reports, refuse_warnings
from encircle.report.report import Report
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.schedule import without_direct_workarounds

Keywords = ParamSpec("Keywords")
_USUAL_CONTEXT = 1024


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
        return run_conversion(run, source, target, format_of(output.suffix))


def run_conversion(run: Run, source: Source | Model, target: Target, output_format: Format) -> Report:
    _log_the_request(run, source, target)
    _settle_options(run, output_format)
    if not run.options.is_direct or output_format.way is Way.SAVEDMODEL_OUTPUT:
        target = without_direct_workarounds(target.for_tensorflow())
    if run.options.max_arena is not None and not target.is_lean:
        raise OptionError(f"--max-arena is for the lean files of --target micro, not for target '{target.name}'")
    if run.options.keep_custom:
        target = target.with_custom_operators()
    with collector_paused():
        entries = entries_of(run, source, target)
        if run.options.is_for_an_app:
            from encircle.driver.app_interface import settle_app_interface

            settle_app_interface(entries, target)
    with output_format.open(run, entries, target) as write:
        for entry in entries:
            with collector_paused(), naming_the_signature(entry.name), suggesting_flags(entry.model):
                _run_stages(entry, target)
        if output_format.is_folder and run.options.strict:  # A folder has no draft, so it is refused beforehand.
            refuse_warnings(run.notes)
        return conclude(run, entries, write(), target)


def _settle_options(run: Run, output_format: Format) -> None:
    """Fill in what the options and the format imply, and refuse an option that this conversion cannot honour."""
    options = run.options
    if not options.is_direct and options.sets_scales:
        run.note(Caution(f"--route {options.route} would lose the scales, so the model took the direct route"))
        options = replace(options, route="direct")
    for flag, given in (("--tokenizer", options.tokenizer), ("--chat-template", options.chat_template)):
        if output_format.way is not Way.DECODER and given is not None:
            raise OptionError(f"{flag} is for an output that ends in .litertlm")
    if output_format.way is Way.DECODER and options.context is None:
        options = replace(options, context=_USUAL_CONTEXT)
    options.refuse_for([ROUTES[options.route], output_format.way, None if options.context is None else Way.DECODER])
    run.options = options


def _run_stages(entry: Entry, target: Target) -> None:
    run, graph, options = entry.run, entry.graph, entry.run.options
    if graph is None:
        return
    models = (entry.parts or [entry.model]) if options.quantize else ()
    nodes = [node for model in models for node in all_nodes(model.proto.graph)]
    context = Context(options, target, nodes, entry.shared_weights)
    for number, (stage, passes) in enumerate(stages_for(graph, context), 1):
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
