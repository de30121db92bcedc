"""Searches where to cut a graph into runs, and the grid of each, for the least memory and the least extra work.

The arena is the highest peak of any run, plus what the runtime keeps for the operators of all runs. So for each cap on
the peak and each price of a kept byte, the best cuts are a shortest path along the operators.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from encircle.analysis.liveness import Liveness
from encircle.analysis.memory_plan import needed_bytes
from encircle.analysis.work import total_multiply_adds
from encircle.ir import Array, Graph
from encircle.passes.patches.estimates import Estimates, Prices, estimate
from encircle.passes.patches.rewrite import Tiling
from encircle.passes.patches.spans import Run, window_of

_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10)
"""A grid has so many rows or columns. tflite-micro joins at most 10 tensors at once."""
_LONGEST_RUN = 48
_MOST_RUNS = 1500
_DEEPEST_CUT = 16
"""No cap is lower than the present peak divided by this."""
_CAPS = 200
_BYTE_PRICES = (0.01, 0.1, 0.3, 1, 3, 1000)
"""A kept byte is worth so many times the model's multiply-adds for each byte of its peak."""


class Choice(NamedTuple):
    """Holds a way to tile the graph, with its estimates."""

    work: float
    memory: float
    """These are the bytes at the peak, and those that the runtime keeps for the added operators."""
    tilings: tuple[Tiling, ...]


class Profile:
    """Holds the live bytes along the operators of a graph. Those of a subgraph count for the operator that runs it."""

    def __init__(self, graph: Graph) -> None:
        liveness, own = Liveness(graph), set(graph.ops)
        live = np.array(needed_bytes(liveness))
        self._steps = np.array([*(step for step, op in enumerate(liveness.steps) if op in own), len(live)])
        self._firsts, self._lasts, self._sizes = np.array(
            [(each.first, each.last, each.size) for each in liveness.lifetimes], np.int64
        ).T
        self.live: Array = np.maximum.reduceat(live, self._steps[:-1])

    def passing(self, start: int, stop: int) -> int:
        """Return the bytes that are live both before the operator `start` and at the operator `stop`."""
        last = min(self._steps[stop], self._steps[-1] - 1)
        return int(self._sizes[(self._firsts < self._steps[start]) & (self._lasts >= last)].sum())


def promising_runs(graph: Graph, profile: Profile) -> list[range]:
    """Return the runs that hold a high peak, and that start and stop where less is live than nearby."""
    has_window = [window_of(op) is not None for op in graph.ops]
    unchangeable = profile.live[np.logical_not(has_window)].max(initial=0)
    floor = max(unchangeable, profile.live.max() // _DEEPEST_CUT)
    runs: list[range] = []
    for stretch in _stretches(has_window):
        widths = [np.inf, *(profile.passing(cut, cut) for cut in range(stretch.start, stretch.stop + 1)), np.inf]
        cuts = [
            stretch.start + at - 1 for at in range(1, len(widths) - 1) if widths[at] == min(widths[at - 1 : at + 2])
        ]
        cuts = sorted({stretch.start, *cuts, stretch.stop})
        runs += [range(start, stop) for start in cuts for stop in cuts if 1 < stop - start <= _LONGEST_RUN]
    peaks = {run: profile.live[run.start : run.stop].max() for run in runs}
    high = [run for run in runs if peaks[run] > floor]
    return sorted(high, key=lambda run: (-peaks[run], len(run)))[:_MOST_RUNS]


def _stretches(flags: Sequence[bool]) -> Iterator[range]:
    """Yield each longest range of true flags."""
    start = 0
    for position, flag in enumerate([*flags, False]):
        if not flag:
            if position > start:
                yield range(start, position)
            start = position + 1


def choices(
    graph: Graph, profile: Profile, runs: Sequence[range], prices: Prices, counts: Sequence[int] = _COUNTS
) -> list[Choice]:
    """Return the best ways to tile some of `runs`, from the least work to the most."""
    ending: dict[int, dict[range, Estimates]] = {}
    for run in runs:
        entering, passing = profile.passing(run.start, run.start), profile.passing(run.start, run.stop)
        ops = Run.of(graph.ops[run.start : run.stop])
        ending.setdefault(run.stop, {})[run] = estimate(ops, counts, prices, entering=entering, passing=passing)
    top = profile.live.max()
    caps = np.repeat(np.geomspace(top / _DEEPEST_CUT, top, _CAPS), len(_BYTE_PRICES))
    byte_prices = np.tile(_BYTE_PRICES, _CAPS) * max(total_multiply_adds(graph) / top, 1)

    # For each pair of a cap and a price, these hold the best way through the first so many operators.
    costs, starts, grids = [np.zeros(len(caps))], {}, {}
    for stop, live in enumerate(profile.live, 1):
        costs.append(np.where(live <= caps, costs[-1], np.inf))
        if stop in ending:
            starts[stop], grids[stop] = np.full(len(caps), -1), np.zeros(len(caps), int)
        for run, each in ending.get(stop, {}).items():
            peak, overhead, work = (table.reshape(-1, 1) for table in each)
            added = np.where(peak <= caps, work + byte_prices * overhead, np.inf)
            cost = costs[run.start] + added.min(axis=0)
            is_better = cost < costs[stop]
            costs[stop][is_better], starts[stop][is_better] = cost[is_better], run.start
            grids[stop][is_better] = added.argmin(axis=0)[is_better]

    def choice(setting: int) -> Choice:
        stop, tilings, peak, overhead, work = len(graph.ops), [], 0.0, 0.0, 0.0
        while stop:
            start = int(starts[stop][setting]) if stop in starts else -1
            if start < 0:
                stop, peak = stop - 1, max(peak, profile.live[stop - 1])
                continue
            grid, each = divmod(int(grids[stop][setting]), len(counts)), ending[stop][range(start, stop)]
            tilings.append(Tiling(start, stop, counts[grid[0]], counts[grid[1]]))
            peak, overhead, work = max(peak, each.peak[grid]), overhead + each.overhead[grid], work + each.work[grid]
            stop = start
        return Choice(float(work), float(peak + overhead), tuple(reversed(tilings)))

    return sorted({each for each in map(choice, np.flatnonzero(np.isfinite(costs[-1])).tolist()) if each.tilings})
