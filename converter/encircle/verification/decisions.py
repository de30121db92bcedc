"""Outputs such as class indices and truth values, which a quantized model may get wrong on a close call."""

from collections.abc import Sequence

from encircle.runtimes.runner import RunError
from encircle.verification.converted import Converted
from encircle.verification.difference import measure
from encircle.verification.layers import Layer, upstream
from encircle.verification.source import Source
from encircle.verification.steps import held_by_file
from encircle.verification.trial import Trial


def scores_behind(output: str, layers: Sequence[Layer], source: Source) -> list[Layer]:
    """The last layers before `output` that hold amounts: those that its decisions are made from."""
    found = upstream(layers, output, through=lambda layer: layer.tensor in source.decisions)
    return [layer for layer in found if layer.tensor not in source.decisions]


def share_unexplained(output: str, scores: Sequence[Layer], source: Source, file: Converted, trial: Trial) -> float:
    """The share of `output` that still differs when the source decides from the file's own `scores`."""
    if not scores:
        return 1
    try:
        held = held_by_file([output, *(layer.tensor for layer in scores)], source, file, trial.feeds, trial.inputs)
        decided = held.pop(output)
        (expected,) = source.fed_with(held).run([{**trial.feeds, **held}], [output])
    except RunError:
        return 1
    return measure(decided, expected, 0).share
