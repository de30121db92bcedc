"""onnxruntime, which gives the results that a converted file is compared with."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs

_BESIDE_THE_CAUSE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(h|cc):\d+ [^(]*\(([^()]|\([^()]*\))*\)( const)? "
)
"""A status code, a temporary path, and a place in its source with the function's whole signature."""


@dataclass
class OnnxRuntime(Runner):
    title = package = "onnxruntime"

    optimizes: bool = False
    """Its fusions round differently from the operators' definitions, and quantized ones may saturate."""
    weights_folder: Path | None = None
    """Where the model's data files are, if not beside it."""

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        try:
            session = self._load(model)
            names = [declared.name for declared in session.get_inputs()]
            for inputs in runs:
                yield from session.run(None, dict(zip(names, inputs, strict=True)))
        except ImportError:
            raise
        except Exception as error:  # its classes have no other base
            raise RuntimeError(_BESIDE_THE_CAUSE.sub("", str(error))) from None

    def _load(self, model: str) -> Any:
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
            return load(Path(model).read_bytes() if self.weights_folder else model)
        except Exception:
            from encircle.runtimes.known_opset import in_a_known_opset

            for inlines in (False, True):
                with suppress(Exception):
                    return load(in_a_known_opset(model, inlines=inlines))
            raise
