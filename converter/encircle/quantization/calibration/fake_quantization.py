"""Carries out a plan: puts QUANTIZE and DEQUANTIZE around each chosen operator, and quantizes its constants."""

from collections.abc import Hashable

import numpy as np

from encircle.analysis.masks import INFINITE
from encircle.ir import FLOAT32, INT16, Builder, Graph, Op, Origin, Value
from encircle.ir.quantize_in_float import limits
from encircle.quantization.calibration.scales import PlannedQParams
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.qparams import CHANNEL_AXES, QParams, signed, symmetric_quantization


def insert_qdq(graph: Graph, calib: Calibration, plan: Plan | None = None) -> None:
    """Turn the float graph into a QDQ graph, by `plan` or else by the calibration's own."""
    _Inserter(graph, calib, plan or calib.plan).run()


class _Inserter:
    def __init__(self, graph: Graph, calib: Calibration, plan: Plan) -> None:
        self.graph, self.calib, self.plan, self.b = graph, calib, plan, Builder(graph)
        self.planned = PlannedQParams(graph, plan, calib)
        self.replacements: dict[Value, Value] = {}
        """Maps a kernel's result or an integer input to the fake-quantized tensor that all its users read."""
        self.emitted: dict[Hashable, Value] = {}

    def run(self) -> None:
        graph, calib = self.graph, self.calib
        of_inputs = [self._interface_qparams(x, calib.input_type) for x in graph.inputs]
        of_outputs = [self._interface_qparams(y, calib.output_type) for y in graph.outputs]
        for index in calib.int16_outputs:
            of_outputs[index] = of_outputs[index] and self.planned.of(graph.outputs[index], INT16)
        for input_index, output_index in calib.runner.states.items():
            of_outputs[output_index] = of_inputs[input_index]

        ops, graph.ops = graph.ops, []
        for x, qparams in zip(graph.inputs, of_inputs, strict=True):
            self.b.origin = Origin("", "", x.name or "")
            self.replacements[x] = self._fake_quantized(x, qparams)
        for op in ops:
            self.b.origin = op.origin
            op.set_inputs(self._inputs(op))
            if op in self.plan.widened:
                self._widen(op)
            graph.ops.append(op)
            if op in self.plan.types:
                self.replacements |= {y: self._result(y) for y in op.outputs if y.dtype == FLOAT32}
        graph.sink.set_inputs(list(map(self._fake_quantized, graph.outputs, of_outputs)))
        graph.prune()

    def _widen(self, op: Op) -> None:
        """Keep an operator in float even between quantized tensors, and give it the plan's weights and bias."""
        op.add_tags("widened")
        if codes := self.plan.widened[op]:
            inputs = list(op.inputs)
            inputs[1 if op.kind in CHANNEL_AXES else 0] = Value.holding(codes.widened())
            if op in self.plan.biases:
                inputs[2:] = [self.b.constant(self.plan.biases[op], FLOAT32)]
            op.set_inputs(inputs)

    def _result(self, y: Value) -> Value:
        """Fake-quantize a result. If its range is cut it loses its name, so that verification does not compare it."""
        qparams, observed = self.planned.results[y], self.calib.observed_ranges.get(y)
        result = self._fake_quantized(y, qparams)
        if observed and qparams.covers(*observed):
            result.name, result.order = y.name, y.order
        return result

    def _interface_qparams(self, x: Value, wanted: str) -> QParams | None:
        span = self.plan.ranges.get(x)
        if wanted == "float32" or not span or not span.width < INFINITE:
            return None
        if wanted != "integer":
            return self.planned.of(x, signed(np.dtype(wanted)))
        types = self.plan.types | dict.fromkeys(self.plan.widened, INT16)
        adjacent_types = (types[op] for op in (x.producer, *x.users) if op in types)
        return self.planned.of(x, next(adjacent_types, self.calib.dtype))

    def _inputs(self, op: Op) -> list[Value]:
        of_inputs = self.planned.inputs.get(op, {})
        if op not in self.plan.types or op.kind not in CHANNEL_AXES:
            return [self._fake_quantized(x, of_inputs.get(x)) for x in op.inputs]
        x, _, *bias = op.inputs
        if op in self.plan.biases and not self.planned.has_int16_weights(op):  # It corrects int8 weights.
            bias = [self.b.constant(self.plan.biases[op], FLOAT32)]
        return [self._fake_quantized(x, of_inputs[x]), self._weights(op), *bias]

    def _fake_quantized(self, x: Value, qparams: QParams | None) -> Value:
        """Return `x` as its users read it, and then quantized and dequantized with `qparams` if those are given."""
        x = self.replacements.get(x, x)
        if qparams is None or QParams.of(x.made_by("DEQUANTIZE")) == qparams:
            return x
        if (x, qparams) not in self.emitted:
            dtype, quantization = qparams.dtype, qparams.stored_as(qparams.dtype)
            if x.is_constant:
                with np.errstate(over="ignore"):
                    unclipped = np.rint(x.array / np.float32(qparams.scale)) + qparams.zero_point
                integers = self.b.constant(np.clip(unclipped, *limits(dtype)), dtype)
            else:
                integers = self.b.emit("QUANTIZE", x, dtype=dtype, quantization=quantization)
            self.emitted[x, qparams] = self.b.emit("DEQUANTIZE", integers, quantization=quantization)
        return self.emitted[x, qparams]

    def _weights(self, layer: Op) -> Value:
        """Return the layer's weights as the DEQUANTIZE of integers. Shared weights, as of a loop, stay shared."""
        weights = layer.inputs[1]
        if not weights.is_constant:  # The source has quantized them.
            return weights
        rounded = self.planned.weights(layer)
        quantization = symmetric_quantization(rounded.scales.load(), CHANNEL_AXES[layer.kind])
        if (weights, quantization) not in self.emitted:
            integers = self.b.constant(rounded.codes.load(), rounded.codes.dtype)
            integers.name, integers.order = weights.name, weights.order
            self.emitted[weights, quantization] = self.b.emit("DEQUANTIZE", integers, quantization=quantization)
        return self.emitted[weights, quantization]
