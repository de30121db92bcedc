"""Reading a node's settings, which ONNX gives as attributes at one opset and as inputs at another."""

from collections.abc import Sequence
from typing import TypeAlias, cast

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim, Shape, differ, is_static
from encircle.ir.dtypes import Array
from encircle.ir.graph import Value

IntList: TypeAlias = Value | Sequence[int]


def known(value: Value, what: str) -> Array:
    """The contents of an input that has to be constant."""
    hint = "; fix the input sizes with --input-shape" if value.constant else ""
    unsupported_unless(value.is_constant, f"{what} must be constant{hint}")
    return value.array


def ints(setting: IntList, what: str) -> tuple[int, ...]:
    return tuple(known(setting, what).ravel().tolist() if isinstance(setting, Value) else setting)


def one_int(value: Value, what: str) -> int:
    return int(known(single(value, what), what).item())


def one_size(b: Builder, value: Value, what: str) -> Dim:
    """An integer that may be known only at run time."""
    return b.as_dims(single(value, what))[0]


def single(value: Value, what: str) -> Value:
    """Exporters give one number in any rank."""
    invalid_unless(not differ(value.size, 1), "{} is {}, but must be one number", what, value)
    return value


def sizes(b: Builder, setting: IntList) -> Shape:
    """A list of integers that may be known only at run time."""
    return b.as_dims(setting) if isinstance(setting, Value) else tuple(setting)


def fixed(shape: Sequence[Dim], what: str) -> tuple[int, ...]:
    """Sizes that a lowering cannot leave open."""
    unsupported_unless(is_static(shape), f"{what} must be known; fix the input sizes with --input-shape")
    return cast(tuple[int, ...], tuple(shape))


def shaped(b: Builder, x: Value, what: str, *shape: Dim | None) -> Value:
    """`x` with its open sizes in terms of `shape`, in which None is any size. A wrong shape is refused."""
    wanted = [found if size is None else size for size, found in zip(shape, x.shape, strict=False)]
    fits = x.rank == len(shape) and not any(map(differ, x.shape, wanted))
    invalid_unless(fits, "{} is {}, but must have shape {}", what, x, str(list(shape)).replace("None", "?"))
    return b.reshape(
        x, [found if isinstance(found, int) else size for found, size in zip(x.shape, wanted, strict=True)]
    )
