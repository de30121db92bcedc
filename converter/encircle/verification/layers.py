"""The difference at each ONNX tensor that the file holds, and the node at which a difference arises."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto

from encircle.onnx_tools.graph.walk import label, used_names
from encircle.verification.difference import Difference
from encircle.verification.source import SIZES_ONLY, Source

ROUNDING = 3e-5  # errors up to here are usual in float32
_LAST_DIGIT = 1e-7
_STEEP = 10  # a sound layer seldom multiplies an error by this much
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WEIGHTED = (*_PRODUCTS, "QLinearConv", "QLinearMatMul", "LSTM", "GRU", "RNN")
_GENTLE = ("Add", "BatchNormalization", "Clip", "Div", "Mul", "Relu", "Sub")  # these do not magnify an error
_VANISHING = (
    *("Cast", "DequantizeLinear", "Dropout", "Flatten", "Identity", "Pad", "QuantizeLinear", "Reshape", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)


@dataclass(eq=False)
class Layer:
    """The ONNX `nodes` that the file computes as one step, from the tensors of `parents` to `tensor`."""

    tensor: str
    difference: Difference
    nodes: list[NodeProto] = field(default_factory=list)
    parents: list["Layer"] = field(default_factory=list)

    @property
    def node(self) -> NodeProto:
        """The node that does the work: a Conv, rather than the Pad before it or the Relu after it."""
        return min(self.nodes, key=lambda node: (node.op_type not in _WEIGHTED, node.op_type in _VANISHING))

    @property
    def error_before(self) -> float:
        return max((parent.difference.error for parent in self.parents), default=0)

    @property
    def snr_before(self) -> float:
        return min((parent.difference.snr for parent in self.parents), default=math.inf)

    @property
    def fused(self) -> list[NodeProto]:
        main = self.node
        return [node for node in self.nodes if node is not main and node.op_type not in _VANISHING]

    def has_weights(self, source: Source) -> bool:
        return any(node.op_type in _WEIGHTED and not source.live >= set(node.input) for node in self.nodes)

    def __str__(self) -> str:
        kinds = list(dict.fromkeys(node.op_type for node in self.fused))
        return label(self.node) + (f" (fused with {', '.join(kinds)})" if kinds else "")


def connect(source: Source, differences: Mapping[str, Difference]) -> list[Layer]:
    """A layer for each compared tensor, in the source's order. Nodes that work on constants or sizes are in none."""
    makers: dict[str, int] = {}
    layers: dict[str, Layer] = {}
    for place, node in enumerate(source.nodes):
        if node.op_type not in SIZES_ONLY and not source.live.isdisjoint(used_names(node)):
            makers |= dict.fromkeys(node.output, place)
        for name in node.output:
            if name in differences:
                layers[name] = Layer(name, differences[name], *_trace_back(place, source.nodes, makers, layers))
    return list(layers.values())


def _trace_back(
    last: int, nodes: Sequence[NodeProto], makers: Mapping[str, int], layers: Mapping[str, Layer]
) -> tuple[list[NodeProto], list[Layer]]:
    places, pending, parents = {last}, [last], {}
    while pending:
        for name in used_names(nodes[pending.pop()]):
            if name in layers:
                parents[name] = layers[name]
            elif name in makers and makers[name] not in places:
                places.add(makers[name])
                pending.append(makers[name])
    return [nodes[place] for place in sorted(places)], list(parents.values())


def upstream(layers: Sequence[Layer], tensor: str, through: Callable[[Layer], bool] = bool) -> list[Layer]:
    """The layer of `tensor` and those that it depends on, in order. The search ends where `through` is false."""
    reached = {layer for layer in layers if layer.tensor == tensor}
    for layer in reversed(layers):
        if layer in reached and through(layer):
            reached.update(layer.parents)
    return [layer for layer in layers if layer in reached]


def origin_of(layer: Layer) -> Layer:
    """The layer at which the difference in `layer` begins. It may have stayed within the tolerance for a while."""
    while layer.difference.is_numeric and layer.error_before > max(ROUNDING, layer.difference.error / _STEEP):
        layer = max(layer.parents, key=lambda parent: parent.difference.error)
    return layer


def amplifier_of(output: Layer) -> Layer:
    """The layer that magnifies the error most, on the way by which the largest errors reach `output`."""
    way = [output]
    while way[-1].error_before > ROUNDING:
        way.append(max(way[-1].parents, key=lambda parent: parent.difference.error))
    return max(reversed(way), key=lambda layer: min(layer.difference.error, 1) / max(layer.error_before, _LAST_DIGIT))


def wrong_weights(layers: Sequence[Layer]) -> Iterator[Layer]:
    """The layers with weights that turn sound inputs into a wrong result, which later layers may average away."""
    for layer in layers:
        is_sudden = layer.error_before < min(ROUNDING, layer.difference.error / _STEEP)
        is_plain = layer.node.op_type in _PRODUCTS and all(node.op_type in _GENTLE for node in layer.fused)
        if is_plain and is_sudden and not layer.difference.agrees:
            yield layer


def greatest_losses(layers: Sequence[Layer], count: int) -> list[Layer]:
    """The layers that add most noise to what they receive, relative to their signal."""

    def added_noise(layer: Layer) -> float:
        return float(10 ** (-max(layer.difference.snr, -100) / 10) - 10 ** (-max(layer.snr_before, -100) / 10))

    return sorted((layer for layer in layers if added_noise(layer) > 0), key=added_noise, reverse=True)[:count]
