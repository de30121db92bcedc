"""Changes the model's inputs and outputs on request: their layout, their types, and raw pixels for an image."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from encircle.errors import Caution, OptionError, UnsupportedError
from encircle.ir import FLOAT32, INT32, INT64, UINT8, Builder, DType, Graph, Origin, Value, is_float
from encircle.ir.builder import inverse
from encircle.ir.interface import ImageInput, channels_come_first


def move_channels_last(graph: Graph, names: Collection[str] | None) -> None:
    """Move the channels of the named inputs and outputs last.

    Without `names` this applies to all of four or five axes, which are surely images or volumes.
    """
    tensors = {value.name: value for value in graph.inputs} | dict(zip(graph.output_names, graph.outputs, strict=True))
    for name in names or ():
        if name not in tensors:
            raise OptionError(f"--channels-last: '{name}' is none of the inputs and outputs {list(tensors)}")
        if tensors[name].rank < 3:
            raise OptionError(
                f"--channels-last: '{name}' has {tensors[name].rank} axes, and so no channel axis to move"
            )

    def order(name: str, value: Value) -> tuple[int, ...] | None:
        is_moved = value.rank in (4, 5) if names is None else name in names
        is_decoded = graph.interface.detections and graph.interface.detections.output == name
        return (0, *range(2, value.rank), 1) if is_moved and not is_decoded else None

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        if (perm := order(name, old)) and not (graph.interface.image and graph.interface.image.name == name):
            new = Value(old.dtype, tuple(old.shape[axis] for axis in perm), graph)
            new.order = perm
            return new, b.transpose(new, inverse(perm))
        return None

    change_inputs(graph, enter)
    change_outputs(graph, lambda b, name, value: b.transpose(value, order(name, value) or range(value.rank)))


def narrow_to_int32(graph: Graph) -> None:
    """Give int32 to the inputs and outputs that have int64."""

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        new = Value(INT32, old.shape, graph)
        return (new, b.cast(new, INT64)) if old.dtype == INT64 else None

    def leave(b: Builder, name: str, value: Value) -> Value:
        if value.dtype != INT64:
            return value
        if value.is_constant and not np.array_equal(value.array, value.array.astype(INT32)):
            raise UnsupportedError(f"output '{name}' holds values beyond int32", hint="convert without --int32")
        return b.cast(value, INT32)

    change_inputs(graph, enter)
    change_outputs(graph, leave)


def floats_as_float32(graph: Graph, *, inputs: Collection[DType], outputs: Collection[DType]) -> None:
    """Give float32 to the inputs and outputs that have one of the listed types."""
    change_inputs(graph, lambda b, name, old: retyped_input(b, old, FLOAT32) if old.dtype in inputs else None)
    change_outputs(graph, lambda b, name, y: b.cast(y, FLOAT32) if y.dtype in outputs else y)


def retyped_input(b: Builder, old: Value, dtype: DType) -> tuple[Value, Value]:
    """Return an input of another type in place of `old`, and its cast to the old type, for `change_inputs`."""
    new = Value(dtype, old.shape, b.graph)
    new.order = old.order
    return new, b.cast(new, old.dtype)


def separate_outputs(graph: Graph) -> None:
    """Copy each value that is an output under a second name, since a tensor has one name."""
    names = {value: value.name for value in graph.inputs}

    def leave(b: Builder, name: str, value: Value) -> Value:
        if not value.constant and names.setdefault(value, name) == name:
            return value
        copy = Value.holding(value.constant) if value.constant else b.emit("RESHAPE", value, shape=value.shape)
        copy.quantization = value.quantization
        return copy

    change_outputs(graph, leave)


def change_inputs(graph: Graph, enter: Callable[[Builder, str, Value], tuple[Value, Value] | None]) -> None:
    """Replace inputs. `enter` returns the new input and what is computed from it for the old one's users, or None."""
    with graph.inserting():
        for position, old in enumerate(graph.inputs):
            if changed := enter(Builder(graph, Origin("", "", old.name or "")), old.name or "", old):
                graph.inputs[position], computed = changed
                graph.inputs[position].name, old.name = old.name, None
                old.replace_with(computed)
    graph.prune()


def change_outputs(graph: Graph, leave: Callable[[Builder, str, Value], Value]) -> None:
    named = zip(graph.output_names, graph.outputs, strict=True)
    graph.sink.set_inputs([leave(Builder(graph, Origin("", "", name)), name, value) for name, value in named])


def take_pixels(
    graph: Graph,
    name: str | None,
    mean: Sequence[float],
    std: Sequence[float],
    *,
    as_floats: bool,
    bgr: bool,
    letterbox: bool,
    crop: float | None,
) -> None:
    """Let the image input take raw pixels, and normalize them in the graph. Later passes fold that into weights."""
    source = _image_input(graph, name)
    image = graph.interface.image = replace(_described(source, mean, std), bgr=bgr, letterbox=letterbox, crop=crop)
    if max(image.std) < 1:
        graph.note(
            Caution("--image-mean and --image-std are in pixel units: multiply those for pixels of 0 to 1 by 255")
        )
    if source.shape[-3] in (1, 3) and source.shape[-1] in (1, 3):
        where = "first" if image.channels_first else "last"
        graph.note(Caution(f"input '{image.name}' fits both layouts of an image, and was read as channels {where}"))
    order = image.in_file_order(range(source.rank))

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        if old is not source:
            return None
        new = Value(FLOAT32 if as_floats else UINT8, image.in_file_order(old.shape), graph)
        new.order = order if image.channels_first else None
        x = _normalized(b, new, image) if is_float(old.dtype) else new
        x = b.transpose(b.reverse(x, -1) if image.bgr else x, inverse(order))
        for widening in [user for user in old.users if user.kind == "CAST" and user.output.dtype == x.dtype]:
            widening.output.replace_with(x)  # A float16 source would round what the first layer can take exactly.
        return new, b.cast(x, old.dtype)

    change_inputs(graph, enter)


def _normalized(b: Builder, pixels: Value, image: ImageInput) -> Value:
    x = b.cast(pixels, FLOAT32)
    mean, std = (np.array(numbers[::-1] if image.bgr else numbers) for numbers in (image.mean, image.std))
    x = b.sub(x, mean) if mean.any() else x
    return x if (std == 1).all() else b.mul(x, 1 / std)


def has_image_input(graph: Graph, name: str | None) -> bool:
    """Return whether the graph has the input `name`, or without a name, whether its only input can be an image."""
    if name is not None:
        return any(value.name == name for value in graph.inputs)
    return len(graph.inputs) == 1 and channels_come_first(graph.inputs[0].shape) is not None


def _image_input(graph: Graph, name: str | None) -> Value:
    inputs = {value.name: value for value in graph.inputs}
    if name is None and len(inputs) != 1:
        raise OptionError(f"the model has the inputs {list(inputs)}: name the image with --image-input")
    if name is not None and name not in inputs:
        raise OptionError(f"--image-input: '{name}' is none of the inputs {list(inputs)}")
    return graph.inputs[0] if name is None else inputs[name]


def _described(source: Value, mean: Sequence[float], std: Sequence[float]) -> ImageInput:
    name, channels_first = source.name or "", channels_come_first(source.shape)
    if channels_first is None or not (is_float(source.dtype) or source.dtype == UINT8):
        hint = "" if source.is_static else "fix its sizes with --input-shape"
        raise OptionError(f"--image-mean: input '{name}' is {source}, which is no image of 1 or 3 channels", hint=hint)
    channels = source.shape[-3 if channels_first else -1]
    assert isinstance(channels, int)
    for flag, numbers in (("--image-mean", mean), ("--image-std", std)):
        if len(numbers) not in (1, channels):
            raise OptionError(f"{flag} has {len(numbers)} numbers, and input '{name}' has {channels} channels")
    mean, std = (tuple(np.resize(np.array(numbers, float), channels).tolist()) for numbers in (mean, std))
    if source.dtype == UINT8 and (any(mean) or set(std) != {1}):
        raise OptionError(f"input '{name}' takes uint8 pixels already, so only --image-mean 0 --image-std 1 fits it")
    return ImageInput(name=name, mean=mean, std=std, channels_first=channels_first)
