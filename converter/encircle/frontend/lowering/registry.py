"""Records which function lowers which ONNX operator at which opsets.

A lowering takes the builder, the node's inputs by position (None for an omitted one) and its attributes as keywords. A
parameter named `node` gets the `Node`. It returns a value, or a tuple for several outputs; a sequence is a list.
"""

import functools
import importlib
import inspect
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import onnx

from encircle.errors import UnsupportedError
from encircle.frontend.lowering import domains, families
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.node_order import ordered_nodes, outputs_before
from encircle.frontend.onnx.walk import label, qualified_type, subgraphs

NEWEST_OPSET = 29
"""The lowerings were written against the definitions up to this opset."""
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int
    limits: str
    """This says what the lowering refuses, for docs/operators.md."""

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]

    @property
    def takes_any(self) -> bool:
        """Return whether the function has `**attributes`, to hand on to a lowering that checks them."""
        return bool(self.function.__code__.co_flags & inspect.CO_VARKEYWORDS)


LOWERINGS: dict[str, list[Lowering]] = {}
REFUSALS: dict[str, str] = {}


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


def _module_names() -> Iterator[str]:
    yield from (f"{families.__name__}.{name}" for name in families.USUAL)
    for package in (families, domains):
        yield from _modules_in(package)


@functools.cache
def _modules_in(package: ModuleType) -> list[str]:
    import pkgutil

    return [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]


def load_families() -> None:
    """Register every lowering, of every domain."""
    for name in _module_names():
        importlib.import_module(name)


def _load_family_of(op_type: str) -> None:
    """All lowerings of one operator stand in one file, so the files after it need not be imported."""
    for name in _module_names():
        importlib.import_module(name)
        if any(each.function.__module__ == name for each in LOWERINGS.get(op_type, ())):
            return


@functools.cache
def find(op_type: str, opset: int) -> Lowering | None:
    _load_family_of(op_type)
    candidates = LOWERINGS.get(op_type) or LOWERINGS.get(_whole_domain(op_type), [])
    old_enough = [candidate for candidate in candidates if candidate.since <= opset]
    if not old_enough or _may_have_changed(op_type, opset):
        return None
    return max(old_enough, key=lambda candidate: candidate.since)


def _whole_domain(op_type: str) -> str:
    return f"{op_type.rpartition('::')[0]}::*"


def _may_have_changed(op_type: str, opset: int) -> bool:
    if opset <= NEWEST_OPSET or "::" in op_type:
        return False
    if opset > onnx.defs.onnx_opset_version():
        return True
    return onnx.defs.has(op_type) and onnx.defs.get_schema(op_type, opset).since_version > NEWEST_OPSET


def unsupported(model: Model) -> dict[str, list[onnx.NodeProto]]:
    """Return the nodes that the outputs need and that have no lowering, by operator."""
    found: dict[str, list[onnx.NodeProto]] = {}
    opset = model.opset
    for node in _needed_nodes(model.proto.graph):
        if not find(qualified_type(node), opset):
            found.setdefault(qualified_type(node), []).append(node)
    return found


def refuse_unsupported(model: Model) -> None:
    """Raise one error that lists every operator without a lowering, so that the user need not meet them one by one."""
    found, entries, may_be_supplied = unsupported(model), [], False
    for op_type, nodes in found.items():
        reason = REFUSALS.get(op_type) or REFUSALS.get(_whole_domain(op_type))
        if op_type in LOWERINGS and _may_have_changed(op_type, model.opset):
            reason = f"opset {model.opset} is newer than {NEWEST_OPSET}"
        may_be_supplied = may_be_supplied or not reason
        entries.append(f"{op_type} x{len(nodes)} (such as {label(nodes[0])}{': ' + reason if reason else ''})")
    if may_be_supplied:
        entries.append("--define FILE gives an operator as an ONNX function, and --keep-custom leaves it to your app")
    if found and (ends := outputs_before(model.proto.graph, lambda node: qualified_type(node) in found)):
        entries.append(f"--outputs {shlex.quote(','.join(ends))} ends the model before that")
    if entries:
        raise UnsupportedError(f"unsupported operators: {'; '.join(entries)}")


def _needed_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in ordered_nodes(graph):
        yield node
        for inner in subgraphs(node):
            yield from _needed_nodes(inner)
