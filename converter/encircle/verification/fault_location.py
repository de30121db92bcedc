"""Compares the inner tensors of both models, to find the node at which a difference arises."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto

from encircle.frontend.onnx.walk import label, used_names
from encircle.ir import Array
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Feeds
from encircle.verification.converted_file import Converted, Probe
from encircle.verification.difference import Difference, measure
from encircle.verification.io_matching import as_source_values
from encircle.verification.source_instability import is_covered, spreads_of
from encircle.verification.source_model import SIZES_ONLY, Source, replaced
from encircle.verification.trial import Feeding

ROUNDING = 3e-5  # Errors up to here are usual in float32.
_LAST_DIGIT = 1e-7
_STEEP = 10  # A sound layer seldom multiplies an error by this much.
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WEIGHTED = (*_PRODUCTS, "QLinearConv", "QLinearMatMul", "LSTM", "GRU", "RNN")
_GENTLE = ("Add", "BatchNormalization", "Clip", "Div", "Mul", "Relu", "Sub")  # These do not magnify an error.
_VANISHING = (
    *("Cast", "DequantizeLinear", "Dropout", "Flatten", "Identity", "Pad", "QuantizeLinear", "Reshape", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)


@dataclass(eq=False)
class Layer:
    """The ONNX `nodes` that the file computes as one unit, from the tensors of `parents` to `tensor`."""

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
    def sqnr_before(self) -> float:
        return min((parent.difference.sqnr for parent in self.parents), default=math.inf)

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
    """Return a layer for each compared tensor, in the source's order. Nodes on constants or sizes are in none."""
    makers: dict[str, int] = {}
    layers: dict[str, Layer] = {}
    for position, node in enumerate(source.nodes):
        if node.op_type not in SIZES_ONLY and not source.live.isdisjoint(used_names(node)):
            makers |= dict.fromkeys(node.output, position)
        for name in node.output:
            if name in differences:
                layers[name] = Layer(name, differences[name], *_trace_back(position, source.nodes, makers, layers))
    return list(layers.values())


def _trace_back(
    last: int, nodes: Sequence[NodeProto], makers: Mapping[str, int], layers: Mapping[str, Layer]
) -> tuple[list[NodeProto], list[Layer]]:
    """Return the nodes that lead to the node at `last`, back to the compared tensors, and the layers of those."""
    positions, pending, parents = {last}, [last], {}
    while pending:
        for name in used_names(nodes[pending.pop()]):
            if name in layers:
                parents[name] = layers[name]
            elif name in makers and makers[name] not in positions:
                positions.add(makers[name])
                pending.append(makers[name])
    return [nodes[position] for position in sorted(positions)], list(parents.values())


def upstream(layers: Sequence[Layer], tensor: str, through: Callable[[Layer], bool] = bool) -> list[Layer]:
    """Return the layer of `tensor` and those that it depends on, in order, stopping where `through` is false."""
    reached = {layer for layer in layers if layer.tensor == tensor}
    for layer in reversed(layers):
        if layer in reached and through(layer):
            reached.update(layer.parents)
    return [layer for layer in layers if layer in reached]


def origin_of(layer: Layer) -> Layer:
    """Return the layer at which the difference in `layer` begins, perhaps still within the tolerance."""
    while layer.difference.is_numeric and layer.error_before > max(ROUNDING, layer.difference.error / _STEEP):
        layer = max(layer.parents, key=lambda parent: parent.difference.error)
    return layer


def amplifier_of(output: Layer) -> Layer:
    """Return the layer that magnifies the error most, on the path by which the largest errors reach `output`."""
    path = [output]
    while path[-1].error_before > ROUNDING:
        path.append(max(path[-1].parents, key=lambda parent: parent.difference.error))
    return max(reversed(path), key=lambda layer: min(layer.difference.error, 1) / max(layer.error_before, _LAST_DIGIT))


def wrong_weights(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yield the layers whose weights turn sound inputs into a wrong result, which later layers may hide."""
    for layer in layers:
        is_sudden = layer.error_before < min(ROUNDING, layer.difference.error / _STEEP)
        is_plain = layer.node.op_type in _PRODUCTS and all(node.op_type in _GENTLE for node in layer.fused)
        if is_plain and is_sudden and not layer.difference.agrees:
            yield layer


def greatest_losses(layers: Sequence[Layer], count: int) -> list[Layer]:
    """Return the layers that add most noise to what they receive, relative to their signal."""

    def added_noise(layer: Layer) -> float:
        return float(10 ** (-max(layer.difference.sqnr, -100) / 10) - 10 ** (-max(layer.sqnr_before, -100) / 10))

    return sorted((layer for layer in layers if added_noise(layer) > 0), key=added_noise, reverse=True)[:count]


def held_by_file(
    names: Collection[str], source: Source, file: Converted, feeds: Feeds, inputs: list[Array]
) -> dict[str, Array]:
    """Return the file's values of these ONNX tensors, in the source's types and shapes."""
    probes = file.probes(set(names))
    if len(probes) < len(set(names)):
        raise RunError("the file lacks a tensor")
    if not probes:
        return {}
    stored = file.run([inputs], [probe.tensor for probe in probes.values()])
    wanted = source.run([feeds], list(probes))
    return {each.name: _as_onnx(each, *pair) for each, *pair in zip(probes.values(), stored, wanted, strict=True)}


def unsound_layers(layers: Sequence[Layer], feeding: Feeding, feeds: Feeds, limit: float) -> Iterator[Layer]:
    """Yield the layers that add an error above `limit` by themselves, each with the error that it adds.

    The source computes each layer from the file's own tensors, so no error is inherited or magnified. The model's
    outputs are taken from the unchanged file.
    """
    source = feeding.source
    inner = {each.tensor for layer in layers for each in (layer, *layer.parents)}.difference(source.outputs)
    held = held_by_file(inner, source, feeding.converted, feeds, feeding.inputs_for(feeds))
    stepwise, all_feeds = source.fed_with(held), {**feeds, **held}
    own = {layer.tensor: replaced(layer.tensor) for layer in layers if layer.tensor in held}
    results = stepwise.run([all_feeds], [*source.outputs, *own.values()])
    expected = dict(zip(source.outputs, results, strict=False))
    found = {name: measure(held[name], want, limit) for name, want in zip(own, results, strict=True)}
    if len(own) < len(layers):
        (trial,) = feeding.trials((lambda: [feeds], [expected]), limit)
        found |= trial.outputs
    doubtful = {
        own.get(layer.tensor, layer.tensor): layer for layer in layers if not _is_small(found[layer.tensor], limit)
    }
    if not doubtful:
        return
    for spreads in spreads_of(stepwise, lambda: [all_feeds], list(doubtful), limit):
        for name, layer in doubtful.items():
            if not is_covered(found[layer.tensor], spreads[name]):
                yield replace(layer, difference=found[layer.tensor])


def _is_small(difference: Difference, limit: float) -> bool:
    """Check the SQNR as well as the error, which overlooks tiny tensors that a later layer may magnify."""
    return difference.agrees and difference.sqnr >= -20 * math.log10(limit)


def _as_onnx(probe: Probe, stored: Array, want: Array) -> Array:
    if stored.size != want.size:
        raise RunError(f"'{probe.name}' has another size than in the source")
    order = probe.order if len(probe.order) == want.ndim else tuple(range(want.ndim))
    values = as_source_values(probe.tensor, stored, want.dtype).astype(want.dtype)
    return values.reshape(want.transpose(order).shape).transpose(np.argsort(order))
