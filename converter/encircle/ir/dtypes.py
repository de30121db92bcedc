"""Names the element types, which are NumPy's, and states their limits."""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
"""These types of weights, from `ml_dtypes`, take a byte an element in memory and so many bits in a file."""


@functools.cache
def name_of(dtype: DType) -> str:
    """Return `dtype.name` from a cache, since NumPy works it out anew each time, in Python."""
    return dtype.name


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def lowest(dtype: DType) -> float:
    """Return the lowest element of a type, which is where a running maximum starts."""
    if is_float(dtype):
        return -np.inf
    return 0 if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    if is_float(dtype):
        return np.inf
    return 1 if dtype == BOOL else np.iinfo(dtype).max


def holds(wide: DType, narrow: DType) -> bool:
    """Return whether every value of `narrow` survives a cast to `wide`."""
    if is_float(wide) and is_integer(narrow):
        return wide.itemsize > narrow.itemsize
    return bool(np.can_cast(narrow, wide))
