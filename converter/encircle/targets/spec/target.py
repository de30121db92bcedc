"""Defines a target: the flatbuffer schema that is written, and what its consumer takes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from encircle.errors import UnsupportedError
from encircle.ir import FLOAT32, INT16, INT32, INT64, DType, Graph, Op
from encircle.ir.operators import OPERATORS, version_of
from encircle.ir.operators.versions import oldest_version_for
from encircle.ir.roles import data_operands, data_types, index_operands, rank_of
from encircle.targets.spec import cmsis_forms, forms, gpu_forms, npu_forms, one_forms
from encircle.targets.spec.forms import may_follow_dynamic_dimensions, weight_form

FORMS = forms.FORMS | cmsis_forms.FORMS | gpu_forms.FORMS | npu_forms.FORMS | one_forms.FORMS
"""A target file may name any of these forms."""
TFLITE_IDENTIFIER, CIRCLE_IDENTIFIER = "TFL3", "CIR0"
ANY_RANK = 64
"""This is NumPy's own limit."""
ANY_VERSION = 2**31 - 1
_TYPE_NAMES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
TYPES = {name: np.dtype(name) for name in _TYPE_NAMES.split()}


@dataclass(frozen=True)
class Kernel:
    """Describes what a consumer takes of one operator."""

    types: tuple[DType, ...] = (FLOAT32,)
    quantized: tuple[DType, ...] = ()
    weights: tuple[str, ...] = ()
    rank: int = ANY_RANK
    version: int = ANY_VERSION
    without: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    open_sizes: bool = True


@dataclass(frozen=True)
class Tensors:
    """Holds the limits on all tensors. `types` applies to those between operators."""

    types: tuple[DType, ...] = tuple(TYPES.values())
    inputs: tuple[DType, ...] = tuple(TYPES.values())
    outputs: tuple[DType, ...] = tuple(TYPES.values())
    constants: tuple[DType, ...] = tuple(TYPES.values())
    rank: int = ANY_RANK
    open_sizes: bool = True
    half_precision: bool = False
    bind_fallback: bool = True


class Mixed(NamedTuple):
    """Says what is fast on a consumer, for the mode `mixed`."""

    widen_to: DType = INT16
    slow_in_int8: tuple[str, ...] = ()


class Conventions(NamedTuple):
    """Says how a consumer without float operators wants a model quantized. Weights have the activations' type."""

    types: tuple[DType, ...] = ()
    """Tensors of 8 and of 16 bits are stored in these types."""
    fixed_results: Mapping[str, Mapping[DType, tuple[float, int]]] = MappingProxyType({})
    """The results of these operators have this scale and this zero point, for each type."""
    whole_scales: tuple[str, ...] = ()
    """The scale of these operators' results is a whole number."""
    channel_scales: tuple[str, ...] = ()
    """The constants of these operators have an element for each channel, and each element has its own scale."""


class Lack(Enum):
    OPERATOR = auto()
    FORM = auto()
    ACTIVATION = auto()
    INDICES = auto()
    TYPE = auto()
    RANK = auto()
    VERSION = auto()
    DYNAMIC_DIMENSIONS = auto()
    FAULT = auto()
    """The consumer takes the operator and computes it wrongly, so it never reaches a fallback."""


class Objection(NamedTuple):
    """Says why an operator does not fit. `text` completes the sentence "the target has no ..."."""

    lack: Lack
    text: str


@dataclass(frozen=True)
class Target:
    """Describes one consumer. docs/targets.md explains the fields, as the keys of a target file."""

    name: str
    bindings: str
    identifier: str
    version: int
    large_files: bool
    signatures: bool
    lean: bool
    runtime: str
    vela: str | None
    activations: tuple[str, ...]
    workarounds: tuple[str, ...]
    tensors: Tensors
    mixed: Mixed
    operators: Mapping[str, Kernel]
    fallback: Target | None
    preferred: Target | None = None
    """The table `prefer` describes this stricter target, which has the name of the tool that needs it."""
    delegate: Target | None = None
    """An app may hand the file to this delegate, so its faults are avoided too."""
    conventions: Conventions | None = None
    """The table `quantization` gives these. Without it, TFLite's hold, and an operator may stay in float."""
    is_optional: bool = False
    """This is true of such a delegate. The file is meant for the CPU first, so a cure must cost the CPU little."""
    has_dynamic_dimensions: bool = False
    """This is true if the graph that is being fitted has a dynamic dimension."""

    @property
    def host(self) -> Target:
        """Return the target that must take every operator: the fallback if there is one, and else this target."""
        return self.fallback or self

    @property
    def is_lean(self) -> bool:
        """Return whether its files go straight to tflite-micro. Vela needs what they lack, and makes its own plan."""
        return self.lean and self.runtime == "micro" and not self.vela

    def as_delegated(self) -> Target:
        """Return the delegate with this target as its fallback, or this target if it names no delegate."""
        if self.delegate is None:
            return self
        return replace(
            self.delegate,
            workarounds=self.workarounds + self.delegate.workarounds,
            tensors=replace(self.delegate.tensors, open_sizes=True),  # It runs at the sizes that the file stores.
            fallback=replace(self, delegate=None),
            is_optional=True,
        )

    def with_binding_preferences(self) -> Target:
        """Return this target with only the operators that its table `prefer` takes."""
        return replace(self, operators=self.preferred.operators) if self.preferred else self

    def stored_type(self, dtype: DType) -> DType:
        """Return the type in which this target stores a quantized tensor of the size of `dtype`."""
        types = self.conventions.types if self.conventions else ()
        return next((each for each in types if each.itemsize == dtype.itemsize), dtype)

    def for_graph(self, graph: Graph) -> Target:
        """Return this target with a record of whether `graph` is dynamic, since a static one needs no tracing."""
        return replace(self, has_dynamic_dimensions=not all(x.is_static for op in graph.all_ops() for x in op.inputs))

    def refusal(self, node: object, lacking: str, *, hint: str = "", size_flags: str = "") -> UnsupportedError:
        return UnsupportedError(f"target '{self.name}' has no {lacking}", node=node, hint=hint, size_flags=size_flags)

    def takes(self, op: Op) -> bool:
        return self.objection(op) is None

    def takes_quantized(self, kind: str, dtype: DType) -> bool:
        """Return whether `kind` has a kernel for quantized `dtype`: the type of its input, or of QUANTIZE's result."""
        kernel = self.operators.get(kind)
        if kernel is None or dtype not in kernel.quantized:
            return False
        return kind not in OPERATORS or oldest_version_for(dtype, OPERATORS[kind].versions) <= kernel.version

    def weight_forms(self, kind: str) -> tuple[str, ...]:
        return self.operators[kind].weights if kind in self.operators else ()

    def objection(self, op: Op) -> Objection | None:
        """Return the first reason why this target does not take `op`, or None if it does."""
        if not op.outputs:  # It only names dimensions, and is in no file.
            return None
        kind, kernel = op.kind, self.operators.get(op.kind)
        if kernel is None:
            return Objection(Lack.OPERATOR, kind)
        if self.has_dynamic_dimensions and not kernel.open_sizes and may_follow_dynamic_dimensions(op):
            return Objection(Lack.DYNAMIC_DIMENSIONS, f"{kind} on or behind dynamic dimensions")
        if op.computed:  # The computed attributes among its inputs are no data.
            op = copy.copy(op)
            op.inputs, op.computed = op.inputs[: -len(op.computed)], ()
        if op.activation and op.activation not in self.activations:
            return Objection(Lack.ACTIVATION, f"{kind} with a fused {op.activation}")
        if indices := [value for value in index_operands(op) if value.dtype != INT32]:
            return Objection(Lack.INDICES, f"{kind} with {indices[0].dtype} indices")
        for name in kernel.without:
            if FORMS[name].is_of(op):
                return Objection(Lack.FORM, f"{kind} {FORMS[name].text}")
        if lacking := _lacking_type(op, kernel):
            return Objection(Lack.TYPE, f"{kind} for {lacking}")
        if rank_of(op) > self.rank_limit(kind):
            return Objection(Lack.RANK, f"{kind} of {rank_of(op)} axes")
        if kernel.version != ANY_VERSION and version_of(op) > kernel.version:
            return Objection(Lack.VERSION, f"{kind} of version {version_of(op)}")
        if kind == "WHERE" and INT64 not in self.tensors.types:
            return Objection(Lack.FORM, "WHERE without int64")
        faults = (name for name in kernel.wrong if FORMS[name].is_of(op) and self._can_run(op))
        return next((Objection(Lack.FAULT, f"{kind} {FORMS[name].text}") for name in faults), None)

    def _can_run(self, op: Op) -> bool:
        """Return whether the target has the dimensions of `op`. If not, they are the better reason for a refusal."""
        return self.tensors.open_sizes or all(x.is_static for x in (*op.inputs, *op.outputs))

    def gets_wrong(self, op: Op) -> bool:
        objection = self.objection(op)
        return objection is not None and objection.lack is Lack.FAULT

    def rank_limit(self, kind: str) -> int:
        return min(self.operators[kind].rank, self.tensors.rank)

    def for_tensorflow(self) -> Target:
        """Return this target for a TensorFlow route, which reads only float weights and undoes a delegate's cures."""
        operators = {kind: replace(kernel, weights=()) for kind, kernel in self.operators.items()}
        return replace(self, operators=operators, delegate=None, lean=False)

    def with_custom_operators(self) -> Target:
        """Return this target as --keep-custom makes it. A delegate leaves custom operators to the CPU."""
        host = replace(self.host, operators={**self.host.operators, "CUSTOM": Kernel(Tensors().types)})
        return replace(self, fallback=host) if self.fallback else host

    def without_int64(self) -> Target:
        """Return this target as --int32 makes it."""

        def narrow(types: tuple[DType, ...]) -> tuple[DType, ...]:
            return tuple(dtype for dtype in types if dtype != INT64)

        return replace(
            self,
            tensors=replace(self.tensors, types=narrow(self.tensors.types)),
            operators={kind: replace(kernel, types=narrow(kernel.types)) for kind, kernel in self.operators.items()},
            fallback=self.fallback.without_int64() if self.fallback and self.tensors.bind_fallback else self.fallback,
            preferred=self.preferred and self.preferred.without_int64(),
        )


def _lacking_type(op: Op, kernel: Kernel) -> str | None:
    """Return the name of a type or a form of weights that `op` uses and the kernel lacks."""
    if form := weight_form(op):
        return None if form in kernel.weights else f"{form} weights"
    if op.kind in ("QUANTIZE", "DEQUANTIZE"):  # Requantizing needs a kernel for the input or the output.
        stored = [x.dtype for x in (*op.inputs, *op.outputs) if x.dtype != FLOAT32]
        return None if any(dtype in kernel.quantized for dtype in stored) else str(stored[0])
    for x in (*data_operands(op)[:1], op.output):
        if x.quantization and not op.graphs:
            return None if x.dtype in kernel.quantized else f"quantized {x.dtype}"
    return next((str(dtype) for dtype in data_types(op) if dtype not in kernel.types), None)
