"""Plans int8 weights with GPTQ, and moves the mean error that is left into each layer's bias."""

import math

from encircle.ir.graph import Graph
from encircle.quantization.calibration.scales import PlannedQParams
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import (
    BIAS_CORRECTION_MIN_WINDOWS,
    GPTQ_INT8_MAX_INPUTS,
    GPTQ_INT8_MIN_WINDOWS,
    GPTQ_INT8_WINDOWS_PER_INPUT,
)
from encircle.quantization.tuning.float_layers import bias_of, is_editable
from encircle.quantization.weights.gptq import as_matrices, fan_in, input_moments, round_layer


def gptq_with_bias_correction(graph: Graph, calib: Calibration) -> bool:
    plan, planned = calib.plan, PlannedQParams(graph, calib.plan, calib)

    def windows_per_sample(inputs: int) -> int:
        in_all = max(GPTQ_INT8_MIN_WINDOWS, GPTQ_INT8_WINDOWS_PER_INPUT * min(inputs, GPTQ_INT8_MAX_INPUTS))
        return math.ceil(in_all / calib.runner.fitting_count)

    layers = [op for op in plan.types if is_editable(op, calib) and op.kind != "TRANSPOSE_CONV"]
    for layer, moments in input_moments(graph, calib.runner, layers, GPTQ_INT8_MAX_INPUTS, windows_per_sample):
        if moments.count < BIAS_CORRECTION_MIN_WINDOWS:
            continue
        rounded = planned.weights(layer)
        # A covariance of fewer windows than inputs would fit only the samples.
        if moments.with_covariance and moments.count >= fan_in(layer):
            rounded = round_layer(layer, rounded, moments.covariance)
        scales = rounded.scales.load()
        errors = as_matrices(layer, layer.inputs[1].array / scales - rounded.codes.load(), moments.window.groups)
        plan.weights[layer] = rounded
        plan.biases[layer] = bias_of(layer) + (errors @ moments.mean.mT).ravel() * scales.ravel()
    return bool(plan.weights)
