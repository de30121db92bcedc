"""Derives the quantization parameters of activations and weights from a plan, within what each kernel takes."""

import math

import numpy as np

from encircle.ir import FLOAT32, INT8, INT16, DType, Graph, Op, Value
from encircle.ir.compact_weights import Codes
from encircle.ir.operators import OPERATORS, Scales
from encircle.ir.operators.elementwise import COMPARISONS
from encircle.ir.quantize_in_float import limits
from encircle.quantization.calibration.state import UNBOUNDED, Calibration, Plan, Range, union
from encircle.quantization.heuristics import INT16_HEADROOM
from encircle.quantization.kernels.availability import has_channel_scales, takes_per_channel
from encircle.quantization.kernels.by_scale_rule import dictated_result, effective_scales, multiplier_limits
from encircle.quantization.qparams import CHANNEL_AXES, QParams, downstream_qparams, float_inputs
from encircle.quantization.weights.rounding import INT8_MAX, int8_scales, to_int8, to_int16

_MULTIPLIER_MARGIN = 2
"""The ratios of scales stay this factor away from the limits of their kernel."""
_TIE = 0.01
"""A constant that lies within this fraction of a scale from a quantized value is meant to equal it."""
_EMPTY_WIDTH = 1e-12
"""A range that is no wider says nothing about its tensor."""
_MAX_QUANTIZED_BIAS = {INT8: 2.0**30, INT16: 2.0**38}
"""A bias may fill half of the accumulator, whose size depends on the type of the activations."""
_MAX_BIAS_OF_INT16_WEIGHTS = 2.0**46
"""Their products are 256 times those of int8 weights."""
_MIN_CHANNEL_RATIO = 2.0**-20
"""Kernels lose a channel whose scale is a smaller fraction of the largest."""


class PlannedQParams:
    """Assigns parameters to the inputs and results of a plan's operators, in the order of the graph."""

    def __init__(self, graph: Graph, plan: Plan, calib: Calibration) -> None:
        self.plan, self.calib = plan, calib
        self.results: dict[Value, QParams] = {}
        self.inputs: dict[Op, dict[Value, QParams]] = {}
        """This leaves out the weights and biases of layers."""
        self._states: dict[Value, QParams] = {}
        self._assign_all(graph)
        for input_index, output_index in calib.runner.states.items():
            self._assign_state(graph.inputs[input_index], graph.outputs[output_index])
        if self._states:
            self._assign_all(graph)

    def of(self, x: Value, dtype: DType) -> QParams:
        """Return the parameters that `x` has already or that the source gives it later, else those for its range."""
        own = self.results.get(x) or self._states.get(x) or QParams.of(x.made_by("DEQUANTIZE"))
        if own and own.dtype == dtype:
            return own
        if x in self._states:
            return QParams.covering(*self._states[x].bounds, dtype)
        if (given := downstream_qparams([x])) and given.dtype == dtype:
            return given
        for user in x.users:
            given = QParams.of(user) if user.kind == "QUANTIZE" else None
            if given and given.dtype == dtype and given.covers(*self.plan.ranges[x]):
                return given
        if x in self.plan.uneven and dtype != self.calib.dtype:  # Its int8 parts have no headroom, so it needs none.
            return QParams.covering(*self.plan.ranges[x], dtype)
        return _for_range(self.plan.ranges[x], dtype)

    def weights(self, layer: Op) -> Codes:
        """Return the int8 weights that the plan has for a layer, or else round its float weights to nearest."""
        is_wide = self.has_int16_weights(layer)
        if layer in self.plan.weights and not is_wide:
            return self.plan.weights[layer]
        x, weights, *biases = layer.inputs
        source, axis = self.inputs[layer][x], CHANNEL_AXES[layer.kind]
        scales = int8_scales(weights.array, axis)
        rounded, most_bias = to_int8, _MAX_QUANTIZED_BIAS[source.dtype]
        if is_wide:
            scales, rounded, most_bias = scales * INT8_MAX / limits(INT16)[1], to_int16, _MAX_BIAS_OF_INT16_WEIGHTS
        if biases and biases[0].is_constant:  # A channel whose weights have vanished needs a scale that fits its bias.
            scales = np.maximum(scales, np.abs(biases[0].array) / (source.scale * most_bias))
        largest = scales.max() or 1.0
        assert weights.constant
        if (self.calib.per_tensor and not is_wide) or not takes_per_channel(self.calib.target, layer, source.dtype):
            return rounded(weights.constant, np.array([largest]), axis)
        return rounded(weights.constant, np.maximum(scales, largest * _MIN_CHANNEL_RATIO), axis)

    def has_int16_weights(self, layer: Op) -> bool:
        return self.calib.target.conventions is not None and self.plan.types.get(layer) == INT16

    def _assign_all(self, graph: Graph) -> None:
        self.results.clear()
        for op in graph.ops:
            if op in self.plan.types:
                self._assign(op, self.plan.types[op])

    def _assign_state(self, x: Value, y: Value) -> None:
        """Give the input `x` the parameters of the output `y` that feeds it, if they fit, to spare a requantization."""
        span = union(self.calib.observed_ranges.get(each, UNBOUNDED) for each in (x, y))
        own = self.results.get(y)
        if own and own.covers(*span):
            self._states[x] = own
        elif math.isfinite(span.width):
            self._states[x] = _for_range(span, own.dtype if own else self.calib.dtype)

    def _assign(self, op: Op, dtype: DType) -> None:
        rule = OPERATORS[op.kind].scales
        has_own_scales = has_channel_scales(self.calib.target, op.kind, dtype, self.calib.per_tensor)
        data = op.inputs[:1] if rule is Scales.WEIGHTED or has_own_scales else float_inputs(op)
        if rule in (Scales.SHARED, Scales.CLAMPED):
            result = self._shared(op, dtype)
            inputs = dict.fromkeys(data, result)
        elif rule is None:
            inputs = self._of_any_operands(op, data, dtype)
            if op.output.dtype != FLOAT32:
                self.inputs[op] = inputs
                return
            result = dictated_result(self.calib.target, op.kind, self.of(op.output, dtype))
            if not data and op.kind == "CAST":
                result = _exact_for_whole_numbers(result)
        elif rule is Scales.GATED:
            result = self.of(op.output, dtype)
            inputs = {data[0]: self.of(data[0], dtype)} | {x: _for_lstm_weights(x) for x in data[1:] if x.rank == 2}
        else:
            inputs = {x: self.of(x, dtype) for x in data}
            if op.kind in ("ADD", "SUB") and self._is_negligible(data[-1]):
                inputs[data[-1]] = inputs[data[0]]  # The wide scale of an empty range would coarsen the result.
            sources = [inputs[x] for x in data]
            result = self._dictated(op, sources[0]) if rule is Scales.DICTATED else self._free(op, sources)
            if op.kind in ("ADD", "SUB"):
                min_scale = _MULTIPLIER_MARGIN * multiplier_limits(op.kind, dtype)[0] * result.scale
                inputs = {x: _with_min_scale(qparams, min_scale) for x, qparams in inputs.items()}
        self.inputs[op] = inputs
        self.results |= dict.fromkeys(op.outputs, result)

    def _is_negligible(self, x: Value) -> bool:
        """Return whether `x` is a constant that is all but 0, as the epsilon of BERT's norms."""
        return x.is_constant and self.plan.ranges[x].width <= _EMPTY_WIDTH

    def _of_any_operands(self, op: Op, data: list[Value], dtype: DType) -> dict[Value, QParams]:
        """Return each operand's own parameters. A constant that may equal the other operand must round as that does."""
        inputs = {x: self.of(x, dtype) for x in data}
        if op.kind in COMPARISONS and sum(x.is_constant for x in inputs) == 1 < len(inputs):
            x, constant = sorted(inputs, key=lambda each: each.is_constant)
            steps = constant.array / inputs[x].scale
            may_be_equal = op.kind in ("EQUAL", "NOT_EQUAL") or np.allclose(steps, np.rint(steps), 0, _TIE)
            low, high = inputs[x].bounds
            slack = _TIE * inputs[x].scale
            if may_be_equal and low - slack <= constant.array.min() and constant.array.max() <= high + slack:
                inputs[constant] = inputs[x]
        return inputs

    def _shared(self, op: Op, dtype: DType) -> QParams:
        """Return the parameters of the inputs if they agree and cover the result, else those of the result."""
        data = float_inputs(op)
        if len(data) == 1 and OPERATORS[op.kind].scales is Scales.SHARED:
            return self.of(data[0], dtype)
        given = list({self.of(x, dtype) for x in data if not x.constant})
        if len(given) == 1 and given[0].covers(*self.plan.ranges[op.output]):
            return given[0]
        return self.of(op.output, dtype)

    def _dictated(self, op: Op, source: QParams) -> QParams:
        if op.kind == "AVERAGE_POOL_2D" and op.attrs["padding"] == "VALID" and op.output.shape[1:3] == (1, 1):
            own = self._free(op, [source])  # The mean of a whole image has a far narrower range than the image.
            return own if 2 * own.scale < source.scale and isinstance(op.output.shape[3], int) else source
        return dictated_result(self.calib.target, op.kind, source)

    def _free(self, op: Op, sources: list[QParams]) -> QParams:
        """Return parameters for the result's range. Kernels abort on a scale far below that of their inputs."""
        dtype = sources[0].dtype
        if self.plan.ranges[op.output].width <= _EMPTY_WIDTH:
            magnitude = max(Range(*qparams.bounds).magnitude for qparams in sources)
            return QParams.covering(-magnitude, magnitude, dtype)
        if OPERATORS[op.kind].scales is Scales.WEIGHTED:
            scale = sources[0].scale * _largest_weight_scale(op)
        else:
            scale = max(effective_scales(op.kind, sources))
        min_scale = _MULTIPLIER_MARGIN * scale / multiplier_limits(op.kind, dtype)[1]
        return _with_min_scale(self.of(op.output, dtype), min_scale)


def _for_range(span: Range, dtype: DType) -> QParams:
    if not span.width > _EMPTY_WIDTH:
        span = Range(-1, 1)
    if dtype == INT16:
        return QParams.covering(-INT16_HEADROOM * span.magnitude, INT16_HEADROOM * span.magnitude, INT16)
    return QParams.covering(*span, INT8)


def _with_min_scale(qparams: QParams, min_scale: float) -> QParams:
    return qparams if qparams.scale >= min_scale else qparams._replace(scale=float(np.float32(min_scale)))


def _exact_for_whole_numbers(qparams: QParams) -> QParams:
    """Raise a scale below 1 to a power of two, so that a FLOOR or a comparison behind a CAST sees the same numbers."""
    return qparams._replace(scale=2.0 ** math.ceil(math.log2(qparams.scale))) if qparams.scale < 1 else qparams


def _for_lstm_weights(weights: Value) -> QParams:
    return QParams(INT8, float(np.float32(int8_scales(weights.array, None).item() or 1 / INT8_MAX)), 0)


def _largest_weight_scale(layer: Op) -> float:
    if dequantize := layer.inputs[1].made_by("DEQUANTIZE"):
        return float(max(dequantize.attrs["quantization"].scales))
    return float(int8_scales(layer.inputs[1].array, None).item())
