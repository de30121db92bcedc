"""Outputs such as class indices and truth values, which a quantized model may get wrong on a close call."""

from collections.abc import Sequence

import numpy as np

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import RunError
from encircle.verification.converted import Converted, Probe
from encircle.verification.difference import measure
from encircle.verification.layers import Layer, upstream
from encircle.verification.matching import as_source_values
from encircle.verification.source import Source
from encircle.verification.trial import Trial


def scores_behind(output: str, layers: Sequence[Layer], source: Source) -> list[Layer]:
    """The last layers before `output` that hold amounts: those that its decisions are made from."""
    found = upstream(layers, output, through=lambda layer: layer.tensor in source.decisions)
    return [layer for layer in found if layer.tensor not in source.decisions]


def share_unexplained(output: str, scores: Sequence[Layer], source: Source, file: Converted, trial: Trial) -> float:
    """The share of `output` that still differs when the source decides from the file's own `scores`."""
    probes = file.probes({output, *(layer.tensor for layer in scores)})
    if not scores or len(probes) <= len(scores):
        return 1
    try:
        stored = file.run([trial.inputs], [probe.tensor for probe in probes.values()])
        wanted = source.run([trial.feeds], list(probes))
        held = {each.name: _as_onnx(each, *pair) for each, *pair in zip(probes.values(), stored, wanted, strict=True)}
        decided = held.pop(output)
        (expected,) = source.fed_with(held).run([{**trial.feeds, **held}], [output])
    except RunError:
        return 1
    return measure(decided, expected, 0).share


def _as_onnx(probe: Probe, stored: Array, want: Array) -> Array:
    """The file's values in the type, shape and order of axes of `want`."""
    order = probe.order if len(probe.order) == want.ndim else tuple(range(want.ndim))
    values = as_source_values(probe.tensor, stored, want.dtype).astype(want.dtype)
    return values.reshape(want.transpose(order).shape).transpose(np.argsort(order))
