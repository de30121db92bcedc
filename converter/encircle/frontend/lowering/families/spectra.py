"""Lowers Fourier transforms, windows and mel filters. A complex number is a last axis of two: real, imaginary."""

import math

from onnx import TensorProto

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.casts import convert
from encircle.frontend.lowering.helpers.arguments import one_int, one_size
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.frontend.lowering.tensors import declared_type
from encircle.ir import FLOAT32, FLOAT64, INT64, Builder, Dim, Value, dims
from encircle.ir.builder import axis_of

DIRECT_LENGTH = 512
"""Up to this length a transform is one matrix product. A longer one is split by its factors."""
SHORTEST_FFT = 512
"""Below this length a matrix product is as fast as RFFT2D, and its table is small."""
LONGEST_PRIME = 8192
LIMITS = f"no prime factor of the length above {LONGEST_PRIME}; a dynamic length takes memory of its square"


@lowering("DFT", limits=f"constant axis; {LIMITS}")
def dft(
    b: Builder,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    node: Node,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if isinstance(axis, Value):
        axis = one_int(axis, "the axis")
    along = axis_of((-2 if node.opset >= 20 else 1) if axis is None else axis, x.rank)
    invalid_unless(along < x.rank - 1, "the last axis holds the parts of a complex number")
    signal = b.move_axis(x, along, -2)
    if inverse and onesided:
        result = _real_inverse(b, signal, one_size(b, length, "the length") if length else 2 * (x.shape[along] - 1))
    else:
        count = one_size(b, length, "the length") if length else x.shape[along]
        signal = _resized(b, signal, count)
        result = _one_sided(b, signal) if onesided else _transform(b, signal, count, bool(inverse))
        result = b.div(result, count) if inverse else result
    return b.move_axis(result, -2, along)


@lowering("STFT", limits=LIMITS)
def stft(
    b: Builder, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    signal = b.unsqueeze(x, -1) if x.rank == 2 else x  # PyTorch exports a real signal without the last axis.
    count = window.shape[0] if window else signal.shape[1]
    if length:
        count = one_size(b, length, "the length")
    frames = _frames(b, signal, count, one_size(b, step, "the step"))
    if window:
        frames = b.mul(frames, b.unsqueeze(window, -1))
    return _one_sided(b, frames) if onesided else _transform(b, frames, count, inverse=False)


def _one_sided(b: Builder, signal: Value) -> Value:
    """Return the bins up to the middle. Where RFFT2D could compute them, tags mark both ends for that rewrite."""
    *batch, length, parts = signal.shape
    bins = length // 2 + 1
    if parts != 1 or not isinstance(length, int) or length < SHORTEST_FFT or length.bit_count() != 1:
        return _transform(b, signal, bins, inverse=False)
    rows = b.tagged(b.emit("RESHAPE", signal, shape=(dims.product(batch), 1, length)), "fourier_signal")
    spectrum = _transform(b, b.reshape(rows, signal.shape), bins, inverse=False)
    return b.tagged(b.emit("RESHAPE", spectrum, shape=spectrum.shape), "fourier_result")


def _frames(b: Builder, signal: Value, length: Dim, step: Dim) -> Value:
    """Cut `signal` into frames. Samples are gathered in the largest possible blocks, which keeps the indices few."""
    batch, samples, parts = signal.shape
    block = math.gcd(length, step) if isinstance(length, int) and isinstance(step, int) else 1
    count, whole = (samples - length) // step + 1, samples // block
    blocks = b.reshape(b.slice(signal, 1, 0, whole * block), (batch, whole, block * parts))
    indices = b.add(b.mul(positions(b, count, 0, 2), step // block), b.arange(length // block))
    return b.reshape(b.gather(blocks, indices, 1), (batch, count, length, parts))


def _resized(b: Builder, signal: Value, length: Dim) -> Value:
    """Cut `signal` to `length`, or pad it with zeros."""
    kept = dims.minimum(signal.shape[-2], length)
    return b.pad(b.slice(signal, -2, 0, kept), [*[(0, 0)] * (signal.rank - 2), (0, length - kept), (0, 0)])


def _real_inverse(b: Builder, spectrum: Value, length: Dim) -> Value:
    """Invert a one-sided spectrum. Each bin counts twice, for itself and its mirror image, unless they are one bin."""
    bins = positions(b, length // 2 + 1, 0, 2)
    own_mirror = b.equal(b.binary("FLOOR_MOD", b.add(bins, bins), length), 0)
    weights = b.div(b.sub(2, b.cast(own_mirror, FLOAT32)), length)
    weighted = _resized(b, b.mul(_resized(b, spectrum, length // 2 + 1), weights), length)
    return b.slice(_transform(b, weighted, length, inverse=True), -1, 0, 1)


def _transform(b: Builder, signal: Value, bins: Dim, inverse: bool) -> Value:
    """Return the first `bins` of the unscaled transform along the last axis but one."""
    *batch, length, parts = signal.shape
    rows, factor = dims.product(batch), _middle_factor(length)
    if factor == 1:
        cos, sin = _rotations(b, length, bins, length, inverse)
        matrix = b.stack([b.stack([cos, sin], -1), b.stack([b.emit("NEG", sin), cos], -1)], 1)
        matrix = b.reshape(b.slice(matrix, 1, 0, parts), (length * parts, bins * 2))
        return b.reshape(b.matmul(b.reshape(signal, (rows, length * parts)), matrix), (*batch, bins, 2))
    # This is one step of Cooley-Tukey: transform the columns of a grid, rotate, and transform its rows.
    other, swap = length // factor, (0, 2, 1, 3)
    grid = _transform(b, b.transpose(b.reshape(signal, (rows, factor, other, parts)), swap), factor, inverse)
    cos, sin = _rotations(b, other, factor, length, inverse)
    crossed = b.mul(b.reverse(grid, -1), b.stack([b.emit("NEG", sin), sin], -1))
    grid = _transform(b, b.transpose(b.add(b.mul(grid, b.unsqueeze(cos, -1)), crossed), swap), other, inverse)
    return b.slice(b.reshape(b.transpose(grid, swap), (*batch, length, 2)), -2, 0, bins)


def _middle_factor(length: Dim) -> int:
    if not isinstance(length, int) or length <= DIRECT_LENGTH:
        return 1
    factor = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    unsupported_unless(
        factor > 1 or length <= LONGEST_PRIME, f"a length with the prime factor {length} needs too large a matrix"
    )
    return factor


def _rotations(b: Builder, rows: Dim, columns: Dim, length: Dim, inverse: bool) -> tuple[Value, Value]:
    """Return the real and imaginary parts of exp(-2 pi i * row * column / length), reduced exactly in integers."""
    steps = b.mul(b.cast(positions(b, rows, 0, 2), INT64), b.cast(b.arange(columns), INT64))
    turns = b.div(b.cast(b.binary("FLOOR_MOD", steps, length), FLOAT32), length)
    angles = b.mul(turns, math.tau if inverse else -math.tau)
    return b.table(b.emit("COS", angles)), b.table(b.emit("SIN", angles))


@lowering("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(
    b: Builder,
    size: Value,
    *,
    node: Node,
    periodic: int = 1,
    output_datatype: int = TensorProto.FLOAT,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Value:
    hamming = (alpha, -beta) if node.opset >= 29 else (25 / 46, -21 / 46)
    terms = {"HannWindow": (0.5, -0.5), "HammingWindow": hamming, "BlackmanWindow": (0.42, -0.5, 0.08)}[node.op_type]
    length = one_size(b, size, "the size")
    turns = b.div(b.cast(b.arange(length), FLOAT32), length if periodic else length - 1)
    window = b.constant(terms[0], FLOAT32)
    for harmonic, weight in enumerate(terms[1:], start=1):
        window = b.add(b.mul(b.emit("COS", b.mul(turns, harmonic * math.tau)), weight), window)
    return convert(b, b.table(window), declared_type(output_datatype))


@lowering("MelWeightMatrix")
def mel_weight_matrix(b: Builder, *arguments: Value, output_datatype: int = TensorProto.FLOAT) -> Value:
    """Return triangular filters, each of which rises from one band edge to the next and falls to the third."""
    [bands], [length] = map(b.as_dims, arguments[:2])
    # An edge is rounded down to a bin, so constants are worked out in the precision that onnxruntime uses.
    dtype = FLOAT64 if all(argument.is_constant for argument in arguments) else FLOAT32
    rate, low, high = (b.cast(b.reshape(argument, ()), dtype) for argument in arguments[2:])
    low_mel, high_mel = (b.emit("LOG", b.add(b.div(hertz, 700), 1)) for hertz in (low, high))
    mels = b.add(b.mul(b.cast(b.arange(bands + 2), dtype), b.div(b.sub(high_mel, low_mel), bands + 2)), low_mel)
    hertz = b.mul(b.sub(b.emit("EXP", mels), 1), 700)
    edges = b.cast(b.emit("FLOOR", b.div(b.mul(hertz, length + 1), rate)), FLOAT32)

    left, peak, right = (b.slice(edges, 0, first, first + bands) for first in range(3))
    beyond = b.sub(b.cast(positions(b, length // 2 + 1, 0, 2), FLOAT32), peak)
    rising, falling = b.div(beyond, b.minimum(b.sub(left, peak), -1)), b.div(beyond, b.maximum(b.sub(right, peak), 1))
    filters = b.table(b.emit("RELU", b.sub(1, b.maximum(rising, falling))))
    return convert(b, filters, declared_type(output_datatype))
