"""Ends a conversion: verifies the draft if that is due, and writes the reports, also when the verification fails."""

from collections.abc import Sequence

from encircle.backends.flatbuffer.encode import schema_of
from encircle.driver.entries import Entry
from encircle.driver.flatbuffer_writer import Draft
from encircle.driver.run import Run
from encircle.errors import prefixed
from encircle.frontend.onnx.walk import all_nodes, is_op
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
_NOT_FUSED_NOTE = (
    "--fuse-lstm holds for the first signature only, as reset_all_variables() fails until every signature with a"
    " state has run; this LSTM needs no reset"
)


def conclude(run: Run, entries: Sequence[Entry], draft: Draft, target: Target) -> Report:
    """Verify the draft, gather the facts and notes, and write the reports."""
    options, schema = run.options, schema_of(target)
    graphs = [entry.graph for entry in entries if entry.graph]
    # Reading the file back is slower, but only that shows what TensorFlow's converter has made of the graph.
    if draft.path == draft.flatbuffer and not draft.encoder and (options.report or not options.is_direct):
        result = facts.of_file(draft.path, schema)
    else:
        result = facts.of_graphs(graphs, draft.path, schema)
    if draft.flatbuffer and len(entries) == 1:
        graph = graphs[0] if options.is_direct else None
        if growth := explain_growth(entries[0].model, graph, result, target.name):
            run.note(growth)
    if target.is_lean:
        from encircle.report.memory_facts import of_memory

        result |= of_memory(graphs[0]) | {"min_runtime_version": None}
    _note_lstm_states(run, entries, SEQUENCE_LSTM in result["operators"])
    verifications = _verifications(run, entries, draft, target)
    if draft.path.suffix == ".litertlm" and verifications[0]:
        _verify_bundle(run, entries[0], draft, target, verifications[0])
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
    return publish(content, options.report, strict=options.strict)


def _note_lstm_states(run: Run, entries: Sequence[Entry], has_fused_lstm: bool) -> None:
    """Say which signature an app has to reset, and which ones were left unfused so that it can."""
    if has_fused_lstm:
        entries[0].run.note(_RESET_NOTE)
    if not run.options.fuse_lstm:
        return
    for entry in entries[1:]:
        if any(is_op(node, "LSTM") for node in all_nodes(entry.model.proto.graph)):
            entry.run.note(_NOT_FUSED_NOTE)


def _verifications(run: Run, entries: Sequence[Entry], draft: Draft, target: Target) -> list[Facts | None]:
    """Verify each entry, even without --verify if TensorFlow's converter wrote it or if nothing else has checked it."""
    is_due = run.options.verify or not run.options.is_direct or entries[0].needs_check
    if draft.flatbuffer is None or not is_due:
        return [None] * len(entries)
    from encircle.driver.verify import verify_entries

    return verify_entries(run, entries, draft, target)


def _verify_bundle(run: Run, decode: Entry, draft: Draft, target: Target, verification: Facts) -> None:
    from encircle.driver.bundles import verify_bundle

    with run.stage("verify"):
        for note in verify_bundle(draft.path, decode.model.path, run.options, target, verification):
            run.note(note)


def _notes(run: Run, entries: Sequence[Entry]) -> list[str]:
    """Return each note once, after the signatures that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for entry in entries:
        for note in entry.run.notes:
            about.setdefault(note, []).append(entry.signature)
    own = [
        note if len(names) == len(entries) else prefixed(f"{', '.join(names)}: ", note) for note, names in about.items()
    ]
    return list(dict.fromkeys([*own, *run.notes]))
