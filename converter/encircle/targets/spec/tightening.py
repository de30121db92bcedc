"""Builds the stricter target of a table `prefer`. Its limits are added to those of the target, never lifted."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from encircle.ir import DType
from encircle.targets.spec.target import Kernel


def tightened(description: dict[str, Any], prefer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the description under the limits of `prefer`. Its `tensors.open_sizes` then concerns only the inputs."""
    tensors, stated = description["tensors"], prefer.get("operators", {})
    for_all = {key: prefer[key] for key in ("types", "without") if key in prefer}
    return description | {
        "name": prefer.get("tool", "the next tool"),
        "tensors": replace(
            tensors,
            inputs=_common(tensors.inputs, prefer.get("types", tensors.inputs)),
            open_sizes=prefer.get("open_inputs", True),
        ),
        "operators": {
            kind: _limited(_limited(kernel, for_all), stated.get(kind, {}))
            for kind, kernel in description["operators"].items()
            if stated.get(kind, {}) is not None
        },
    }


def _limited(kernel: Kernel, limits: Mapping[str, Any]) -> Kernel:
    if not limits:
        return kernel
    return replace(
        kernel,
        types=_common(kernel.types, limits.get("types", kernel.types)),
        rank=min(kernel.rank, limits.get("rank", kernel.rank)),
        version=min(kernel.version, limits.get("version", kernel.version)),
        without=kernel.without + limits.get("without", ()),
        wrong=kernel.wrong + limits.get("wrong", ()),
        open_sizes=kernel.open_sizes and limits.get("open_sizes", True),
    )


def _common(some: tuple[DType, ...], others: tuple[DType, ...]) -> tuple[DType, ...]:
    return tuple(dtype for dtype in some if dtype in others)
