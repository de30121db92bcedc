"""Takes their means off the keys and the values of attention, which narrows them and what is computed from them.

The keys' mean adds one number to a row of scores, which SOFTMAX drops. The values' mean passes unchanged, since a row's
shares add up to 1, and goes into the next bias. There it no longer suffers from the small shares that round to 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.sqnr import noted_part
from encircle.quantization.calibration.statistics import Moments, Window
from encircle.quantization.kernels.weighted_layers import channels_of
from encircle.quantization.tuning.float_layers import bias_of, is_editable, set_weights, unname

_ROWS = 256
_MOVES = ("RESHAPE", "TRANSPOSE")


class _Path(NamedTuple):
    tensors: list[Value]
    """From a layer's result on, all that change with its bias."""
    reader: Op | None = None
    """The layer that gets the mean back."""


def centre_attention(graph: Graph, job: Job) -> bool:
    paths = [path for op in graph.ops if op.kind == "SOFTMAX" for path in (*_of_keys(op, job), *_of_values(op, job))]
    probes = [(path.tensors[0], Moments(Window(), _ROWS, with_covariance=False)) for path in paths]
    for (tensors, reader), moments in zip(paths, job.bench.measure(graph, probes, noted_part(job)), strict=True):
        if (layer := tensors[0].producer) and moments.count and np.isfinite(mean := moments.mean.ravel()).all():
            set_weights(layer, layer.inputs[1].array, bias_of(layer) - mean)
            if reader:
                set_weights(reader, reader.inputs[1].array, bias_of(reader) + reader.inputs[1].array @ mean)
            for x in tensors:
                unname(x)
    return bool(paths)


def scores_of(softmax: Op) -> list[Value]:
    """The tensors from a BATCH_MATMUL, through scales and masks, to the SOFTMAX, if nothing else reads them."""
    paths = [[softmax.inputs[0]]]
    for path in paths:
        if path[0].made_only_by("BATCH_MATMUL"):
            return path
        op = path[0].made_only_by("ADD", "MUL")
        if op and not op.attrs.get("activation") and (op.kind == "ADD" or with_scalar(op)):
            paths += [[x, *path] for x in op.inputs if x.shape == op.output.shape]
    return []


def _of_keys(softmax: Op, job: Job) -> Iterator[_Path]:
    scores = scores_of(softmax)
    product = scores[0].producer if scores else None
    keys = _second_operand(product, job) if product else []
    if product and keys and not np.ptp(_channels(keys), -2 if product.attrs["adj_y"] else -1).any():
        yield _Path([*keys, *scores])


def _of_values(softmax: Op, job: Job) -> Iterator[_Path]:
    for product in softmax.output.users:
        is_plain = product.kind == "BATCH_MATMUL" and not any(product.attrs.values()) and product.output.is_static
        if not is_plain or not (values := _second_operand(product, job)) or np.ptp(_channels(values), -2).any():
            continue
        results = [product.output]
        while len(users := list(results[-1].users)) == 1 and users[0].kind in _MOVES:
            results.append(users[0].output)
        if len(users) == 1 and users[0].kind == "FULLY_CONNECTED" and is_editable(users[0], job):
            channels = _channels(results, _channels(values)[..., :1, :])
            if channels.shape[-1] == channels_of(values[0]) and (channels == np.arange(channels.shape[-1])).all():
                yield _Path([*values, *results], users[0])


def _second_operand(product: Op, job: Job) -> list[Value]:
    """The tensors from the layer that makes it, if they serve nothing else."""
    path = [product.inputs[1]]
    while move := path[0].made_only_by(*_MOVES):
        path.insert(0, move.inputs[0])
    layer = path[0].producer
    is_plain = layer and is_editable(layer, job) and not layer.attrs.get("activation") and len(path[0].users) == 1
    return path if is_plain and product.inputs[0] is not path[-1] and all(x.is_static for x in path) else []


def _channels(path: list[Value], first: Array | None = None) -> Array:
    """For each element at the end of a path of moves, the layer's channel that it came from."""
    channels = np.broadcast_to(np.arange(channels_of(path[0])) if first is None else first, np.array(path[0].shape))
    for x in path[1:]:
        turn = x.made_by("TRANSPOSE")
        channels = channels.transpose(turn.attrs["perm"]) if turn else channels.reshape(np.array(x.shape))
    return channels
