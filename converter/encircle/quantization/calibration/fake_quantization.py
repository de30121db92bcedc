"""Carries out a plan: a QUANTIZE and a DEQUANTIZE go around each chosen operator, and its constants are rounded."""

from collections.abc import Hashable

import numpy as np

from encircle.analysis.masks import INFINITE
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8
from encircle.ir.graph import Graph, Op, Origin, Quantization, Value
from encircle.ir.quantize_in_float import limits
from encircle.quantization.calibration.int8_weights import round_to_nearest
from encircle.quantization.calibration.job import Job, Plan
from encircle.quantization.calibration.scales import Grids
from encircle.quantization.kernels.qparams import Grid, signed
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES


def insert_pairs(graph: Graph, job: Job, plan: Plan | None = None) -> None:
    _Inserter(graph, job, plan or job.plan).run()


class _Inserter:
    def __init__(self, graph: Graph, job: Job, plan: Plan) -> None:
        self.graph, self.job, self.plan, self.b = graph, job, plan, Builder(graph)
        self.grids = Grids(graph, plan, job)
        self.rounded: dict[Value, Value] = {}
        """What every user reads in place of a kernel's result, or of an integer input."""
        self.made: dict[Hashable, Value] = {}

    def run(self) -> None:
        graph, job = self.graph, self.job
        entries = {x: self._edge_grid(x, job.input_type) for x in graph.inputs}
        exits = [self._edge_grid(y, job.output_type) for y in graph.outputs]
        for entry, exit_ in job.bench.states.items():
            exits[exit_] = entries[graph.inputs[entry]]

        ops, graph.ops = graph.ops, []
        for x, grid in entries.items():
            self.b.origin = Origin("", "", x.name or "")
            self.rounded |= {x: self._on(x, grid)} if grid else {}
        for op in ops:
            self.b.origin = op.origin
            op.set_inputs(self._operands(op))
            graph.ops.append(op)
            if op in self.plan.types:
                self.rounded |= {y: self._result(y) for y in op.outputs}
        graph.sink.set_inputs([self._on(y, grid) for y, grid in zip(graph.outputs, exits, strict=True)])
        graph.prune()

    def _result(self, y: Value) -> Value:
        """One whose range is cut no longer holds its ONNX tensor, and verification must not compare the two."""
        grid, seen = self.grids.results[y], self.job.seen.get(y)
        rounded = self._on(y, grid)
        if seen and grid.holds(*seen):
            rounded.name, rounded.order = y.name, y.order
        return rounded

    def _edge_grid(self, x: Value, wanted: str) -> Grid | None:
        span = self.plan.ranges.get(x)
        if wanted == "float32" or not span or not span.width < INFINITE:
            return None
        beside = (self.plan.types[op] for op in (x.producer, *x.users) if op in self.plan.types)
        return self.grids.of(x, next(beside, self.job.dtype) if wanted == "integer" else signed(np.dtype(wanted)))

    def _operands(self, op: Op) -> list[Value]:
        grids = self.grids.operands.get(op, {})
        if op not in self.plan.types or op.kind not in CHANNEL_AXES:
            return [self._on(x, grids.get(x)) for x in op.inputs]
        x, _, *bias = op.inputs
        if op in self.plan.biases:
            bias = [self.b.constant(self.plan.biases[op], FLOAT32)]
        return [self._on(x, grids[x]), self._weights(op, grids[x]), *bias]

    def _on(self, x: Value, grid: Grid | None) -> Value:
        """`x` as its users get it, and then rounded to `grid` if there is one."""
        x = self.rounded.get(x, x)
        if grid is None or Grid.of(x.made_by("DEQUANTIZE")) == grid:
            return x
        if (x, grid) not in self.made:
            quantization = grid.stored_as(grid.dtype)
            if x.is_constant:
                with np.errstate(over="ignore"):
                    steps = np.rint(x.array / np.float32(grid.scale)) + grid.zero_point
                stored = self.b.constant(np.clip(steps, *limits(grid.dtype)), grid.dtype)
            else:
                stored = self.b.emit("QUANTIZE", x, dtype=grid.dtype, quantization=quantization)
            self.made[x, grid] = self.b.emit("DEQUANTIZE", stored, quantization=quantization)
        return self.made[x, grid]

    def _weights(self, layer: Op, source: Grid) -> Value:
        """Layers that share weights, as the steps of an unrolled loop do, share the rounded ones too."""
        real = layer.inputs[1]
        if not real.is_constant:  # the source has rounded them
            return real
        steps, scales = self.plan.weights.get(layer) or round_to_nearest(layer, source, self.job)
        axis = CHANNEL_AXES[layer.kind] if len(scales) > 1 else None
        quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), axis)
        if (real, quantization) not in self.made:
            stored = self.b.constant(steps, INT8)
            stored.name, stored.order = real.name, real.order
            self.made[real, quantization] = self.b.emit("DEQUANTIZE", stored, quantization=quantization)
        return self.made[real, quantization]
