"""Works out the arena that a model needs on tflite-micro, by following the steps of `AllocateTensors`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from encircle.analysis.kernel_memory import Build, aligned, persistent_bytes, scratch_buffers, tensor_record_bytes
from encircle.analysis.liveness import ALIGNMENT, Liveness, bytes_of
from encircle.analysis.memory_plan import plan_memory
from encircle.ir import INT16, Graph, Op, Value
from encircle.ir.operands import operands
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM

_ALLOCATOR_POINTERS = 32
"""The allocator and the planner live in the arena, and are about as large as so many pointers."""
_RECORDER_BYTES = 240
"""The interpreter of the Python package also records its allocations there."""
_PLANNER_BYTES = 40
"""While it plans, the interpreter needs this much for each buffer."""
_REQUEST_BYTES, _SPARE_REQUESTS = 16, 12
_FULL_RECORD_POINTERS = 8
"""An input, an output, and each tensor that a kernel looks at in `Prepare`, gets a record of so many pointers."""
_SCALE_RECORD_BYTES = 32


@dataclass
class Buffer:
    """Stands for `size` bytes that are in use from the step `first` to `last`. The file may give their offset."""

    size: int
    first: int
    last: int
    offset: int | None = None


@dataclass
class Allocation:
    """Holds all that the interpreter allocates for a model."""

    steps: Mapping[Op, int]
    """The operators of all subgraphs have the steps at which they run."""
    operands: Mapping[Op, Sequence[Value]]
    """These are the tensors that each operator reads in the file."""
    buffers: Sequence[Buffer]
    """Each computed tensor has one, in the order of the file."""
    tensor_count: int
    graph_count: int
    variables: Sequence[Value]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def size(self) -> int:
        """Return the bytes that suffice on every build."""
        return max(map(self.size_on, Build))

    def size_on(self, build: Build) -> int:
        """Return the most that is in use at once: while kernels are prepared, while buffers are planned, or after."""
        pointer = build.pointer_bytes
        scratch = [
            Buffer(aligned(size), step, step) for op, step in self.steps.items() for size in scratch_buffers(op, build)
        ]
        kept = (_ALLOCATOR_POINTERS + 3 * self.graph_count + len(scratch)) * pointer
        kept += _RECORDER_BYTES * (build is Build.REFERENCE) + self.tensor_count * tensor_record_bytes(build)
        kept += sum(persistent_bytes(op, build) for op in self.steps) + sum(map(bytes_of, self.variables))

        requests = _REQUEST_BYTES * (len(scratch) + _SPARE_REQUESTS)
        preparing = max((self._prepare_bytes(op, build) for op in self.steps), default=0)
        lifetimes = (2 * pointer + 16) * (self.tensor_count + len(scratch)) + pointer * self.graph_count
        planning = aligned(lifetimes) + _PLANNER_BYTES * (len(self.buffers) + len(scratch))
        sides = (self.inputs, self.outputs)
        interface = sum(aligned(pointer * len(side)) + _full_records(side, build) for side in sides)
        running = _planned_size([*self.buffers, *scratch]) + interface
        return aligned(kept) + aligned(max(requests + max(preparing, planning), running)) + ALIGNMENT

    def _prepare_bytes(self, op: Op, build: Build) -> int:
        """Return the bytes of the records that a kernel looks at. Some ask twice, and none is freed until the end."""
        times = 1 if op.kind in ("FULLY_CONNECTED", SEQUENCE_LSTM) else 2
        return times * _full_records([*self.operands[op], *op.outputs], build)


def allocation_of(graph: Graph) -> Allocation:
    """Return the allocation for the lean file of a finished graph, or a slightly larger one."""
    liveness = Liveness(graph)
    plan = plan_memory(liveness)
    steps = {op: step for step, op in enumerate(liveness.steps) if op}
    buffers = [
        Buffer(lifetime.size, lifetime.first, lifetime.last, plan and plan.offsets[value])
        for value, lifetime in liveness.of.items()
    ]
    states = {op: [_state_of(op), _state_of(op)] for op in steps if op.kind == SEQUENCE_LSTM}
    read = {op: [*operands(op), *states.get(op, ())] for op in steps}
    count = len(liveness.of) + len(states) * (2 + GATES + 1)
    for each in graph.walk():
        constants = [(x, bool(op.graphs)) for op in each.ops for x in read[op] if x.constant]
        count += len({(x.constant and x.constant.key, x.quantization, in_flow) for x, in_flow in constants})
        count += sum(x.constant is not None for x in each.outputs)
    variables = [state for pair in states.values() for state in pair]
    return Allocation(steps, read, buffers, count, len(list(graph.walk())), variables, graph.inputs, graph.outputs)


def _state_of(lstm: Op) -> Value:
    """Return a tensor that is as large as the cell of a fused LSTM."""
    y = lstm.output
    state = Value(INT16 if y.quantization else y.dtype, y.shape[1:])
    state.quantization = y.quantization
    return state


def _full_records(values: Iterable[Value], build: Build) -> int:
    """Return the size of the full records of these tensors, which hold a copy of their zero points."""
    counts = [len(value.quantization.scales) if value.quantization else 0 for value in values]
    scales = sum(_SCALE_RECORD_BYTES + aligned(4 * count, 8) for count in counts if count)
    return len(counts) * _FULL_RECORD_POINTERS * build.pointer_bytes + scales


def _planned_size(buffers: Sequence[Buffer]) -> int:
    """Place the buffers that have no offset as the runtime does: the largest first, each in the lowest gap."""
    placed = [each for each in buffers if each.offset is not None]
    unplaced = sorted((each for each in reversed(buffers) if each.offset is None), key=lambda each: -each.size)
    firsts, lasts, starts, ends = np.zeros((4, len(buffers)), np.int64)
    for count, each in enumerate([*placed, *unplaced]):
        offset = each.offset
        if offset is None:
            meeting = np.flatnonzero((firsts[:count] <= each.last) & (lasts[:count] >= each.first))
            offset = _lowest_gap(zip(starts[meeting].tolist(), ends[meeting].tolist(), strict=True), each.size)
        firsts[count], lasts[count], starts[count], ends[count] = each.first, each.last, offset, offset + each.size
    return int(ends.max(initial=0))


def _lowest_gap(taken: Iterable[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in sorted(taken):
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset
