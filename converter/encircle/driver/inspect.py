"""Describes what an ONNX, TFLite, Circle or .litertlm file holds."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnx

from encircle.driver.boundary import public
from encircle.files import StrPath
from encircle.frontend.lowering.supported import unsupported
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.inspect_rows import rows, stored_tensors
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read
from encircle.frontend.onnx.walk import all_bodies, qualified_type

_SUFFIXES = (".tflite", ".circle", ".litertlm")
_IDENTIFIERS = (b"TFL3", b"CIR0", b"LITERTLM")


@public
def inspect(source: StrPath | onnx.ModelProto) -> dict[str, Any]:
    """Describe a model, ready for JSON. docs/onnx-tools.md lists the keys. No external weight is loaded."""
    if isinstance(source, onnx.ModelProto) or not _is_converted(Path(source)):
        return _describe_onnx(read(source, need_data=False))
    from encircle.backends.flatbuffer.describe import describe
    from encircle.backends.litertlm import describe_bundle, is_bundle

    return describe_bundle(Path(source)) if is_bundle(Path(source)) else describe(Path(source))


def _is_converted(path: Path) -> bool:
    """Tell a TFLite, Circle or .litertlm file from an ONNX file, by its suffix or its identifier."""
    with tensor_storage.reading(path):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(8).endswith(_IDENTIFIERS) or path.suffix in _SUFFIXES


def _describe_onnx(model: Model) -> dict[str, Any]:
    proto, table = model.proto, rows(model)
    tensors = stored_tensors(proto)
    operators = Counter(qualified_type(node) for body in all_bodies(proto) for node in body.node)

    def interface(kind: str) -> list[dict[str, Any]]:
        chosen = (row for row in table if row["kind"] == kind and row["level"] == 0)
        return [{key: row[key] for key in ("name", "type", "shape")} for row in chosen]

    return {
        "format": "onnx",
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import},
        "inputs": interface("input"),
        "outputs": interface("output"),
        "operators": dict(operators.most_common()),
        "unsupported": {op_type: len(nodes) for op_type, nodes in unsupported(prepare(model)).items()},
        "weight_bytes": sum(tensor["bytes"] for tensor in tensors),
        "file_bytes": model.path.stat().st_size if model.path else None,
        "metadata": model.metadata,
        "external": [tensor for tensor in tensors if tensor["external"] is not None],
        "rows": table,
    }
