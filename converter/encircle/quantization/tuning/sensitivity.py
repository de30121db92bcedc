"""Estimates and measures how much the quantization of each tensor costs the outputs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from encircle.analysis.patterns import with_scalar
from encircle.analysis.reach import downstream
from encircle.ir import INT8, INT16, Graph, Op, Origin, Value
from encircle.ir.copying import GraphCopy
from encircle.quantization.calibration.scales import PlannedQParams
from encircle.quantization.calibration.sqnr import overall_sqnr, reference_outputs, sqnr_of_plan
from encircle.quantization.calibration.state import Calibration, Plan
from encircle.quantization.heuristics import MAX_INT16_SOFTMAX_CLASSES, SEGMENT_BOUNDS
from encircle.quantization.kernels.availability import IntegerSupport
from encircle.quantization.measuring.statistics import RowPower
from encircle.quantization.qparams import CHANNEL_AXES, SELECTIONS, float_inputs
from encircle.quantization.tuning.attention_centering import scores_of
from encircle.quantization.tuning.float_layers import float_constant, static_product, terms_per_sum

_NODES_SHOWN = 4
_ROUNDING_VARIANCE = 1 / 12
"""This is the variance of the error of rounding to integers."""


class Sensitivity(NamedTuple):
    """Describes what quantizing one tensor to int8 costs."""

    noise: float
    """This is the power of its rounding error, relative to that of the signal."""
    ops: list[Op]
    """These compute and read the tensor, so it is wide once they all are."""
    obstacle: Op | None
    """This one of them must stay in int8."""


def sqnr_with_float_ops(
    graph: Graph, calib: Calibration, plan: Plan, ops: Collection[Op], subset: range
) -> dict[str, float]:
    """Return the SQNR of a plan if these operators compute in float, on the weights that the plan gives them."""
    copy, planned = GraphCopy(graph), PlannedQParams(graph, plan, calib)
    reference_outputs(graph, calib, subset)  # They must not come from the copy, whose weights are rounded.
    for op in ops:
        if op.kind in CHANNEL_AXES and op.inputs[1].is_constant:
            x, _, *bias = copy(op).inputs
            if op in plan.biases and not planned.has_int16_weights(op):
                bias = [float_constant(plan.biases[op])]
            copy(op).set_inputs([x, float_constant(planned.weights(op).widened().load()), *bias])
    others = {copy(op) for op in plan.types.keys() - ops}
    return _sqnr_with_only(copy.graph, calib, plan.for_copy(copy), others, subset)


def _sqnr_with_only(
    graph: Graph, calib: Calibration, plan: Plan, ops: Collection[Op], subset: range
) -> dict[str, float]:
    """Return the SQNR of a plan if only these operators become integer kernels."""
    if calib.input_type == "integer":  # That means the type of the adjacent kernels, and there may be none here.
        calib = replace(calib, input_type="float32")
    if calib.output_type == "integer":
        calib = replace(calib, output_type="float32")
    types = {op: dtype for op, dtype in plan.types.items() if op in ops}
    return sqnr_of_plan(graph, calib, replace(plan, types=types, widened=dict.fromkeys(plan.widened)), subset)


def estimate_sensitivities(graph: Graph, calib: Calibration) -> list[Sensitivity]:
    """Return the noise of each tensor that the plan rounds against its own signal, in the order of the graph."""
    plan, planned = calib.plan, PlannedQParams(graph, calib.plan, calib)
    scales = {x: qparams.scale for inputs in planned.inputs.values() for x, qparams in inputs.items()}
    scales |= {y: qparams.scale for y, qparams in planned.results.items()}
    in_order = (*graph.inputs, *(y for op in graph.ops for y in op.outputs))
    tensors = [x for x in in_order if x in scales and not _passes_on(x.producer, plan)]
    signals = _signal_powers(graph, calib, tensors)
    in_int16 = IntegerSupport(calib.target.for_graph(graph), INT16).native
    found = []
    for x in tensors:
        ops = _ops_around(x, plan)
        obstacles = (op for op in ops if not in_int16.takes(op) or _is_long_softmax(op))
        obstacle = None if calib.widens_to_float else next(obstacles, None)
        noise = min(scales[x] ** 2 * _ROUNDING_VARIANCE / signals[x], 1) if signals[x] else 0
        found.append(Sensitivity(noise, ops, obstacle))
    return found


def _signal_powers(graph: Graph, calib: Calibration, tensors: list[Value]) -> dict[Value, float]:
    """Return the power against which the noise of each tensor counts. Usually it is that of its typical row."""
    softmaxes = [op for op in graph.ops if op.kind == "SOFTMAX"]
    attention = list(filter(None, map(scores_of, softmaxes)))
    products = filter(None, (scores[0].producer for scores in attention))
    probed = dict.fromkeys([*tensors, *(x for op in products for x in op.inputs)])
    measured = calib.runner.measure(graph, [(x, RowPower()) for x in probed], calib.runner.first_few)
    powers = {x: power.typical for x, power in zip(probed, measured, strict=True)}
    for x in reversed(tensors):  # A sum passes the noise of a term on, however large that term is.
        affected = [user.output if user.kind in ("ADD", "SUB") else x for user in x.users]
        powers[x] = min((powers.get(y, powers[x]) for y in affected), default=0)

    # An error of 1 in a score changes its probability by a factor of e, however large the scores are.
    signals = powers | {op.inputs[0]: 1.0 for op in softmaxes}
    for scores in attention:
        unit = 1.0
        for x in reversed(scores):
            signals[x] = unit
            if scaling := with_scalar(x.made_by("MUL")):
                unit /= scaling[1] ** 2 or 1
        product = scores[0].producer
        assert product
        for x, other in (product.inputs, product.inputs[::-1]):
            while x.producer and _passes_on(x.producer, calib.plan):
                x = float_inputs(x.producer)[0]
            signals[x] = min(powers.get(x, 0), unit / (terms_per_sum(product) * powers[other] or 1))
    return signals


def scaled_to_outputs(graph: Graph, calib: Calibration, estimates: list[Sensitivity]) -> Iterator[Sensitivity]:
    """Yield the estimates scaled to the noise that reaches the outputs, since a network damps or amplifies it.

    Each segment of the graph is quantized by itself to measure that.
    """
    for start, end in pairwise(math.ceil(bound * len(estimates)) for bound in SEGMENT_BOUNDS):
        segment, factor = estimates[start:end], 1.0
        if expected := sum(tensor.noise for tensor in segment):
            ops = {op for tensor in segment for op in tensor.ops}
            sqnr = overall_sqnr(_sqnr_with_only(graph, calib, calib.plan, ops, calib.runner.first_few))
            factor = 10 ** (-sqnr / 10) / expected
        yield from (tensor._replace(noise=tensor.noise * factor) for tensor in segment)


def noisiest_nodes(graph: Graph, calib: Calibration, estimates: list[Sensitivity]) -> list[Origin]:
    """Return the nodes with most noise under the plan, from tensors that are still int8 and from weights."""
    noise: defaultdict[Origin, float] = defaultdict(float)
    for tensor in estimates:
        if narrow := [op for op in tensor.ops if calib.plan.types.get(op) == INT8]:
            noise[(tensor.obstacle or narrow[0]).origin] += tensor.noise
    planned = PlannedQParams(graph, calib.plan, calib)
    for layer in (*planned.inputs, *calib.plan.widened):
        if layer.kind in CHANNEL_AXES and layer.inputs[1].is_constant:
            weights = calib.plan.widened.get(layer) or planned.weights(layer)
            power = float(np.square(weights.codes.load(), dtype=np.float32).mean())
            noise[layer.origin] += _ROUNDING_VARIANCE / max(power, 1)
    return sorted(noise, key=noise.__getitem__, reverse=True)[:_NODES_SHOWN]


def _passes_on(op: Op | None, plan: Plan) -> bool:
    """Return whether `op` is an integer kernel that only picks elements of one tensor, and so rounds nothing."""
    if op is None or op.kind not in SELECTIONS or op not in plan.types:
        return False
    return len(float_inputs(op)) == 1 and not float_inputs(op)[0].constant


def _ops_around(x: Value, plan: Plan) -> list[Op]:
    """Return the integer kernels that compute `x`, or that read its elements directly or through selections."""
    tensors = downstream([x], lambda op: _passes_on(op, plan), subgraphs=False)
    ops = [x.producer, *(user for each in tensors for user in each.users)]
    return [op for op in ops if op and op in plan.types]


def _is_long_softmax(op: Op) -> bool:
    return op.kind == "SOFTMAX" and static_product(op.output.shape[-1]) > MAX_INT16_SOFTMAX_CLASSES
