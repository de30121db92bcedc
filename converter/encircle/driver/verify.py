"""Verifies a file, as a stage of a conversion or as a command of its own."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import onnx

from encircle.backends.flatbuffer.encode import schema_of
from encircle.backends.flatbuffer.schema import Schema
from encircle.backends.litertlm import extract_model, is_bundle
from encircle.driver.boundary import public
from encircle.driver.bundles import verify_bundle
from encircle.driver.encoder_file import encoder_file
from encircle.driver.entries import Entry
from encircle.driver.flatbuffer_writer import Draft
from encircle.driver.formats import target_for
from encircle.driver.preparation import is_folder, prepared, prepared_encoder_decoder
from encircle.driver.run import Run
from encircle.errors import Caution, OptionError
from encircle.fidelity.metric import TaskMetric
from encircle.files import StrPath, note_read
from encircle.frontend.decoder.encoder_decoder import EncoderDecoder
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.probabilities import with_probabilities
from encircle.frontend.onnx.reading import read
from encircle.frontend.onnx.walk import defined_names, real_inputs
from encircle.options import Definition, Metric, Options
from encircle.report import facts
from encircle.report.facts import Facts
from encircle.report.publishing import ReportPaths, check_reports, publish
from encircle.report.report import Report
from encircle.report.verdict_facts import of_verdict
from encircle.runtimes.samples import Data, Feeds, Input, read_samples
from encircle.runtimes.selection import litert_for, runner_for
from encircle.targets.spec.target import Target
from encircle.verification.converted_file import ENCODE, Converted
from encircle.verification.encoders import Encoding
from encircle.verification.judge import judge

_CALIBRATION_SAMPLES = 8


@public
def verify(
    source: StrPath | onnx.ModelProto,
    converted: StrPath,
    *,
    data: Data | None = None,
    target: StrPath | None = None,
    signature: str | None = None,
    tolerance: float | None = None,
    min_decibels: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
    outputs_only: bool = False,
    float32: bool = False,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    sizes: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    definitions: Definition | Sequence[Definition] = (),
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    tokenizer: StrPath | None = None,
    chat_template: StrPath | None = None,
    report: ReportPaths = None,
    strict: bool = False,
) -> Report:
    """Run an ONNX model and a converted file on the same inputs, and raise a `ConversionError` if they differ.

    The keywords are the flags of `encircle verify`.
    """
    start, path = time.perf_counter(), Path(converted)
    if tolerance is not None and not 0 < tolerance < 1:
        raise OptionError(f"--tolerance is a part of the largest value, between 0 and 1, not {tolerance}")
    if tolerance is not None and (min_decibels is not None or metric):
        raise OptionError("--tolerance takes the place of --min-decibels and of a metric, so give only one of them")
    consumer = None if target is None else target_for(path.suffix, target)
    schema = schema_of(consumer) if consumer else None
    options = Options(input_shapes=input_shapes, sizes=sizes, constants=constants, definitions=definitions)
    options = replace(options, min_decibels=min_decibels, metric=metric, min_metric=min_metric)
    model = (
        prepared_encoder_decoder(source, replace(options, inputs=inputs, outputs=outputs))
        if is_folder(source)
        else read(source)
    )
    check_reports(report)
    with flatbuffer_in(path) as flatbuffer:
        file = Converted(flatbuffer, schema, runner_for(consumer) if consumer else None)
        file = file if signature is None else file.at(signature)
        encoding = None
        if isinstance(model, EncoderDecoder):
            encoding, model = _encoding(model, file, encoder_file(path), schema), model.later
        else:
            if file.is_ours and not (inputs or outputs):
                inputs, outputs = cut_of(model, file)
            model = prepared(model, replace(options, inputs=inputs, outputs=outputs))
            if file.interface.softmax:
                model = with_probabilities(model, file.interface.softmax)
        by_layer = file.is_ours and not outputs_only
        is_nameless = by_layer and not file.names_inner_tensors()
        verdict = judge(
            model,
            file,
            data=data,
            tolerance=tolerance,
            by_layer=by_layer and not is_nameless,
            allows_float32=float32,
            min_decibels=min_decibels,
            metric=TaskMetric.of(metric, min_metric),
            encoding=encoding,
        )
        result = {"path": str(path), **facts.of_description(file.description()), "file_bytes": path.stat().st_size}
    if is_nameless:
        verdict.notes.append(
            "only the outputs are compared, as the file names no inner tensors; convert --verify has them"
        )
    if signature is None and (others := verdict.other_signatures):
        verdict.notes.append(f"only the first signature is judged; --signature picks another: {', '.join(others)}")
    verification = of_verdict(verdict)
    if is_bundle(path):
        options = replace(options, tokenizer=tokenizer, chat_template=chat_template)
        verdict.notes += verify_bundle(path, model.path, options, consumer, verification)
    content = facts.content(
        "verify",
        target=consumer.name if consumer else None,
        source=facts.of_source(model),
        result=result,
        stages={"verify": time.perf_counter() - start},
        notes=verdict.notes,
        verification=verification,
    )
    return publish(content, report, strict=strict)


@contextmanager
def flatbuffer_in(path: Path) -> Iterator[Path]:
    """Give the file itself, or a temporary copy of the model in a bundle, since the runtimes load only whole files."""
    if not is_bundle(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
        extract_model(path, flatbuffer := Path(folder, "model.tflite"))
        yield flatbuffer


def _encoding(parts: EncoderDecoder, file: Converted, beside: Path | None, schema: Schema | None) -> Encoding:
    """Find the signature `encode` of an encoder-decoder, in its own file or in the one `beside` it."""
    if not (decode := file.decode_step()):
        raise OptionError(f"{file.path} was not converted with --context, so give one ONNX file in place of the folder")
    if ENCODE in decode.other_signatures or beside is None:
        return Encoding(parts, file.at(ENCODE))
    note_read(beside)
    return Encoding(parts, Converted(beside, schema, file.runner))


def cut_of(model: Model, file: Converted) -> tuple[list[str] | None, list[str] | None]:
    """Infer the --inputs and --outputs with which the file was made, from the names of its inputs and outputs."""
    graph = model.proto.graph
    inputs, outputs = ([port.name for port in side] for side in (file.inputs, file.outputs))
    if file.interface.detections:
        outputs = [file.interface.detections.output]
    inner = [name for name in inputs if name not in {value.name for value in real_inputs(graph)}]
    is_whole = not inner and outputs == [value.name for value in graph.output]
    return (None, None) if is_whole or not defined_names(graph).issuperset(inputs + outputs) else (inner, outputs)


def verify_entries(run: Run, entries: Sequence[Entry], draft: Draft, target: Target) -> list[Facts | None]:
    """Verify each entry in the finished file."""
    assert draft.flatbuffer
    with run.stage("verify"):
        file = Converted(
            draft.flatbuffer, schema_of(target), runner_for(target) if run.options.verify else litert_for(target)
        )
        file.name_tensors(draft.tensor_names)
        parts = entries[0].parts
        encoding = _encoding(parts, file, draft.encoder, schema_of(target)) if parts else None
    return [_verify_entry(run, entry, file, encoding) if entry.is_verified else None for entry in entries]


def _verify_entry(whole: Run, entry: Entry, file: Converted, encoding: Encoding | None) -> Facts:
    """Judge one entry. On a TensorFlow route without --verify, a source that cannot be run is no error."""
    run, model, options = entry.run, entry.model, entry.run.options
    file = file.at(entry.name) if entry.name else file
    with run.stage("verify"):
        calibration = _calibration_samples(options, model, file)
        verdict = judge(
            model,
            file,
            data=calibration or options.data,
            channels_last=options.channels_last,
            by_layer=options.is_direct and not options.outputs_only,
            allows_float32=options.float32,
            min_decibels=options.min_decibels,
            metric=TaskMetric.of(options.metric, options.min_metric),
            encoding=encoding,
        )
    if calibration:
        verdict.inputs = "calibration data"
    if verdict.unverifiable and not options.verify:
        verdict.failure, verdict.inconclusive = None, verdict.unverifiable
        verdict.notes.append(Caution(f"the result is not verified: {verdict.unverifiable}"))
    for name, difference in verdict.outputs.items():
        run.log(f"output '{name}' on {verdict.runtime}: {difference.description}")
    subject = run if verdict.other_signatures else whole  # A decoder's verdict is about all its signatures.
    for note in verdict.notes:
        subject.note(note)
    if verdict.failure and entry.name:
        verdict.failure = f"signature '{entry.name}': {verdict.failure}"
    return of_verdict(verdict)


def _calibration_samples(options: Options, model: Model, file: Converted) -> list[Feeds]:
    """Return the first calibration samples, which show more than seeded ones, if they can be read again."""
    if options.data is not None or options.calibration is None or isinstance(options.calibration, Iterator):
        return []
    inputs = [Input.declared_by(value, file.interface.image) for value in real_inputs(model.proto.graph)]
    inputs = [replace(each, is_state=each.name in (options.states or ())) for each in inputs]
    return list(
        islice(
            read_samples(options.calibration, inputs, calibrating=True),
            None if options.metric else _CALIBRATION_SAMPLES,
        )
    )
