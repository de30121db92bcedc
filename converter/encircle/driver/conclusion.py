"""Ends a conversion: verifies the draft if that is due, and writes the reports, also when the verification fails."""

from collections.abc import Sequence
from pathlib import Path

from encircle.backends.flatbuffer.encode import schema_of
from encircle.driver.entries import Entry
from encircle.driver.flatbuffer_writer import Draft
from encircle.driver.run import Run
from encircle.ir.operators.network import SEQUENCE_LSTM
from encircle.report import facts
from encircle.report.explanations import explain_growth, explain_transposes
from encircle.report.facts import Facts
from encircle.report.publishing import publish
from encircle.report.report import Report
from encircle.report.summary import worst_verification
from encircle.targets.spec.target import Target

_RESET_NOTE = (
    "a fused LSTM keeps its state: call Reset() on tflite-micro, or reset_all_variables() on LiteRT, between runs"
)


def conclude(run: Run, entries: Sequence[Entry], draft: Draft, target: Target) -> Report:
    options, schema = run.options, schema_of(target)
    graphs = [entry.graph for entry in entries if entry.graph]
    # Reading the file back is slower, but only that shows what TensorFlow's converter has made of the graph.
    if draft.path == draft.flatbuffer and (options.report or not options.is_direct):
        result = facts.of_file(draft.path, schema)
    else:
        result = facts.of_graphs(graphs, draft.path, schema)
    if draft.flatbuffer and len(entries) == 1:
        graph = graphs[0] if options.is_direct else None
        if growth := explain_growth(entries[0].model, graph, result, target.name):
            run.note(growth)
    if SEQUENCE_LSTM in result["operators"]:
        run.note(_RESET_NOTE)
    verifications = _verifications(run, entries, draft.flatbuffer, target)
    transposes = [each for graph in graphs for each in explain_transposes(graph)]
    signatures = [
        facts.of_signature(entry.name, entry.model, entry.graph, verification)
        for entry, verification in zip(entries, verifications, strict=True)
        if entry.name and entry.graph
    ]
    content = facts.content(
        "convert",
        target=target.name,
        route=options.route,
        source=facts.of_source(entries[0].model),
        result={"path": str(run.output), **result, **draft.device_facts},
        stages=dict(run.stages),
        transposes=transposes if options.is_direct else None,
        notes=_notes(run, entries),
        verification=worst_verification(verifications),
        signatures=signatures,
    )
    return publish(content, options.report)


def _verifications(run: Run, entries: Sequence[Entry], flatbuffer: Path | None, target: Target) -> list[Facts | None]:
    """What TensorFlow's converter writes may be wrong, so it is verified even without --verify."""
    if flatbuffer is None or (run.options.is_direct and not run.options.verify):
        return [None] * len(entries)
    from encircle.driver.verify import verify_entries

    return verify_entries(run, entries, flatbuffer, target)


def _notes(run: Run, entries: Sequence[Entry]) -> list[str]:
    """Return each note once, after the signatures that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for entry in entries:
        for note in entry.run.notes:
            about.setdefault(note, []).append(entry.signature)
    own = [note if len(names) == len(entries) else f"{', '.join(names)}: {note}" for note, names in about.items()]
    return list(dict.fromkeys([*own, *run.notes]))
