"""onnxruntime, which gives the results that a converted file is compared with."""

from collections.abc import Iterator

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs


class OnnxRuntime(Runner):
    title = package = "onnxruntime"

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # Its fusions round differently from the operators' definitions, and quantized ones may saturate.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names = [declared.name for declared in session.get_inputs()]
        for inputs in runs:
            yield from session.run(None, dict(zip(names, inputs, strict=True)))
