"""Opens a conversion or a check: settles the options and the target, and gives each entry its stages."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from encircle.driver.entries import Entry, Source, entries_of
from encircle.driver.formats import Format
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.passes import Context, Pass, stages_for
from encircle.driver.run import Run
from encircle.errors import Caution, OptionError
from encircle.flags import Way
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_nodes
from encircle.options import ROUTES
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.schedule import without_direct_workarounds

_USUAL_CONTEXT = 1024


def open_entries(run: Run, source: Source | Model, target: Target, output_format: Format) -> tuple[list[Entry], Target]:
    """Return the lowered entries, and the target as the options make it."""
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
    return entries, target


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


def stages_of(entry: Entry, target: Target) -> Iterator[tuple[str, Iterable[Pass]]]:
    """Yield the name and the passes of each stage of an entry that has a graph."""
    assert entry.graph
    options = entry.run.options
    models = (entry.parts or [entry.model]) if options.quantize else ()
    nodes = [node for model in models for node in all_nodes(model.proto.graph)]
    return stages_for(entry.graph, Context(options, target, nodes, entry.shared_weights))
