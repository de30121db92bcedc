"""Getting onnxruntime to load a source: cheaply if it can, and in another form if it must."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from encircle.files import is_utf8, writing
from encircle.ir.dtypes import Array
from encircle.onnx_tools.files import storage
from encircle.onnx_tools.files.save import EXTERNAL_THRESHOLD, as_file
from encircle.onnx_tools.graph.walk import all_tensors
from encircle.onnx_tools.model import Model
from encircle.runtimes.runner import Runs
from encircle.runtimes.runners.onnxruntime import OnnxRuntime


def run_whole(model: Model, runs: Runs, *, optimizes: bool) -> Iterator[Array]:
    with as_file(model) as path:
        yield from OnnxRuntime(optimizes).execute(path, runs)


def run_in_place(model: Model, runs: Runs, *, optimizes: bool) -> Iterator[Array]:
    """Only the graph is written. onnxruntime maps the weights where they lie, even inside the source's own file."""
    if not all(is_utf8(path.resolve()) for path in model.files):  # a reference could not name such a file
        yield from run_whole(model, runs, optimizes=optimizes)
        return
    model = model.edit()
    folder = model.path.resolve().parent if model.path else None
    for name, tensor in all_tensors(model.proto):
        if storage.on_disk(tensor):
            span = model.span(tensor, name)
            path = span.path.resolve()
            if folder and path.is_relative_to(folder) and len(span) > EXTERNAL_THRESHOLD:
                storage.point_to(tensor, str(path.relative_to(folder)), span.offset, span.length)
            else:  # shape inference reads no data file
                model.load(tensor, name)
    with tempfile.TemporaryDirectory(prefix="encircle-") as scratch:
        with writing(path := Path(scratch, "model.onnx")):
            path.write_bytes(model.proto.SerializeToString())
        yield from OnnxRuntime(optimizes, folder).execute(path, runs)
