"""Several models, or one at several sizes, as the signatures of one file that stores equal weights once."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from encircle.backends.flatbuffer.encode import schema_of, write_module
from encircle.driver.boundary import check_arguments
from encircle.driver.convert import Source, convert, read_and_build
from encircle.driver.file_metadata import extras_of
from encircle.driver.run import Run
from encircle.errors import ConversionError, OptionError
from encircle.files import draft_of, filling
from encircle.frontend.onnx.model import Model
from encircle.ir.graph import Graph, Module
from encircle.options import OWN_TO_A_SIGNATURE, Options
from encircle.report import facts, summary
from encircle.report.explanations import explain_transposes
from encircle.report.facts import Facts
from encircle.report.publishing import publish
from encircle.report.report import Report
from encircle.targets.spec.target import Target

_OUTCOMES = ("failed", "inconclusive", "partial", "passed")
"""The worst first."""


class Entry(NamedTuple):
    name: str
    run: Run
    model: Model
    graph: Graph


def convert_signatures(run: Run, source: Source | Model, target: Target) -> Report:
    signatures = run.options.signatures or {}
    _check(run, signatures, target)
    entries = [_build(run, name, own, source, target) for name, own in signatures.items()]
    metadata = extras_of(run, entries[0].model, None, None).entries
    with draft_of(run.output) as draft:
        with run.stage("write"), filling(draft) as file:
            module = Module({entry.name: entry.graph for entry in entries}, metadata)
            write_module(module, file, schema_of(target), large=target.large_files)
        verified = _verify(run, entries, draft, target) if run.options.verify else [None] * len(entries)
        parts = [part_of(entry, draft, target, each) for entry, each in zip(entries, verified, strict=True)]
        return publish_parts(run, entries, parts, facts.of_file(draft, schema_of(target)), target)


def publish_parts(run: Run, entries: list[Entry], parts: list[Facts], result: Facts, target: Target) -> Report:
    verified = [part["verification"] for part in parts if part["verification"]]
    content = {
        "command": "convert",
        "target": target.name,
        "route": "direct",
        "source": parts[0]["source"],
        "result": {"path": str(run.output), **result},
        "stages": dict(run.stages),
        "transposes": [each for entry in entries for each in explain_transposes(entry.graph)],
        "notes": [*run.notes, *_notes(entries)],
        "verification": min(verified, key=lambda each: _OUTCOMES.index(summary.outcome(each)), default=None),
        "signatures": parts,
    }
    return publish(content, run.options.report)


def run_for(run: Run, name: str, options: Options) -> Run:
    """A signature's own notes and options. The log and the stages' times stay shared."""
    part = copy.copy(run)
    part.options, part.notes = options, []
    part.output = run.output.with_name(f"{run.output.name}.{name}")  # for --save-intermediate
    return part


def _check(run: Run, signatures: Mapping[str, Mapping[str, Any]], target: Target) -> None:
    options = run.options
    if len(signatures) > 1 and not target.signatures:
        raise OptionError(f"--signature: target '{target.name}' reads only one model from a file")
    is_for_an_app = options.image_mean is not None or options.labels is not None or options.pad_outputs
    if options.route != "direct" or run.output.suffix in (".savedmodel", ".cc") or is_for_an_app:
        raise OptionError(
            "--signature needs the direct route and a flatbuffer as the output,"
            " and takes none of --image-mean, --labels and --pad-outputs"
        )
    for name, own in signatures.items():
        if not re.fullmatch(r"[\w.-]+", name):
            raise OptionError(f"--signature: a name is made of letters, digits, '_', '.' and '-', unlike {name!r}")
        if unknown := own.keys() - {"source", *OWN_TO_A_SIGNATURE}:
            raise OptionError(f"signature '{name}' takes source, {', '.join(OWN_TO_A_SIGNATURE)}; not {min(unknown)}")
        check_arguments(convert, own)
    if all("source" in own for own in signatures.values()):
        raise OptionError("every --signature names a model of its own, so none would hold the first model")


def _build(run: Run, name: str, own: Mapping[str, Any], source: Source | Model, target: Target) -> Entry:
    part = run_for(run, name, _options_of(run.options, own))
    run.log(f"signature {name}")
    try:
        model, graph = read_and_build(part, own.get("source", source), target)
    except ConversionError as error:
        error.args = (f"signature '{name}': {error.args[0]}",)
        raise
    assert graph is not None
    return Entry(name, part, model, graph)


def _options_of(common: Options, own: Mapping[str, Any]) -> Options:
    """Sizes, shapes and constants add to the common ones. Other settings replace them."""
    changes = {keyword: value for keyword, value in own.items() if keyword != "source" and value is not None}
    for keyword in changes.keys() & {"input_shapes", "sizes", "constants"}:
        changes[keyword] = {**(getattr(common, keyword) or {}), **changes[keyword]}
    return replace(common, signatures=None, **changes)


def _verify(run: Run, entries: list[Entry], draft: Path, target: Target) -> Iterator[Facts | None]:
    from encircle.driver.verify import read_draft, verify_draft

    file = read_draft(run, draft, target)
    for entry in entries:
        verification = verify_draft(entry.run, entry.model, file.at(entry.name))
        if verification and verification["failure"]:
            verification["failure"] = f"signature '{entry.name}': {verification['failure']}"
        yield verification


def part_of(entry: Entry, draft: Path, target: Target, verification: Facts | None) -> Facts:
    """What the report says of one signature."""
    result = facts.of_graph(entry.graph, draft, schema_of(target))
    own = {key: result[key] for key in ("inputs", "outputs", "operators")}
    return {"name": entry.name, "source": facts.of_source(entry.model), **own, "verification": verification}


def _notes(entries: list[Entry]) -> list[str]:
    """Each note once, with the signatures that it is about unless that is all."""
    about: dict[str, list[str]] = {}
    for entry in entries:
        for note in entry.run.notes:
            about.setdefault(note, []).append(entry.name)
    return [note if len(names) == len(entries) else f"{', '.join(names)}: {note}" for note, names in about.items()]
