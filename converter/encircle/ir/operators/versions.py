"""Tests for the features that new versions of TFLite's kernels brought. The operator table's rows name them.

A file states for each operator the oldest version that has all the features it uses. A runtime that is too old then
says so, rather than compute something else. The numbers are those of TensorFlow's op_version.cc.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from encircle.ir.dtypes import FLOAT32, INT16, DType, name_of
from encircle.ir.graph import Op, Value

Test: TypeAlias = Callable[[Op], object]
Versions: TypeAlias = Mapping[int, str | Test]
"""This maps each version to its feature: type names of the first input with spaces between, or a test."""

INT8_THEN_INT16: Versions = {2: "int8", 3: "int16"}


def oldest_version(op: Op, versions: Versions) -> int:
    return max([1, *[version for version, feature in versions.items() if _uses(op, feature)]])


def oldest_version_for(dtype: DType, versions: Versions) -> int:
    """Return the version that this type of input needs by itself."""
    named = (version for version, types in versions.items() if isinstance(types, str) and dtype.name in types.split())
    return max(named, default=1)


def _uses(op: Op, feature: str | Test) -> bool:
    return name_of(op.inputs[0].dtype) in feature.split() if isinstance(feature, str) else bool(feature(op))


def always(op: Op) -> bool:
    return True


def has_attribute(*names: str) -> Test:
    return lambda op: any(map(op.attrs.get, names))


def rank_above(rank: int) -> Test:
    return lambda op: op.inputs[0].rank > rank


def input_of(position: int, dtype: str) -> Test:
    return lambda op: name_of(op.inputs[position].dtype) == dtype


def from_or_to(*dtypes: str) -> Test:
    return lambda op: name_of(op.inputs[0].dtype) in dtypes or name_of(op.output.dtype) in dtypes


def plain_int16(op: Op) -> bool:
    return op.inputs[0].dtype == INT16 and not op.inputs[0].quantization


def broadcasts_five_axes(op: Op) -> bool:
    return op.output.rank > 4 and op.inputs[0].shape != op.inputs[1].shape


def has_many_scales(value: Value) -> bool:
    quantization = value.quantization
    return quantization is not None and (len(quantization.scales) > 1 or quantization.blocks is not None)


def hybrid(op: Op) -> bool:
    """Return whether `op` is a layer with a float input and quantized weights."""
    return op.inputs[0].dtype == FLOAT32 and op.inputs[1].quantization is not None


def hybrid_per_channel(op: Op) -> bool:
    return hybrid(op) and has_many_scales(op.inputs[1])
