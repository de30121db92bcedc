"""Spells an RNN, GRU or LSTM in simpler ONNX operators, once for both the lowering and the legalizer.

A `Layer` handles a node's attributes, directions and layout. A `Cell` computes one direction, through an `Emitter`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from encircle.errors import InvalidModelError


T = TypeVar("T")
Attribute = int | float | Sequence[int]

# This is the last opset in which axes, bounds and sizes are plain attributes.
EMITTER_OPSET = 9


class Emitter(Protocol[T]):
    """Makes operators as `EMITTER_OPSET` defines them."""

    def __call__(self, op_type: str, *inputs: T, **attributes: Attribute) -> T:
        """Emit an operator with one output."""

    def split(self, tensor: T, parts: int | Sequence[int], axis: int) -> Sequence[T]:
        """Split `tensor` into that many equal parts, or into parts of these sizes."""

    def constant(self, value: NDArray[Any]) -> T:
        """Return a tensor with the type, shape and content of `value`."""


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


@dataclass(frozen=True)
class Activation:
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


@dataclass(frozen=True)
class Settings:
    """Holds the attributes that the directions of a layer have in common."""

    hidden: int
    dtype: np.dtype[Any]
    clip: float | None
    input_forget: bool
    linear_before_reset: bool


@dataclass(frozen=True)
class Operands(Generic[T]):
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
        self, emit: Emitter[T], operands: Operands[T], settings: Settings, functions: list[Activation], reverse: bool
    ) -> None:
        self.settings = settings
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
        if self.settings.clip is not None:
            x = emit("Clip", x, min=-self.settings.clip, max=self.settings.clip)
        return self.functions[index](emit, x)

    def _number(self, emit: Emitter[T], value: float) -> T:
        return emit.constant(np.array(value, self.settings.dtype))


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
        if self.settings.linear_before_reset:  # The reset gate scales the candidate's recurrent bias too.
            of_gates, self._candidate_bias = self._gates_and_candidate(emit, of_recurrence, axis=0)
            nothing = emit.constant(np.zeros(self.settings.hidden, self.settings.dtype))
            of_recurrence = emit("Concat", of_gates, nothing, axis=0)
        return emit("Add", of_input, of_recurrence)

    def _prepare(self, emit: Emitter[T], operands: Operands[T]) -> None:
        if self.settings.linear_before_reset:
            self._step_bias = emit.constant(np.zeros(3 * self.settings.hidden, self.settings.dtype))
            if self._candidate_bias is not None:
                nothing = emit.constant(np.zeros(2 * self.settings.hidden, self.settings.dtype))
                self._step_bias = emit("Concat", nothing, self._candidate_bias, axis=0)
        else:
            self._gate_weights, self._candidate_weights = self._gates_and_candidate(emit, self.recurrence, axis=0)

    def _advance(self, emit: Emitter[T], row: T, *state: T) -> list[T]:
        (hidden,) = state
        gates, candidate = self._gates_and_candidate(emit, row, axis=1)
        if self.settings.linear_before_reset:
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
        return emit.split(tensor, [2 * self.settings.hidden, self.settings.hidden], axis)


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
        retain = emit("Sub", self._number(emit, 1), admit) if self.settings.input_forget else gate(2, memory)
        memory = emit("Add", emit("Mul", retain, memory), emit("Mul", admit, self._activate(emit, 1, sums[3])))
        # As in onnxruntime, `clip` does not bound the memory.
        return [emit("Mul", gate(1, memory), self.functions[2](emit, memory)), memory]


CELLS: dict[str, type[Cell[Any]]] = {"RNN": RNN, "GRU": GRU, "LSTM": LSTM}
