"""The stage that quantizes a float file, with its checks before and its notes after."""

import importlib.util
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import NodeProto
from tqdm import tqdm

from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.fields import text
from encircle.errors import OptionError, StageError, UnsupportedError
from encircle.files import writing
from encircle.ir.dtypes import FLOAT16, INT8, INT16
from encircle.ir.graph import Graph, Op
from encircle.onnx_tools.graph.infer import dims_of
from encircle.onnx_tools.graph.walk import all_nodes, real_inputs
from encircle.onnx_tools.model import Model
from encircle.pipeline.options import Options
from encircle.pipeline.run import Run, logger
from encircle.quantization.index_arithmetic import delicate_places
from encircle.quantization.job import ACTIVATION_BITS, SAMPLE_DONE, Job
from encircle.quantization.nodes import Place, StoredOperator, operators_of, places_named
from encircle.quantization.notes import float_note, range_note
from encircle.runtimes.samples import Input, check_source, read_samples
from encircle.runtimes.selection import litert_for
from encircle.targets.target import Target


def check_quantization(options: Options, target: Target) -> None:
    """Refuse what cannot work, before the model is read."""
    mode = options.quantize
    calibrated = mode in ACTIVATION_BITS
    if not calibrated and (options.calibration is not None or options.integer_io):
        raise OptionError("--calibration and --integer-io need --quantize int8 or int16x8")
    if options.keep_float and (not mode or options.route != "direct"):
        raise OptionError("--keep-float needs --quantize, and --route direct, which keeps the names of nodes")
    if calibrated and options.calibration is None:
        raise OptionError(f"--quantize {mode} needs --calibration: real inputs, from which the scales are measured")
    if calibrated:
        check_source(options.calibration, "--calibration")
    if mode and not _takes_mode(target, mode):
        raise UnsupportedError(f"target {target.name} has no kernels for --quantize {mode}")
    if mode and not importlib.util.find_spec("litert_quantizer"):
        raise StageError("--quantize needs litert-quantizer: pip install 'encircle[quantize]'")


def _takes_mode(target: Target, mode: str) -> bool:
    if mode == "float16":
        return target.takes_quantized("DEQUANTIZE", FLOAT16)
    if mode == "dynamic-int8":
        return target.runtime == "litert"  # the others have no kernels for float inputs with integer weights
    return target.takes_quantized("QUANTIZE", INT8 if mode == "int8" else INT16)


def quantize_file(run: Run, model: Model, graph: Graph | None, tflite: Path, target: Target) -> Path:
    options, mode = run.options, run.options.quantize
    assert mode
    nodes = all_nodes(model.proto.graph)
    if quantized := next((node for node in nodes if _is_quantized(node.op_type)), None):
        raise OptionError(f"the model is quantized already (it has {quantized.op_type}); convert it without --quantize")
    operators = operators_of(tflite)
    written = zip(operators, graph.all_ops(), strict=True) if graph and options.route == "direct" else ()
    ops = {place: op for operator, op in written for place in operator.places}
    asked = places_named(options.keep_float, ops, nodes)
    lacking = {place for each in operators if not _has_kernel(each, mode, target) for place in each.places}
    if mode in ACTIVATION_BITS:
        lacking |= delicate_places(ops)
    samples = _gather_samples(run, model, tflite)
    job = Job(tflite, run.scratch, mode, options.integer_io, asked | lacking, samples, litert_for(target).xnnpack)

    with writing(run.scratch):
        command = [sys.executable, "-P", "-m", "encircle.quantization", str(job.save())]
    with _progress("calibrating", len(job.samples)) as bar:
        run.run_child("quantize", command, lambda line: bar.update(line.count(SAMPLE_DONE)))
    if mode in ACTIVATION_BITS:
        unasked = [each for each in operators_of(job.result) if asked.isdisjoint(each.places)]
        _note_floats(run, [each for each in unasked if each.computes_floats], ops)
        _warn_of_ranges(run, job, operators, ops, nodes)
    return job.result


def _is_quantized(op_type: str) -> bool:
    return op_type.startswith("QLinear") or op_type.endswith(("uantizeLinear", "Integer", "QGemm"))


def _has_kernel(operator: StoredOperator, mode: str, target: Target) -> bool:
    if mode not in ACTIVATION_BITS:
        return operator.has_float_weights
    # Calibration does not see into loops and branches.
    return not operator.subgraph and target.takes_quantized(operator.kind, INT8 if mode == "int8" else INT16)


def _gather_samples(run: Run, model: Model, tflite: Path) -> list[Path]:
    """Save each sample in the scratch folder, so that bad data is refused before the slow part."""
    if run.options.calibration is None:
        return []
    asked, inputs, moved = run.options.channels_last, [], set()
    for declared, written in zip(real_inputs(model.proto.graph), describe(tflite)["inputs"], strict=True):
        dims = dims_of(declared.type) or ()
        inputs.append(Input(declared.name, np.dtype(written["type"]), dims))
        if asked and len(dims) in (4, 5) if isinstance(asked, bool) else declared.name in asked:
            moved.add(declared.name)
    paths: list[Path] = []
    with run.stage("samples"):
        for sample in read_samples(run.options.calibration, inputs, calibrating=True):
            arrays = (np.moveaxis(array, 1, -1) if name in moved else array for name, array in sample.items())
            paths.append(run.scratch / f"sample-{len(paths)}.npz")
            with writing(paths[-1]):
                np.savez(paths[-1], *(np.array(array, order="C") for array in arrays))
    return paths


def _progress(title: str, total: int) -> tqdm:
    shown = total and logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    return tqdm(desc=title, total=total, unit="sample", leave=False, disable=not shown)


def _note_floats(run: Run, floats: Sequence[StoredOperator], ops: Mapping[Place, Op]) -> None:
    if floats:
        run.note(float_note((each.kind, each.label(ops)) for each in floats))
    if any(each.subgraph for each in floats):
        run.note("loops and branches stay in float; --unroll removes the loops")


def _warn_of_ranges(
    run: Run, job: Job, operators: Sequence[StoredOperator], ops: Mapping[Place, Op], nodes: Sequence[NodeProto]
) -> None:
    ranges = json.loads(job.ranges.read_text())
    for declared in describe(job.source)["inputs"]:
        if ranges.get(declared["name"]) == [0, 0]:
            run.note(
                f"input '{declared['name']}' is 0 in all of the calibration data, so its scale fits no other value"
            )
    parts_by_result = {node.output[0]: list(node.input) for node in nodes if node.op_type == "Concat"}
    for join in operators:
        if join.kind == "CONCATENATION" and job.kept.isdisjoint(join.places):
            names, op = [text(tensor.name) for tensor in join.inputs], ops.get(join.places[0])
            widths = [max(ranges[name][1], 0) - min(ranges[name][0], 0) for name in names if name in ranges]
            parts = parts_by_result.get(op.origin.output) if op else names
            if parts and (warning := range_note(join.label(ops), parts, widths, ACTIVATION_BITS[job.mode])):
                run.note(warning)
