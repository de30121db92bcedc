"""Turns the sources of a conversion into its entries: the graphs that an app can call, each under its signature.

A plain model is one entry, each --signature is one, and a decoder has one for each kind of step. An encoder-decoder
also has one for its encoder.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import onnx

from encircle.backends.flatbuffer.encode import SIGNATURE
from encircle.driver.boundary import check_arguments
from encircle.driver.passes import Context, run_passes, stages_for
from encircle.driver.preparation import (
    check_quantization,
    is_folder,
    prepared,
    prepared_encoder_decoder,
    suggesting_flags,
    without_placeholders,
)
from encircle.driver.run import Run
from encircle.errors import Caution, ConversionError, OptionError, UnsupportedError, first_few
from encircle.files import StrPath
from encircle.flags import Scope
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read
from encircle.ir import Graph
from encircle.modes import MODES
from encircle.options import FLAGS, Options, keywords_for
from encircle.passes.model_io import has_image_input
from encircle.targets.fit.delegation import worth_unrolling
from encircle.targets.spec.target import Target

if TYPE_CHECKING:
    from encircle.driver.quantization_passes import SharedWeights
    from encircle.frontend.decoder.encoder_decoder import EncoderDecoder
    from encircle.frontend.decoder.input_roles import InputRoles
    from encircle.frontend.decoder.text_inputs import TextInputs

Source = StrPath | onnx.ModelProto
_LARGEST_CONTEXT = 32768
"""The masks are proven for every length of the past, which takes time by the square of this."""


@dataclass
class Entry:
    name: str | None
    """A plain model has none, and is written under the default signature."""
    run: Run
    """It holds this entry's own options and notes."""
    model: Model
    graph: Graph | None
    """The route onnx-tf has none."""
    is_verified: bool = True
    """A decoder's prefill steps and its encoder are verified through its decode step."""
    shared_weights: "SharedWeights | None" = None
    """The entries of one file have the same one, if their weights are rounded."""
    labels: list[str] | None = None
    labelled: str | None = None
    """The file's labels name the classes of this output."""
    parts: "EncoderDecoder | None" = None
    """The entries of an encoder-decoder are made of all these models."""
    needs_check: bool = False
    """Its weights are rounded without samples, so the file is verified even without --verify."""

    @property
    def signature(self) -> str:
        return self.name or SIGNATURE


def entries_of(run: Run, source: Source | Model, target: Target) -> list[Entry]:
    """Read and lower the sources."""
    if run.options.context is not None:
        _check_context(run.options.context, run.options)
        if is_folder(source):
            return _encoder_decoder_entries(run, source, target, run.options.context)
        return _decoder_entries(run, source, target, run.options.context)
    if is_folder(source) and os.path.exists(os.path.join(source, "encoder_model.onnx")):
        raise OptionError(f"{source} is the folder of an encoder-decoder, which needs --context")
    if not run.options.signatures:
        return [_entry(None, run, source, target)]
    _check_signatures(run.options.signatures, target)
    entries: list[Entry] = []
    for name, own in run.options.signatures.items():
        run.log(f"signature {name}")
        with naming_the_signature(name):
            fuses = run.options.fuse_lstm and not entries  # An app cannot rely on resetting a later signature's state.
            own_run = run.for_signature(name, replace(_with_own(run.options, own), fuse_lstm=fuses))
            entries.append(_entry(name, own_run, own.get("source", source), target))
    _leave_out_entries_without_image(entries)
    if run.options.rounds_weights:
        _share_weights(entries)
    return entries


@contextmanager
def naming_the_signature(name: str | None) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        error.signature = name
        raise


def _entry(name: str | None, run: Run, source: Source | Model, target: Target) -> Entry:
    model = _read(run, source, target)
    if run.options.route == "onnx-tf":
        return Entry(name, run, model, None)
    with run.stage("lower"), suggesting_flags(model):
        return Entry(name, run, model, _lowered(model, run.options, target))


def lower_again(entry: Entry, model: Model, target: Target) -> None:
    """Give an entry a changed source, and the graph of that."""
    with entry.run.stage("lower"), suggesting_flags(model):
        entry.model, entry.graph = model, _lowered(model, entry.run.options, target)


def _read(run: Run, source: Source | Model, target: Target) -> Model:
    options = run.options
    options.check_needs()
    check_quantization(options, target)
    with run.stage("read"):
        model = prepared(source if isinstance(source, Model) else read(source), options)
        if options.constants and not options.outputs:
            model = without_placeholders(run, model, target)
    return model


def _lowered(model: Model, options: Options, target: Target) -> Graph:
    """Only the lowering knows the trip counts, so a model with loops to unroll for a delegate is lowered twice."""
    lowering = partial(lower, model, fuse_lstm=options.fuse_lstm, float32=options.float32)
    graph = lowering(options.unrolled)
    if more := worth_unrolling(graph, target) - options.unrolled:
        with suppress(UnsupportedError):
            return lowering(options.unrolled | more)
    return graph


def _check_signatures(signatures: Mapping[str, Mapping[str, Any]], target: Target) -> None:
    if len(signatures) > 1 and not target.signatures:
        raise OptionError(f"--signature: target '{target.name}' reads only one model from a file")
    keywords = ["source", *keywords_for(Scope.SIGNATURE)]
    for name, own in signatures.items():
        if not re.fullmatch(r"[\w.-]+", name):
            raise OptionError(f"--signature: a name is made of letters, digits, '_', '.' and '-', unlike {name!r}")
        if unknown := own.keys() - set(keywords):
            raise OptionError(f"signature '{name}' takes {', '.join(keywords)}; not {min(unknown)}")
        check_arguments("convert", own, {"source": Source, **Options.__annotations__}, optional=FLAGS)
    if all("source" in own for own in signatures.values()):
        raise OptionError("every --signature names a model of its own, so none would hold the first model")


def _with_own(common: Options, own: Mapping[str, Any]) -> Options:
    """A signature's sizes, shapes and constants add to the common ones. Its other options replace them."""
    changes = {keyword: value for keyword, value in own.items() if keyword != "source" and value is not None}
    for keyword in changes.keys() & {"input_shapes", "sizes", "constants"}:
        changes[keyword] = {**(getattr(common, keyword) or {}), **changes[keyword]}
    return replace(common, signatures=None, **changes)


def _leave_out_entries_without_image(entries: list[Entry]) -> None:
    """--image-mean holds for the signatures that take the image, such as an encoder beside its text decoder."""
    if not entries[0].run.options.normalization:
        return
    name = entries[0].run.options.image_input
    others = [entry for entry in entries if not (entry.graph and has_image_input(entry.graph, name))]
    if len(others) < len(entries):
        for entry in others:
            entry.run.options = replace(entry.run.options, image_mean=None, image_std=None, input_type=None)
            entry.run.note("--image-mean does not apply: there is no image, or several inputs and no --image-input")


def _share_weights(entries: list[Entry], text_reader: "TextInputs | None" = None, *, is_checked: bool = False) -> None:
    from encircle.driver.quantization_passes import SharedWeights

    shared = SharedWeights(text_reader)
    shared.has_own_text = is_checked
    for entry in entries:
        entry.shared_weights = shared


def _check_context(context: int, options: Options) -> None:
    if not 2 <= context <= _LARGEST_CONTEXT:
        raise OptionError(f"--context takes a number of tokens from 2 to {_LARGEST_CONTEXT}, not {context}")
    if options.calibrates:
        modes = ", ".join(name for name, mode in MODES.items() if not mode.calibrates)
        raise OptionError(f"a decoder with a fixed cache takes --quantize with one of {modes}")


def _refuse_a_bundle(run: Run, lack: str) -> None:
    if run.output.suffix == ".litertlm":
        raise UnsupportedError(f"LiteRT-LM {lack}", hint="write a .tflite with --context, for your own loop")


def _decoder_entries(run: Run, source: Source | Model, target: Target, context: int) -> list[Entry]:
    from encircle.frontend.decoder.input_roles import find_roles
    from encircle.frontend.decoder.merged import branch_of
    from encircle.frontend.decoder.signature import lower_step, step_lengths

    if run.options.data is not None:
        raise OptionError("a decoder with a fixed cache does not take --data")
    model = branch_of(_read(run, source, target), with_past=True)
    entries = []
    with run.stage("lower"):
        ports = find_roles(lower(model, float32=run.options.float32))
        lengths = step_lengths(context) if target.signatures and not ports.reads_one_token else {"decode": 1}
        for name, count in lengths.items():
            is_decode = name == "decode"
            step = lower_step(model, ports, count, context, with_logits=is_decode)
            entries.append(Entry(name, run.for_signature(name, run.options), model, step.graph, is_verified=is_decode))
            if ports.states:
                _refuse_a_bundle(run, f"pads its prompts, which would change the state '{ports.states[0].past}'")
                pairs = [f"{each.name} is '{each.past}' and '{step.presents[each.past]}'" for each in ports.states]
                run.note(f"feed each state back, from zeros: {first_few(pairs)}")
    if ports.reads_one_token:
        _refuse_a_bundle(run, f"needs a prefill, but '{ports.tokens}' takes one token at a time")
    if run.options.rounds_weights:
        _share_weights(entries, None if ports.reads_one_token else _text_reader(run, model, ports, target, context))
    return entries


def _encoder_decoder_entries(run: Run, folder: StrPath, target: Target, context: int) -> list[Entry]:
    from encircle.frontend.decoder.encoding import lower_both

    run.options.check_needs()
    check_quantization(run.options, target)
    with run.stage("read"):
        parts = prepared_encoder_decoder(folder, run.options)
    _refuse_a_bundle(run, "runs no encoder-decoder")
    with run.stage("lower"):
        encode, decode = lower_both(parts, context, float32=run.options.float32)
    entries = [
        Entry("decode", run.for_signature("decode", run.options), parts.later, decode, parts=parts),
        Entry("encode", run.for_signature("encode", run.options), parts.encoder, encode, False, parts=parts),
    ]
    if run.options.rounds_weights:
        entries[0].needs_check = target.runtime != "onert"  # LiteRT, which makes the check, lacks onert's weights.
        _share_weights(entries, is_checked=entries[0].needs_check)
        if not (entries[0].needs_check or run.options.verify):
            run.note(Caution("the weights are rounded to nearest, and only --verify checks them"))
    return entries


def _text_reader(run: Run, model: Model, ports: "InputRoles", target: Target, context: int) -> "TextInputs":
    """Return a step that reads a whole text. It is optimized as the signatures are, so it gets the same weights."""
    from encircle.frontend.decoder.signature import lower_text_reader
    from encircle.quantization.heuristics import OWN_TEXT_LENGTH

    with run.stage("quantize"):
        reader = lower_text_reader(model, ports, min(OWN_TEXT_LENGTH, context - 1))
        for stage, passes in stages_for(reader.graph, Context(run.options, target)):
            if stage == "quantize":
                break
            run_passes(reader.graph, passes)
    return reader
