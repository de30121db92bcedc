"""Writes TFLite's standard metadata, from which MediaPipe and ML Kit learn the labels and how to feed an image.

It is a flatbuffer of its own. Its few tables are written here by the numbers of their fields.
"""

from collections.abc import Mapping
from typing import TypeAlias

import flatbuffers
import numpy as np

from encircle.backends.flatbuffer.metadata import LABEL_FILE
from encircle.ir import FLOAT32, Array, Graph, Value

ENTRY = "TFLITE_METADATA"
_IDENTIFIER = b"M001"

_Table: TypeAlias = Mapping[int, "_Field"]
_Field: TypeAlias = "int | str | Array | list[_Table] | _Table"
"""An int is an enumeration of one byte."""

_MODEL_SUBGRAPHS, _MODEL_PARSER_VERSION = 3, 7
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_NAME, _TENSOR_CONTENT, _TENSOR_PROCESS_UNITS, _TENSOR_FILES = 0, 3, 4, 6
_FILE_NAME, _FILE_TYPE, _AXIS_LABELS, _VALUE_LABELS = 0, 2, 2, 3
_UNION_TYPE, _UNION_VALUE = 0, 1
_FEATURE_CONTENT, _IMAGE_CONTENT, _NORMALIZATION_UNIT = 1, 2, 1
_IMAGE_COLOR_SPACE, _RGB, _GRAYSCALE = 0, 1, 2
_NORMALIZATION_MEAN, _NORMALIZATION_STD = 0, 1
_BOX_CONTENT, _BOX_ORDER, _BOX_TYPE, _BOUNDARIES = 3, 0, 1, 1


def task_metadata(labelled: Mapping[Graph, str | None]) -> bytes:
    """Return the metadata. `labelled` maps each entry to the output whose classes `LABEL_FILE` names, if any."""
    subgraphs = [_subgraph(graph, output) for graph, output in labelled.items()]
    builder = flatbuffers.Builder()
    builder.Finish(_written(builder, {_MODEL_SUBGRAPHS: subgraphs, _MODEL_PARSER_VERSION: "1.0.0"}), _IDENTIFIER)
    return bytes(builder.Output())


def _subgraph(graph: Graph, labelled: str | None) -> _Table:
    image = graph.interface.image and graph.interface.image.name
    if graph.interface.detections:
        outputs = _detector_outputs(has_labels=labelled is not None)
    else:
        outputs = [_tensor(name, _labels(_AXIS_LABELS) if name == labelled else {}) for name in graph.output_names]
    return {
        _SUBGRAPH_INPUTS: [_tensor(x.name or "", _image(x) if x.name == image else {}) for x in graph.inputs],
        _SUBGRAPH_OUTPUTS: outputs,
    }


def _detector_outputs(*, has_labels: bool) -> list[_Table]:
    """MediaPipe finds the four outputs by these names. By default a box is in shares of the image's size."""
    box: _Table = {_BOX_ORDER: np.array([1, 0, 3, 2], "<u4"), _BOX_TYPE: _BOUNDARIES}  # Left, top, right and bottom.
    return [
        _tensor("location", {_TENSOR_CONTENT: {_UNION_TYPE: _BOX_CONTENT, _UNION_VALUE: box}}),
        _tensor("category", _labels(_VALUE_LABELS) if has_labels else {}),
        _tensor("score", {}),
        _tensor("number of detections", {}),
    ]


def _labels(kind: int) -> _Table:
    return {_TENSOR_FILES: [{_FILE_NAME: LABEL_FILE, _FILE_TYPE: kind}]}


def _tensor(name: str, fields: _Table) -> _Table:
    return {_TENSOR_NAME: name, _TENSOR_CONTENT: {_UNION_TYPE: _FEATURE_CONTENT, _UNION_VALUE: {}}, **fields}


def _image(pixels: Value) -> _Table:
    space = _GRAYSCALE if pixels.shape[-1] == 1 else _RGB
    fields: dict[int, _Field] = {
        _TENSOR_CONTENT: {_UNION_TYPE: _IMAGE_CONTENT, _UNION_VALUE: {_IMAGE_COLOR_SPACE: space}}
    }
    if pixels.dtype == FLOAT32:
        # The file normalizes by itself, since MediaPipe takes no mean for each channel.
        normalization: _Table = {_NORMALIZATION_MEAN: np.zeros(1, "<f4"), _NORMALIZATION_STD: np.ones(1, "<f4")}
        fields[_TENSOR_PROCESS_UNITS] = [{_UNION_TYPE: _NORMALIZATION_UNIT, _UNION_VALUE: normalization}]
    return fields


def _written(builder: flatbuffers.Builder, field: _Field) -> int:
    """Write `field` and return its offset, or return an int as it is. What a table points to is written first."""
    if isinstance(field, int):
        return field
    if isinstance(field, str):
        return int(builder.CreateString(field))
    if isinstance(field, np.ndarray):
        return int(builder.CreateNumpyVector(field))
    if isinstance(field, list):
        tables = [_written(builder, table) for table in field]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())
    contents = {slot: _written(builder, value) for slot, value in field.items()}
    builder.StartObject(max(field, default=-1) + 1)
    for slot, content in contents.items():
        prepend = builder.PrependUint8Slot if isinstance(field[slot], int) else builder.PrependUOffsetTRelativeSlot
        prepend(slot, content, 0)
    return int(builder.EndObject())
