"""Control flow, sizes at run time, random numbers, bit patterns and spectra."""

from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import COMPLEX64, FLOAT32, INT32, DType
from encircle.ir.graph import Graph, Value
from encircle.ir.operators.table import Result, operator


@operator("IF", "WHILE")
def control_flow(*inputs: Value, graphs: tuple[Graph, Graph], results: list[Result]) -> list[Result]:
    """IF takes a condition and the inputs of its graphs (then, else); WHILE those of its own (condition, body)."""
    return results


@operator("NAME_SHAPE", "NAME_VALUES")
def name_sizes(x: Value, *, names: Shape) -> list[Result]:
    """Says which symbols stand for the shape, or the int32 elements, of `x`. The last pass reads and removes it."""
    return []


@operator("SHAPE")
def shape_of(x: Value) -> Result:
    """Only the last pass emits it. Until then `Builder.sizes(x.shape)` is the shape."""
    return INT32, (x.rank,)


@operator("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", operands=("shape",), random=True)
def random(*, shape: Shape, seed: int, seed2: int) -> Result:
    return FLOAT32, shape


@operator("MULTINOMIAL", operands=(0, "count"), random=True)
def multinomial(logits: Value, *, count: Dim, seed: int, seed2: int) -> Result:
    return INT32, (logits.shape[0], count)


@operator("BITCAST", evaluate=lambda x, dtype: x.view(dtype))
def bitcast(x: Value, *, dtype: DType) -> Result:
    """Between types of one width."""
    return dtype, x.shape


@operator("RFFT2D", operands=(0, "lengths"))
def real_fourier_transform(x: Value, *, lengths: tuple[int, int]) -> Result:
    return COMPLEX64, (*x.shape[:-2], lengths[0], lengths[1] // 2 + 1)


@operator("REAL", "IMAG")
def complex_part(x: Value) -> Result:
    return FLOAT32, x.shape
