"""Gives each computed tensor its offset in the arena, so that the arena is as small as the largest live set.

That is not always possible, and to find the best plan is NP-hard. But some order of the tensors gives the best plan if
each takes the lowest free offset in turn, so the search is for that order.
"""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from encircle.analysis.kernel_memory import Build, aligned, scratch_buffers
from encircle.analysis.liveness import Lifetime, Liveness
from encircle.ir import Op, Value

_MOST_OVERLAPS = 2_000_000
"""A graph with more pairs of tensors that are live together gets no plan."""
_EFFORT = 600_000
"""The search ends once it has looked at so many such pairs."""
_MOST_ROUNDS = 1000
_Overlaps = Mapping[Lifetime, Sequence[Lifetime]]
_Offsets = Mapping[Lifetime, int]


class MemoryPlan(NamedTuple):
    offsets: dict[Value, int]
    size: int


def plan_memory(liveness: Liveness) -> MemoryPlan | None:
    """Return the smallest plan that the search finds, or None for a graph that is too large to search.

    The runtime puts the scratch buffers of its kernels into the gaps, so the plan leaves room for those of any build.
    """
    tensors = liveness.lifetimes
    scratch = [Lifetime(size, step, step) for step, size in enumerate(map(scratch_bytes, liveness.steps)) if size]
    lifetimes = sorted([*tensors, *scratch], key=lambda lifetime: lifetime.first)
    overlaps = _overlaps(lifetimes)
    if overlaps is None:
        return None
    live = liveness.live_bytes()
    least = max(live)
    least_with_scratch = max([least, *(live[each.first] + each.size for each in scratch)])
    limits = dict.fromkeys(tensors, least) | dict.fromkeys(scratch, least_with_scratch)

    def excess(offsets: _Offsets) -> int:
        return _size(offsets, tensors) - least + _size(offsets, lifetimes) - least_with_scratch

    # The search starts from the order of the runtime's own planner.
    order = sorted([*tensors, *scratch], key=lambda lifetime: lifetime.size)[::-1]
    best = offsets = _placed(order, overlaps)
    draws, effort = random.Random(0), 1 + sum(len(others) + 1 for others in overlaps.values())
    for _ in range(min(_EFFORT // effort, _MOST_ROUNDS)):
        if not excess(best):
            break
        order = _promoted(order, offsets, limits, draws)
        offsets = _placed(order, overlaps)
        best = min(best, offsets, key=excess)
    return MemoryPlan({value: best[lifetime] for value, lifetime in liveness.of.items()}, _size(best, tensors))


def scratch_bytes(op: Op | None) -> int:
    """Return what a kernel needs beside its tensors while it runs, on the build that needs most."""
    return max(sum(map(aligned, scratch_buffers(op, build))) for build in Build) if op and op.outputs else 0


def needed_bytes(liveness: Liveness) -> list[int]:
    """Return the bytes of the tensors and the scratch buffers that are in use at each step."""
    return [size + scratch_bytes(op) for op, size in zip(liveness.steps, liveness.live_bytes(), strict=True)]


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
    order: Sequence[Lifetime], offsets: _Offsets, limits: Mapping[Lifetime, int], draws: random.Random
) -> list[Lifetime]:
    """Move each lifetime that ends above its limit forward in the order, by a random distance so as not to cycle."""
    places = {
        lifetime: place * draws.random() - 1 if offsets[lifetime] + lifetime.size > limits[lifetime] else place
        for place, lifetime in enumerate(order)
    }
    return sorted(order, key=places.__getitem__)


def _size(offsets: _Offsets, lifetimes: Sequence[Lifetime]) -> int:
    return max((offsets[lifetime] + lifetime.size for lifetime in lifetimes), default=0)
