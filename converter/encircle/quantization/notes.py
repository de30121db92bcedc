"""What the summary says about a quantized model."""

import math
from collections.abc import Iterable, Sequence

_FEWEST_LEVELS = 8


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
