"""Subtracts their means from the keys and the values of attention, which narrows them and what follows from them.

The keys' mean adds a constant to a row of scores, which SOFTMAX ignores. The values' mean passes unchanged, since the
probabilities add up to 1, and goes into the next bias. There it no longer suffers from probabilities that round to 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from encircle.analysis.patterns import with_scalar
from encircle.ir import Array, Graph, Op, Value
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import CENTERING_ROWS_PER_SAMPLE
from encircle.quantization.measuring.statistics import Moments, Window
from encircle.quantization.qparams import REARRANGEMENTS, channels_of
from encircle.quantization.tuning.float_layers import bias_of, is_editable, linear_producer, set_weights, unname


class _Path(NamedTuple):
    tensors: list[Value]
    """The first is a layer's result, and all change with its bias."""
    reader: Op | None = None
    """This layer adds the mean back."""


def center_attention(graph: Graph, calib: Calibration) -> bool:
    if calib.widens_to_float:
        return False
    paths: list[_Path] = []
    for op in graph.ops:
        if op.kind == "SOFTMAX":
            paths += [*_key_paths(op, calib), *_value_paths(op, calib)]
    probes = [(path.tensors[0], Moments(Window(), CENTERING_ROWS_PER_SAMPLE, with_covariance=False)) for path in paths]
    measured = calib.runner.measure(graph, probes, calib.runner.first_few)
    for (tensors, reader), moments in zip(paths, measured, strict=True):
        layer = tensors[0].producer
        if not layer or not moments.count or not np.isfinite(moments.mean).all():
            continue
        mean = moments.mean.ravel()
        set_weights(layer, layer.inputs[1].array, bias_of(layer) - mean)
        if reader:
            set_weights(reader, reader.inputs[1].array, bias_of(reader) + reader.inputs[1].array @ mean)
        unname(*tensors)
    return bool(paths)


def scores_of(softmax: Op) -> list[Value]:
    """Return the tensors from a BATCH_MATMUL, through scales and masks, to the SOFTMAX, if nothing else reads them."""
    paths = [[softmax.inputs[0]]]
    for path in paths:
        if path[0].made_only_by("BATCH_MATMUL"):
            return path
        op = path[0].made_only_by("ADD", "MUL", unfused=True)
        if op and (op.kind == "ADD" or with_scalar(op)):
            paths += [[x, *path] for x in op.inputs if x.shape == op.output.shape]
    return []


def _key_paths(softmax: Op, calib: Calibration) -> Iterator[_Path]:
    """Yield the path of the keys, if each channel of their layer reaches all keys alike."""
    scores = scores_of(softmax)
    product = scores[0].producer if scores else None
    keys = _path_to_second_input(product, calib) if product else []
    if product and keys and not np.ptp(_source_channels(keys), -2 if product.attrs["adj_y"] else -1).any():
        yield _Path([*keys, *scores])


def _value_paths(softmax: Op, calib: Calibration) -> Iterator[_Path]:
    """Yield the path of the values, if a FULLY_CONNECTED reads the channels of their layer in their first order."""
    for product in softmax.output.users:
        is_plain = product.kind == "BATCH_MATMUL" and not any(product.attrs.values()) and product.output.is_static
        values = _path_to_second_input(product, calib) if is_plain else []
        if not values or np.ptp(_source_channels(values), -2).any():
            continue
        results = [product.output]
        while len(users := list(results[-1].users)) == 1 and users[0].kind in REARRANGEMENTS:
            results.append(users[0].output)
        if len(users) == 1 and users[0].kind == "FULLY_CONNECTED" and is_editable(users[0], calib):
            channels = _source_channels(results, _source_channels(values)[..., :1, :])
            if channels.shape[-1] == channels_of(values[0]) and (channels == np.arange(channels.shape[-1])).all():
                yield _Path([*values, *results], users[0])


def _path_to_second_input(product: Op, calib: Calibration) -> list[Value]:
    """Return the tensors from a layer's result to the second input of `product`, if nothing else reads them."""
    path = [product.inputs[1]]
    while move := path[0].made_only_by(*REARRANGEMENTS):
        path.insert(0, move.inputs[0])
    is_private = len(path[0].users) == 1 and product.inputs[0] is not path[-1]
    return path if is_private and linear_producer(path[0], calib) and all(x.is_static for x in path) else []


def _source_channels(path: list[Value], first: Array | None = None) -> Array:
    """Return the channel that each element at the end of a path of moves came from. `first` labels its start."""
    if first is None:
        first = np.arange(channels_of(path[0]))
    channels = np.broadcast_to(first, np.array(path[0].shape))
    for x in path[1:]:
        transpose = x.made_by("TRANSPOSE")
        channels = channels.transpose(transpose.attrs["perm"]) if transpose else channels.reshape(np.array(x.shape))
    return channels
