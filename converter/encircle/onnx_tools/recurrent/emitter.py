"""The language in which recurrent cells are written: ONNX operators, on tensors of any kind."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")
Attribute = int | float | Sequence[int]

# The last opset in which axes, bounds and sizes are plain attributes.
EMITTER_OPSET = 9


class Emitter(Protocol[T]):
    """Makes operators as `EMITTER_OPSET` defines them."""

    def __call__(self, op_type: str, *inputs: T, **attributes: Attribute) -> T:
        """An operator with one output."""

    def split(self, tensor: T, parts: int | Sequence[int], axis: int) -> Sequence[T]:
        """Split into so many equal parts, or into parts of these sizes."""

    def constant(self, value: NDArray[Any]) -> T:
        """A tensor with the type, shape and content of `value`."""
