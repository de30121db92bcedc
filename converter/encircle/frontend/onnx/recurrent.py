"""Spells an RNN, GRU or LSTM in simpler ONNX operators, once for both the lowering and the legalizer.

A `Layer` handles a node's attributes, directions and layout. A `Cell` computes one direction, through an `Emitter`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from encircle.errors import InvalidModelError

T = TypeVar("T")
Attribute = int | float | Sequence[int]

# This is the last opset in which axes, bounds and sizes are plain attributes.
EMITTER_OPSET = 9
# A layer can name these activations, which take these parameters with these defaults.
PARAMETERS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "Softsign": {},
    "Softplus": {},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}
SPELLINGS = {name.lower(): name for name in PARAMETERS}
REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class Emitter(Protocol[T]):
    """Makes operators as `EMITTER_OPSET` defines them."""

    def __call__(self, op_type: str, *inputs: T, **attributes: Attribute) -> T:
        """Emit an operator with one output."""

    def split(self, tensor: T, parts: int | Sequence[int], axis: int) -> Sequence[T]:
        """Split `tensor` into that many equal parts, or into parts of these sizes."""

    def constant(self, value: NDArray[Any]) -> T:
        """Return a tensor with the type, shape and content of `value`."""


class Activation(NamedTuple):
    name: str
    parameters: dict[str, float]
    dtype: np.dtype[Any]

    def __call__(self, emit: Emitter[T], x: T) -> T:
        def number(value: float) -> T:
            return emit.constant(np.array(value, self.dtype))

        match self.name, list(self.parameters.values()):
            case "Affine", [alpha, beta]:
                return emit("Add", emit("Mul", x, number(alpha)), number(beta))
            case "ScaledTanh", [alpha, beta]:
                return emit("Mul", emit("Tanh", emit("Mul", x, number(beta))), number(alpha))
            case "ThresholdedRelu", [alpha]:
                return emit("Where", emit("Greater", x, number(alpha)), x, number(0))
        return emit(self.name, x, **self.parameters)


def parse_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], dtype: np.dtype[Any]
) -> list[Activation]:
    """Return the named activations. Alphas and betas are handed out in order, to those functions that take one."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    activations = []
    for written in names:
        name = SPELLINGS.get(written.lower())
        if name is None:
            raise InvalidModelError(f"unknown activation '{written}'")
        parameters = {key: next(given[key], default) for key, default in PARAMETERS[name].items()}
        activations.append(Activation(name, parameters, dtype))
    return activations


class LayerAttributes(NamedTuple):
    """Holds the attributes that the directions of a layer have in common."""

    hidden: int
    dtype: np.dtype[Any]
    clip: float | None
    input_forget: bool
    linear_before_reset: bool


class Operands(NamedTuple, Generic[T]):
    """Holds one direction's share of the layer's inputs."""

    x: T  # [steps, batch, features]
    weights: T  # [gates * hidden, features]
    recurrence: T  # [gates * hidden, hidden]
    bias: T | None  # [2 * gates * hidden]
    peepholes: T | None  # [3 * hidden]
    lengths: T | None  # [batch, 1]
    initial: list[T]  # each [batch, hidden]


class Cell(ABC, Generic[T]):
    """Computes one direction.

    Call `step` with each row of `projected`, backward if `reverse`, from the state `initial`.
    """

    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]
    states: ClassVar[int] = 1

    def __init__(
        self,
        emit: Emitter[T],
        operands: Operands[T],
        attributes: LayerAttributes,
        functions: list[Activation],
        reverse: bool,
    ) -> None:
        self.attributes = attributes
        self.functions = functions
        self.reverse = reverse
        self.initial = operands.initial
        self.lengths = operands.lengths
        self.recurrence = operands.recurrence
        self.projected = emit("MatMul", operands.x, emit("Transpose", operands.weights, perm=[1, 0]))
        if operands.bias is not None:
            self.projected = emit("Add", self.projected, self._input_bias(emit, *emit.split(operands.bias, 2, axis=0)))
        self._prepare(emit, operands)

    def step(self, emit: Emitter[T], row: T, time: T | None, state: Sequence[T]) -> tuple[T, list[T]]:
        """Return the output and the next state.

        `time` is the row's index as an int32 scalar; only `lengths` needs it.
        """
        advanced = self._advance(emit, row, *state)
        if self.lengths is None or time is None:
            return advanced[0], advanced
        # Past its length a sequence keeps its state and puts out zeros. In reverse it thus starts at its own end.
        live = emit("Less", time, self.lengths)
        kept = [emit("Where", live, new, old) for new, old in zip(advanced, state, strict=True)]
        return emit("Where", live, advanced[0], self._number(emit, 0)), kept

    def _input_bias(self, emit: Emitter[T], of_input: T, of_recurrence: T) -> T:
        """Return the part of the bias that can be added to the projection, once for all steps."""
        return emit("Add", of_input, of_recurrence)

    def _prepare(self, emit: Emitter[T], operands: Operands[T]) -> None:
        """Arrange the weights that each step uses."""

    @abstractmethod
    def _advance(self, emit: Emitter[T], row: T, *state: T) -> list[T]:
        """Return the next state, the hidden one first."""

    def _activate(self, emit: Emitter[T], index: int, x: T) -> T:
        if self.attributes.clip is not None:
            x = emit("Clip", x, min=-self.attributes.clip, max=self.attributes.clip)
        return self.functions[index](emit, x)

    def _number(self, emit: Emitter[T], value: float) -> T:
        return emit.constant(np.array(value, self.attributes.dtype))


class RNN(Cell[T]):
    gates = 1
    default_activations = ("Tanh",)

    def _advance(self, emit: Emitter[T], row: T, *state: T) -> list[T]:
        return [self._activate(emit, 0, emit("Gemm", state[0], self.recurrence, row, transB=1))]


class GRU(Cell[T]):
    """Computes a GRU, whose gates are stored as update, reset, candidate."""

    gates = 3
    default_activations = ("Sigmoid", "Tanh")
    _candidate_bias: T | None = None

    def _input_bias(self, emit: Emitter[T], of_input: T, of_recurrence: T) -> T:
        if self.attributes.linear_before_reset:  # The reset gate scales the candidate's recurrent bias too.
            of_gates, self._candidate_bias = self._gates_and_candidate(emit, of_recurrence, axis=0)
            nothing = emit.constant(np.zeros(self.attributes.hidden, self.attributes.dtype))
            of_recurrence = emit("Concat", of_gates, nothing, axis=0)
        return emit("Add", of_input, of_recurrence)

    def _prepare(self, emit: Emitter[T], operands: Operands[T]) -> None:
        if self.attributes.linear_before_reset:
            self._step_bias = emit.constant(np.zeros(3 * self.attributes.hidden, self.attributes.dtype))
            if self._candidate_bias is not None:
                nothing = emit.constant(np.zeros(2 * self.attributes.hidden, self.attributes.dtype))
                self._step_bias = emit("Concat", nothing, self._candidate_bias, axis=0)
        else:
            self._gate_weights, self._candidate_weights = self._gates_and_candidate(emit, self.recurrence, axis=0)

    def _advance(self, emit: Emitter[T], row: T, *state: T) -> list[T]:
        (hidden,) = state
        gates, candidate = self._gates_and_candidate(emit, row, axis=1)
        if self.attributes.linear_before_reset:
            recurrent = emit("Gemm", hidden, self.recurrence, self._step_bias, transB=1)
            to_gates, to_candidate = self._gates_and_candidate(emit, recurrent, axis=1)
            update, reset = emit.split(self._activate(emit, 0, emit("Add", gates, to_gates)), 2, axis=1)
            candidate = emit("Add", candidate, emit("Mul", reset, to_candidate))
        else:
            gates = emit("Gemm", hidden, self._gate_weights, gates, transB=1)
            update, reset = emit.split(self._activate(emit, 0, gates), 2, axis=1)
            candidate = emit("Gemm", emit("Mul", reset, hidden), self._candidate_weights, candidate, transB=1)
        candidate = self._activate(emit, 1, candidate)
        return [emit("Add", candidate, emit("Mul", update, emit("Sub", hidden, candidate)))]

    def _gates_and_candidate(self, emit: Emitter[T], tensor: T, axis: int) -> Sequence[T]:
        return emit.split(tensor, [2 * self.attributes.hidden, self.attributes.hidden], axis)


class LSTM(Cell[T]):
    """Computes an LSTM.

    Its gates are stored as input, output, forget, candidate, and its peepholes as the first three.
    """

    gates = 4
    default_activations = ("Sigmoid", "Tanh", "Tanh")
    states = 2

    def _prepare(self, emit: Emitter[T], operands: Operands[T]) -> None:
        self._peepholes = () if operands.peepholes is None else emit.split(operands.peepholes, 3, axis=0)

    def _advance(self, emit: Emitter[T], row: T, *state: T) -> list[T]:
        hidden, memory = state
        sums = emit.split(emit("Gemm", hidden, self.recurrence, row, transB=1), 4, axis=1)

        def gate(index: int, seen: T) -> T:
            if not self._peepholes:
                return self._activate(emit, 0, sums[index])
            return self._activate(emit, 0, emit("Add", sums[index], emit("Mul", seen, self._peepholes[index])))

        admit = gate(0, memory)
        retain = emit("Sub", self._number(emit, 1), admit) if self.attributes.input_forget else gate(2, memory)
        memory = emit("Add", emit("Mul", retain, memory), emit("Mul", admit, self._activate(emit, 1, sums[3])))
        # As in onnxruntime, `clip` does not bound the memory.
        return [emit("Mul", gate(1, memory), self.functions[2](emit, memory)), memory]


CELLS: dict[str, type[Cell[Any]]] = {"RNN": RNN, "GRU": GRU, "LSTM": LSTM}


class Layer(Generic[T]):
    """Computes a whole node.

    `inputs` has None for omitted ones, and the keywords are its attributes, with text decoded.
    """

    def __init__(
        self,
        emit: Emitter[T],
        op_type: str,
        inputs: Sequence[T | None],
        dtype: np.dtype[Any],
        *,
        hidden_size: int,
        direction: str = "forward",
        layout: int = 0,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        input_forget: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,  # Before opset 7, this only says whether Y is asked for.
    ) -> None:
        x, weights, recurrence, bias, lengths, initial_h, initial_c, peepholes = [*inputs, *[None] * 8][:8]
        if x is None or weights is None or recurrence is None:
            raise InvalidModelError("X, W and R are required")
        if direction not in REVERSED:
            raise InvalidModelError(f"unknown direction '{direction}'")
        if hidden_size <= 0 or layout not in (0, 1) or (clip is not None and not clip > 0):
            raise InvalidModelError("hidden_size and clip must be positive, and layout 0 or 1")
        clip = None if clip == math.inf else clip
        self._emit = emit
        self._batch_first = bool(layout)
        self._attributes = LayerAttributes(hidden_size, dtype, clip, bool(input_forget), bool(linear_before_reset))
        self._count = len(REVERSED[direction])
        kind = CELLS[op_type]
        functions = self._functions(kind, activations, activation_alpha, activation_beta)

        x = emit("Transpose", x, perm=[1, 0, 2]) if layout else x
        lengths = None if lengths is None else emit("Unsqueeze", lengths, axes=[1])
        given = [initial_h, initial_c][: kind.states]
        initial = [[self._zeros(x)] * self._count if state is None else self._each(state, layout) for state in given]
        self._starts_at_zero = all(state is None for state in given)
        shares = zip(
            self._each(weights), self._each(recurrence), self._maybe(bias), self._maybe(peepholes), strict=True
        )
        self.cells: list[Cell[T]] = []
        for index, share in enumerate(shares):
            operands = Operands(x, *share, lengths, [state[index] for state in initial])
            self.cells.append(kind(emit, operands, self._attributes, functions[index], REVERSED[direction][index]))

    def outputs(
        self, run: Callable[[Cell[T], bool], tuple[T | None, Sequence[T]]], wanted: Sequence[bool]
    ) -> list[T | None]:
        """Return Y, Y_h and Y_c as far as they are `wanted`.

        `run(cell, keep_rows)` takes one cell through all steps. It returns the outputs as [steps, batch, hidden], or
        None without `keep_rows`, and the last state.
        """
        results = [run(cell, any(wanted[:1])) for cell in self.cells]
        outputs: list[T | None] = [None] * len(wanted)
        if sequences := [rows for rows, _ in results if rows is not None]:
            if self._batch_first:
                sequences = [self._emit("Transpose", rows, perm=[1, 0, 2]) for rows in sequences]
            outputs[0] = self._stack(sequences, axis=2 if self._batch_first else 1)
        for index, is_wanted in enumerate(wanted[1 : 1 + self.cells[0].states]):
            if is_wanted:
                last = [self._zero_if_empty(state[index]) for _, state in results]
                outputs[1 + index] = self._stack(last, axis=1 if self._batch_first else 0)
        return outputs

    def unrolled(self, steps: int, wanted: Sequence[bool]) -> list[T | None]:
        """Return the outputs without a loop, for a sequence of one or more `steps`."""
        emit = self._emit

        def run(cell: Cell[T], keep_rows: bool) -> tuple[T | None, Sequence[T]]:
            rows = emit("Flatten", cell.projected, axis=2)
            outputs = list(emit.split(rows, steps, axis=0)) if steps > 1 else [rows]
            state = cell.initial
            for index in reversed(range(steps)) if cell.reverse else range(steps):
                time = None if cell.lengths is None else emit.constant(np.array(index, np.int32))
                outputs[index], state = cell.step(emit, outputs[index], time, state)
            if not keep_rows:
                return None, state
            shape = emit.constant(np.array([steps, -1, self._attributes.hidden], np.int64))
            return emit("Reshape", self._concat(outputs, axis=0), shape), state

        return self.outputs(run, wanted)

    def _functions(
        self, kind: type[Cell[T]], names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
    ) -> list[list[Activation]]:
        """Return the activations of each direction."""
        each = len(kind.default_activations)
        names = names or kind.default_activations * self._count
        if len(names) not in (each * self._count, each * 2):  # RNN's default names two, whatever the direction.
            raise InvalidModelError(f"expected {each * self._count} activations, found {len(names)}")
        functions = parse_activations(names, alphas, betas, self._attributes.dtype)
        return [functions[:each], functions[each:]]

    def _each(self, tensor: T, axis: int = 0) -> list[T]:
        """Split an input of the layer by direction."""
        shares = self._emit.split(tensor, self._count, axis) if self._count > 1 else [tensor]
        return [self._emit("Squeeze", share, axes=[axis]) for share in shares]

    def _maybe(self, tensor: T | None) -> Sequence[T | None]:
        return [None] * self._count if tensor is None else self._each(tensor)

    def _zeros(self, x: T) -> T:
        emit = self._emit
        batch = emit("Gather", emit("Shape", x), emit.constant(np.array([1], np.int32)), axis=0)
        repeats = emit("Concat", batch, emit.constant(np.array([self._attributes.hidden], np.int64)), axis=0)
        return emit("Tile", emit.constant(np.zeros((1, 1), self._attributes.dtype)), repeats)

    def _zero_if_empty(self, state: T) -> T:
        """Return `state`, with zeros for a sequence of length 0. onnxruntime does not give the initial state there."""
        emit, lengths = self._emit, self.cells[0].lengths
        if lengths is None or self._starts_at_zero:
            return state
        ran = emit("Less", emit.constant(np.array(0, np.int32)), lengths)
        return emit("Where", ran, state, emit.constant(np.array(0, self._attributes.dtype)))

    def _stack(self, tensors: Sequence[T], axis: int) -> T:
        return self._concat([self._emit("Unsqueeze", tensor, axes=[axis]) for tensor in tensors], axis)

    def _concat(self, tensors: Sequence[T], axis: int) -> T:
        return self._emit("Concat", *tensors, axis=axis) if len(tensors) > 1 else tensors[0]
