"""Applies the options that change the source before it is lowered, and suggests them in refusals."""

import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from encircle.driver.annotation import annotate
from encircle.driver.run import Run
from encircle.errors import OptionError, UnsupportedError
from encircle.files import StrPath
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.editing import keep
from encircle.frontend.onnx.fixed_inputs import flags_that_fix
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import is_op, real_inputs
from encircle.ir import Origin
from encircle.options import Options
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.micro import empty_tensors

if TYPE_CHECKING:
    from encircle.frontend.decoder.encoder_decoder import EncoderDecoder


def prepared(model: Model, options: Options) -> Model:
    """Return the model with its sizes fixed, its cut made and its functions inlined."""
    given = options.definitions or ()
    return prepare(
        model,
        input_shapes=options.input_shapes,
        sizes=options.sizes,
        constants=options.constants,
        inputs=options.inputs,
        outputs=options.outputs,
        definitions=list(given) if isinstance(given, Collection) and not isinstance(given, str) else [given],
        keep_custom=options.keep_custom or (),
        annotate=annotate,
    )


def is_folder(source: object) -> TypeGuard[StrPath]:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def prepared_encoder_decoder(folder: StrPath, options: Options) -> "EncoderDecoder":
    """Return the models in optimum's folder. The sizes and constants of `options` are those of the encoder."""
    from encircle.frontend.decoder.encoder_decoder import read_encoder_decoder

    if options.inputs or options.outputs:
        raise OptionError("an encoder-decoder's folder takes neither --inputs nor --outputs")
    for_decoders = replace(options, input_shapes=None, sizes=None, constants=None)
    return read_encoder_decoder(
        Path(folder), partial(prepared, options=options), partial(prepared, options=for_decoders)
    )


def check_quantization(options: Options, target: Target) -> None:
    """Refuse, before the model is read, calibration data that is missing and a mode that the target lacks."""
    if options.calibration is not None:
        from encircle.runtimes.samples import check_source

        check_source(options.calibration, "--calibration")
    if options.mode:
        from encircle.quantization.weights.modes import takes_mode

        if not takes_mode(target, options.mode):
            raise UnsupportedError(f"target {target.name} has no kernels for --quantize {options.quantize}")


def without_placeholders(run: Run, model: Model, target: Target) -> Model:
    """Drop the outputs that --constant makes always empty, as in a merged decoder, for targets that fail on them."""
    if target.tensors.open_sizes and empty_tensors.__name__ not in target.workarounds:
        return model
    with suggesting_flags(model):
        graph = lower(model, run.options.unrolled)
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    empty = [name for name, value in outputs.items() if value.constant and value.size == 0]
    if not 0 < len(empty) < len(outputs):
        return model
    run.note(f"with --constant these outputs are always empty, so they are left out: {', '.join(empty)}")
    model = model.edit()
    keep(model.proto.graph.output, lambda value: value.name not in empty)
    return model


@contextmanager
def suggesting_flags(model: Model) -> Iterator[None]:
    """Spell out the advice to fix sizes in the fewest flags, and name an input that only picks a branch."""
    try:
        yield
    except UnsupportedError as error:
        graph = model.proto.graph
        if error.size_flags:
            error.size_flags = flags_that_fix(graph) or error.size_flags
        inputs = {value.name for value in real_inputs(graph)}
        switches = [name for node in graph.node if is_op(node, "If") for name in node.input if name in inputs]
        is_in_branch = any(isinstance(node, Origin) and node.op_type == "If" for node in error.nodes)
        if switches and (error.size_flags or is_in_branch):
            error.hints.append(f"--constant {shlex.quote(switches[0])}=true (or false) keeps one branch")
        raise
