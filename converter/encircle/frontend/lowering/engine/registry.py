"""Records which function lowers which ONNX operator at which opsets.

A lowering takes the builder, the node's inputs by position (None for an omitted one) and its attributes as keywords. A
parameter named `node` gets the `Node`. It returns a value, or a tuple for several outputs; a sequence is a list.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import onnx

NEWEST_OPSET = 29
"""The lowerings were written against the definitions up to this opset."""
Function = TypeVar("Function", bound=Callable[..., Any])
REFUSALS: dict[str, str] = {}


class Lowering:
    """Holds one registered function. `limits` says what it refuses, for docs/operators.md."""

    def __init__(self, function: Callable[..., Any], since: int, limits: str) -> None:
        self.function, self.since, self.limits = function, since, limits

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]

    @property
    def takes_any(self) -> bool:
        """Return whether the function has `**attributes`, to hand on to a lowering that checks them."""
        return bool(self.function.__code__.co_flags & inspect.CO_VARKEYWORDS)


LOWERINGS: dict[str, list[Lowering]] = {}


def lowering(*op_types: str, since: int = 1, limits: str = "") -> Callable[[Function], Function]:
    """Register a lowering for opsets from `since` up to the next one's. Other domains are written `domain::Type`."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            LOWERINGS.setdefault(op_type, []).append(Lowering(function, since, limits))
        return function

    return register


def refuse(*op_types: str, because: str) -> None:
    """Say why operators have no lowering. `domain::*` stands for a whole domain."""
    REFUSALS.update(dict.fromkeys(op_types, because))


def find(op_type: str, opset: int) -> Lowering | None:
    """Return the registered lowering of `op_type` at `opset`, if there is one."""
    candidates = LOWERINGS.get(op_type) or LOWERINGS.get(_whole_domain(op_type), [])
    old_enough = [candidate for candidate in candidates if candidate.since <= opset]
    if not old_enough or _may_have_changed(op_type, opset):
        return None
    return max(old_enough, key=lambda candidate: candidate.since)


def reason_for_refusal(op_type: str, opset: int) -> str | None:
    """Return why `find` gives no lowering, or None for an operator that is simply unknown."""
    if op_type in LOWERINGS and _may_have_changed(op_type, opset):
        return f"opset {opset} is newer than {NEWEST_OPSET}"
    return REFUSALS.get(op_type) or REFUSALS.get(_whole_domain(op_type))


def _whole_domain(op_type: str) -> str:
    return f"{op_type.rpartition('::')[0]}::*"


def _may_have_changed(op_type: str, opset: int) -> bool:
    if opset <= NEWEST_OPSET or "::" in op_type:
        return False
    if opset > onnx.defs.onnx_opset_version():
        return True
    return onnx.defs.has(op_type) and onnx.defs.get_schema(op_type, opset).since_version > NEWEST_OPSET
