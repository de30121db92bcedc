"""Runs both models with their inner tensors as outputs, in a bounded number of runs."""

import math
from collections.abc import Iterator, Mapping, Sequence

from encircle.frontend.onnx.walk import used_names
from encircle.verification.converted_file import Converted, Probe
from encircle.verification.difference import EQUAL, Difference
from encircle.verification.fault_location import Layer, connect
from encircle.verification.io_matching import compare
from encircle.verification.source_model import SIZES_ONLY, Source
from encircle.verification.trial import Trial

_LARGE_BYTES = 2**22
_BYTES_AT_ONCE = 2**30
_MOST_BATCHES = 4


def trace(source: Source, converted: Converted, trial: Trial, tolerance: float, *, whole: bool) -> list[Layer]:
    """Compare the inner tensors on one trial, and return them as layers.

    Unless `whole`, large tensors that no weight touches, such as attention maps, are compared only if another differs.
    """
    made = {name for node in source.nodes for name in node.output if name}
    read = {name for node in source.nodes if node.op_type not in SIZES_ONLY for name in used_names(node)}
    probes = converted.probes((made & read) - source.random - trial.outputs.keys())
    differences = {name: difference for name, difference in trial.outputs.items() if name not in source.random}
    sizes = {name: _bytes_of(probe, trial) for name, probe in probes.items()}

    def compare_all(names: list[str]) -> None:
        for batch in _batches({name: sizes[name] for name in names}):
            differences.update(_compare(source, converted, trial, [probes[name] for name in batch], tolerance))

    waiting = {name for name, size in sizes.items() if size > _LARGE_BYTES and trial.agrees and not whole}
    if waiting:
        for layer in connect(source, dict.fromkeys(probes, EQUAL) | differences):
            if layer.has_weights(source):
                waiting -= {each.tensor for each in (layer, *layer.parents)}
    compare_all([name for name in probes if name not in waiting])
    if not all(difference.agrees for difference in differences.values()):
        compare_all([name for name in probes if name in waiting])
    return connect(source, differences)


def in_batches(layers: Sequence[Layer], converted: Converted, trial: Trial) -> Iterator[list[Layer]]:
    """Split the layers into batches whose tensors fit in memory together."""
    by_name = {layer.tensor: layer for layer in layers}
    sizes = {name: _bytes_of(probe, trial) for name, probe in converted.probes(set(by_name)).items()}
    for batch in _batches(dict.fromkeys(by_name, 0) | sizes):
        yield [by_name[name] for name in batch]


def _compare(
    source: Source, converted: Converted, trial: Trial, probes: list[Probe], tolerance: float
) -> Iterator[tuple[str, Difference]]:
    wanted = source.run([trial.feeds], [probe.name for probe in probes])
    results = converted.run([trial.inputs], [probe.tensor for probe in probes])
    for probe, want, stored in zip(probes, wanted, results, strict=True):
        if len(probe.order) == want.ndim:
            want = want.transpose(probe.order)
        if want.size == stored.size:  # A target may need axes merged or added.
            yield probe.name, compare(probe.tensor, stored, want.reshape(stored.shape), tolerance)


def _bytes_of(probe: Probe, trial: Trial) -> int:
    """Return the size of a probe's tensor, or a guess if it has a dynamic dimension."""
    if None in probe.tensor.shape:
        return 2 * max((array.nbytes for array in trial.inputs), default=0)
    return 4 * math.prod(size or 0 for size in probe.tensor.shape)


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Split tensors into a few batches. Each costs a run of both models, and is held in memory at once."""
    room = max(_BYTES_AT_ONCE, sum(sizes.values()) / _MOST_BATCHES)
    batch: list[str] = []
    filled = 0
    for name, size in sizes.items():
        batch.append(name)
        filled += size
        if filled >= room:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
