"""Runs a source on onnxruntime, whose results a converted file is compared with."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx.inliner import inline_selected_functions
from onnx.version_converter import convert_version

from encircle.frontend.onnx.shape_inference import schema_of
from encircle.frontend.onnx.walk import all_graphs, all_nodes, default_opset
from encircle.runtimes.runner import Array, Runner, Runs

_OLDEST_OPSET, _FULLEST_OPSET = 7, 21
_BESIDE_THE_CAUSE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(h|cc):\d+ [^(]*\(([^()]|\([^()]*\))*\)( const)? "
)
"""This matches the noise in its messages: a status code, a temporary path, and a line of its source."""


def in_a_known_opset(path: str, *, inlines: bool) -> bytes:
    """Return the model in an opset that onnxruntime has kernels for.

    With `inlines`, the operators of later opsets give way to the functions that define them. ONNX's tools may crash, so
    only a child process calls this.
    """
    model = onnx.load(path, load_external_data=False)
    opset = min(max(default_opset(model), _OLDEST_OPSET), _FULLEST_OPSET)
    converted = convert_version(_inlined(model) if inlines else model, opset)
    # It writes down the shapes that it infers, which are not for every size.
    del converted.graph.value_info[:], converted.graph.output[:]
    converted.graph.output.extend(model.graph.output)
    return bytes(converted.SerializeToString())


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the operators of later opsets. ONNX's inliner needs each input's type and each attribute given."""
    model, later = onnx.shape_inference.infer_shapes(model), set()
    for graph in all_graphs(model.graph):
        graph.value_info.extend(
            onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer
        )
    for node in all_nodes(model.graph):
        if (schema := schema_of(node, default_opset(model))) and schema.since_version > _FULLEST_OPSET:
            later.add((node.domain, node.op_type))
            missing = schema.attributes.keys() - {attribute.name for attribute in node.attribute}
            defaults = (schema.attributes[name].default_value for name in missing)
            node.attribute.extend(default for default in defaults if default.name)
    return inline_selected_functions(model, list(later), inline_schema_functions=True)


@dataclass
class OnnxRuntime(Runner):
    title = package = "onnxruntime"

    optimizes: bool = False
    """This is off by default, since fusions round differently from the definitions and quantized ones may saturate."""
    weights_folder: Path | None = None
    """The model's data files lie here, if not beside it."""
    threads: int | None = None
    """A timed run sets this. It then keeps its memory between runs, as in an app."""

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        try:
            session = self._load(model)
            names = [declared.name for declared in session.get_inputs()]
            for inputs in runs:
                yield from session.run(None, dict(zip(names, inputs, strict=True)))
        except ImportError:
            raise
        except Exception as error:  # Its errors have no other base class.
            raise RuntimeError(_BESIDE_THE_CAUSE.sub("", str(error))) from None

    def _load(self, model: str) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if not self.optimizes:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = self.threads is not None
        options.intra_op_num_threads = self.threads or 0
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning slows a busy machine.
        key = "session.model_external_initializers_file_folder_path"  # A model that is given as bytes needs this.
        options.add_session_config_entry(key, str(self.weights_folder or Path(model).parent))
        load = partial(onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
        try:
            return load(Path(model).read_bytes() if self.weights_folder else model)
        except Exception:
            for inlines in (False, True):
                with suppress(Exception):
                    return load(in_a_known_opset(model, inlines=inlines))
            raise
