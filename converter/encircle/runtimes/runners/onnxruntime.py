"""onnxruntime, which gives the results that a converted file is compared with."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs

_OLDEST_OPSET, _FULLEST_OPSET = 7, 21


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
        key = "session.model_external_initializers_file_folder_path"  # for a model that is given as bytes
        options.add_session_config_entry(key, str(self.weights_folder or Path(model).parent))
        load = partial(onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
        try:
            session = load(Path(model).read_bytes() if self.weights_folder else model)
        except Exception as refusal:  # its classes have no other base
            try:
                session = load(_in_a_known_opset(model))
            except Exception:
                raise refusal from None
        names = [declared.name for declared in session.get_inputs()]
        for inputs in runs:
            yield from session.run(None, dict(zip(names, inputs, strict=True)))


def _in_a_known_opset(path: str) -> bytes:
    """onnxruntime has dropped the oldest kernels, and lacks some of the newest. ONNX's converter may crash."""
    import onnx
    from onnx.version_converter import convert_version

    model = onnx.load(path, load_external_data=False)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    converted = convert_version(model, min(max(opset, _OLDEST_OPSET), _FULLEST_OPSET))
    # It writes down the shapes that it infers, which are not for every size.
    del converted.graph.value_info[:], converted.graph.output[:]
    converted.graph.output.extend(model.graph.output)
    return bytes(converted.SerializeToString())
