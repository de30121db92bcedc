"""Gives each computed tensor its offset in the arena, so that the arena is as small as the largest live set.

That is not always possible, and to find the best plan is NP-hard. But some order of the tensors gives the best plan if
each takes the lowest free offset in turn, so the search is for that order.
"""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from encircle.analysis.liveness import Lifetime, Liveness
from encircle.ir import Value

_MOST_OVERLAPS = 2_000_000
"""A graph with more pairs of tensors that are live together gets no plan."""
_EFFORT = 1_500_000
"""The search ends once it has looked at so many such pairs."""
_MOST_ROUNDS = 1000
_Overlaps = Mapping[Lifetime, Sequence[Lifetime]]


class MemoryPlan(NamedTuple):
    offsets: dict[Value, int]
    size: int


def plan_memory(liveness: Liveness) -> MemoryPlan | None:
    """Return the smallest plan that the search finds, or None for a graph that is too large to search."""
    overlaps = _overlaps(liveness.lifetimes)
    if overlaps is None:
        return None
    least = max(liveness.live_bytes())
    effort = sum(len(others) + 1 for others in overlaps.values())
    # The first order is that of the runtime's own planner, so no plan is worse than none.
    order = sorted(liveness.lifetimes, key=lambda lifetime: lifetime.size)[::-1]
    best = offsets = _placed(order, overlaps)
    draws = random.Random(0)
    for _ in range(min(_EFFORT // max(effort, 1), _MOST_ROUNDS)):
        if _size(best) == least:
            break
        order = _promoted(order, offsets, least, draws)
        offsets = _placed(order, overlaps)
        best = min(best, offsets, key=_size)
    return MemoryPlan({value: best[lifetime] for value, lifetime in liveness.of.items()}, _size(best))


def _overlaps(lifetimes: Sequence[Lifetime]) -> _Overlaps | None:
    """Return the others that each lifetime meets. They come in the order in which they start."""
    overlaps: dict[Lifetime, list[Lifetime]] = {}
    live: list[Lifetime] = []
    count = 0
    for lifetime in lifetimes:
        live = [other for other in live if other.last >= lifetime.first]
        count += len(live)
        if count > _MOST_OVERLAPS:
            return None
        overlaps[lifetime] = list(live)
        for other in live:
            overlaps[other].append(lifetime)
        live.append(lifetime)
    return overlaps


def _placed(order: Sequence[Lifetime], overlaps: _Overlaps) -> dict[Lifetime, int]:
    """Give each lifetime in turn the lowest offset that is free."""
    offsets: dict[Lifetime, int] = {}
    for lifetime in order:
        offset = 0
        for start, size in sorted((offsets[other], other.size) for other in overlaps[lifetime] if other in offsets):
            if start - offset >= lifetime.size:
                break
            offset = max(offset, start + size)
        offsets[lifetime] = offset
    return offsets


def _promoted(
    order: Sequence[Lifetime], offsets: Mapping[Lifetime, int], limit: int, draws: random.Random
) -> list[Lifetime]:
    """Move each lifetime that ends above `limit` forward in the order, by a random distance so as not to cycle."""
    places = {
        lifetime: place * draws.random() - 1 if offsets[lifetime] + lifetime.size > limit else place
        for place, lifetime in enumerate(order)
    }
    return sorted(order, key=places.__getitem__)


def _size(offsets: Mapping[Lifetime, int]) -> int:
    return max((offset + lifetime.size for lifetime, offset in offsets.items()), default=0)
