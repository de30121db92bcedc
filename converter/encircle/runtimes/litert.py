"""Runs a file on LiteRT's interpreter on the CPU, for its outputs or for statistics of them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from encircle.runtimes.runner import Array, Runner, Runs, Signature, States


class LiteRT(Runner):
    title = "LiteRT"
    package = "ai-edge-litert"
    threads: int | None = None

    def __init__(self, *, xnnpack: bool) -> None:
        self.xnnpack = xnnpack
        self.remark = "" if xnnpack else "without XNNPACK"

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        interpreter = self.load(model)
        for inputs in runs:
            self.invoke(interpreter, inputs)
            for slot in interpreter.get_output_details():
                yield self.read(interpreter, slot)

    def read(self, interpreter: Any, slot: dict[str, Any]) -> Any:
        return interpreter.get_tensor(slot["index"])

    def at(self, signature: Signature) -> Runner:
        return _OneSignature(signature, xnnpack=self.xnnpack)

    def for_inner_tensors(self) -> Runner:
        return _InnerTensors(xnnpack=self.xnnpack)

    def load(self, model: str) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.AUTO if self.xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        return Interpreter(model_path=model, experimental_op_resolver_type=kernels, num_threads=self.threads)

    @staticmethod
    def invoke(interpreter: Any, inputs: Sequence[Array]) -> None:
        slots = list(zip(interpreter.get_input_details(), inputs, strict=True))
        for slot, array in slots:
            if tuple(slot["shape"]) != array.shape:
                interpreter.resize_tensor_input(slot["index"], array.shape)
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()  # A fused LSTM keeps its state.
        for slot, array in slots:
            interpreter.set_tensor(slot["index"], array)
        interpreter.invoke()


class _InnerTensors(LiteRT):
    def read(self, interpreter: Any, slot: dict[str, Any]) -> Any:
        """Make up an empty tensor, since LiteRT cannot hand out one that was sized while running."""
        return np.empty(slot["shape"], slot["dtype"]) if 0 in slot["shape"] else super().read(interpreter, slot)


class _OneSignature(LiteRT):
    def __init__(self, signature: Signature, *, xnnpack: bool) -> None:
        super().__init__(xnnpack=xnnpack)
        self.signature = signature

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        call = self.load(model).get_signature_runner(self.signature.name)
        for inputs in runs:
            results = call(**dict(zip(self.signature.inputs, inputs, strict=True)))
            yield from (results[key] for key in self.signature.outputs)


class Statistic(Protocol):
    """A summary of one tensor over all runs. It is pickled to the child and back, so its module must import little."""

    def add(self, array: Array) -> None:
        """Take in one run's tensor. The array is the runtime's own memory: copy what is to be kept."""


class Observer(LiteRT):
    """LiteRT with statistics in place of the outputs, so that nothing grows with the number of runs.

    `watched` pairs the index of an output with a statistic, and `feedback` is that of `States`.
    """

    def __init__(self, watched: Sequence[tuple[int, Statistic]], feedback: Mapping[int, int]) -> None:
        super().__init__(xnnpack=True)
        self.watched, self.states = watched, States(feedback)
        self.threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

    def run(self, model: str, runs: Runs) -> Iterator[Any]:
        interpreter = self.load(model)
        outputs = [slot["index"] for slot in interpreter.get_output_details()]
        for inputs in runs:
            self.invoke(interpreter, self.states.fed_into(inputs))
            for position, statistic in self.watched:
                statistic.add(_view(interpreter, outputs[position]))
            self.states.held = {position: interpreter.get_tensor(outputs[position]) for position in self.states.outputs}
        yield from (statistic for _, statistic in self.watched)


def _view(interpreter: Any, index: int) -> Array:
    try:
        array: Array = interpreter.tensor(index)()
    except ValueError:  # An empty tensor has no memory to view.
        array = interpreter.get_tensor(index)
    return array
