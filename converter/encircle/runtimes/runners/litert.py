"""LiteRT's interpreter on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs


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
                yield interpreter.get_tensor(slot["index"])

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
