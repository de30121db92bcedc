"""Runs a file through LiteRT's CompiledModel on the CPU, as an app does: it resizes, asks for buffers, and runs."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from encircle.errors import StageError
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import Array, RunError, Runner, Runs, Signature

_BYTE = np.dtype(np.uint8)
_CAUSE = "CompiledModelError: "
"""This marks the line that explains a failure, since LiteRT prints more as it shuts down."""


class Compiled(LiteRT):
    """CompiledModel with the buffers that it makes itself, but for the outputs that `own_buffers` names.

    The interpreter tells how large those are. It also takes the empty inputs that CompiledModel refuses.
    """

    def __init__(self, own_buffers: Collection[str] = (), signature: Signature | None = None) -> None:
        super().__init__(xnnpack=True)
        self.own_buffers, self.signature = own_buffers, signature

    def at(self, signature: Signature) -> Runner:
        return Compiled(self.own_buffers, signature)

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        try:
            session = Session(model, self.signature)
            for inputs in runs:
                yield from self._run_once(session, model, inputs)
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(f"{_CAUSE}{error}") from None

    def _run_once(self, session: "Session", model: str, inputs: Sequence[Array]) -> list[Array]:
        def interpreted() -> list[Array]:
            plain = LiteRT(xnnpack=True)
            return list((plain.at(self.signature) if self.signature else plain).run(model, [inputs]))

        if not session.takes(inputs):
            return interpreted()
        results = dict(zip(session.signature.outputs, interpreted(), strict=True)) if self.own_buffers else {}
        try:
            return session.run(inputs, {name: y.shape for name, y in results.items() if name in self.own_buffers})
        except RuntimeError as error:
            interpreted()  # If the interpreter fails too, its error names the cause.
            raise RuntimeError(f"the interpreter runs it, but CompiledModel does not: {error}") from None

    def failure(self, ending: Ending) -> RunError | StageError:
        if ending.exception.startswith(_CAUSE):
            ending.last_lines = [ending.exception.removeprefix(_CAUSE)]
        return super().failure(ending)


class Session:
    """A file that CompiledModel has loaded, seen at one signature or else at its first."""

    def __init__(self, path: str, signature: Signature | None = None) -> None:
        from ai_edge_litert.compiled_model import CompiledModel

        self._types = _output_types(path, signature)  # The interpreter says more of a file that does not load.
        self._model = CompiledModel.from_file(path, environment=_environment())
        first = self._model.get_signature_by_index(0)
        self.signature = signature or Signature(first["key"], first["inputs"], first["outputs"])

    def takes(self, inputs: Sequence[Array]) -> bool:
        """Return whether the inputs can be given, since CompiledModel resizes no axis to 0."""
        return all(array.size for _, array in self._to_resize(inputs))

    def _to_resize(self, inputs: Sequence[Array]) -> list[tuple[str, Array]]:
        details = self._model.get_input_tensor_details(self.signature.name)
        named = zip(self.signature.inputs, inputs, strict=True)
        return [(name, array) for name, array in named if tuple(details[name]["shape"]) != array.shape]

    def run(self, inputs: Sequence[Array], own_shapes: dict[str, tuple[int, ...]]) -> list[Array]:
        """Run once. The outputs in `own_shapes` get a buffer of that shape from the caller."""
        from ai_edge_litert.tensor_buffer import TensorBuffer

        model, (key, input_names, output_names) = self._model, self.signature
        for name, array in self._to_resize(inputs):
            model.resize_input_tensor_by_name(key, name, array.shape)
        given = {name: model.create_input_buffer_by_name(key, name) for name in input_names}
        for buffer, array in zip(given.values(), inputs, strict=True):
            if array.size:  # Python's buffers take few types, so all pass as bytes.
                buffer.write(np.ascontiguousarray(array).reshape(-1).view(_BYTE))
        before, types = self._output_shapes(), dict(zip(output_names, self._types, strict=True))
        made = [name for name in output_names if name not in own_shapes]
        empty = {name: before[name] for name in made if 0 in before[name]}  # LiteRT 2.3 makes no buffer for these.
        taken = {name: model.create_output_buffer_by_name(key, name) for name in made if name not in empty}
        for name, shape in (own_shapes | empty).items():  # The buffer must also fit the shape of the last run.
            count = max(math.prod(shape), math.prod(before[name]), 1)
            taken[name] = TensorBuffer.create_from_host_memory(np.zeros(count * types[name].itemsize, _BYTE))
        model.run_by_name(key, given, taken)
        after = self._output_shapes()
        for name in made:
            if after[name] != before[name]:
                raise RuntimeError(f"it makes a buffer of {list(before[name])} for '{name}' of {list(after[name])}")
        return [_read(taken[name], after[name], types[name]) for name in output_names]

    def _output_shapes(self) -> dict[str, tuple[int, ...]]:
        details = self._model.get_output_tensor_details(self.signature.name)
        return {name: tuple(each["shape"]) for name, each in details.items()}


@cache
def _environment() -> Any:
    from ai_edge_litert.environment import Environment

    return Environment.create()


def _output_types(path: str, signature: Signature | None) -> list[np.dtype[Any]]:
    """Ask the interpreter, since CompiledModel has no name for some types."""
    interpreter = LiteRT(xnnpack=False).load(path)
    if signature is None:
        return [np.dtype(slot["dtype"]) for slot in interpreter.get_output_details()]
    details = interpreter.get_signature_runner(signature.name).get_output_details()
    return [np.dtype(details[name]["dtype"]) for name in signature.outputs]


def _read(buffer: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(buffer.read(math.prod(shape) * dtype.itemsize, _BYTE)).view(dtype).reshape(shape)
