"""Each layer by itself: the source computes it from the file's own tensors, so nothing is inherited or magnified."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import Feeds
from encircle.verification.converted import Converted, Probe
from encircle.verification.difference import Difference, measure
from encircle.verification.layers import Layer
from encircle.verification.matching import as_source_values
from encircle.verification.source import Source, replaced
from encircle.verification.spread import is_covered, spreads_of
from encircle.verification.trial import Feeding


def held_by_file(
    names: Collection[str], source: Source, file: Converted, feeds: Feeds, inputs: list[Array]
) -> dict[str, Array]:
    """The file's values of these ONNX tensors, in the source's types and shapes."""
    probes = file.probes(set(names))
    if len(probes) < len(set(names)):
        raise RunError("the file lacks a tensor")
    stored = file.run([inputs], [probe.tensor for probe in probes.values()]) if probes else ()
    wanted = source.run([feeds], list(probes)) if probes else ()
    return {each.name: _as_onnx(each, *pair) for each, *pair in zip(probes.values(), stored, wanted, strict=True)}


def unsound_steps(layers: Sequence[Layer], feeding: Feeding, feeds: Feeds, limit: float) -> Iterator[Layer]:
    """The layers that add an error above `limit`, with what they add. The outputs are those of the file as it is."""
    source = feeding.source
    inner = {each.tensor for layer in layers for each in (layer, *layer.parents)}.difference(source.outputs)
    held = held_by_file(inner, source, feeding.converted, feeds, feeding.inputs_for(feeds))
    stepwise, all_feeds = source.fed_with(held), {**feeds, **held}
    own = {layer.tensor: replaced(layer.tensor) for layer in layers if layer.tensor in held}
    results = stepwise.run([all_feeds], [*source.outputs, *own.values()])
    expected = dict(zip(source.outputs, results, strict=False))
    found = {name: measure(held[name], want, limit) for name, want in zip(own, results, strict=True)}
    if len(own) < len(layers):
        (trial,) = feeding.trials(([feeds].copy, [expected]), limit)
        found |= trial.outputs
    doubtful = {
        own.get(layer.tensor, layer.tensor): layer for layer in layers if not _is_small(found[layer.tensor], limit)
    }
    for spreads in spreads_of(stepwise, [all_feeds].copy, list(doubtful), limit) if doubtful else ():
        for name, layer in doubtful.items():
            if not is_covered(found[layer.tensor], spreads[name]):
                yield replace(layer, difference=found[layer.tensor])


def _is_small(difference: Difference, limit: float) -> bool:
    """The noise counts too, as the error overlooks tiny tensors, which a later layer may magnify."""
    return difference.agrees and difference.snr >= -20 * math.log10(limit)


def _as_onnx(probe: Probe, stored: Array, want: Array) -> Array:
    if stored.size != want.size:
        raise RunError(f"'{probe.name}' has another size than in the source")
    order = probe.order if len(probe.order) == want.ndim else tuple(range(want.ndim))
    values = as_source_values(probe.tensor, stored, want.dtype).astype(want.dtype)
    return values.reshape(want.transpose(order).shape).transpose(np.argsort(order))
