"""The way of a decoder with --context: a signature for each kind of step, in a flatbuffer or in a bundle."""

from pathlib import Path

from encircle.backends.flatbuffer.encode import schema_of, write_module
from encircle.backends.litertlm import check_bundle, write_bundle
from encircle.driver.convert import Source, read_source
from encircle.driver.file_metadata import extras_of
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.graphs import run_stages
from encircle.driver.run import Run
from encircle.driver.signatures import Entry, part_of, publish_parts, run_for
from encircle.errors import OptionError
from encircle.files import draft_of, filling, note_read
from encircle.frontend.decoder.input_roles import Ports, find_ports
from encircle.frontend.decoder.signature import Step, lower_step, step_lengths
from encircle.frontend.decoder.tokenizer import Tokenizer, read_tokenizer
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.model import Model
from encircle.ir.graph import Module
from encircle.options import BUNDLE, Options
from encircle.report.facts import Facts, of_graph
from encircle.report.report import Report
from encircle.targets.spec.target import Target

_USUAL_CONTEXT = 1024
_LARGEST_CONTEXT = 32768
"""The masks are proven for every length of the past, which takes time by the square of this."""
_NOT_FOR_DECODERS = {
    "signatures": "--signature",
    "calibration": "--calibration",
    "states": "--state",
    "data": "--data",
    "channels_last": "--channels-last",
    "image_mean": "--image-mean",
    "labels": "--labels",
    "pad_outputs": "--pad-outputs",
    "integer_io": "--integer-io",
    "input_type": "--input-type",
    "output_type": "--output-type",
}


def convert_decoder(run: Run, source: Source | Model, target: Target) -> Report:
    context = _USUAL_CONTEXT if run.options.context is None else run.options.context
    _check(run, context, target)
    model = read_source(run, source, target)
    tokenizer = _tokenizer(run, model) if run.output.suffix == BUNDLE else None
    lengths = step_lengths(context) if target.signatures else {"decode": 1}
    with collector_paused():
        with run.stage("lower"):
            ports = find_ports(lower(model, float32=run.options.float32))
            steps = {
                name: lower_step(model, ports, count, context, with_logits=name == "decode")
                for name, count in lengths.items()
            }
        entries = [Entry(name, run_for(run, name, run.options), model, step.graph) for name, step in steps.items()]
        if tokenizer:
            _check_vocabulary(tokenizer, steps["decode"])
        for entry in entries:
            run_stages(entry.run, model, entry.graph, target)
    with draft_of(run.output) as draft:
        flatbuffer = run.scratch / "model.tflite" if tokenizer else draft
        with run.stage("write"), collector_paused():
            module = Module({each.name: each.graph for each in entries}, extras_of(run, model, None, None).entries)
            with filling(flatbuffer) as file:
                write_module(module, file, schema_of(target), large=target.large_files)
            if tokenizer:
                write_bundle(draft, flatbuffer, tokenizer, context, run.scratch)
        verification = None
        if run.options.verify:
            verification = _verify(run, model, ports, steps["decode"], lengths, context, flatbuffer, target)
        parts = [part_of(each, flatbuffer, target, verification if each.name == "decode" else None) for each in entries]
        result = of_graph(entries[0].graph, draft, schema_of(target), [each.graph for each in entries[1:]])
        return publish_parts(run, entries, parts, result, target)


def _check(run: Run, context: int, target: Target) -> None:
    options, usual = run.options, Options()
    if not 2 <= context <= _LARGEST_CONTEXT:
        raise OptionError(f"--context takes a number of tokens from 2 to {_LARGEST_CONTEXT}, not {context}")
    if options.route != "direct" or run.output.suffix in (".savedmodel", ".cc"):
        raise OptionError("--context needs the direct route, and a flatbuffer or a .litertlm as the output")
    if options.calibrates:
        raise OptionError("a decoder with a fixed cache takes --quantize float16, dynamic-int8 or int4")
    for keyword, flag in _NOT_FOR_DECODERS.items():
        if getattr(options, keyword) is not getattr(usual, keyword):
            raise OptionError(f"a decoder with a fixed cache does not take {flag}")
    if run.output.suffix == BUNDLE:
        if not target.signatures:
            raise OptionError(f"LiteRT-LM does not run files for target '{target.name}'")
        check_bundle(context)


def _tokenizer(run: Run, model: Model) -> Tokenizer:
    given = run.options.tokenizer
    tokenizer = read_tokenizer(None if given is None else Path(given), model.path)
    note_read(*tokenizer.files)
    if not tokenizer.template:
        run.note("there is no chat template, so the bundle is for continuing a text")
    return tokenizer


def _vocabulary(decode: Step) -> int:
    size = decode.graph.outputs[0].size
    assert isinstance(size, int)
    return size


def _check_vocabulary(tokenizer: Tokenizer, decode: Step) -> None:
    """A model may have spare logits. A few added tokens may lack one too, but a stop token may not."""
    logits = _vocabulary(decode)
    if max(tokenizer.stops) >= logits or tokenizer.size > 1.01 * logits:
        raise OptionError(
            f"{tokenizer.path} has {tokenizer.size:,} tokens and the model {logits:,}; give its own with --tokenizer"
        )


def _verify(
    run: Run,
    model: Model,
    ports: Ports,
    decode: Step,
    lengths: dict[str, int],
    context: int,
    file: Path,
    target: Target,
) -> Facts:
    from encircle.driver.verify import read_draft
    from encircle.report.verdict_facts import of_verdict
    from encircle.verification.decoders import Comparison
    from encircle.verification.source_model import UnverifiableError
    from encircle.verification.verdict import Verdict

    converted = read_draft(run, file, target)
    with run.stage("verify"):
        try:
            verdict = Comparison(model, ports, decode, converted).verdict(lengths, context, _vocabulary(decode))
        except UnverifiableError as error:
            verdict = Verdict.of_unverifiable(converted, error)
    for name, difference in verdict.outputs.items():
        run.log(f"{name} on {verdict.runtime}: {difference.description}")
    for note in verdict.notes:
        run.note(note)
    text = "the source's own text" if verdict.quantized else "seeded tokens"
    return of_verdict(verdict, f"{text} through {', '.join(lengths)}")
