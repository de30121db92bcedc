"""Judges the outputs that --detections adds, on the samples on which the boxes and scores before them were judged."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from encircle.errors import Caution
from encircle.fidelity.bar import MIN_SQNR
from encircle.fidelity.detections import Agreement, Found, Slack, SourceBoxes
from encircle.fidelity.figures import sqnr_of_decisions
from encircle.ir import Array
from encircle.ir.interface import DETECTION_OUTPUTS, Detections
from encircle.runtimes.runner import RunError
from encircle.verification.converted_file import Converted
from encircle.verification.source_model import UnverifiableError
from encircle.verification.trial import Replay, expected_of
from encircle.verification.verdict import Verdict

_TOLERANCES = 5
"""A corner is a sum of two of the source's values and a score a product, so they get a few times the tolerance."""
_LEAST_NOISE = 0.01
"""A rounded score or coordinate may always move by this much, which is some quantized values of int8."""


def before_suppression(file: Converted, detections: Detections) -> Converted:
    """Return the file as if it ended at the source's output."""
    probe = file.probes({detections.output}).get(detections.output)
    shape = probe.tensor.shape if probe else ()
    if (
        probe is None
        or detections.box_axis >= len(shape)
        or (shape[detections.box_axis] or 0) <= detections.first_class
    ):
        raise UnverifiableError(f"the file lacks the boxes and scores '{detections.output}' behind its detections")
    return file.ending_at(probe.tensor)


def judge_detections(
    verdict: Verdict, file: Converted, replay: Replay, tolerance: float, lowest_sqnr: float | None
) -> None:
    """Give the verdict a failure or a note. `lowest_sqnr` is None for a float file, whose every detection must agree.

    For a noisy file it is the bar for a detection, and for the share of wrong ones: 10 dB allow one in ten.
    """
    slack = Slack(_TOLERANCES * tolerance)
    bar = None if lowest_sqnr is None else min(lowest_sqnr, MIN_SQNR)
    if bar is not None:
        slack = Slack(max(slack.absolute, _LEAST_NOISE), 10 ** (-bar / 20))
    try:
        agreements = list(_agreements(file, replay, slack))
    except RunError as error:
        verdict.failure = f"the converted model fails: {error}"
        return
    missed, invented = (np.concatenate(side) for side in zip(*agreements, strict=True))
    if not (missed.size or invented.size):
        verdict.notes.append(
            Caution("neither side detects anything on these inputs; give images with objects as --data")
        )
        return
    counts = f"the file has {invented.size:,} and the source {missed.size:,}"
    wrong = f"{missed.sum():,} missed and {invented.sum():,} made up"
    sqnr = sqnr_of_decisions([np.concatenate(each) for each in agreements]) or 0
    if (missed.any() or invented.any()) if bar is None else sqnr < bar:
        verdict.failure = f"the detections differ from the source's: {counts}, with {wrong}"
    else:
        verdict.notes.append(f"detections: {counts}, with {wrong} apart from close calls")


def _agreements(file: Converted, replay: Replay, slack: Slack) -> Iterator[Agreement]:
    detections, feeding = file.interface.detections, replay.feeding
    assert detections
    results = file.run(map(feeding.inputs_for, replay.runs()))
    for expected in expected_of(feeding.source, replay.runs()):
        found = _rows_in_use(list(islice(results, len(file.outputs))), detections.max_detections)
        yield SourceBoxes(expected[detections.output], detections).agreement_with(found, slack)


def _rows_in_use(outputs: Sequence[Array], most: int) -> Found:
    if [each.shape for each in outputs] != [(1, most, 4), (1, most), (1, most), (1,)]:
        raise RunError(f"its outputs are not those of {most} detections")
    *lists, [count] = outputs
    if count not in range(most + 1):
        raise RunError(f"'{DETECTION_OUTPUTS[-1]}' is {count}, which is no number of rows")
    if any(each[0, int(count) :].any() for each in lists):
        raise RunError("the unused rows of its detections are not zero")
    return Found(*(each[0, : int(count)] for each in lists))
