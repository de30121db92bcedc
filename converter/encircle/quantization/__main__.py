"""Runs litert-quantizer on a `Job`. It is a process of its own, as the quantizer's runtime prints and may crash."""

import copy
import json
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from litert_quantizer import Quantizer, calibrator, qtyping, recipe_manager
from litert_quantizer.algorithm_manager import AlgorithmName
from litert_quantizer.utils import qsv_utils

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.container import Blob
from encircle.backends.flatbuffer.fields import text, vector
from encircle.backends.flatbuffer.schema import TFLITE, Table
from encircle.ir.dtypes import Array
from encircle.quantization.disguise import KEPT, STAND_INS, WEIGHT_STAND_INS, Disguise
from encircle.quantization.job import ACTIVATION_BITS, SAMPLE_DONE, Job
from encircle.quantization.output_copies import Exits
from encircle.quantization.ranges import Ranges, make_room_for_biases, widen_narrow_results

_ALL = qtyping.TFLOperationName.ALL_SUPPORTED
_EDGES = (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT)


def main(job: Job) -> None:
    _, model, buffers = container.read(job.source, whole=True)
    disguise = Disguise(model, job.kept)
    ranges = None
    if job.mode in ACTIVATION_BITS:
        ranges = _calibrate(job, model, buffers)
        seen = {disguise.true_name(alias): [span["min"].item(), span["max"].item()] for alias, span in ranges.items()}
        job.ranges.write_text(json.dumps(seen))
        widen_narrow_results(ranges, model)
        make_room_for_biases(ranges, model, buffers, ACTIVATION_BITS[job.mode])
    disguise.put_on(model, STAND_INS if job.mode in ACTIVATION_BITS else WEIGHT_STAND_INS)
    exits = Exits(model, in_float=not job.integer_io)

    quantizer = Quantizer(_write(job.folder / "disguised.tflite", model, buffers), _recipe(job))
    quantizer._ensure_model_qsv_sufficient = lambda ranges: None  # it loads the model, which a disguise may prevent
    raw = job.folder / "raw.tflite"
    quantizer.quantize(ranges, enable_progress_bar=False, enable_progress_report=False).export_model(raw)
    _, model, buffers = container.read(raw, whole=True)
    exits.remove(model)
    disguise.take_off(model)
    _choose_general_kernels(model)
    _check_halves(model, buffers)
    _write(job.result, model, buffers)
    _try_out(job)


def _recipe(job: Job) -> Any:
    recipe = recipe_manager.RecipeManager()
    if job.mode == "float16":
        recipe.add_weight_only_config(".*", _ALL, 16, qtyping.QuantGranularity.TENSORWISE, AlgorithmName.FLOAT_CASTING)
    elif job.mode == "dynamic-int8":
        recipe.add_dynamic_config(".*", _ALL, 8)
        recipe.add_weight_only_config(".+", qtyping.TFLOperationName.EMBEDDING_LOOKUP, 8)
    else:
        recipe.add_static_config(".*", _ALL, ACTIVATION_BITS[job.mode], 8)
    recipe.add_quantization_config(f"^{KEPT}", _ALL, algorithm_key=AlgorithmName.NO_QUANTIZE)
    # Later entries win. The main graph's edges are chosen whatever stays in float beside them.
    for edge in _EDGES:
        recipe.add_quantization_config("^", edge, algorithm_key=AlgorithmName.NO_QUANTIZE)
        if job.integer_io:
            recipe.add_static_config("^[a-z]+0_", edge, ACTIVATION_BITS[job.mode], 8)
    return recipe.get_quantization_recipe()


def _calibrate(job: Job, model: Table, buffers: Sequence[Blob | None]) -> Ranges:
    """The extremes over all samples: the quantizer's default, a moving average, clips and favours the first one."""
    exposed, main = copy.copy(model), copy.copy(model.subgraphs[0])
    exposed.subgraphs = [main, *model.subgraphs[1:]]
    # It measures around only those operators that it knows, so every result is made an output.
    results = [index for operator in main.operators or () for index in vector(operator.outputs)]
    main.outputs = list(dict.fromkeys([*vector(main.outputs), *results]))
    # It prepares the model at the declared sizes, where open ones are 1, which a window may not fit.
    main.tensors = list(map(copy.copy, main.tensors))
    for index, array in zip(vector(main.inputs), _load(job.samples[0]), strict=True):
        main.tensors[index].shape = list(array.shape)
    measuring = calibrator.Calibrator(
        str(_write(job.folder / "exposed.tflite", exposed, buffers)),
        num_threads=os.cpu_count(),
        qsv_update_func=qsv_utils.min_max_update,
    )
    edges = recipe_manager.RecipeManager()
    for edge in _EDGES:
        edges.add_static_config(".*", edge, 8, 8)
    signature = model.signatureDefs[0]
    keys = {entry.tensorIndex: text(entry.name) for entry in signature.inputs}
    for path in job.samples:
        feeds = {keys[index]: array for index, array in zip(vector(main.inputs), _load(path), strict=True)}
        measuring.calibrate({text(signature.signatureKey): [feeds]}, edges)
        print(SAMPLE_DONE)
    floats = {text(tensor.name) for tensor in main.tensors if TFLITE.name("TensorType", tensor.type) == "FLOAT32"}
    # A scale without axes also fits a constant of another rank that has to share it.
    return {
        name: {end: np.squeeze(span[end]) for end in ("min", "max")}
        for name, span in measuring.get_model_qsvs().items()
        if name in floats
    }


def _choose_general_kernels(model: Table) -> None:
    """By default, int16 ADD and SUB on scales that are powers of two take a kernel that fails on most of them."""
    main = model.subgraphs[0]
    for operator in main.operators or ():
        is_int16 = TFLITE.name("TensorType", main.tensors[operator.outputs[0]].type) == "INT16"
        if is_int16 and hasattr(operator.builtinOptions, "potScaleInt16"):
            operator.builtinOptions.potScaleInt16 = False


def _check_halves(model: Table, buffers: Sequence[Blob | None]) -> None:
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        blob = buffers[tensor.buffer] if TFLITE.name("TensorType", tensor.type) == "FLOAT16" else None
        if blob and np.isinf(blob.load().view(np.float16)).any():
            raise OverflowError(f"'{text(tensor.name)}' has weights beyond float16; name its node in --keep-float")


def _try_out(job: Job) -> None:
    """Many kernels check their types only when they run."""
    sample = _load(job.samples[0]) if job.samples else None
    try:
        _run(job.result, sample, job.xnnpack)
    except (RuntimeError, ValueError) as error:
        if sample is None and not _runs(job.source, job.xnnpack):
            return  # without data, sizes and indices are guesses that the float model refuses too
        raise RuntimeError(f"the quantized model does not run: {' '.join(str(error).split())}") from error


def _runs(path: Path, xnnpack: bool) -> bool:
    try:
        _run(path, None, xnnpack)
    except (RuntimeError, ValueError):
        return False
    return True


def _run(path: Path, sample: list[Array] | None, xnnpack: bool) -> None:
    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
    slots = interpreter.get_input_details()
    feeds = sample or [np.zeros(slot["shape"]) for slot in slots]
    for slot, array in zip(slots, feeds, strict=True):
        interpreter.resize_tensor_input(slot["index"], array.shape)
    interpreter.allocate_tensors()
    for slot, array in zip(slots, feeds, strict=True):
        interpreter.set_tensor(slot["index"], array.astype(slot["dtype"], order="C"))
    interpreter.invoke()


def _load(path: Path) -> list[Array]:
    with np.load(path) as arrays:
        return list(arrays.values())


def _write(path: Path, model: Table, buffers: Sequence[Blob | None]) -> Path:
    with path.open("wb") as file:
        container.write(file, TFLITE, model, buffers)
    return path


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))
