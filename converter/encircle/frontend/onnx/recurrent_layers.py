import math
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np

from encircle.errors import InvalidModelError
from encircle.frontend.onnx.recurrent_cells import (
    CELLS,
    Activation,
    Cell,
    Emitter,
    Operands,
    Settings,
    T,
    parse_activations,
)

MAX_UNROLLED_STEPS = 10_000

REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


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
        self._settings = Settings(hidden_size, dtype, clip, bool(input_forget), bool(linear_before_reset))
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
            self.cells.append(kind(emit, operands, self._settings, functions[index], REVERSED[direction][index]))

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
            shape = emit.constant(np.array([steps, -1, self._settings.hidden], np.int64))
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
        functions = parse_activations(names, alphas, betas, self._settings.dtype)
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
        repeats = emit("Concat", batch, emit.constant(np.array([self._settings.hidden], np.int64)), axis=0)
        return emit("Tile", emit.constant(np.zeros((1, 1), self._settings.dtype)), repeats)

    def _zero_if_empty(self, state: T) -> T:
        """Return `state`, with zeros for a sequence of length 0. onnxruntime does not give the initial state there."""
        emit, lengths = self._emit, self.cells[0].lengths
        if lengths is None or self._starts_at_zero:
            return state
        ran = emit("Less", emit.constant(np.array(0, np.int32)), lengths)
        return emit("Where", ran, state, emit.constant(np.array(0, self._settings.dtype)))

    def _stack(self, tensors: Sequence[T], axis: int) -> T:
        return self._concat([self._emit("Unsqueeze", tensor, axes=[axis]) for tensor in tensors], axis)

    def _concat(self, tensors: Sequence[T], axis: int) -> T:
        return self._emit("Concat", *tensors, axis=axis) if len(tensors) > 1 else tensors[0]
