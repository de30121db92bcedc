"""From ranges to grids: what each kernel asks of the scales of its operands and results."""

import math

import numpy as np

from encircle.ir.dtypes import INT8, INT16, DType
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Scales
from encircle.quantization.calibration.job import Job, Plan, Range
from encircle.quantization.calibration.ranges import EVERYTHING, union
from encircle.quantization.kernels.by_scale_rule import FIXED_RESULTS, gain_limits, steps_in
from encircle.quantization.kernels.qparams import Grid, bound_for, reals

_INT16_ROOM = 2
"""int16 has steps to spare, so it leaves room for values that the samples did not have."""
_MARGIN = 2
"""How far a gain stays from the limits of its kernel."""
_NARROWEST = 1e-12


def grid_for(span: Range, dtype: DType) -> Grid:
    """int16 kernels take no zero point."""
    if dtype == INT16:
        return Grid.covering(-_INT16_ROOM * _or_unit(span).reach, _INT16_ROOM * _or_unit(span).reach, INT16)
    return Grid.covering(*_or_unit(span), INT8)


def _or_unit(span: Range) -> Range:
    return span if span.width > _NARROWEST else Range(-1, 1)


def coarsened(grid: Grid, least_scale: float) -> Grid:
    return grid if grid.scale >= least_scale else grid._replace(scale=float(np.float32(least_scale)))


class Grids:
    """The grids of a plan, worked out from the inputs on. `results` has those that kernels give."""

    def __init__(self, graph: Graph, plan: Plan, job: Job) -> None:
        self.plan = plan
        self.results: dict[Value, Grid] = {}
        self.operands: dict[Op, dict[Value, Grid]] = {}
        """For layers, only of the input."""
        self._given: dict[Value, Grid] = {}
        self._settle_all(graph)
        if states := {graph.inputs[entry]: graph.outputs[exit_] for entry, exit_ in job.bench.states.items()}:
            self._given = {x: grid for x, y in states.items() if (grid := self._of_state(x, y, job))}
            self._settle_all(graph)

    def _settle_all(self, graph: Graph) -> None:
        self.results.clear()
        for op in graph.ops:
            if op in self.plan.types:
                self._settle(op, self.plan.types[op])

    def _of_state(self, x: Value, y: Value, job: Job) -> Grid | None:
        """The grid that the output has anyway, so that a step adds no second rounding."""
        span = union(job.seen.get(each, EVERYTHING) for each in (x, y))
        if not math.isfinite(span.width):
            return None
        own = self.results.get(y)
        return own if own and own.holds(*span) else grid_for(span, own.dtype if own else job.dtype)

    def of(self, x: Value, dtype: DType) -> Grid:
        """The grid that `x` has already, or that the source gives it later, else the one for its range."""
        own = self.results.get(x) or self._given.get(x) or Grid.of(x.made_by("DEQUANTIZE"))
        if own and own.dtype == dtype:
            return own
        if x in self._given:
            return Grid.covering(*self._given[x].span, dtype)
        if (given := bound_for([x])) and given.dtype == dtype:
            return given
        span = self.plan.ranges[x]
        beside = (Grid.of(user) for user in x.users if user.kind == "QUANTIZE")
        return next((grid for grid in beside if grid and grid.dtype == dtype and grid.holds(*span)), None) or grid_for(
            span, dtype
        )

    def _settle(self, op: Op, dtype: DType) -> None:
        rule = OPERATORS[op.kind].scales
        data = op.inputs[:1] if rule is Scales.WEIGHTED else reals(op)
        if rule in (Scales.SHARED, Scales.CLAMPED):
            result = self._shared(op, dtype)
            operands = dict.fromkeys(data, result)
        elif rule is Scales.GATED:
            result = self.of(op.output, dtype)
            operands = {data[0]: self.of(data[0], dtype)} | {x: _symmetric(x) for x in data[1:] if x.rank == 2}
        else:
            operands = {x: self.of(x, dtype) for x in data}
            sources = [operands[x] for x in data]
            result = self._dictated(op, sources[0]) if rule is Scales.DICTATED else self._free(op, sources)
            if op.kind in ("ADD", "SUB"):
                least = _MARGIN * gain_limits(op.kind, dtype)[0] * result.scale
                operands = {x: coarsened(grid, least) for x, grid in operands.items()}
        self.operands[op] = operands
        self.results |= dict.fromkeys(op.outputs, result)

    def _shared(self, op: Op, dtype: DType) -> Grid:
        """That of the operands, if they have one that holds the results."""
        data = reals(op)
        if len(data) == 1 and OPERATORS[op.kind].scales is Scales.SHARED:
            return self.of(data[0], dtype)
        given = {self.of(x, dtype) for x in data if not x.constant}
        if len(given) == 1 and (grid := given.pop()).holds(*self.plan.ranges[op.output]):
            return grid
        return self.of(op.output, dtype)

    def _dictated(self, op: Op, source: Grid) -> Grid:
        if op.kind == "AVERAGE_POOL_2D" and op.attrs["padding"] == "VALID" and op.output.shape[1:3] == (1, 1):
            own = self._free(op, [source])  # the mean of a whole image is far narrower than the image
            return own if 2 * own.scale < source.scale and isinstance(op.output.shape[3], int) else source
        return FIXED_RESULTS.get((op.kind, source.dtype), source)

    def _free(self, op: Op, sources: list[Grid]) -> Grid:
        """Kernels abort on a result that is far finer than their operands, as of a sum that cancels."""
        dtype = sources[0].dtype
        if self.plan.ranges[op.output].width <= _NARROWEST:  # the samples say nothing, so it gets the operands' reach
            reach = max(Range(*grid.span).reach for grid in sources)
            return Grid.covering(-reach, reach, dtype)
        result = self.of(op.output, dtype)
        if OPERATORS[op.kind].scales is Scales.WEIGHTED:
            sources = [*sources, sources[0]._replace(scale=_widest_weight_scale(op))]
            step = math.prod(grid.scale for grid in sources)
        else:
            step = max(steps_in(op.kind, sources))
        return coarsened(result, _MARGIN * step / gain_limits(op.kind, dtype)[1])


def _symmetric(weights: Value) -> Grid:
    return Grid(INT8, float(np.float32(np.abs(weights.array).max() or 1) / 127), 0)


def _widest_weight_scale(layer: Op) -> float:
    if dequantize := layer.inputs[1].made_by("DEQUANTIZE"):
        return float(max(dequantize.attrs["quantization"].scales))
    weights = layer.inputs[1].array
    return float(max(weights.max(), -weights.min())) / 127
