"""Random numbers. A seed makes them repeatable, but they are not the numbers that another runtime draws."""

import numpy as np
from onnx import TensorProto

from encircle.ir.builder import Builder
from encircle.ir.dims import Shape
from encircle.ir.graph import Value
from encircle.lowering.families.casts import convert
from encircle.lowering.registry import lowering
from encircle.lowering.tensors import declared_type


def _seeds(seed: float | None) -> dict[str, int]:
    """TFLite's two seeds. If both are zero, it picks a seed of its own."""
    return {"seed": 0, "seed2": 0} if seed is None else {"seed": int(np.float32(seed).view(np.uint32)), "seed2": 1}


@lowering("RandomUniform", "RandomUniformLike")
def uniform(
    b: Builder,
    like: Value | None = None,
    *,
    shape: Shape = (),
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    dtype: int = TensorProto.FLOAT,
) -> Value:
    draws = b.emit("RANDOM_UNIFORM", shape=like.shape if like else shape, **_seeds(seed))
    return convert(b, b.add(b.mul(draws, high - low), low), declared_type(dtype))


@lowering("RandomNormal", "RandomNormalLike")
def normal(
    b: Builder,
    like: Value | None = None,
    *,
    shape: Shape = (),
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    dtype: int = TensorProto.FLOAT,
) -> Value:
    draws = b.emit("RANDOM_STANDARD_NORMAL", shape=like.shape if like else shape, **_seeds(seed))
    return convert(b, b.add(b.mul(draws, scale), mean), declared_type(dtype))


@lowering("Bernoulli")
def bernoulli(b: Builder, chance: Value, *, seed: float | None = None, dtype: int = TensorProto.FLOAT) -> Value:
    draws = b.emit("RANDOM_UNIFORM", shape=chance.shape, **_seeds(seed))
    return convert(b, b.less(draws, chance), declared_type(dtype))


@lowering("Multinomial")
def multinomial(
    b: Builder, logits: Value, *, sample_size: int = 1, seed: float | None = None, dtype: int = TensorProto.INT32
) -> Value:
    return b.cast(b.emit("MULTINOMIAL", logits, count=sample_size, **_seeds(seed)), declared_type(dtype))
