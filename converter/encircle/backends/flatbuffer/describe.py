"""A summary of a TFLite or Circle file, ready for JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.blobs import Blob
from encircle.backends.flatbuffer.edge_record import RECORD, SOURCE_PREFIX, recorded_edge
from encircle.backends.flatbuffer.fields import dimensions, operator_counts, text, vector
from encircle.backends.flatbuffer.metadata import entries_of, stated_runtime
from encircle.backends.flatbuffer.packed_files import LABEL_FILE, packed_files
from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE, Schema, Table
from encircle.backends.flatbuffer.signatures import signatures_of, subgraph_of, weight_buffers

_FORMATS = {TFLITE.identifier: "tflite", CIRCLE.identifier: "circle"}


def describe(path: Path, schema: Schema | None = None) -> dict[str, Any]:
    return described(path, *container.read(path, schema))


def described(path: Path, schema: Schema, model: Table, buffers: Sequence[Blob | None]) -> dict[str, Any]:
    """The interface, the operators of all subgraphs by falling count, and the sizes. No weight is read."""
    edge, carried = recorded_edge(entries_of(model, buffers, RECORD)), entries_of(model, buffers, SOURCE_PREFIX)
    weights = [buffers[index] for index in weight_buffers(model.subgraphs)]
    return {
        "format": _FORMATS.get(schema.identifier, schema.identifier),
        **_interface(schema, model.subgraphs[0]),
        "signatures": [
            {"name": name, **_interface(schema, model.subgraphs[subgraph_of(signature)])}
            for name, signature in signatures_of(model).items()
        ],
        "operators": dict(operator_counts(schema, model).most_common()),
        "subgraphs": len(model.subgraphs),
        "min_runtime_version": stated_runtime(model, buffers),
        "weight_bytes": sum(blob.nbytes for blob in weights if blob),
        "file_bytes": path.stat().st_size,
        "metadata": {name.removeprefix(SOURCE_PREFIX): text(content) for name, content in carried.items()},
        "labels": [text(line) for line in packed_files(path).get(LABEL_FILE, b"").splitlines()],
        "picture": edge.picture and asdict(edge.picture),
        "counts": edge.counts,
    }


def _interface(schema: Schema, graph: Table) -> dict[str, Any]:
    sides = {"inputs": vector(graph.inputs), "outputs": vector(graph.outputs)}
    return {side: [_describe_tensor(schema, graph.tensors[index]) for index in sides[side]] for side in sides}


def _describe_tensor(schema: Schema, tensor: Table) -> dict[str, Any]:
    """An open dimension is None. Only a quantized tensor has the key `quantization`."""
    description: dict[str, Any] = {
        "name": text(tensor.name),
        "type": schema.name("TensorType", tensor.type).lower(),
        "shape": [None if size < 0 else size for size in dimensions(tensor)],
    }
    quantization = getattr(tensor, "quantization", None)
    if quantization and quantization.scale is not None and len(quantization.scale):
        description["quantization"] = {
            "scale": quantization.scale.tolist(),
            "zero_point": vector(quantization.zeroPoint),
            "axis": quantization.quantizedDimension,
        }
    return description
