"""The stage that quantizes a float file, with its checks before and its notes after."""

import importlib.util
import sys
from pathlib import Path

from encircle.errors import OptionError, StageError, UnsupportedError
from encircle.files import writing
from encircle.ir.dtypes import FLOAT16, INT8, INT16
from encircle.ir.graph import Graph
from encircle.onnx_tools.graph.walk import all_nodes
from encircle.onnx_tools.model import Model
from encircle.pipeline.options import Options
from encircle.pipeline.run import Run
from encircle.quantization.job import Job
from encircle.quantization.kept import nodes_named
from encircle.quantization.nodes import operators_of
from encircle.runtimes.samples import check_source
from encircle.runtimes.selection import litert_for
from encircle.targets.target import Target


def check_quantization(options: Options, target: Target) -> None:
    """Refuse what cannot work, before the model is read."""
    mode = options.quantize
    calibrated = options.calibrates
    if not calibrated and options.calibration is not None:
        raise OptionError("--calibration needs --quantize int8 or int16x8")
    if options.keep_float and (not mode or options.route != "direct"):
        raise OptionError("--keep-float needs --quantize, and --route direct, which keeps the names of nodes")
    if calibrated and options.calibration is None:
        raise OptionError(f"--quantize {mode} needs --calibration: real inputs, from which the scales are measured")
    if calibrated:
        check_source(options.calibration, "--calibration")
    if mode and not _takes_mode(target, mode):
        raise UnsupportedError(f"target {target.name} has no kernels for --quantize {mode}")
    if mode and not calibrated and not importlib.util.find_spec("litert_quantizer"):
        raise StageError("--quantize needs litert-quantizer: pip install 'encircle[quantize]'")


def _takes_mode(target: Target, mode: str) -> bool:
    if mode == "float16":
        return target.takes_quantized("DEQUANTIZE", FLOAT16)
    if mode == "int4":
        return False
    if mode == "dynamic-int8":
        return target.runtime == "litert"  # the others have no kernels for float inputs with integer weights
    return target.host.takes_quantized("DEQUANTIZE", INT16 if mode == "int16x8" else INT8)


def quantize_file(run: Run, model: Model, graph: Graph | None, tflite: Path, target: Target) -> Path:
    options, mode = run.options, run.options.quantize
    assert mode
    nodes = all_nodes(model.proto.graph)
    if quantized := next((node for node in nodes if _is_quantized(node.op_type)), None):
        raise OptionError(f"the model is quantized already (it has {quantized.op_type}); convert it without --quantize")
    operators = operators_of(tflite)
    written = zip(operators, graph.all_ops(), strict=True) if graph and options.route == "direct" else ()
    ops = {place: op for operator, op in written for place in operator.places}
    kept = nodes_named(options.keep_float, graph, nodes) if graph else ()
    asked = {place for place, op in ops.items() if op.origin in kept}
    lacking = {place for each in operators if not each.has_float_weights for place in each.places}
    job = Job(tflite, run.scratch, mode, False, asked | lacking, [], litert_for(target).xnnpack)
    with writing(run.scratch):
        command = [sys.executable, "-P", "-m", "encircle.quantization", str(job.save())]
    run.run_child("quantize", command)
    return job.result


def _is_quantized(op_type: str) -> bool:
    return op_type.startswith("QLinear") or op_type.endswith(("uantizeLinear", "Integer", "QGemm"))
