"""Ranks the roundings of a plan by their harm: the noise of each, against the power of its own tensor."""

import math
from typing import NamedTuple

from encircle.ir.dtypes import INT16
from encircle.ir.graph import Graph, Op, Value
from encircle.quantization.accuracy.statistics import RowPower
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.scales import Grids
from encircle.quantization.native.grids import SELECTIONS, reals
from encircle.quantization.native.layers import CHANNEL_AXES
from encircle.quantization.native.offer import Offer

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
    tensors = [x for x in steps if not _is_passed_on(x, job)]
    found = []
    for x, power in zip(tensors, job.bench.measure(graph, [(x, RowPower()) for x in tensors]), strict=True):
        ops = _around(x, job)
        narrow = [op for op in ops if not offer.takes(op) or _is_long_softmax(op)]
        harm = min(steps[x] ** 2 / 12 / power.typical, 1) if power.typical else 0
        found.append(Rounding(x, harm, ops, narrow[0] if narrow else None))
    return found


def multiply_adds(op: Op) -> float:
    """An open size counts as 1."""
    if op.kind == "BATCH_MATMUL":
        each = _count(op.inputs[0].shape[-2 if op.attrs["adj_x"] else -1])
    elif op.kind in CHANNEL_AXES:
        each = _count(*op.inputs[1].shape) / _count(op.output.shape[-1])
    else:
        return 0
    return each * _count(*op.output.shape)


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
