"""onnxruntime, which gives the results that a converted file is compared with."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs


@dataclass
class OnnxRuntime(Runner):
    title = package = "onnxruntime"

    optimizes: bool = False
    """Its fusions round differently from the operators' definitions, and quantized ones may saturate."""
    weights_folder: Path | None = None
    """Where the model's data files are, if not beside it."""

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if not self.optimizes:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it slows a busy machine down
        if self.weights_folder:
            key = "session.model_external_initializers_file_folder_path"  # only for a model that is given as bytes
            options.add_session_config_entry(key, str(self.weights_folder))
        content = Path(model).read_bytes() if self.weights_folder else model
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        names = [declared.name for declared in session.get_inputs()]
        for inputs in runs:
            yield from session.run(None, dict(zip(names, inputs, strict=True)))
