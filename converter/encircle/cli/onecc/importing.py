"""Runs `one-import-onnx`: turns its flags into a conversion, keeps its working files, and calls the extension."""

import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.encode import schema_of
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.backends.flatbuffer.transcode import rewrite_as
from encircle.cli.onecc.flags import CONVERSION_SWITCHES, OWN_SWITCHES, Shapes, parse_shapes, single_batches
from encircle.cli.onecc.installation import EXTENSION, find_extension, is_ours
from encircle.cli.onecc.messages import complain
from encircle.driver.boundary import enter_named_files, only_refusals
from encircle.driver.convert import run_conversion
from encircle.driver.formats import FORMATS, target_for
from encircle.driver.run import Run, start_run
from encircle.driver.tensorflow_routes import intermediate
from encircle.errors import InternalError, UnsupportedError, VerificationError
from encircle.files import claim, note_read
from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.legalize.legalizer import legalized
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read, read_existing
from encircle.frontend.onnx.saving import save
from encircle.frontend.onnx.shape_inference import forget_sizes
from encircle.frontend.onnx.walk import real_inputs
from encircle.options import Options
from encircle.runtimes.process import StageExitError
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.one import constant_matrices
from encircle.version import __version__

_PRODUCER = "encircle one-import-onnx"


def import_onnx(arguments: Namespace) -> None:
    source, output = Path(arguments.input_path), Path(arguments.output_path)
    if output.is_symlink():
        output = output.resolve()  # The log goes beside the real file.
    target = target_for(".circle", arguments.target)
    is_quantized = arguments.quantize or arguments.integer_io or target.conventions
    extension = None if arguments.disable_ext or is_quantized else find_extension()  # It would write floats.
    note_read(*filter(None, [arguments.config, extension]))
    enter_named_files({"source": source, "output": output, "calibration": arguments.calibration or None})
    options = Options(
        route=arguments.route or "direct",
        unroll_rnn=bool(arguments.unroll_rnn),
        unroll_lstm=bool(arguments.unroll_lstm),
        unfold_batch_matmul=bool(arguments.unfold_batch_matmul),
        int32=bool(arguments.int32),
        float32=bool(arguments.float32),
        quantize=arguments.quantize or None,
        calibration=arguments.calibration or None,
        min_decibels=arguments.min_decibels,
        integer_io=bool(arguments.integer_io),
        save_intermediate=bool(arguments.save_intermediate),
    )
    with start_run(output, options) as run:
        model = _with_shapes(read(source), arguments)
        _check_names(
            run, "--input_arrays", arguments.input_arrays, [each.name for each in real_inputs(model.proto.graph)]
        )
        _check_names(run, "--output_arrays", arguments.output_arrays, [each.name for each in model.proto.graph.output])
        if arguments.force_ext and extension:
            _run_extension(run, extension, model, arguments)
            return
        if arguments.force_ext and is_quantized:
            _warn(run, f"--force_ext: {EXTENSION} does not quantize, so this command converts by itself")
        elif arguments.force_ext:
            _warn(run, f"--force_ext: there is no executable {EXTENSION} beside this command, so it converts by itself")
        try:
            with only_refusals():
                _convert(run, model, target, arguments)
        except (InternalError, UnsupportedError, VerificationError, StageExitError) as error:
            if extension is None or is_ours(extension):
                raise
            _warn(run, f"{error}; trying {extension}")
            _run_extension(run, extension, model, arguments)


def _with_shapes(model: Model, arguments: Namespace) -> Model:
    shapes = parse_shapes("--input_shapes", arguments.input_shapes or "", real_inputs(model.proto.graph))
    model = prepare(model, input_shapes=shapes)
    if arguments.dynamic_batch_to_single_batch:
        model = model.edit()
        single_batches(real_inputs(model.proto.graph))
        forget_sizes(model.proto)
    return model


def _convert(run: Run, model: Model, target: Target, arguments: Namespace) -> None:
    expected = parse_shapes("--output_shapes", arguments.output_shapes or "", model.proto.graph.output)
    if not arguments.experimental_disable_batchmatmul_unfold:
        target = replace(target, workarounds=(*target.workarounds, constant_matrices.__name__))
    elif target.conventions:
        others = tuple(name for name in target.workarounds if name != constant_matrices.__name__)
        target = replace(target, workarounds=others)
    if arguments.keep_io_order and arguments.save_intermediate:
        _save_legalized(run, model, arguments)
    tflite = None if target.conventions else intermediate(run, ".tflite")  # TFLite cannot hold such a model.
    warnings = len(run.notes)
    run_conversion(run, model, target, FORMATS[".circle"])
    for note in run.notes[warnings:]:
        print(f"note: {note}")
    if tflite and run.options.is_direct:
        rewrite_as(run.output, tflite, TFLITE, schema_of(target))
    if expected:
        _check_shapes(run, expected, describe(run.output, schema_of(target))["outputs"])


def _run_extension(run: Run, extension: Path, model: Model, arguments: Namespace) -> None:
    switches = OWN_SWITCHES if is_ours(extension) else CONVERSION_SWITCHES
    flags = [f"--{name}" for name in switches if getattr(arguments, name)]
    copy = _save_legalized(run, model, arguments)
    run.run_child(EXTENSION, [extension, *flags, copy.absolute(), run.output.absolute()], relay=print)


def _save_legalized(run: Run, model: Model, arguments: Namespace) -> Path:
    folder = run.output.parent if arguments.save_intermediate else run.scratch
    copy = legalized(model, unrolled=run.options.unrolled, keep_io_order=bool(arguments.keep_io_order))
    copy = copy.edit()
    copy.proto.producer_name, copy.proto.producer_version = _PRODUCER, __version__
    path = folder / f"{Path(arguments.input_path).stem}~.onnx"
    claim(path, "the legalized copy", _is_legalized_copy)
    return save(copy, path)[0]


def _is_legalized_copy(path: Path) -> bool:
    """A copy of release 0.1.0 names no producer of its own, but has the numbered outputs of --keep_io_order."""
    proto = read_existing(path)
    is_numbered = [re.match(r"\d{4}_", value.name) for value in proto.graph.output]
    return proto.producer_name == _PRODUCER or (bool(is_numbered) and all(is_numbered))


def _check_names(run: Run, flag: str, given: str | None, names: list[str]) -> None:
    if given and {name.strip() for name in given.split(",")} != set(names):
        _warn(run, f"{flag} {given} differs from the model's {','.join(names)}; the graph is not cut")


def _check_shapes(run: Run, expected: Shapes, outputs: list[dict[str, str]]) -> None:
    for output in outputs:
        name, shape = output["name"], output["shape"]
        if expected.get(name, shape) != shape:
            _warn(run, f"--output_shapes: with these inputs {name} has the shape {shape}, not {expected[name]}")


def _warn(run: Run, text: str) -> None:
    complain("warning", text)
    run.note(text)
