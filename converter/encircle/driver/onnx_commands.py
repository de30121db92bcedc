"""Implements the public functions that turn ONNX into ONNX: `legalize`, `strip`, and those for external data."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, ValueInfoProto, helper

from encircle.driver.boundary import public
from encircle.errors import ConversionError
from encircle.files import StrPath
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.editing import assign, make_names_unique
from encircle.frontend.onnx.inspect_rows import stored_tensors
from encircle.frontend.onnx.legalize.legalizer import legalized
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import check_tensors, read
from encircle.frontend.onnx.saving import EXTERNAL_THRESHOLD, save
from encircle.frontend.onnx.shape_inference import all_types
from encircle.frontend.onnx.stripping import THRESHOLD, stripped
from encircle.frontend.onnx.tensor_names import require_name
from encircle.frontend.onnx.walk import all_graphs, all_nodes, all_tensors, is_op, nested_graphs
from encircle.ir.dtypes import FLOAT32, DType
from encircle.ir.graph import Value
from encircle.options import Options

# Lends the ONNX tools what the lowering knows: ONNX's own inference loses track in most real exports.

logger = logging.getLogger("encircle")
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class Sighting(NamedTuple):
    """What the lowering knew of a tensor. A node may be lowered several times, and only what always holds counts."""

    sizes: tuple[int | None, ...]
    truth: bool | None
    dtype: DType


Sightings = dict[str, set[Sighting]]


def annotate(model: Model) -> None:
    """Drop the branches of `model` that cannot run, and declare the shapes of its tensors."""
    make_names_unique(model.proto)
    sightings = _observe(model)
    certain = {name: next(iter(seen)) for name, seen in sightings.items() if len(seen) == 1}
    if sightings and any(nested_graphs(model.proto.graph)):
        from encircle.frontend.onnx.legalize.legalizer import take_branches

        conditions = {name: seen.truth for name, seen in certain.items() if seen.truth is not None}
        take_branches(model, conditions, _never_reached(model, sightings))

    types = all_types(model)
    # The lowering sees every float as float32, which is the tensor's own type only in a model without other floats.
    has_other_floats = any(declared.tensor_type.elem_type in _OTHER_FLOATS for declared in types.values())
    for name, seen in certain.items():
        if name not in types and not (has_other_floats and seen.dtype == FLOAT32):
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(seen.dtype), None)
        if name in types and types[name].HasField("tensor_type"):
            types[name] = helper.make_tensor_type_proto(types[name].tensor_type.elem_type, seen.sizes)
    for graph in all_graphs(model.proto.graph):
        outputs = {value.name for value in graph.output}
        names = [name for node in graph.node for name in node.output if name in types and name not in outputs]
        assign(graph.value_info, [ValueInfoProto(name=name, type=types[name]) for name in names])


def _observe(model: Model) -> Sightings:
    sightings: Sightings = {}

    def observe(name: str, value: Value) -> None:
        sizes = tuple(size if isinstance(size, int) else None for size in value.shape)
        truth = bool(value.scalar) if value.dtype.kind == "b" and value.scalar is not None else None
        sightings.setdefault(name, set()).add(Sighting(sizes, truth, value.dtype))

    try:
        lower(model, observe=observe)
    except ConversionError as error:
        logger.debug("the lowering stopped: %s", error)
        if any(nested_graphs(model.proto.graph)):
            return {}  # what it saw may hold for one path or turn only
    return sightings


def _never_reached(model: Model, sightings: Sightings) -> set[str]:
    """The tensors that a finished lowering never made: it leaves a branch only at a node that is proven to fail."""
    tensors = {name for name, declared in all_types(model).items() if declared.HasField("tensor_type")}
    nodes = (node for node in all_nodes(model.proto.graph) if not is_op(node, "If"))
    return {name for node in nodes for name in node.output if name in tensors and name not in sightings}


# `encircle.legalize`: from an ONNX model to a simpler one.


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


# `encircle.strip`: from an ONNX model to one without its weights.


@public
def strip(
    source: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    *,
    threshold: int = THRESHOLD,
    op_type: str = "ConstantOfShape",
    domain: str = "",
) -> onnx.ModelProto:
    """The model with filler for each constant above `threshold` elements. It is also written to `output`, if given.

    `op_type` in `domain` makes the filler: it gets the shape as its input and one element as the attribute `value`.
    """
    result = stripped(read(source), threshold, op_type, domain)
    for kept in result.kept:
        logger.warning("kept the values of %s", kept)
    if output is not None:
        save(result.model, output)
    return result.model.loaded()


# Loading and saving ONNX models with, without, or with some of their external data.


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
    """With `external_data`, and above 2 GB, tensors of more than `size_threshold` bytes go to `<output>.data`.

    Tensors that were never loaded are copied from beside `source`, the file that `model` came from.
    """
    whole = Model(model, None if source is None else Path(source))
    check_tensors(whole)
    save(whole, output, external_data=external_data, threshold=size_threshold)
