"""Evaluates one node in float64.

onnxruntime does so where it has a kernel for doubles, and `onnx.reference` does the rest. The operators that the latter
computes wrongly or in float32 are written out here.
"""

import math

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from helpers.fuzz.nodes import session_for

_WITHOUT_KERNEL = {"Conv", "ConvTranspose", "Resize", "InstanceNormalization", "GlobalAveragePool", "GlobalMaxPool"}
"""More are added as they are met, since a session that fails takes as long as one that runs."""


def widened(array):
    return array.astype(np.float64) if array.dtype == np.float32 else array


@np.errstate(all="ignore")
def evaluate(node, opset, feeds):
    """The node's results for each feed. A feed holds all that the node reads, with floats in float64."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type == "Cast":
        return [[feed[node.input[0]].astype(_wide_type(attributes["to"]))] for feed in feeds]
    if function := _WRITTEN_OUT.get(node.op_type):
        return [function(*map(feed.get, node.input), **attributes)[: len(node.output)] for feed in feeds]
    if node.op_type not in _WITHOUT_KERNEL:
        try:
            session = session_for(_with_doubles(node), opset, feeds[0])
            return [session.run(None, feed) for feed in feeds]
        except NoKernel:
            _WITHOUT_KERNEL.add(node.op_type)
    reference = ReferenceEvaluator(node, opsets={"": opset})
    return [list(map(np.asarray, reference.run(None, feed))) for feed in feeds]


def _wide_type(kind):
    return widened(np.empty(0, helper.tensor_dtype_to_np_dtype(kind))).dtype


def _with_doubles(node):
    """A copy whose subgraphs declare float64 for float32."""
    copy = type(node)()
    copy.CopyFrom(node)
    for attribute in copy.attribute:
        for value in [*attribute.g.input, *attribute.g.output]:
            declared = value.type.tensor_type
            declared.elem_type = helper.np_dtype_to_tensor_dtype(_wide_type(declared.elem_type))
    return copy


_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x, approximate):
    if approximate == b"tanh":
        return [np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))]
    return [np.asarray(x * _erfc(-x / math.sqrt(2)) / 2)]


def _average_pool(x, kernel_shape, strides, count_include_pad, pads=None, auto_pad=None, ceil_mode=0):
    """A window is a box, so the mean is taken along one axis after the other."""
    for place, (kernel, stride) in enumerate(zip(kernel_shape, strides, strict=True)):
        size = x.shape[2 + place]
        before, after = pads[place :: len(strides)] if pads else _same_padding(size, kernel, stride, auto_pad)
        steps = (before + size + after - kernel) / stride
        starts = np.arange(1 + (math.ceil if ceil_mode else math.floor)(steps))[:, None] * stride - before
        places = np.arange(-before, size + after)
        in_window, in_image = (starts <= places) & (places < starts + kernel), (places >= 0) & (places < size)
        counts = (in_window if count_include_pad else in_window & in_image).sum(1, keepdims=True)
        x = np.moveaxis(np.tensordot(in_window[:, in_image] / counts, x, (1, 2 + place)), 0, 2 + place)
    return [x]


def _same_padding(size, kernel, stride, auto_pad):
    total = 0 if auto_pad == b"VALID" else max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
    before = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
    return before, total - before


def _recurrent(x, weights, recurrences, bias, lengths, hidden_size, direction):
    """RNN, GRU and LSTM without a bias. The number of gates tells them apart."""
    steps, batch, _ = x.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    states = np.zeros((steps, len(weights), batch, hidden_size))
    last = np.zeros(states.shape[1:])
    for way, row in np.ndindex(len(weights), batch):
        hidden = cell = np.zeros(hidden_size)
        for time in range(lengths[row])[:: -1 if way or direction == b"reverse" else 1]:
            given = (weights[way] @ x[time, row]).reshape(-1, hidden_size)
            hidden, cell = _cell(given, recurrences[way].reshape(-1, hidden_size, hidden_size), hidden, cell)
            states[time, way, row] = last[way, row] = hidden
    return [states, last]


def _cell(given, recurrence, hidden, cell):
    gates = given + recurrence @ hidden
    if len(gates) == 1:
        return np.tanh(gates[0]), cell
    if len(gates) == 3:
        update, reset = _sigmoid(gates[:2])
        return _sigmoid(-gates[0]) * np.tanh(given[2] + recurrence[2] @ (reset * hidden)) + update * hidden, cell
    entry, output, forget = _sigmoid(gates[:3])
    cell = forget * cell + entry * np.tanh(gates[3])
    return output * np.tanh(cell), cell


_WRITTEN_OUT = {
    "AveragePool": _average_pool,
    "Elu": lambda x: [np.where(x > 0, x, np.expm1(x))],
    "Erf": lambda x: [np.vectorize(math.erf, otypes=[float])(x)],
    "Gelu": _gelu,
    "Mish": lambda x: [np.asarray(x * np.tanh(np.logaddexp(0, x)))],
    "Sigmoid": lambda x: [np.asarray(_sigmoid(x))],
    "Softplus": lambda x: [np.asarray(np.logaddexp(0, x))],
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _recurrent),
}
