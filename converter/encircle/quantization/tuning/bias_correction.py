"""Plans int8 weights with GPTQ, and moves the mean error that is left into each layer's bias."""

import math

from encircle.ir import Graph
from encircle.quantization import heuristics
from encircle.quantization.calibration.scales import PlannedQParams
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.tuning.float_layers import bias_of, is_editable
from encircle.quantization.weights.gptq import as_matrices, fan_in, input_moments, round_layer


def gptq_with_bias_correction(graph: Graph, calib: Calibration) -> bool:
    plan, planned, max_inputs = calib.plan, PlannedQParams(graph, calib.plan, calib), heuristics.GPTQ_INT8_MAX_INPUTS

    def windows_per_sample(inputs: int) -> int:
        needed = heuristics.GPTQ_INT8_WINDOWS_PER_INPUT * min(inputs, max_inputs)
        return math.ceil(max(needed, heuristics.GPTQ_INT8_MIN_WINDOWS) / calib.runner.fitting_count)

    layers = [op for op in plan.types if is_editable(op, calib) and op.kind != "TRANSPOSE_CONV"]
    for layer, moments in input_moments(graph, calib.runner, layers, max_inputs, windows_per_sample):
        if moments.count < heuristics.BIAS_CORRECTION_MIN_WINDOWS:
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
