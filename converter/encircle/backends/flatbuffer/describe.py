"""Summarizes a TFLite or Circle file and its signatures."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.metadata import (
    LABEL_FILE,
    RECORD,
    SOURCE_PREFIX,
    entries_of,
    interface_as_json,
    packed_files,
    recorded_interface,
    stated_runtime,
)
from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE, Schema, Table, dimensions, operator_counts, text, vector

_FORMATS = {TFLITE.identifier: "tflite", CIRCLE.identifier: "circle"}


def signatures_of(model: Table) -> dict[str, Table]:
    return {text(each.signatureKey): each for each in getattr(model, "signatureDefs", None) or ()}


def subgraph_of(signature: Table | None) -> int:
    """Return the index of a signature's subgraph, which is 0 without a signature and in older schemas."""
    return int(getattr(signature, "subgraphIndex", 0))


def alone(schema: Schema, model: Table, buffers: Sequence[Blob | None], entry: int) -> tuple[Table, list[Blob | None]]:
    """Return the model with the subgraph `entry` first, and without what only other signatures use.

    Those leave empty subgraphs behind. No operator calls the subgraph of a signature, so no index has to change.
    """
    entries = set(map(subgraph_of, signatures_of(model).values()))
    empty = schema.new("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
    graphs = [empty if position in entries else graph for position, graph in enumerate(model.subgraphs)]
    graphs[0] = model.subgraphs[entry]
    unused = weight_buffers(model.subgraphs) - weight_buffers(graphs)
    model = copy.copy(model)
    model.subgraphs, model.signatureDefs = graphs, None
    return model, [None if position in unused else blob for position, blob in enumerate(buffers)]


def weight_buffers(graphs: Sequence[Table]) -> set[int]:
    return {tensor.buffer for graph in graphs for tensor in graph.tensors or () if tensor.buffer}


def describe(path: Path, schema: Schema | None = None) -> dict[str, Any]:
    return described(path, *container.read(path, schema))


def described(path: Path, schema: Schema, model: Table, buffers: Sequence[Blob | None]) -> dict[str, Any]:
    """Describe the interface, the operators by falling count, and the sizes, ready for JSON. No weight is read."""
    record, carried = entries_of(model, buffers, RECORD), entries_of(model, buffers, SOURCE_PREFIX)
    weights = [buffers[index] for index in weight_buffers(model.subgraphs)]
    return {
        "format": _FORMATS.get(schema.identifier, schema.identifier),
        **_interface(schema, model.subgraphs[0]),
        "signatures": [
            {"name": name, **_interface(schema, model.subgraphs[subgraph_of(signature)]), **_for_apps(record, name)}
            for name, signature in signatures_of(model).items()
        ],
        "operators": dict(operator_counts(schema, model).most_common()),
        "subgraphs": len(model.subgraphs),
        "min_runtime_version": stated_runtime(model, buffers),
        "weight_bytes": sum(blob.nbytes for blob in weights if blob),
        "file_bytes": path.stat().st_size,
        "metadata": {name.removeprefix(SOURCE_PREFIX): text(content) for name, content in carried.items()},
        "labels": [text(line) for line in packed_files(path).get(LABEL_FILE, b"").splitlines()],
        **_for_apps(record, None),
    }


def _for_apps(record: Mapping[str, bytes], signature: str | None) -> dict[str, Any]:
    """Describe the image input and the padded outputs of a signature, by default the first."""
    return interface_as_json(recorded_interface(record, signature))


def _interface(schema: Schema, graph: Table) -> dict[str, Any]:
    sides = {"inputs": vector(graph.inputs), "outputs": vector(graph.outputs)}
    return {side: [_describe_tensor(schema, graph.tensors[index]) for index in sides[side]] for side in sides}


def _describe_tensor(schema: Schema, tensor: Table) -> dict[str, Any]:
    """Describe a tensor, with None for a dynamic dimension. Only a quantized one has the key `quantization`."""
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
