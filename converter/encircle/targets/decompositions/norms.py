"""Circle's normalizations, spelled out."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.targets.decompositions.registry import decomposes


def _inverse_root_mean_square(b: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    return b.emit("RSQRT", b.add(b.reduce("MEAN", b.mul(x, x), axes), epsilon))


@decomposes("RMS_NORM")
def rms_norm(b: Builder, x: Value, gamma: Value, *, epsilon: float) -> Value:
    normalized = b.mul(x, _inverse_root_mean_square(b, x, [-1], epsilon))
    return normalized if gamma.scalar == 1 else b.mul(normalized, gamma)


@decomposes("INSTANCE_NORM")
def instance_norm(b: Builder, x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Value:
    axes = [1, 2] if x.rank == 4 else [2]
    if x.rank == 3:
        gamma, beta = b.unsqueeze(gamma, 1), b.unsqueeze(beta, 1)
    deviations = b.sub(x, b.reduce("MEAN", x, axes))
    return b.add(b.mul(deviations, b.mul(_inverse_root_mean_square(b, deviations, axes, epsilon), gamma)), beta)
