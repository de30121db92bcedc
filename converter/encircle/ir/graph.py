"""Defines values, operators and graphs, with the links from each value to its producer and its users."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from encircle.errors import ConversionError
from encircle.ir.budget import Allowance
from encircle.ir.constants import Constant
from encircle.ir.dims import Dim, Shape, is_static, product
from encircle.ir.dtypes import Array, DType
from encircle.ir.interface import Interface

Tag: TypeAlias = Literal[
    "fails_on_purpose",
    "finite_peak",
    "fourier_result",
    "fourier_signal",
    "needs_float32",
    "position_table",
    "unranked",
    "widened",
    "wraps_indices",
]
"""Tells a later stage why an operator was made.

fails_on_purpose: it stops the run where the source would fail, so it must reach a kernel that reports errors.
finite_peak: it ends a clamp that only keeps a LogSumExp's shift finite, and any finite number does for an infinite one.
fourier_signal, fourier_result: they are the RESHAPEs before and after a transform that RFFT2D can compute.
needs_float32: float16 would spoil its result, so no rewrite may bring it to a GPU delegate.
position_table: it is a GATHER from a table that the converter has made for a decoder's positions.
unranked: the file states no shape for its result, as for a tensor of unknown rank.
widened: the mode `mixed` computes it in float, so it becomes no integer kernel even between quantized tensors.
wraps_indices: it is a FLOOR_MOD that only turns negative indices into positive ones.
"""


class Origin(NamedTuple):
    """Names the ONNX node that an operator came from. Its first output identifies it, as names may be missing."""

    op_type: str
    name: str
    output: str

    def __str__(self) -> str:
        if not self.op_type:
            return f"tensor '{self.output}'"
        return f"{self.op_type} node '{self.name}'" if self.name else f"{self.op_type} node that makes '{self.output}'"


class Narrowing(NamedTuple):
    """Says where int64 may be computed in int32, although no interval proves that it fits."""

    is_allowed: bool = False
    """--int32 allows it everywhere."""
    fitting_nodes: frozenset[Origin] = frozenset()
    """The integers of these nodes fit by nature."""

    def covers(self, node: Origin) -> bool:
        return self.is_allowed or node in self.fitting_nodes


class Blocks(NamedTuple):
    """Gives each run of `size` elements along the last axis a scale of its own."""

    size: int
    scales: Constant
    """The scales have the tensor's shape, with the last axis divided by `size`. They are loaded on demand."""
    ggml: bool = False
    """The file has each scale before its block, as GGML does, rather than in a tensor of their own."""


@dataclass(frozen=True)
class Quantization:
    """Holds the parameters of real = scale * (stored - zero_point), for the tensor or for each index along `axis`.

    With `blocks`, the scales are theirs and the zero point is 0, so both tuples are empty.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None
    blocks: Blocks | None = None


class Value:
    """Stands for a tensor: a constant (usable in any graph), an input of `graph`, or a result of `producer`.

    A value with a `name` holds the ONNX tensor of that name, transposed by `order` if that is set.
    """

    __slots__ = ("constant", "dtype", "graph", "name", "order", "producer", "quantization", "shape", "users")

    def __init__(self, dtype: DType, shape: Shape, graph: Graph | None = None, producer: Op | None = None) -> None:
        self.dtype, self.shape, self.graph, self.producer = dtype, shape, graph, producer
        self.users: dict[Op, None] = {}
        self.constant: Constant | None = None
        self.quantization: Quantization | None = None
        self.name: str | None = None
        self.order: tuple[int, ...] | None = None

    @classmethod
    def holding(cls, constant: Constant) -> Value:
        value = cls(constant.dtype, constant.shape)
        value.constant = constant
        return value

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return is_static(self.shape)

    @property
    def is_unranked(self) -> bool:
        return self.producer is not None and "unranked" in self.producer.tags

    @property
    def is_constant(self) -> bool:
        """This is true if the contents are numbers known now, and not dynamic dimensions or a result."""
        return self.constant is not None and not self.constant.symbolic

    @property
    def array(self) -> Array:
        assert self.constant is not None
        return self.constant.load()

    @property
    def scalar(self) -> float | None:
        """This is the one number that fills a small constant, and None for any other value."""
        if not (self.constant and self.constant.small and self.constant.nbytes and self.is_constant):
            return None
        array = self.array
        first: float = array.item(0)
        return first if array.size == 1 or (array == first).all() else None

    def made_by(self, *kinds: str, unfused: bool = False) -> Op | None:
        """Return the producer if it is of one of `kinds`. With `unfused` it must also have no fused activation."""
        op = self.producer
        if op is None or op.kind not in kinds or (unfused and op.activation):
            return None
        return op

    def made_only_by(self, *kinds: str, unfused: bool = False) -> Op | None:
        """Return the same as `made_by` if this value has one user, so that the two operators may be merged."""
        return self.made_by(*kinds, unfused=unfused) if len(self.users) == 1 else None

    def replace_with(self, other: Value) -> None:
        """Make every user read `other`. If that has no name, it takes this value's."""
        if other is self:
            return
        for user in self.users:
            user.inputs = [other if value is self else value for value in user.inputs]
        other.users.update(self.users)
        self.users = {}
        if other.name is None:
            other.name, other.order = self.name, self.order

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Op:
    """Applies one operator of the table in `ir.operators`.

    What TFLite passes as tensors (a shape, a permutation, axes) is in `attrs` here, and may hold dynamic dimensions.
    The last pass computes those, appends them to `inputs` and lists their names in `computed`.
    """

    __slots__ = ("attrs", "computed", "erased", "graphs", "inputs", "kind", "origin", "outputs", "owner", "tags")

    def __init__(self, kind: str, inputs: Sequence[Value], attrs: dict[str, Any], origin: Origin) -> None:
        self.kind, self.attrs, self.origin = kind, attrs, origin
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.graphs: tuple[Graph, ...] = ()
        self.owner: Op | None = None
        """The sink of a subgraph knows the IF or WHILE that runs it."""
        self.computed: tuple[str, ...] = ()
        self.tags: tuple[Tag, ...] = ()
        self.erased = False
        self.set_inputs(inputs)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def activation(self) -> str | None:
        """This is the kind of the activation that is fused into this operator, if there is one."""
        return self.attrs.get("activation")

    def add_tags(self, *tags: Tag) -> None:
        self.tags += tuple(tag for tag in tags if tag not in self.tags)

    def set_inputs(self, inputs: Sequence[Value]) -> None:
        for value in self.inputs:
            value.users.pop(self, None)
        self.inputs = list(inputs)
        for value in inputs:
            value.users[self] = None

    def replace_input(self, old: Value, new: Value) -> None:
        """Read `new` in place of `old`, which keeps its other users."""
        self.set_inputs([new if value is old else value for value in self.inputs])

    def adopt(self, graphs: tuple[Graph, ...]) -> None:
        """Become the owner of these subgraphs."""
        self.graphs = graphs
        for graph in graphs:
            graph.sink.owner = self

    def erase(self) -> None:
        """Unlink this operator, and with it whatever only served it. `Graph.prune` drops them from the list."""
        pending = [self]
        while pending:
            op = pending.pop()
            inputs, op.erased = op.inputs, True
            op.set_inputs([])
            pending += [value.producer for value in inputs if value.producer and value.producer.is_unused]
            pending += [inner for graph in op.graphs for inner in (graph.sink, *graph.ops)]
            op.graphs = ()

    @property
    def is_unused(self) -> bool:
        """Nothing reads its results. An operator that has none only names sizes, and stays until the last pass."""
        for value in self.outputs:
            if value.users:
                return False
        return bool(self.outputs)

    def __repr__(self) -> str:
        return f"{self.kind}({self.inputs}, {self.attrs}) -> {self.outputs}"


@dataclass
class Findings:
    """Gathers what a target lacks, where a run is to find all problems and not to end at the first."""

    refusals: list[ConversionError] = field(default_factory=list)
    fallbacks: list[ConversionError] = field(default_factory=list)
    """Each says why the target leaves one operator to its fallback."""


Notes: TypeAlias = dict[str, dict[Origin, None]]
"""It has each note with the nodes that it is about, as far as those are known."""


class Graph:
    """Lists operators in execution order. A subgraph is closed: it reads only constants and its own inputs.

    The outputs are the inputs of `sink`, so that they count as uses. Subgraphs share `notes` and `allowance`.
    """

    def __init__(self, notes: Notes | None = None, allowance: Allowance | None = None) -> None:
        self.inputs: list[Value] = []
        self.ops: list[Op] = []
        self.sink = Op("RETURN", [], {}, Origin("", "", ""))
        self.output_names: list[str] = []
        self.interface = Interface()
        self.notes = {} if notes is None else notes
        self.allowance = allowance or Allowance()
        self.narrowing = Narrowing()
        self.findings: Findings | None = None

    @property
    def outputs(self) -> list[Value]:
        return self.sink.inputs

    def add_input(self, dtype: DType, shape: Shape) -> Value:
        self.inputs.append(Value(dtype, shape, self))
        return self.inputs[-1]

    def note(self, text: str, *nodes: Origin) -> None:
        """Tell the user something in the summary and the report. A note that repeats is shown once."""
        self.notes.setdefault(text, {}).update(dict.fromkeys(nodes))

    def refuse(self, error: ConversionError) -> None:
        """Raise the error, or only record it if this graph gathers its `findings`."""
        if self.findings is None:
            raise error
        self.findings.refusals.append(error)

    @contextmanager
    def inserting(self, *, before: Op | None = None) -> Iterator[None]:
        """Put what is emitted inside the block before the operator `before`, or else at the start of the graph."""
        position = 0
        if before:
            position = len(self.ops) - 1
            while self.ops[position] is not before:  # During a sweep it is near the end.
                position -= 1
        later = self.ops[position:]
        del self.ops[position:]
        try:
            yield
        finally:
            self.ops += later

    def sweep(self) -> Iterator[Op]:
        """Yield each operator in turn. What the caller emits meanwhile goes right after it, and is not yielded."""
        ops, self.ops = self.ops, []
        for op in ops:
            self.ops.append(op)
            yield op

    def prune(self) -> None:
        """Remove dead code."""
        for op in reversed(self.ops):
            if not op.erased and op.is_unused:
                op.erase()
        self.ops = [op for op in self.ops if not op.erased]

    def walk(self) -> Iterator[Graph]:
        """Yield this graph, and then its subgraphs at any depth. The caller may rewrite each as it comes."""
        yield self
        for graph in [graph for op in self.ops for graph in op.graphs]:
            yield from graph.walk()

    def all_ops(self) -> Iterator[Op]:
        return (op for graph in self.walk() for op in graph.ops)


@dataclass(frozen=True)
class Module:
    """Holds the graphs of one file that an app can call, by the names of their signatures. They may share constants."""

    entries: Mapping[str, Graph]
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    """These entries are for the tools that read the file. The writer adds `min_runtime_version`."""

    def graphs(self) -> list[Graph]:
        """Return the entries, and then their subgraphs at any depth."""
        entries = self.entries.values()
        return list(dict.fromkeys([*entries, *(graph for entry in entries for graph in entry.walk())]))
