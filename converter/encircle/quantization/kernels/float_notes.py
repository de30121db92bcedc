"""What the summary says about a quantized model."""

import math
from collections.abc import Iterable, Mapping, Sequence

_FEWEST_LEVELS = 8
_OUTPUTS_SHOWN = 6


def float_note(nodes: Iterable[tuple[str, str]]) -> str:
    """`nodes` are kinds of operator, each with a name that finds it."""
    names: dict[str, list[str]] = {}
    for kind, name in nodes:
        names.setdefault(kind, []).append(name)
    entries = [
        f"{kind} '{found[0]}'" if len(found) == 1 else f"{kind} x{len(found)} (such as '{found[0]}')"
        for kind, found in names.items()
    ]
    return f"computed in float, for want of an integer kernel or of scales: {'; '.join(entries)}"


def range_note(name: str, parts: Sequence[str], widths: Sequence[float], bits: int) -> str | None:
    """A warning if the `parts` that are joined under one scale span such different `widths` that one is nearly lost."""
    narrowest, widest = min(filter(None, widths), default=0), max(widths, default=0)
    if not narrowest or 2**bits * narrowest / widest >= _FEWEST_LEVELS:
        return None
    levels = math.ceil(2**bits * narrowest / widest)
    return (
        f"warning: Concat '{name}' puts ranges {narrowest:.3g} and {widest:.3g} wide under one scale, which leaves the "
        f"narrow one {levels} of {2**bits} levels; end the model before it with --outputs {','.join(parts)}"
    )


def noise_note(figures: Mapping[str, float]) -> str:
    return f"SQNR on calibration data: {_listed(figures)}"


def ruin_note(figures: Mapping[str, float], *, is_int8: bool) -> str:
    wider = "try --quantize mixed, int16x8 or dynamic-int8" if is_int8 else "try --quantize dynamic-int8"
    return (
        f"warning: rounding leaves little of {_listed(figures)}; {wider}, "
        "or give --keep-float the layers that --verify finds noisiest"
    )


def widening_note(nodes: int, share: float, figures: Mapping[str, float], aside: int) -> str:
    where = f"{nodes} of the nodes, with {share:.0%} of the multiply-adds" if nodes else "no node"
    kept = f"; {aside} samples that were set aside keep {_listed(figures)}" if aside and figures else ""
    return f"int16 activations in {where}{kept}"


def shortfall_note(wanted: float, nodes: Sequence[object]) -> str:
    return (
        f"warning: {wanted:g} dB is out of reach, and more int16 would gain nothing; "
        f"most noise is left at {', '.join(map(str, nodes))}, which --keep-float can take"
    )


def _listed(figures: Mapping[str, float]) -> str:
    """The worst outputs first."""
    worst = sorted(figures, key=figures.__getitem__)[:_OUTPUTS_SHOWN]
    entries = [f"'{name}' {'exact' if figures[name] == math.inf else f'{figures[name]:.1f} dB'}" for name in worst]
    return ", ".join(entries) + (f" and {len(figures) - len(worst)} more" if len(figures) > len(worst) else "")
