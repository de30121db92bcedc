"""Loading and saving ONNX models with, without, or with some of their external data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from encircle.files import StrPath
from encircle.onnx_tools.files import storage
from encircle.onnx_tools.files.read import check_tensors, read
from encircle.onnx_tools.files.save import EXTERNAL_THRESHOLD, save
from encircle.onnx_tools.graph.walk import all_tensors
from encircle.onnx_tools.inspect_rows import stored_tensors
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.names import require_name
from encircle.pipeline.boundary import public


@public
def load_onnx(path: StrPath, *, external_data: bool = True) -> onnx.ModelProto:
    """Without `external_data`, tensors in data files stay references, and those files need not exist."""
    return read(path, need_data=external_data).loaded(external_data=external_data)


@public
def list_tensors(source: StrPath | onnx.ModelProto) -> list[dict[str, Any]]:
    """The name, type, shape, bytes and data file (`external`) of each stored tensor, at any depth. None is loaded."""
    return stored_tensors(read(source, need_data=False).proto)


@public
def load_tensors(model: onnx.ModelProto, names: Iterable[str], source: StrPath) -> None:
    """Load the external data of the named tensors into `model`, which came from the file `source`."""
    wanted = {names} if isinstance(names, str) else set(names)
    tensors = list(all_tensors(model))
    known = {name for name, _ in tensors}
    for name in sorted(wanted):
        require_name(name, known, "load_tensors", "stored tensor")
    files = Model(model, Path(source))
    for name, tensor in tensors:
        if name in wanted and storage.on_disk(tensor):
            files.load(tensor, name)


@public
def save_onnx(
    model: onnx.ModelProto,
    output: StrPath,
    *,
    external_data: bool = False,
    size_threshold: int = EXTERNAL_THRESHOLD,
    source: StrPath | None = None,
) -> None:
    """With `external_data`, and above 2 GB, tensors of more than `size_threshold` bytes go to `<output>.data`.

    Tensors that were never loaded are copied from beside `source`, the file that `model` came from.
    """
    whole = Model(model, None if source is None else Path(source))
    check_tensors(whole)
    save(whole, output, external_data=external_data, threshold=size_threshold)
