"""Measures each part of each output against the source, in the way that its meaning calls for."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from encircle.fidelity.figures import (
    sqnr_of_decisions,
    sqnr_of_logits,
    sqnr_of_scores,
    sqnr_of_stretched,
    sqnr_of_values,
)
from encircle.fidelity.meanings import Meaning
from encircle.fidelity.parts import Part, find_parts
from encircle.fidelity.rows import MAX_ROWS, pair_rows, take_rows
from encircle.ir import Array

Outputs = Mapping[str, Sequence[Array]]
"""It maps the name of each output to its array for each sample."""
Figures = dict[str, float]
"""It maps the label of each part to its SQNR in dB."""


def measure_outputs(
    results: Outputs, references: Outputs, meanings: Mapping[str, Meaning], standard_errors: float = 0
) -> dict[str, Figures]:
    """Return the figures of each output, over all samples together. A part that is empty or all 0 has none."""
    found: dict[str, Figures] = {}
    lists: defaultdict[object, dict[str, Meaning]] = defaultdict(dict)
    for name, want in references.items():
        got, meaning = results[name], meanings.get(name, Meaning())
        if key := _list_key(got, want, meaning.row_axis):
            lists[key][name] = meaning
        else:
            found[name] = _known(_measure(name, got, want, meaning, standard_errors))
    for together in lists.values():
        found |= _measure_lists(results, references, together, standard_errors)
    return {name: found[name] for name in references}


def all_parts(figures: Mapping[str, Figures]) -> Figures:
    return {label: sqnr for parts in figures.values() for label, sqnr in parts.items()}


def distribution_label(name: str) -> str:
    """Return the label of the figure for the distribution that the logits `name` give."""
    return f"softmax({name})"


def _known(figures: Iterator[tuple[str, float | None]]) -> Figures:
    return {label: sqnr for label, sqnr in figures if sqnr is not None}


def _measure(
    name: str, got: Sequence[Array], want: Sequence[Array], meaning: Meaning, standard_errors: float
) -> Iterator[tuple[str, float | None]]:
    pairs = list(zip(got, want, strict=True))
    if any(ours.shape != theirs.shape for ours, theirs in pairs):
        may_differ = meaning.has_rounded_length or meaning.row_axis is not None
        has_rank = all(ours.ndim == theirs.ndim for ours, theirs in pairs)
        yield name, sqnr_of_stretched(got, want) if may_differ and has_rank else -math.inf
    elif meaning.are_decisions:
        yield name, sqnr_of_decisions([ours != theirs for ours, theirs in pairs], standard_errors)
    elif want[0].dtype.kind != "f":
        yield name, sqnr_of_values(got, want, standard_errors)
    elif meaning.are_logits:
        yield name, sqnr_of_values(got, want, standard_errors)
        yield distribution_label(name), sqnr_of_logits(got, want, standard_errors)
    else:
        for part in find_parts(want, meaning.pieces):
            yield part.label(name), _sqnr_of_part(part, got, want, standard_errors)


def _sqnr_of_part(part: Part, got: Sequence[Array], want: Sequence[Array], standard_errors: float) -> float | None:
    if not part.elements.all():
        got, want = ([each[np.broadcast_to(part.elements, each.shape)] for each in side] for side in (got, want))
    if part.are_indices:
        return sqnr_of_decisions([np.rint(a) != b for a, b in zip(got, want, strict=True)], standard_errors)
    return (sqnr_of_scores if part.are_scores else sqnr_of_values)(got, want, standard_errors)


def _list_key(got: Sequence[Array], want: Sequence[Array], axis: int | None) -> object:
    """Return a key that is equal for the outputs that hold the same rows, or None if these are no rows to pair."""
    if axis is None or any(each.ndim <= axis or each.shape[axis] > MAX_ROWS for each in (*got, *want)):
        return None
    if len({each.shape[axis + 1 :] for each in (*got, *want)}) > 1:
        return None
    if any(a.shape[:axis] != b.shape[:axis] or 0 in b.shape[:axis] for a, b in zip(got, want, strict=True)):
        return None
    return tuple((math.prod(each.shape[:axis]), each.shape[axis]) for each in (*got, *want))


def _measure_lists(
    results: Outputs, references: Outputs, meanings: Mapping[str, Meaning], standard_errors: float
) -> dict[str, Figures]:
    """Measure outputs that hold the same rows, such as boxes, scores and classes."""
    ours, theirs = (
        {name: _lists_in(side[name], meaning.row_axis or 0) for name, meaning in meanings.items()}
        for side in (results, references)
    )
    paired = pair_rows(list(zip(*ours.values(), strict=True)), list(zip(*theirs.values(), strict=True)))

    def figures(name: str, meaning: Meaning) -> Iterator[tuple[str, float | None]]:
        got = [take_rows(rows, pairs.got) for rows, pairs in zip(ours[name], paired, strict=True)]
        want = [take_rows(rows, pairs.want) for rows, pairs in zip(theirs[name], paired, strict=True)]
        if theirs[name][0].dtype.kind != "f":
            wrong = [(a != b).any(tuple(range(1, b.ndim))) for a, b in zip(got, want, strict=True)]
            yield name, sqnr_of_decisions(wrong, standard_errors)
            return
        axis, pieces = meaning.row_axis or 0, meaning.pieces
        if pieces is not None and math.prod(pieces.shape[: axis + 1]) > 1:
            pieces = None
        for part in find_parts(references[name], pieces, first_axis=axis + 1):
            in_rows = part._replace(elements=part.elements[(0,) * axis])
            yield part.label(name), _sqnr_of_part(in_rows, got, want, standard_errors)

    return {name: _known(figures(name, meaning)) for name, meaning in meanings.items()}


def _lists_in(samples: Sequence[Array], axis: int) -> list[Array]:
    """Split the samples along all axes before that of the rows, which hold a batch."""
    return [rows for each in samples for rows in each.reshape(math.prod(each.shape[:axis]), *each.shape[axis:])]
