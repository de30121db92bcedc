"""Ranks the tensors of a plan by how much their quantization costs the outputs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from encircle.ir.copying import GraphCopy
from encircle.ir.dtypes import INT16
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.passes.patterns import with_scalar
from encircle.quantization.calibration.int8_weights import along_channels, round_to_nearest
from encircle.quantization.calibration.job import Job, Plan
from encircle.quantization.calibration.plan_evaluation import try_plan
from encircle.quantization.calibration.scales import Grids
from encircle.quantization.calibration.sqnr import exact_outputs, noted_part
from encircle.quantization.calibration.statistics import RowPower
from encircle.quantization.kernels.availability import Offer
from encircle.quantization.kernels.qparams import SELECTIONS, reals
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES
from encircle.quantization.tuning.attention_centering import scores_of
from encircle.quantization.tuning.float_layers import floats
from encircle.quantization.tuning.trials import overall

# Trials of a plan with only some of its roundings, to learn what those cost or to save time.


def try_in_float(graph: Graph, job: Job, plan: Plan, ops: Collection[Op], part: slice) -> dict[str, float]:
    """The figures if these operators compute in float, on the weights that the plan gives them."""
    twin, grids = GraphCopy(graph), Grids(graph, plan, job)
    exact_outputs(graph, job, part)  # before the copy's weights change
    for op in ops:
        if op.kind in CHANNEL_AXES and op.inputs[1].is_constant:
            steps, scales = plan.weights.get(op) or round_to_nearest(op, grids.operands[op][op.inputs[0]], job)
            bias = [floats(plan.biases[op])] if op in plan.biases else twin(op).inputs[2:]
            twin(op).set_inputs([twin(op).inputs[0], floats(steps * along_channels(op, scales)), *bias])
    return try_only(twin.graph, job, plan.on(twin), {twin(op) for op in plan.types.keys() - ops}, part)


def try_only(graph: Graph, job: Job, plan: Plan, ops: Collection[Op], part: slice) -> dict[str, float]:
    """The figures if only these operators become kernels. An edge that follows the kernels beside it stays float."""
    entry, exit_ = ("float32" if kind == "integer" else kind for kind in (job.input_type, job.output_type))
    plan = replace(plan, types={op: dtype for op, dtype in plan.types.items() if op in ops})
    return try_plan(graph, replace(job, input_type=entry, output_type=exit_), plan, part)


# Ranks the roundings of a plan by their harm: the noise of each, against the power of its own tensor.

_NODES_SHOWN = 4
_MOST_CLASSES = 1024
"""Over more, the int16 SOFTMAX is worse than the int8 one: the small errors of its table add up in the sum."""


class Rounding(NamedTuple):
    tensor: Value
    harm: float
    ops: list[Op]
    """They make and read the tensor, so it has 16 bits once they all have."""
    obstacle: Op | None
    """One of them that must stay in int8."""


def roundings(graph: Graph, job: Job) -> list[Rounding]:
    grids, offer = Grids(graph, job.plan, job), Offer(job.target.for_graph(graph), INT16).views[0]
    steps = {x: grid.scale for operands in grids.operands.values() for x, grid in operands.items() if not x.constant}
    steps |= {y: grid.scale for y, grid in grids.results.items()}
    in_order = (*graph.inputs, *(y for op in graph.ops for y in op.outputs))
    tensors = [x for x in in_order if x in steps and not _is_passed_on(x, job)]
    attention = [scores for op in graph.ops if op.kind == "SOFTMAX" and (scores := scores_of(op))]
    products = [op for scores in attention if (op := scores[0].producer)]
    probed = dict.fromkeys([*tensors, *(x for op in products for x in op.inputs)])
    powers = job.bench.measure(graph, [(x, RowPower()) for x in probed], noted_part(job))
    signals = {x: power.typical for x, power in zip(probed, powers, strict=True)}
    for x in reversed(tensors):  # a sum hands the noise of a term on, however large that term is
        sums = [user.output if user.kind in ("ADD", "SUB") else x for user in x.users]
        signals[x] = min((signals.get(y, signals[x]) for y in sums), default=0)
    signals |= _signals_of_scores(graph, attention, signals, job)
    found = []
    for x in tensors:
        ops = _around(x, job)
        narrow = [op for op in ops if not offer.takes(op) or _is_long_softmax(op)]
        harm = min(steps[x] ** 2 / 12 / signals[x], 1) if signals[x] else 0
        found.append(Rounding(x, harm, ops, narrow[0] if narrow else None))
    return found


def _signals_of_scores(
    graph: Graph, attention: list[list[Value]], powers: dict[Value, float], job: Job
) -> dict[Value, float]:
    """An error of 1 in a score changes its share by a factor of e, however large the scores are."""
    signals = {op.inputs[0]: 1.0 for op in graph.ops if op.kind == "SOFTMAX"}
    for scores in attention:
        unit = 1.0
        for x in reversed(scores):
            signals[x] = unit
            if scaling := with_scalar(x.made_by("MUL")):
                unit /= scaling[1] ** 2 or 1
        product = scores[0].producer
        assert product
        for x, other in (product.inputs, product.inputs[::-1]):
            while x.producer and _is_passed_on(x, job):
                x = reals(x.producer)[0]
            signals[x] = min(powers.get(x, 0), unit / (_terms(product) * powers[other] or 1))
    return signals


def nodes_at_fault(graph: Graph, job: Job, found: list[Rounding]) -> list[Origin]:
    """Where most noise is left under the plan: in tensors that are still int8, or else in the weights of layers."""
    harms: defaultdict[Origin, float] = defaultdict(float)
    for rounding in found:
        for op in rounding.ops:
            if job.plan.types[op] != INT16:
                harms[(rounding.obstacle or op).origin] += rounding.harm
                break
    for layer, operands in Grids(graph, job.plan, job).operands.items():
        if layer.kind in CHANNEL_AXES and layer.inputs[1].is_constant:
            steps, _ = job.plan.weights.get(layer) or round_to_nearest(layer, operands[layer.inputs[0]], job)
            harms[layer.origin] += 1 / 12 / max(float(np.square(steps, dtype=np.float32).mean()), 1)
    return sorted(harms, key=harms.__getitem__, reverse=True)[:_NODES_SHOWN]


def multiply_adds(op: Op) -> float:
    """An open size counts as 1."""
    return _terms(op) * _count(*op.output.shape)


def _terms(op: Op) -> float:
    """Of each sum of a layer or a product."""
    if op.kind == "BATCH_MATMUL":
        return _count(op.inputs[0].shape[-2 if op.attrs["adj_x"] else -1])
    return _count(*op.inputs[1].shape) / _count(op.output.shape[-1]) if op.kind in CHANNEL_AXES else 0


def _count(*sizes: object) -> float:
    return math.prod(size for size in sizes if isinstance(size, int))


def _is_passed_on(x: Value, job: Job) -> bool:
    """Whether its elements are those of one tensor that is rounded already."""
    op = x.made_by(*SELECTIONS)
    return op is not None and op in job.plan.types and len(reals(op)) == 1 and not reals(op)[0].constant


def _around(x: Value, job: Job) -> list[Op]:
    ops, tensors = [x.producer], [x]
    for each in tensors:
        ops += each.users
        tensors += [y for user in each.users for y in user.outputs if _is_passed_on(y, job)]
    return [op for op in ops if op and op in job.plan.types]


def _is_long_softmax(op: Op) -> bool:
    return op.kind == "SOFTMAX" and _count(op.output.shape[-1]) > _MOST_CLASSES


# A network damps the noise of some layers and amplifies that of others, which their own tensors do not show.

_CUTS = (0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)
"""Shares of the roundings, in their order. The first few are often amplified far more than the next."""


def with_measured_gains(graph: Graph, job: Job, found: list[Rounding]) -> Iterator[Rounding]:
    """Each stretch of the graph is rounded by itself, and its harms are scaled to the noise that the outputs get."""
    for start, end in pairwise(math.ceil(cut * len(found)) for cut in _CUTS):
        stretch, gain = found[start:end], 1.0
        if expected := sum(rounding.harm for rounding in stretch):
            ops = {op for rounding in stretch for op in rounding.ops}
            gain = 10 ** (-overall(try_only(graph, job, job.plan, ops, noted_part(job))) / 10) / expected
        yield from (rounding._replace(harm=rounding.harm * gain) for rounding in stretch)
