"""Makes a graph need a smaller arena on tflite-micro: by default where that costs little, and further on request."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from encircle.analysis.arena_size import allocation_of
from encircle.analysis.edge_savings import saved_bytes
from encircle.analysis.kernel_memory import Build, persistent_bytes, tensor_record_bytes
from encircle.analysis.liveness import Liveness
from encircle.analysis.memory_plan import scratch_bytes
from encircle.analysis.work import total_multiply_adds
from encircle.errors import UnsupportedError
from encircle.ir import Graph, Op
from encircle.ir.copying import GraphCopy
from encircle.passes.patches.estimates import Prices
from encircle.passes.patches.rewrite import Tiling, compute_in_patches
from encircle.passes.patches.search import Choice, Profile, choices, promising_runs
from encircle.passes.patches.spans import window_of
from encircle.passes.wider_kernels import drop_cheap_pads, drop_pad, widening_before
from encircle.targets.fit.faulty_kernels import avoid_faulty_kernels
from encircle.targets.spec.target import Target

_PADS = ("PAD", "PADV2")
_LITTLE_WORK = 0.15
"""Unasked, a model gets at most this share of multiply-adds more to lower its peak."""
_WORTH_PATCHES = 0.95
"""Unasked, patches must bring the arena down to this share."""
_FEW_PATCHES = (1, 2, 3)
_ESTIMATE_ERROR = 0.03
_SMALLEST_TRIED = 6


def _kept_bytes(op: Op) -> int:
    """Return what the runtime keeps for an operator and its results, on the build that keeps most."""
    return max(persistent_bytes(op, build) + len(op.outputs) * tensor_record_bytes(build) for build in Build)


_PRICES = Prices(_kept_bytes, of_copy=170)


def arena_of(graph: Graph) -> int:
    """Return the size that the header will state."""
    return allocation_of(graph).size()


class _Trial(NamedTuple):
    arena: int
    graph: Graph


def spare_padded_copies(graph: Graph, target: Target) -> None:
    """Keep PAD from holding a second copy of a tensor.

    A wider kernel takes its place where that costs next to nothing. At the peak of memory it may cost a little more,
    and where it cannot be used there, the image is padded patch by patch.
    """
    drop_cheap_pads(graph, target.takes)
    spare_work = _LITTLE_WORK * total_multiply_adds(graph)
    while pad := _pad_at_the_peak(graph):
        widening = widening_before(next(iter(pad.output.users)))
        if not (widening and widening.added_work <= spare_work and drop_pad(graph, widening, target.takes)):
            break
        spare_work -= widening.added_work


def pad_in_patches(graph: Graph, target: Target) -> None:
    """Compute a PAD at the peak of memory and its reader in a few patches, which takes no more multiply-adds."""
    if not _pad_at_the_peak(graph):
        return
    found = choices(graph, Profile(graph), _padded_runs(graph), _PRICES, _FEW_PATCHES)
    if best := min(found, key=lambda choice: choice.memory, default=None):
        trial = _tried(graph, best.tilings, target)
        if trial and trial.arena <= _WORTH_PATCHES * arena_of(graph):
            _apply(graph, best.tilings, target)


def _padded_runs(graph: Graph) -> list[range]:
    """Return each padding together with the next operator, if only that reads it."""
    return [
        range(position, position + 2)
        for position, (pad, reader) in enumerate(pairwise(graph.ops))
        if pad.kind in _PADS and list(pad.output.users) == [reader] and window_of(pad) and window_of(reader)
    ]


def _pad_at_the_peak(graph: Graph) -> Op | None:
    """Return the padding whose result is made or read where most memory is live, if only one operator reads it."""
    if not any(op.kind in _PADS for op in graph.ops):
        return None
    op = _peak_of(graph)
    pad = op if op.kind in _PADS else op.inputs and op.inputs[0].made_by(*_PADS)
    return pad if pad and len(pad.output.users) == 1 and pad.output.graph is graph else None


def _peak_of(graph: Graph) -> Op:
    live = Liveness(graph).by_operator()
    return max(live, key=lambda op: live[op] + scratch_bytes(op), default=graph.sink)


def fit_arena(graph: Graph, target: Target, limit: int) -> None:
    """Compute layers in patches, with the least extra work that lets the arena fit in `limit` bytes, or refuse."""
    is_static = all(x.is_static for op in graph.all_ops() for x in op.inputs)
    least = _tried(graph, (), target) if is_static else None
    if least is None or least.arena <= limit:  # What the target lacks is a better reason to refuse, which comes next.
        avoid_faulty_kernels(graph, target)
        return
    for choice in _worth_trying(graph, limit, least.arena):
        trial = _tried(graph, choice.tilings, target)
        if trial and trial.arena <= limit:
            graph.note(_in_words(graph, trial.graph, choice.tilings))
            _apply(graph, choice.tilings, target)
            return
        if trial and trial.arena < least.arena:
            least = trial
    raise _refusal(least, limit)


def _worth_trying(graph: Graph, limit: int, arena: int) -> list[Choice]:
    """Return the choices that may fit, from the least work to the most.

    The smallest ones are always among them, so the least arena that a refusal names can be asked for.
    """
    if not any(map(window_of, graph.ops)):
        return []
    profile = Profile(graph)
    found = choices(graph, profile, [*promising_runs(graph, profile), *_padded_runs(graph)], _PRICES)
    room = limit * (1 + _ESTIMATE_ERROR) - (arena - profile.live.max())
    smallest = sorted(found, key=lambda choice: choice.memory)[:_SMALLEST_TRIED]
    return [choice for choice in found if choice.memory <= room or choice in smallest]


def _apply(graph: Graph, tilings: Sequence[Tiling], target: Target) -> None:
    """A patch has another shape than the whole, and so it may meet a fault of a kernel that the whole did not."""
    compute_in_patches(graph, tilings)
    avoid_faulty_kernels(graph, target)


def _tried(graph: Graph, tilings: Sequence[Tiling], target: Target) -> _Trial | None:
    """Apply the tilings to a copy. Return None if the target lacks an operator in the form that they need."""
    trial = GraphCopy(graph).graph
    _apply(trial, tilings, target)
    is_exact = not trial.notes  # A fault that has no exact cure leaves a note.
    return _Trial(arena_of(trial), trial) if is_exact and all(map(target.host.takes, trial.ops)) else None


def _in_words(before: Graph, after: Graph, tilings: Sequence[Tiling]) -> str:
    count = sum(tiling.stop - tiling.start for tiling in tilings)
    added = total_multiply_adds(after) / max(total_multiply_adds(before), 1) - 1
    return f"to fit --max-arena, {count} operators are computed in patches, for {max(added, 0):.1%} more multiply-adds"


def _refusal(least: _Trial, limit: int) -> UnsupportedError:
    flags, peak = _helping_flags(least.graph), _peak_of(least.graph)
    return UnsupportedError(
        f"the model does not fit --max-arena {limit:,}: the least that it can reach is {least.arena:,} bytes,"
        " with the peak at this node",
        node=peak.origin if peak.origin.output else None,
        hint=f"try {' and '.join(flags)}" if flags else "",
    )


def _helping_flags(graph: Graph) -> list[str]:
    flags = [] if any(y.quantization for op in graph.all_ops() for y in op.outputs) else ["--quantize int8"]
    if saved_bytes(graph, channels_last=True, integer_io=True):
        flags += [] if saved_bytes(graph, channels_last=True) is None else ["--channels-last"]
        flags += [] if saved_bytes(graph, integer_io=True) is None else ["--integer-io"]
    return flags
