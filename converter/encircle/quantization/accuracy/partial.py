"""Trials of a plan with only some of its roundings, to learn what those cost or to save time."""

from collections.abc import Collection
from dataclasses import replace

from encircle.ir.copying import GraphCopy
from encircle.ir.graph import Graph, Op
from encircle.quantization.accuracy.layers import floats
from encircle.quantization.calibrated.job import Job, Plan
from encircle.quantization.calibrated.noise import exact_outputs
from encircle.quantization.calibrated.scales import Grids
from encircle.quantization.calibrated.trials import try_plan
from encircle.quantization.calibrated.weights import along_channels, round_to_nearest
from encircle.quantization.native.layers import CHANNEL_AXES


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
