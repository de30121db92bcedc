"""Reads the samples of --data and --calibration one at a time, and checks them against the model's inputs."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ValueInfoProto

from encircle.errors import OptionError
from encircle.files import StrPath
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir import FLOAT32, INT8, INT16, UINT8, Array, DType, is_float
from encircle.ir.interface import ImageInput, channels_come_first
from encircle.runtimes.sample_files import (
    StoredArray,
    is_image_file,
    is_sound_file,
    open_arrays,
    read_pixels,
    read_sound,
    sample_files,
)

Data = StrPath | Mapping[str, Any] | Iterable[Any]
"""Data is a file, a folder, one entry or several. An entry is a dict of arrays, or an array for the only input."""
Feeds = Mapping[str, Array]
"""A sample has an array for each input, in the inputs' order and in ONNX's layout."""
_KEYS_BY_POSITION = ("arr_{}", "in_{}", "input_{}")
_ELEMENTS_AT_ONCE = 4096
"""Small rows of a batch are run together, as each run has its cost."""
_MOST_BEYOND_PIXELS = 0.75
"""Floats of which a larger share is no normalized pixel have not been normalized at all."""


@dataclass(frozen=True)
class Input:
    """An input of the ONNX model. Whatever is not an int in `dims` is a dynamic dimension."""

    name: str
    dtype: DType
    dims: Sequence[int | str | None]
    image: ImageInput | None = None
    """If the file takes pixels here, samples may be uint8 pixels too, and floats are rounded to whole pixels."""
    is_batch: bool = False
    """This says that the dynamic first axis is known to hold rows which the model computes independently."""
    is_state: bool = False
    """A state is zeros where the data leaves it out."""

    @classmethod
    def declared_by(cls, value: ValueInfoProto, image: ImageInput | None = None) -> "Input":
        own = image if image and image.name == value.name else None
        return cls(value.name, declared_type(value.type.tensor_type.elem_type), dims_of(value.type) or (), own)

    def for_array(self, dtype: DType) -> "Input":
        """Return the input that an array of this type has to fit. Pixels have the layout of the file's input."""
        if self.image and dtype == UINT8 != self.dtype:
            return replace(self, dims=self.image.in_file_order(self.dims))
        return self

    def fits(self, shape: Sequence[int]) -> bool:
        pairs = zip(self.dims, shape, strict=True)
        return len(shape) == len(self.dims) and all(dim == size or not isinstance(dim, int) for dim, size in pairs)


class _Split(NamedTuple):
    """How many samples an array holds, and the shape of each."""

    samples: int
    shape: tuple[int, ...]


class AsPixels(NamedTuple):
    """Data for a converted graph, whose image input takes pixels. The samples keep ONNX's order of axes."""

    data: Data
    image: ImageInput

    def read(self, inputs: Sequence[Input], calibrating: bool) -> Iterator[Feeds]:
        image, name = self.image, self.image.name
        dtype = next(each.dtype for each in inputs if each.name == name)
        in_source = [replace(each, dtype=FLOAT32, image=image) if each.name == name else each for each in inputs]
        for feeds in read_samples(self.data, in_source, calibrating=calibrating):
            levels = image.pixels(feeds[name]).astype(FLOAT32) - (128 if dtype == INT8 else 0)
            yield {**feeds, name: (np.moveaxis(levels, -1, -3) if image.channels_first else levels).astype(dtype)}


def read_samples(data: Data, inputs: Sequence[Input], *, calibrating: bool = False) -> Iterator[Feeds]:
    """Yield each sample of `data`. With `calibrating`, also refuse values that would spoil a range."""
    if isinstance(data, AsPixels):
        yield from data.read(inputs, calibrating)
        return
    flag, count = "--calibration" if calibrating else "--data", 0
    with _prefixed(flag):
        for subject, opening in _entries(data, inputs):
            with _prefixed(subject), opening as entry:
                for sample in _with_states(entry, inputs, calibrating):
                    count += 1
                    yield sample
    if not count:
        raise OptionError(f"{flag} holds no sample")


def check_source(data: object, flag: str) -> None:
    """Refuse early what is no source of samples at all, without using up an iterator."""
    if isinstance(data, str | os.PathLike):
        with _prefixed(flag):
            _sample_files(Path(data))
    elif not isinstance(data, Iterable):
        raise OptionError(f"{flag} takes a path, a dict of arrays or an iterable, not {type(data).__name__}")


def repeatable(data: Data) -> Data:
    """Return `data` in a form that can be read more than once, with the same samples in the same order."""
    check_source(data, "--data")
    return data if isinstance(data, str | os.PathLike | Mapping | np.ndarray) else list(data)


def show_dims(dims: Sequence[int | str | None]) -> str:
    return f"[{', '.join(str(dim) if isinstance(dim, int) else '?' for dim in dims)}]"


@contextmanager
def _prefixed(subject: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{subject}: {error}") from error


def _sample_files(path: Path) -> list[Path]:
    if files := sample_files(path):
        return files
    raise OptionError(f"{path} holds no .npy or .npz file, and no JPEG, PNG or WAV file")


def _entries(data: Data, inputs: Sequence[Input]) -> Iterator[tuple[str, AbstractContextManager[Any]]]:
    """Yield for each entry the words that name it in an error, and a context in which it is open."""
    if isinstance(data, str | os.PathLike):
        for path in _sample_files(Path(data)):
            yield str(path), _open_file(path, inputs)
    elif isinstance(data, Mapping | np.ndarray):
        yield "the data", nullcontext(data)
    else:
        yield from ((f"item {position}", nullcontext(entry)) for position, entry in enumerate(data))


def _open_file(path: Path, inputs: Sequence[Input]) -> AbstractContextManager[Any]:
    if is_sound_file(path):
        return _open_sound(path, inputs)
    return _open_image(path, inputs) if is_image_file(path) else open_arrays(path)


@contextmanager
def _open_sound(path: Path, inputs: Sequence[Input]) -> Iterator[Feeds]:
    """Read a sound as the only input takes it: whole, or in windows of its length, of which the last ends in zeros."""
    given = [each for each in inputs if not each.is_state]
    if len(given) != 1:
        raise OptionError(f"a sound feeds one input, and the model has {len(given)}; give .npz files with them all")
    [wanted], sound = given, read_sound(path)
    if not sound.size:
        raise OptionError("it is empty")
    axis = max((axis for axis, dim in enumerate(wanted.dims) if dim != 1), default=None)
    others = math.prod(dim for dim in wanted.dims[:axis] if isinstance(dim, int))
    if axis is None or others not in (1, len(sound)) or not (is_float(wanted.dtype) or wanted.dtype == INT16):
        raise OptionError(f"input '{wanted.name}' is {wanted.dtype}{show_dims(wanted.dims)}, which is no such waveform")
    shape = [dim if isinstance(dim, int) else 1 for dim in wanted.dims]
    length = shape[axis] = shape[axis] if isinstance(wanted.dims[axis], int) else sound.shape[1]
    sound = sound.mean(0, keepdims=True) if others == 1 else sound
    if wanted.dtype == INT16:
        sound = np.clip(np.rint(sound * 2**15), -(2**15), 2**15 - 1).astype(INT16)
    windows = np.pad(sound, [(0, 0), (0, -sound.shape[1] % length)]).reshape(len(sound), -1, length)
    yield {wanted.name: windows.swapaxes(0, 1).reshape(-1, *shape)}


@contextmanager
def _open_image(path: Path, inputs: Sequence[Input]) -> Iterator[Array]:
    """Read an image as the only input takes it, repeated to fill its batch."""
    if len(inputs) != 1:
        raise OptionError(f"an image feeds one input, and the model has {len(inputs)}; give .npz files with them all")
    [wanted] = inputs
    image, channels_first = wanted.image, channels_come_first(wanted.dims)
    if not image and wanted.dtype == UINT8 and channels_first is not None:
        image = ImageInput(name=wanted.name, mean=(0,), std=(1,), channels_first=channels_first)
    if not image:
        raise OptionError("images need the model's normalization: convert it with --image-mean and --image-std")
    *batch, height, width, channels = (
        dim if isinstance(dim, int) else None for dim in image.in_file_order(wanted.dims)
    )
    pixels = read_pixels(path, height, width, channels or len(image.mean), letterbox=image.letterbox, crop=image.crop)
    values = image.for_source(pixels)
    yield np.broadcast_to(values, (*(size or 1 for size in batch), *values.shape))


def _with_states(entry: Any, inputs: Sequence[Input], calibrating: bool) -> Iterator[Feeds]:
    """Yield the samples of an entry, with zeros for the states that it leaves out."""
    keys = entry.keys() if isinstance(entry, Mapping) else [None]
    given = [each for each in inputs if not each.is_state or each.name in keys or len(keys) >= len(inputs)]
    for sample in _samples_of(entry, given, calibrating):
        sizes = {
            dim: size for each in given for dim, size in zip(each.dims, sample[each.name].shape, strict=True) if dim
        }
        yield {each.name: sample[each.name] if each.name in sample else _zeros(each, sizes) for each in inputs}


def _zeros(state: Input, sizes: Mapping[int | str, int]) -> Array:
    """Return a state of zeros. A dynamic dimension has the size that its name has in another input, or else 1."""
    return np.zeros([dim if isinstance(dim, int) else sizes.get(dim or "", 1) for dim in state.dims], state.dtype)


def _samples_of(entry: Any, inputs: Sequence[Input], calibrating: bool) -> Iterator[Feeds]:
    arrays = [_as_array(each, given) for each, given in zip(inputs, _pick(entry, inputs), strict=True)]
    inputs = [each.for_array(array.dtype) for each, array in zip(inputs, arrays, strict=True)]
    splits = _splits([array.shape for array in arrays], inputs)
    columns = [
        array.pieces(*split) if isinstance(array, StoredArray) else iter(array.reshape(split.samples, *split.shape))
        for array, split in zip(arrays, splits, strict=True)
    ]
    for _ in range(splits[0].samples if splits else 1):
        rows = (np.asarray(next(column)) for column in columns)
        yield {each.name: _typed(each, row, calibrating) for each, row in zip(inputs, rows, strict=True)}


def _pick(entry: Any, inputs: Sequence[Input]) -> Iterator[Any]:
    """Yield what `entry` holds for each input, under the input's name or else its position."""
    if not isinstance(entry, Mapping):
        if len(inputs) != 1:
            raise OptionError(f"the model has {len(inputs)} inputs, so the arrays must be keyed by name")
        entry = {inputs[0].name: entry}
    spare = entry.keys() - {each.name for each in inputs}
    for position, each in enumerate(inputs):
        by_position = (pattern.format(position) for pattern in _KEYS_BY_POSITION if pattern.format(position) in spare)
        key = each.name if each.name in entry else next(by_position, None)
        if key is None:
            raise OptionError(f"it has {list(entry)}, but not input '{each.name}'")
        yield entry[key]


def _as_array(wanted: Input, given: Any) -> Array | StoredArray:
    try:
        array = given if isinstance(given, StoredArray) else np.asarray(given)
    except ValueError as error:
        raise OptionError(f"'{wanted.name}' is not an array: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype != wanted.dtype:
        raise OptionError(f"'{wanted.name}' is {array.dtype}, and the model takes {wanted.dtype}")
    return array


def _splits(shapes: Sequence[tuple[int, ...]], inputs: Sequence[Input]) -> list[_Split]:
    """Split each input's array into the same number of samples.

    A dynamic first axis is cut only if it is a batch, or if the arrays of other inputs hold as many samples.
    """
    is_batch = all(each.is_batch and each.fits(shape) for shape, each in zip(shapes, inputs, strict=True))
    if is_batch and len(lengths := {shape[0] for shape in shapes}) == 1 and (length := lengths.pop()):
        most = _ELEMENTS_AT_ONCE // max(1, sum(math.prod(shape[1:]) for shape in shapes))
        rows = next(rows for rows in range(max(1, most), 0, -1) if length % rows == 0)
        return [_Split(length // rows, (rows, *shape[1:])) for shape in shapes]
    for cuts_dynamic_axis in (False, True):
        splits = [_split(shape, each, cuts_dynamic_axis) for shape, each in zip(shapes, inputs, strict=True)]
        if len({split.samples for split in splits}) <= 1:
            return splits
    counts = ", ".join(f"{split.samples} of '{each.name}'" for each, split in zip(inputs, splits, strict=True))
    raise OptionError(f"the inputs have different numbers of samples: {counts}")


def _split(shape: tuple[int, ...], wanted: Input, cuts_dynamic_axis: bool) -> _Split:
    """Read a shape as one sample, as several on a new axis or along the batch axis, or as one without a batch axis."""
    first = wanted.dims[0] if wanted.dims else 0
    batch = first if isinstance(first, int) else 1
    if wanted.fits(shape) and not (cuts_dynamic_axis and batch and shape[0]):
        return _Split(1, shape)
    if shape and shape[0] <= 0:
        raise OptionError(f"'{wanted.name}' is empty")
    if shape and wanted.fits(shape[1:]):
        return _Split(shape[0], shape[1:])
    if shape and batch and shape[0] % batch == 0 and wanted.fits((batch, *shape[1:])):
        return _Split(shape[0] // batch, (batch, *shape[1:]))
    if wanted.fits((1, *shape)):
        return _Split(1, (1, *shape))
    raise OptionError(f"'{wanted.name}' has shape {list(shape)}, and the ONNX model takes {show_dims(wanted.dims)}")


def _typed(wanted: Input, array: Array, calibrating: bool) -> Array:
    """Cast an array to the input's type. An image input gets the normalized values of whole pixels."""
    image = wanted.image if wanted.dtype != UINT8 else None
    if image and array.dtype == UINT8:
        return image.for_source(array).astype(wanted.dtype)
    cast = _cast(wanted, array, calibrating)
    if not image:
        return cast
    if calibrating and np.mean(np.abs(image.levels(cast) - 127.5) > 128) > _MOST_BEYOND_PIXELS:
        raise OptionError(f"'{wanted.name}' does not fit --image-mean and --image-std; give raw pixels as uint8")
    return image.for_source(image.pixels(cast)).astype(wanted.dtype)


def _cast(wanted: Input, array: Array, calibrating: bool) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(wanted.dtype)
    if wanted.dtype.kind in "biu" and not np.array_equal(cast, array):
        raise OptionError(f"'{wanted.name}' holds values that {wanted.dtype} cannot hold")
    if calibrating:
        if not array.size:
            raise OptionError(f"'{wanted.name}' is empty")
        if is_float(wanted.dtype) and not is_float(
            array.dtype
        ):  # Most often these are images that nobody has normalized.
            raise OptionError(f"'{wanted.name}' is {array.dtype}, and the model takes {wanted.dtype}")
        if not (cast < np.inf).all():  # A mask may hold -inf.
            raise OptionError(f"'{wanted.name}' holds values that are not finite, or beyond {wanted.dtype}")
    return cast
