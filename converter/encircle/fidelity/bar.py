"""States how much of its source a quantized model must keep, and refuses one that keeps less."""

import math
from collections.abc import Mapping, Sequence

from encircle.errors import AccuracyError, first_few

MIN_SQNR = 10.0
"""Without --min-decibels each part must keep this many dB. There the noise is a third of the signal."""
_PARTS_SHOWN = 6


def bar_for(min_decibels: float | None) -> float:
    return MIN_SQNR if min_decibels is None else min_decibels


def ruined_parts(sqnr: Mapping[str, float], min_decibels: float | None) -> dict[str, float]:
    return {label: value for label, value in sqnr.items() if value < bar_for(min_decibels)}


def refuse_if_ruined(
    sqnr: Mapping[str, float], min_decibels: float | None, nodes: Sequence[object] = (), advice: Sequence[str] = ()
) -> None:
    """Refuse if a part, by its label, keeps less than the bar.

    `nodes` are those at fault. Each piece of `advice` must have been tried, and found to help.
    """
    if not (ruined := ruined_parts(sqnr, min_decibels)):
        return
    bar, worst = bar_for(min_decibels), min(ruined.values())
    accept = [f"--min-decibels {math.floor(worst)} accepts the loss"] if math.isfinite(worst) else []
    raise refusal(f"quantization keeps less than {bar:g} dB of SQNR: {list_sqnr(ruined)}", nodes, [*advice, *accept])


def refusal(reason: str, nodes: Sequence[object], advice: Sequence[str]) -> AccuracyError:
    error = AccuracyError(f"{reason}; most noise arises at {', '.join(map(str, nodes))}" if nodes else reason)
    error.hints += advice
    return error


def list_sqnr(sqnr: Mapping[str, float]) -> str:
    """Return a text that lists the worst parts, worst first."""
    worst = sorted(sqnr, key=sqnr.__getitem__)
    return first_few([f"'{label}' {sqnr_in_words(sqnr[label])}" for label in worst], _PARTS_SHOWN)


def sqnr_in_words(sqnr: float) -> str:
    return {math.inf: "exact", -math.inf: "another shape, or NaN"}.get(sqnr, f"{sqnr:.1f} dB")
