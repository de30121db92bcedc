"""Gathers what a report says of the source and of the result, in the form of schemas/report.schema.json."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from encircle.backends.flatbuffer.buffers import buffers_of
from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.runtime_versions import oldest_runtime
from encircle.backends.flatbuffer.schema import TFLITE, Schema
from encircle.errors import is_warning
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.tensor_storage import byte_size
from encircle.frontend.onnx.walk import all_graphs, all_tensors
from encircle.ir import Graph, Value
from encircle.ir.operators import version_of

Facts = dict[str, Any]
_LARGEST_WEIGHTS = 8


def content(
    command: str,
    *,
    target: str | None,
    source: Facts,
    result: Facts,
    stages: dict[str, float],
    notes: list[str],
    verification: Facts | None,
    route: str | None = None,
    transposes: list[Facts] | None = None,
    signatures: Sequence[Facts] = (),
) -> Facts:
    """Return a whole report. It has the same keys for every command and kind of source."""
    return {
        "command": command,
        "target": target,
        "route": route,
        "source": source,
        "result": result,
        "stages": stages,
        "transposes": transposes,
        "notes": list(map(str, notes)),
        "warnings": [str(note) for note in notes if is_warning(note)],
        "verification": verification,
        "signatures": list(signatures),
    }


def of_source(model: Model) -> Facts:
    weights = [(byte_size(tensor), name, tensor) for name, tensor in all_tensors(model.proto)]
    largest = heapq.nlargest(_LARGEST_WEIGHTS, weights, key=lambda weight: weight[0])
    return {
        "path": str(model.path) if model.path else None,
        "opset": model.opset,
        "operators": _counted(node.op_type for graph in all_graphs(model.proto.graph) for node in graph.node),
        "weight_bytes": sum(size for size, _, _ in weights),
        "largest_weights": [
            {"name": name, "shape": list(tensor.dims), "bytes": size} for size, name, tensor in largest
        ],
    }


def of_file(path: Path, schema: Schema | None) -> Facts:
    return of_description(describe(path, schema))


def of_description(described: Facts) -> Facts:
    keys = ("inputs", "outputs", "operators", "min_runtime_version", "weight_bytes", "file_bytes")
    return {key: described[key] for key in keys}


def of_graphs(graphs: Sequence[Graph], written: Path, schema: Schema) -> Facts:
    """Return what `of_file` would, without reading the file or folder that holds these graphs."""
    ops = [op for graph in graphs for op in graph.all_ops()]
    constants = {each.key: each for op in ops for value in op.inputs for each in buffers_of(value)}
    files = [path for path in written.rglob("*") if path.is_file()] if written.is_dir() else [written]
    is_tflite = written.is_file() and schema.identifier == TFLITE.identifier
    codes = ((op.kind, version_of(op)) for op in ops)
    return {
        **_interface(graphs[0]),
        "operators": _counted(op.kind for op in ops),
        "min_runtime_version": oldest_runtime(codes) if is_tflite else None,
        "weight_bytes": sum(constant.nbytes for constant in constants.values()),
        "file_bytes": sum(path.stat().st_size for path in files),
    }


def of_signature(name: str, model: Model, graph: Graph, verification: Facts | None) -> Facts:
    operators = _counted(op.kind for op in graph.all_ops())
    return {
        "name": name,
        "source": of_source(model),
        **_interface(graph),
        "operators": operators,
        "verification": verification,
    }


def _interface(graph: Graph) -> Facts:
    return {
        "inputs": [_tensor(value.name or "", value) for value in graph.inputs],
        "outputs": list(map(_tensor, graph.output_names, graph.outputs)),
    }


def _counted(kinds: Iterable[str]) -> dict[str, int]:
    return dict(Counter(kinds).most_common())


def _tensor(name: str, value: Value) -> Facts:
    shape = [size if isinstance(size, int) else None for size in value.shape]
    tensor: Facts = {"name": name, "type": value.dtype.name, "shape": shape}
    if quantization := value.quantization:
        tensor["quantization"] = {
            "scale": list(quantization.scales),
            "zero_point": list(quantization.zero_points),
            "axis": quantization.axis or 0,
        }
    return tensor
