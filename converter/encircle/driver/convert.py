"""The way of a model from its source to the output, on each route."""

import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from encircle.backends.flatbuffer.encode import schema_of, write_graph
from encircle.backends.flatbuffer.metadata import append_files
from encircle.driver.boundary import public
from encircle.driver.conclusion import conclude
from encircle.driver.file_metadata import Extras, extras_of, read_labels
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.graphs import build_graph
from encircle.driver.named_files import refuse_other_format
from encircle.driver.preparation import prepared, suggesting_flags, with_custom_operators, without_placeholders
from encircle.driver.run import Run, start_run
from encircle.errors import OptionError
from encircle.files import StrPath, draft_of, filling
from encircle.frontend.onnx.functions import Definition
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read
from encircle.ir.graph import Graph
from encircle.options import BUNDLE, Options, Samples
from encircle.quantization.weights.modes import without_weight_forms
from encircle.report.publishing import check_reports
from encircle.report.report import Report
from encircle.targets.spec.target import DEFAULTS, Target, load_target

Source = StrPath | onnx.ModelProto


@public
def convert(
    source: Source,
    output: StrPath,
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    sizes: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    definitions: Definition | Sequence[Definition] = (),
    keep_custom: Sequence[str] = (),
    signatures: Mapping[str, Mapping[str, Any]] | None = None,
    context: int | None = None,
    tokenizer: StrPath | None = None,
    route: str = "direct",
    target: StrPath | None = None,
    circle_schema: str | None = None,
    unroll: bool = False,
    unroll_rnn: bool = False,
    unroll_lstm: bool = False,
    unroll_gru: bool = False,
    fuse_lstm: bool = False,
    unfold_batch_matmul: bool = False,
    int32: bool = False,
    float32: bool = False,
    channels_last: bool | Sequence[str] = False,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    image_mean: float | Sequence[float] | None = None,
    image_std: float | Sequence[float] | None = None,
    image_input: str | None = None,
    image_bgr: bool = False,
    letterbox: bool = False,
    labels: StrPath | None = None,
    pad_outputs: bool = False,
    quantize: str | None = None,
    calibration: Samples | None = None,
    min_decibels: float | None = None,
    integer_io: bool = False,
    input_type: str | None = None,
    output_type: str | None = None,
    per_tensor: bool = False,
    states: Mapping[str, str] | None = None,
    keep_float: Sequence[str] = (),
    verify: bool = False,
    outputs_only: bool = False,
    data: Samples | None = None,
    report: StrPath | Sequence[StrPath] | None = None,
    save_intermediate: bool = False,
) -> Report:
    """Convert an ONNX model to the format that `output` ends in: .circle, .tflite, .litertlm, .cc or .savedmodel.

    The keywords are the flags of `encircle convert`. Every refusal is a `ConversionError`, and leaves an existing
    output as it was.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("source", "output")}
    output, options = Path(output), Options(**keywords)
    with start_run(output, options) as run:
        consumer = load_target(options.target, output.suffix, options.circle_schema)
        if output.suffix not in DEFAULTS:
            refuse_other_format(output)
        check_reports(options.report)
        return run_conversion(run, source, consumer)


def run_conversion(run: Run, source: Source | Model, target: Target) -> Report:
    options = run.options
    _log_setting(run, source, target)
    if options.route != "direct" and _sets_scales(options):
        run.note(f"--route {options.route} would lose the scales, so the model took the direct route")
        options = run.options = replace(options, route="direct")
    if options.route != "direct" or run.output.suffix == ".savedmodel":
        target = without_weight_forms(target)
    if options.keep_custom:
        target = with_custom_operators(target, options, run.output)
    if options.tokenizer is not None and run.output.suffix != BUNDLE:
        raise OptionError(f"--tokenizer is for an output that ends in {BUNDLE}")
    if options.context is not None or run.output.suffix == BUNDLE:
        from encircle.driver.decoders import convert_decoder

        return convert_decoder(run, source, target)
    if options.signatures:
        from encircle.driver.signatures import convert_signatures

        return convert_signatures(run, source, target)
    labels = None if options.labels is None else read_labels(Path(options.labels))
    model, graph = read_and_build(run, source, target)
    if run.output.suffix == ".savedmodel":
        return _export(run, model, graph, target)
    extras = extras_of(run, model, graph, labels)
    if run.output.suffix == ".cc":
        return _write_c_files(run, model, graph, target, extras)
    with draft_of(run.output) as draft:
        _write(run, model, graph, target, draft, extras)
        return conclude(run, model, graph, draft, target)


def read_and_build(run: Run, source: Source | Model, target: Target) -> tuple[Model, Graph | None]:
    """The source as it was asked for, and its finished graph unless the route has none."""
    model = read_source(run, source, target)
    with collector_paused(), suggesting_flags(model):
        return model, None if run.options.route == "onnx-tf" else build_graph(run, model, target)


def read_source(run: Run, source: Source | Model, target: Target) -> Model:
    options = run.options
    if options.quantize or options.calibration is not None or options.states or options.keep_float:
        from encircle.driver.quantize import check_quantization

        check_quantization(options, target)
    with run.stage("read"):
        model = prepared(source if isinstance(source, Model) else read(source), options)
        if options.constants and not options.outputs:
            model = without_placeholders(run, model, target)
    return model


def _sets_scales(options: Options) -> bool:
    return bool(options.quantize or options.per_tensor or options.states) or set(options.edge_types) != {"float32"}


def _export(run: Run, model: Model, graph: Graph | None, target: Target) -> Report:
    from encircle.driver.tensorflow_routes import export_saved_model

    if run.options.fuse_lstm:
        raise OptionError("--fuse-lstm needs a .tflite, .cc or .circle output")
    if graph is None or _sets_scales(run.options) or run.options.verify or run.options.labels:
        raise OptionError(
            "a .savedmodel output takes none of --route onnx-tf, --verify, --labels, --quantize and its flags"
        )
    export_saved_model(run, graph, run.output)
    return conclude(run, model, graph, run.output, target)


def _write_c_files(run: Run, model: Model, graph: Graph | None, target: Target, extras: Extras) -> Report:
    from encircle.driver.c_files import c_files

    draft = run.scratch / "embedded.tflite"
    with c_files(run.output) as write:
        _write(run, model, graph, target, draft, extras)
        report = conclude(run, model, graph, draft, target)
        write(draft, report.to_dict()["result"]["arena_bytes"])
    return report


def _write(run: Run, model: Model, graph: Graph | None, target: Target, draft: Path, extras: Extras) -> None:
    if graph and run.options.route == "direct":
        with run.stage("write"), collector_paused(), filling(draft) as file:
            write_graph(graph, file, schema_of(target), large=target.large_files, metadata=extras.entries)
            append_files(file, extras.files)
        return
    from encircle.driver.rewrite import rewrite_file
    from encircle.driver.tensorflow_routes import through_onnx_tf, through_saved_model

    tflite = through_saved_model(run, graph) if graph else through_onnx_tf(run, model)
    with run.stage("rewrite"), filling(draft) as file:
        rewrite_file(tflite, file, target, extras.entries)
        append_files(file, extras.files)


def _log_setting(run: Run, source: Source | Model, target: Target) -> None:
    packages = [f"{name} {importlib.import_module(name).__version__}" for name in ("onnx", "numpy", "flatbuffers")]
    run.log(", ".join(packages))
    run.log(f"source: {source if isinstance(source, str | os.PathLike) else 'in memory'}")
    run.log(f"output: {run.output}, target {target.name}")
    run.log(f"options: {run.options}")
