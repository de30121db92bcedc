"""Replaces the tables of a Fourier transform by RFFT2D, which is smaller and faster from 512 samples on."""

from collections.abc import Callable

from encircle.analysis.reach import producers_of, upstream
from encircle.ir import Builder, Graph, Op
from encircle.ir.operators import LAYERS
from encircle.passes.rewriting import Replacement, rewrite


def use_fast_fourier_transforms(graph: Graph, is_taken: Callable[[Op], bool]) -> None:
    """Replace the transforms that the lowering has tagged, if the target takes the new operators.

    One behind a layer keeps its tables. No accelerator has RFFT2D, so it would cut the network in two.
    """

    def rule(b: Builder, op: Op) -> Replacement:
        if "fourier_result" not in op.tags:
            return None
        earlier = producers_of(upstream(op.inputs))
        start = next((each for each in earlier if "fourier_signal" in each.tags and each.origin == op.origin), None)
        if start is None or any(_is_layer(each) for each in producers_of(upstream(start.inputs))):
            return None
        spectrum = b.emit("RFFT2D", start.output, lengths=start.output.shape[1:])
        parts = [b.emit(kind, spectrum) for kind in ("REAL", "IMAG")]
        if not all(map(is_taken, producers_of([spectrum, *parts]))):
            return None
        rows, _, bins = spectrum.shape
        pairs = b.concat([b.reshape(part, (rows, bins, 1)) for part in parts], 2)
        return b.reshape(pairs, op.output.shape)

    rewrite(graph, rule)


def _is_layer(op: Op) -> bool:
    """Return whether `op` sums products for several channels, unlike a filter of the waveform."""
    return op.kind in (*LAYERS, "BATCH_MATMUL") and op.output.shape[-1] != 1
