"""--image-mean and --image-std: the picture input takes raw pixels. Later passes fold the steps into weights."""

from collections.abc import Sequence

import numpy as np

from encircle.errors import OptionError
from encircle.ir.builder import Builder, inverse
from encircle.ir.dtypes import FLOAT32, UINT8, is_float
from encircle.ir.edge import Picture, channels_come_first
from encircle.ir.graph import Graph, Value
from encircle.passes.interface import change_inputs


def take_pixels(
    graph: Graph, name: str | None, mean: Sequence[float], std: Sequence[float], *, as_floats: bool, **switches: bool
) -> None:
    """`switches` are those of `Picture`."""
    source = _picture_input(graph, name)
    picture = graph.edge.picture = _described(source, mean, std, switches)
    if max(picture.std) < 1:
        graph.notes["--image-mean and --image-std are in pixel units: multiply those for pixels of 0 to 1 by 255"] = (
            None
        )
    if source.shape[-3] in (1, 3) and source.shape[-1] in (1, 3):
        place = "first" if picture.channels_first else "last"
        graph.notes[f"input '{picture.name}' fits both layouts of an image, and was read as channels {place}"] = None
    order = picture.in_file_order(range(source.rank))

    def enter(b: Builder, name: str, old: Value) -> tuple[Value, Value] | None:
        if old is not source:
            return None
        new = Value(FLOAT32 if as_floats else UINT8, picture.in_file_order(old.shape), graph)
        new.order = order if picture.channels_first else None
        x = _normalized(b, new, picture) if is_float(old.dtype) else new
        x = b.transpose(b.reverse(x, -1) if picture.bgr else x, inverse(order))
        for widening in [user for user in old.users if user.kind == "CAST" and user.output.dtype == x.dtype]:
            widening.output.replace_with(x)  # a float16 source would round what the first layer can take exactly
        return new, b.cast(x, old.dtype)

    change_inputs(graph, enter)


def _normalized(b: Builder, pixels: Value, picture: Picture) -> Value:
    x = b.cast(pixels, FLOAT32)
    mean, std = (np.array(numbers[::-1] if picture.bgr else numbers) for numbers in (picture.mean, picture.std))
    x = b.sub(x, mean) if mean.any() else x
    return x if (std == 1).all() else b.mul(x, 1 / std)


def _picture_input(graph: Graph, name: str | None) -> Value:
    inputs = {value.name: value for value in graph.inputs}
    if name is None and len(inputs) != 1:
        raise OptionError(f"the model has the inputs {list(inputs)}: name the picture with --image-input")
    if name is not None and name not in inputs:
        raise OptionError(f"--image-input: '{name}' is none of the inputs {list(inputs)}")
    return graph.inputs[0] if name is None else inputs[name]


def _described(source: Value, mean: Sequence[float], std: Sequence[float], switches: dict[str, bool]) -> Picture:
    name, channels_first = source.name or "", channels_come_first(source.shape)
    if channels_first is None or not (is_float(source.dtype) or source.dtype == UINT8):
        advice = "" if source.is_static else "; fix its sizes with --input-shape"
        raise OptionError(f"--image-mean: input '{name}' is {source}, which is no picture of 1 or 3 channels{advice}")
    channels = source.shape[-3 if channels_first else -1]
    assert isinstance(channels, int)
    for flag, numbers in (("--image-mean", mean), ("--image-std", std)):
        if len(numbers) not in (1, channels):
            raise OptionError(f"{flag} has {len(numbers)} numbers, and input '{name}' has {channels} channels")
    mean, std = (tuple(np.resize(np.array(numbers, float), channels).tolist()) for numbers in (mean, std))
    if source.dtype == UINT8 and (any(mean) or set(std) != {1}):
        raise OptionError(f"input '{name}' takes uint8 pixels already, so only --image-mean 0 --image-std 1 fits it")
    return Picture(name=name, mean=mean, std=std, channels_first=channels_first, **switches)
