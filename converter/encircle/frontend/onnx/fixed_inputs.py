"""Applies `--input-shape`, `--size` and `--constant`, which fix an input's shape, a named dimension or a value."""

import math
import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

from encircle.errors import OptionError
from encircle.frontend.onnx.editing import keep
from encircle.frontend.onnx.reading import MAX_DIMENSION
from encircle.frontend.onnx.shape_inference import Dims, dims_of
from encircle.frontend.onnx.walk import real_inputs, require_name

Shapes = Mapping[str, Sequence[int | None]]
"""None leaves a dimension as it is."""
MAX_FILLED = 4 << 20
"""One number may fill a constant of at most this many elements."""
_ANONYMOUS = ("", "?", "None")  # Exporters write these names for any size.


def _spelled(dims: Sequence[int | str | None], separator: str = ",") -> str:
    return separator.join("?" if dim is None else str(dim) for dim in dims)


def _require_sizes(sizes: Sequence[object], asked: str) -> None:
    if not all(isinstance(size, Integral) and 0 <= int(size) <= MAX_DIMENSION for size in sizes):
        raise OptionError(f"{asked}: each size must be a whole number from 0 to {MAX_DIMENSION}")


def fix_shape(value: ValueInfoProto, shape: Sequence[int | None]) -> None:
    asked = f"--input-shape {value.name}={_spelled(shape)}"
    _require_sizes([size for size in shape if size is not None], asked)
    if not value.type.HasField("tensor_type"):
        raise OptionError(f"{asked}: this input is not a tensor")
    dims = dims_of(value.type)
    if dims is not None:
        shown = f"[{_spelled(dims, ', ')}]"
        if len(dims) != len(shape):
            raise OptionError(f"{asked}: the input has {len(dims)} dimensions, {shown}")
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            if isinstance(dim, int) and size not in (dim, None):
                raise OptionError(f"{asked}: the model fixes dimension {axis} at {dim}, in {shown}")
    pairs = zip(dims or [None] * len(shape), shape, strict=True)
    fixed = [dim if size is None else int(size) for dim, size in pairs]
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, fixed))


def _terms(name: str) -> list[str]:
    """Split a dimension's name into its terms. Exporters name a decoder's mask length like `past_length + 1`."""
    return [term.strip() for term in name.split("+")]


def fix_sizes(graph: GraphProto, sizes: Mapping[str, int]) -> None:
    """Fix each dynamic dimension of an input that has one of these names, or is named as a sum of them."""
    dims = [dim for value in real_inputs(graph) for dim in value.type.tensor_type.shape.dim if dim.dim_param]
    known = {name for dim in dims for name in (dim.dim_param, *_terms(dim.dim_param)) if not name.isdecimal()}
    for name, size in sizes.items():
        require_name(name, known, "--size", "dynamic dimension")
        _require_sizes([size], f"--size {name}={size}")
    for dim in dims:
        terms = [dim.dim_param] if dim.dim_param in sizes else _terms(dim.dim_param)
        if not sizes.keys().isdisjoint(terms) and all(term in sizes or _is_number(term) for term in terms):
            total = sum(int(sizes.get(term, term)) for term in terms)
            _require_sizes([total], f"--size makes '{dim.dim_param}' {total}")
            dim.dim_value = total


def named_sizes(before: Mapping[str, Dims | None], inputs: Mapping[str, ValueInfoProto]) -> dict[str, int]:
    """Return the size of each named dimension that has become the same number in all inputs."""
    found: dict[str, set[int | str | None]] = {}
    for name, value in inputs.items():
        for old, new in zip(before[name] or (), dims_of(value.type) or (), strict=False):
            if isinstance(old, str) and old not in _ANONYMOUS:
                found.setdefault(old, set()).add(new)
    return {name: size for name, (size, *others) in found.items() if isinstance(size, int) and not others}


def _is_number(term: str) -> bool:
    return term.isdecimal() and len(term) <= len(str(MAX_DIMENSION))


def fix_values(graph: GraphProto, constants: Mapping[str, ArrayLike]) -> None:
    """Replace inputs by constants. One number fills the input's shape."""
    declared = {value.name: value for value in real_inputs(graph)}
    for name, given in constants.items():
        require_name(name, declared, "--constant", "input")
        graph.initializer.append(numpy_helper.from_array(_constant(declared[name], given), name))
    keep(graph.input, lambda value: value.name not in constants)


def _constant(value: ValueInfoProto, given: ArrayLike) -> np.ndarray:
    asked = f"--constant {value.name}"
    try:
        dtype, numbers = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), np.asarray(given)
    except (KeyError, ValueError):
        raise OptionError(f"{asked}: both the input and its value must be tensors") from None
    if numbers.dtype.kind not in "biuf" or dtype.kind == "O":
        raise OptionError(f"{asked}: the value must be a number, true, false, or a list of them")
    with np.errstate(all="ignore"):
        array = numbers.astype(dtype)
    is_kept = array == numbers if dtype.kind in "biu" else np.isfinite(array) == np.isfinite(numbers)
    if not np.all(is_kept):
        raise OptionError(f"{asked}: the input is {dtype}, which cannot hold that value")
    dims = dims_of(value.type)
    if dims is None:
        return array
    shape = [dim for dim in dims if isinstance(dim, int)]
    if array.ndim == 0 and len(shape) == len(dims) and math.prod(shape) <= MAX_FILLED:
        return np.full(shape, array)
    clashes = any(isinstance(dim, int) and dim != size for dim, size in zip(dims, array.shape, strict=False))
    if array.ndim != len(dims) or clashes:
        hint = f"one number fills only a fixed shape of at most {MAX_FILLED:,} elements" if array.ndim == 0 else ""
        raise OptionError(f"{asked}: the input has shape [{_spelled(dims, ', ')}], not {list(array.shape)}", hint=hint)
    return array


def fewest_fixes(graph: GraphProto) -> tuple[list[str], dict[str, Dims]]:
    """Return the names for --size and the inputs for --input-shape that fix every dynamic dimension in fewest flags."""
    shapes = {value.name: dims_of(value.type) or [] for value in real_inputs(graph)}
    shapes = {name: dims for name, dims in shapes.items() if not all(isinstance(dim, int) for dim in dims)}
    named = {name: dims for name, dims in shapes.items() if None not in dims and set(dims).isdisjoint(_ANONYMOUS)}
    terms = [term for dims in named.values() for dim in dims if isinstance(dim, str) for term in _terms(dim)]
    names = [term for term in dict.fromkeys(terms) if not term.isdecimal()]
    unnamed = {name: dims for name, dims in shapes.items() if name not in named}
    return (names, unnamed) if len(names) + len(unnamed) < len(shapes) else ([], shapes)


def flags_that_fix(graph: GraphProto) -> str:
    """Return the fewest flags that fix every dynamic dimension of the inputs, with N for each number."""
    names, shapes = fewest_fixes(graph)
    flags = [f"--size {shlex.quote(f'{name}=N')}" for name in names]
    for name, dims in shapes.items():
        spelled = _spelled([dim if isinstance(dim, int) else "N" for dim in dims])
        flags.append(f"--input-shape {shlex.quote(f'{name}={spelled}')}")
    return " ".join(flags)
