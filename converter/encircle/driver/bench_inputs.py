"""Makes the inputs on which a file and its source are timed."""

from collections.abc import Mapping, Sequence

import numpy as np

from encircle.errors import OptionError
from encircle.frontend.decoder.input_roles import find_roles
from encircle.frontend.decoder.signature import step_inputs
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir import FLOAT32, Array
from encircle.runtimes.samples import Data, Input, read_samples, show_dims
from encircle.verification.converted_file import Converted, Tensor
from encircle.verification.io_matching import arrangements
from encircle.verification.seeded_inputs import Sampler
from encircle.verification.source_model import Source

Shapes = Mapping[str, Sequence[int | None]]


def inputs_of_file(file: Converted, data: Data | None, shapes: Shapes) -> list[Array]:
    """Return the first sample of `data`, or else seeded inputs. Both have the layout of the file."""
    if unknown := shapes.keys() - {port.name for port in file.inputs}:
        raise OptionError(f"--input-shape: it has no input '{min(unknown)}'")
    if data is None:
        return [_seeded(port, _fixed(port.name, port.shape, shapes.get(port.name))) for port in file.inputs]
    inputs = [Input(port.name, port.dtype if port.scale is None else FLOAT32, port.shape) for port in file.inputs]
    if image := file.interface.image:
        inputs = [Input(x.name, np.dtype(np.uint8), x.dims) if x.name == image.name else x for x in inputs]
    feeds = next(read_samples(data, inputs))
    return [port.stored(feeds[port.name].astype(x.dtype)) for port, x in zip(file.inputs, inputs, strict=True)]


def inputs_of_both(file: Converted, source: Source, data: Data | None) -> tuple[list[Array], list[Array]]:
    """Return one sample as the file takes it, and as the source does."""
    image = file.interface.image
    bindings = arrangements(file.inputs, source.inputs, None, image)[0]
    dims = {value.name: dims_of(value.type) or [] for value in source.inputs}
    dims |= {binding.name: binding.dims for binding in bindings}
    if data is None:
        feeds = Sampler(source, image).draw({name: _fixed(name, each, None) for name, each in dims.items()}, {})
    else:
        declared = [Input.declared_by(value, image) for value in source.inputs]
        feeds = next(read_samples(data, [Input(x.name, x.dtype, dims[x.name], x.image) for x in declared]))
    return [binding.feed(feeds) for binding in bindings], [feeds[value.name] for value in source.inputs]


def last_step_of_file(file: Converted) -> list[Array]:
    """Return the inputs with which a signature of a decoder reads the last tokens of its context."""
    positions, context = _last_positions(file)
    step = step_inputs(np.ones((1, context), np.int32), positions, context) if positions else {}
    seeded = inputs_of_file(file, None, {})
    return [step.get(port.name, array) for port, array in zip(file.inputs, seeded, strict=True)]


def last_step_of_source(file: Converted, source: Source) -> list[Array]:
    """Return the inputs with which the source reads the same tokens after as long a past."""
    (positions, _), roles = _last_positions(file), find_roles(lower(source.model, float32=True))
    arrays: dict[str, Array] = {each.past: np.zeros(each.shape_at(positions.start)) for each in roles.carried}
    arrays |= dict.fromkeys(roles.masks, np.ones((1, positions.stop if roles.masks_span_past else len(positions))))
    arrays |= {name: np.array(positions, ndmin=rank) for name, rank in roles.positions.items()}
    arrays[roles.tokens] = np.ones((1, len(positions)))
    return [arrays[value.name].astype(Input.declared_by(value).dtype) for value in source.inputs]


def _last_positions(file: Converted) -> tuple[range, int]:
    lengths = {port.name: port.shape[-1] or 0 for port in file.inputs if port.shape}
    count = lengths.get("tokens", 0)
    context = lengths.get("mask", count)
    return range(context - count, context), context


def _fixed(name: str, dims: Sequence[object], given: Sequence[int | None] | None) -> tuple[int, ...]:
    """Return the sizes of an input. A dynamic batch is 1, but any other guess would decide the latency."""
    sizes = [dim if isinstance(dim, int) else None for dim in dims]
    if given is not None:
        if len(given) != len(sizes) or any(
            None not in pair and pair[0] != pair[1] for pair in zip(sizes, given, strict=True)
        ):
            raise OptionError(f"--input-shape: input '{name}' is {show_dims(sizes)}, not {show_dims(given)}")
        sizes = [own if size is None else size for own, size in zip(sizes, given, strict=True)]
    if None in sizes[1:]:
        hint = "give its sizes with --input-shape, or a sample with --data"
        raise OptionError(f"input '{name}' is {show_dims(sizes)}, and the latency depends on its size", hint=hint)
    return tuple(1 if size is None else size for size in sizes)


def _seeded(port: Tensor, shape: tuple[int, ...]) -> Array:
    """Return floats from 0 to 1. An integer is 1, which suits a token, a mask and a count."""
    is_real = port.dtype.kind == "f" or port.scale is not None
    return port.stored(np.asarray(np.random.default_rng(0).random(shape)) if is_real else np.ones(shape, port.dtype))
