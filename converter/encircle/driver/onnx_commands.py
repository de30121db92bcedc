"""Implements the public functions that turn ONNX into ONNX: `legalize`, `strip`, and those for external data."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from encircle.driver.annotation import annotate
from encircle.driver.boundary import public
from encircle.files import StrPath
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.inspect_rows import stored_tensors
from encircle.frontend.onnx.legalize.legalizer import legalized
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import check_tensors, read
from encircle.frontend.onnx.saving import EXTERNAL_THRESHOLD, save
from encircle.frontend.onnx.stripping import THRESHOLD, Stripped, stripped
from encircle.frontend.onnx.walk import all_tensors, require_name
from encircle.options import Options

logger = logging.getLogger("encircle")


@public
def legalize(
    source: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    unroll: bool = False,
    unroll_rnn: bool = False,
    unroll_lstm: bool = False,
    unroll_gru: bool = False,
    int32: bool = False,
    keep_io_order: bool = False,
    external_data: bool = False,
    size_threshold: int = EXTERNAL_THRESHOLD,
) -> onnx.ModelProto | None:
    """Inline functions and make the rewrites asked for. The result computes the same and passes ONNX's full check.

    It is written to `output` without all weights ever being in memory; with no `output`, it is returned.
    """
    unrolled = Options(unroll=unroll, unroll_rnn=unroll_rnn, unroll_lstm=unroll_lstm, unroll_gru=unroll_gru).unrolled
    model = legalized(
        read(source),
        input_shapes=input_shapes,
        unrolled=unrolled,
        int32=int32,
        keep_io_order=keep_io_order,
        annotate=annotate,
    )
    if output is None:
        return model.loaded()
    save(model, output, external_data=external_data, threshold=size_threshold)
    return None


@public
def strip(
    source: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    *,
    threshold: int = THRESHOLD,
    op_type: str = "ConstantOfShape",
    domain: str = "",
) -> onnx.ModelProto:
    """Return the model with filler for each constant above `threshold` elements, and write it to any `output`.

    `op_type` in `domain` makes the filler: it gets the shape as its input and one element as the attribute `value`.
    """
    result = stripped(read(source), threshold, op_type, domain)
    for kept in result.kept:
        logger.warning("kept the values of %s", kept)
    if output is not None:
        save(result.model, output)
    return result.model.loaded()


@public
def strip_to_file(source: StrPath, output: StrPath, threshold: int) -> Stripped:
    """Write what `strip` would, and return what was replaced and kept, without loading any weights."""
    result = stripped(read(source), threshold)
    save(result.model, output)
    return result


@public
def load_onnx(path: StrPath, *, external_data: bool = True) -> onnx.ModelProto:
    """Load a model. Without `external_data`, tensors in data files stay references, and the files need not exist."""
    return read(path, need_data=external_data).loaded(external_data=external_data)


@public
def list_tensors(source: StrPath | onnx.ModelProto) -> list[dict[str, Any]]:
    """List the name, type, shape, bytes and data file (`external`) of each stored tensor, without loading any."""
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
        if name in wanted and tensor_storage.on_disk(tensor):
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
    """Save a model. With `external_data`, or above 2 GB, tensors over `size_threshold` bytes go to `<output>.data`.

    Tensors that were never loaded are copied from beside `source`, the file that `model` came from.
    """
    whole = Model(model, None if source is None else Path(source))
    check_tensors(whole)
    save(whole, output, external_data=external_data, threshold=size_threshold)
