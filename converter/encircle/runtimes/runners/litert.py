"""LiteRT's interpreter on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs, Signature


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
        interpreter.reset_all_variables()  # of a fused LSTM
        for slot, array in slots:
            interpreter.set_tensor(slot["index"], array)
        interpreter.invoke()


class _InnerTensors(LiteRT):
    def read(self, interpreter: Any, slot: dict[str, Any]) -> Any:
        """It cannot hand out an empty tensor that was sized while running."""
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
